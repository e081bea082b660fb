import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource, UsageError
from cudnn_convert.frameworks.detect import source_format
from tests.cases import DATA, assert_close, assert_recorded_outputs, case, cases


def altered(tmp_path, name, change):
    arrays = dict(np.load(case(name).entry))
    change(arrays)
    np.savez(tmp_path / "altered.npz", **arrays)
    return tmp_path / "altered.npz"


@pytest.mark.parametrize("recorded", cases("chainer"), ids=str)
def test_stacks_give_chainers_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    found = {s.name: (s.cell, s.num_layers, s.bidirectional) for s in report.stacks}
    assert found == {
        s["name"]: (s["cell"], s["num_layers"], s["bidirectional"]) for s in recorded.stacks
    }


@pytest.mark.parametrize("name", ["lstm_npz", "lstm_hdf5"])
def test_ordinary_layers_load_into_torch(name, tmp_path):
    recorded = case(f"chainer/{name}")
    cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors", strict=True)
    model = nn.Module()
    model.embed, model.conv = nn.Embedding(9, 4), nn.Conv1d(4, 5, 3, padding=1)
    model.norm, model.out = nn.BatchNorm1d(5, 2e-5).eval(), nn.Linear(6, 6)
    model.lstm, model.zoneout = nn.LSTM(5, 3), nn.LSTM(3, 6)
    model.load_state_dict(load_file(tmp_path / "out.safetensors"))
    x = model.norm(model.conv(model.embed(torch.from_numpy(recorded.probes["model.x"])).mT))
    y = model.out(model.zoneout(model.lstm(x.permute(2, 0, 1))[0])[0])
    assert_close(y.detach(), recorded.probes["model.y"])


@pytest.mark.parametrize("name", ["snapshot_npz", "snapshot_hdf5"])
def test_a_snapshot_gives_only_its_model(name, tmp_path):
    report = cudnn_convert.convert(case(f"chainer/{name}").entry, tmp_path / "out.safetensors")
    assert {key.split(".")[0] for key in load_file(tmp_path / "out.safetensors")} == {"lstm", "rnn"}
    assert [stack.cell for stack in report.stacks] == ["lstm", "rnn"]
    assert any("trainer's state" in note.message for note in report.notes)


def test_tanh_or_relu_has_no_default(tmp_path):
    source = case("chainer/snapshot_npz").entry
    with pytest.raises(Refused, match="NStepRNNReLU"):
        cudnn_convert.convert(source, tmp_path / "out.onnx", stacks_only=True, assume_defaults=True)


def test_two_layers_or_two_directions_is_open(tmp_path):
    recorded = case("chainer/square")
    with pytest.raises(Refused, match="wide:bidirectional"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.pt", assume_defaults=True)
    x, y = recorded.probe(1)
    report = cudnn_convert.convert(
        recorded.entry, tmp_path / "out.pt", facts={"deep:num_layers": 2}, inputs=x, expect=y
    )
    assert [stack.bidirectional for stack in report.stacks] == [False, True]


@pytest.mark.parametrize(
    ("name", "facts"), [("stateless_gru", {"starts_with_state": True}), ("unbiased_gru", {})]
)
def test_a_gru_link_is_exact_in_onnx(name, facts, tmp_path):
    recorded = case(f"chainer/cells/{name}")
    cudnn_convert.convert(recorded.entry, tmp_path / "out.onnx", facts=facts)
    x, y = recorded.probe()
    assert cudnn_convert.verify(tmp_path / "out.onnx", inputs=x, expect=y).ok
    with pytest.raises(Refused, match="reset gate"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.pt", facts=facts)


@pytest.mark.parametrize(
    ("facts", "cause"), [({}, "StatelessGRU"), ({"starts_with_state": False}, "first step")]
)
def test_a_stateful_gru_skips_biases_at_first(facts, cause, tmp_path):
    source = case("chainer/cells/stateful_gru").entry
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "out.onnx", facts=facts)


@pytest.mark.parametrize(
    "kind", ["StatefulPeepholeLSTM", "StatefulMGU", "ChildSumTreeLSTM", "NaryTreeLSTM"]
)
def test_other_cells_are_refused_by_name(kind, tmp_path):
    with pytest.raises(Refused, match=kind.removeprefix("Stateful")):
        cudnn_convert.convert(DATA / f"chainer/cells/{kind}.npz", tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda arrays: arrays.pop("lstm/1/b5"), "lacks 1/b5"),
        (lambda arrays: arrays.update({"lstm/gain": np.ones(3)}), "lstm:standard_cell"),
        (lambda arrays: arrays.update({"gru/0/w4": np.ones((2, 3))}), "differ in shape"),
        (
            lambda arrays: [arrays.pop(key) for key in list(arrays) if "lstm/0/" in key],
            "incomplete",
        ),
    ],
)
def test_an_altered_link_is_refused(change, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(altered(tmp_path, "chainer/n_step", change), tmp_path / "out.pt")


@pytest.mark.parametrize("recorded", cases("chainer"), ids=str)
def test_half_a_file_is_unreadable(recorded, tmp_path):
    data = recorded.entry.read_bytes()
    (tmp_path / "half").write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableSource):
        cudnn_convert.load(tmp_path / "half")


def test_an_npz_with_like_names_is_not_claimed(tmp_path):
    np.savez(tmp_path / "a.npz", **dict.fromkeys(["w0", "w1", "b0", "fc/W", "fc/b"], np.ones(2)))
    assert source_format(tmp_path / "a.npz").name == "npz"


def test_it_is_only_read(tmp_path):
    with pytest.raises(UsageError, match="only read"):
        cudnn_convert.convert(case("chainer/lstm_npz").entry, tmp_path / "model.cpu")


def test_in_a_release_folder_it_is_unchanged(command, tmp_path):
    source = case("chainer/lstm_npz").entry
    done = command("convert", source, "--out-dir", tmp_path)
    assert "unchanged" in done.stdout
    assert (tmp_path / source.name).read_bytes() == source.read_bytes()
