import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert import Refused
from cudnn_convert.rnn.stack import Shape
from tests.cases import DATA, assert_close, assert_recorded_outputs, case, convertible, run_in_torch
from tests.modules import arrays_of, output_of, sequence, torch_module

LOADERS = {
    "safetensors": load_file,
    "pt": lambda path: torch.load(path, weights_only=True),
    "npz": lambda path: dict(np.load(path)),
}
LSTM = Shape("lstm", 5, 7, 2, True)


def export(tmp_path, state, **options):
    np.savez(tmp_path / "in.npz", **state)
    report = cudnn_convert.convert(tmp_path / "in.npz", tmp_path / "out.safetensors", **options)
    return report, load_file(tmp_path / "out.safetensors")


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("recorded", convertible("pytorch", "raw"), ids=str)
def test_each_container_gives_the_recorded_output(recorded, suffix, tmp_path):
    path = tmp_path / f"out.{suffix}"
    report = cudnn_convert.convert(recorded.entry, path, facts=recorded.facts)
    assert [stack.name for stack in report.stacks] == [stack["name"] for stack in recorded.stacks]
    for index, stack in enumerate(report.stacks):
        x, y = recorded.probe(index)
        assert_close(run_in_torch(LOADERS[suffix](path), stack, x), y, recorded.tolerance)
    assert_recorded_outputs(recorded, path, tmp_path, facts={})


@pytest.mark.parametrize("suffix", LOADERS)
def test_metadata_keeps_what_names_cannot_say(suffix, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays_of(torch_module(Shape("rnn_relu", 5, 7))))
    facts = {"cell": "rnn_relu", "go_backwards": True}
    cudnn_convert.convert(tmp_path / "in.npz", tmp_path / f"out.{suffix}", facts=facts)
    checkpoint = cudnn_convert.load(tmp_path / f"out.{suffix}")
    assert [(s.cell, s.go_backwards) for s in checkpoint.stacks] == [("rnn_relu", True)]
    assert not checkpoint.notes


def test_the_constructor_is_reported(tmp_path):
    report = cudnn_convert.convert(case("pytorch/legacy_whole_module").entry, tmp_path / "out.npz")
    assert [stack.usage for stack in report.stacks] == [
        "nn.GRU(5, 7, num_layers=2, bidirectional=True, batch_first=True)",
        "nn.RNN(14, 11, nonlinearity='relu')",
    ]


@pytest.mark.parametrize("raw", ["rnn.weight_hh_l0_raw", "rnn.module.weight_hh_l0_raw"])
def test_weight_drops_raw_matrix_wins(tmp_path, raw):
    module = torch_module(LSTM)
    state = arrays_of(module, "rnn.module.")
    state[raw], state["rnn.module.weight_hh_l0"] = module.weight_hh_l0.detach(), np.zeros((28, 7))
    report, found = export(tmp_path, state)
    x = sequence(5)
    assert_close(run_in_torch(found, report.stacks[0], x), output_of(module, x))
    assert not any("raw" in name for name in found)


def test_layers_are_ordered_as_numbers(tmp_path):
    module = torch_module(Shape("gru", 5, 7, 12))
    report, found = export(tmp_path, dict(sorted(arrays_of(module).items())))
    x = sequence(5)
    assert_close(run_in_torch(found, report.stacks[0], x), output_of(module, x))


def test_optimizer_slots_are_no_layers(tmp_path):
    module = torch_module(LSTM)
    report, found = export(tmp_path, arrays_of(module, "rnn.") | arrays_of(module, "exp_avg.rnn."))
    assert [stack.name for stack in report.stacks] == ["rnn"]
    assert len(found) == 16


@pytest.mark.parametrize(
    "lost", ["weight_hh_l1_reverse", "bias_hh_l0", "weight_ih_l0", "_l0", "_l1_reverse"]
)
def test_an_incomplete_stack_is_refused(tmp_path, lost):
    state = {k: v for k, v in arrays_of(torch_module(LSTM)).items() if not k.endswith(lost)}
    with pytest.raises(Refused, match="not a complete stack"):
        export(tmp_path, state)


def test_layers_that_do_not_chain_are_refused(tmp_path):
    state = arrays_of(torch_module(LSTM)) | {"weight_ih_l1": np.zeros((28, 7), np.float32)}
    with pytest.raises(Refused, match=r"layer 1 has the shape \(28, 7\)"):
        export(tmp_path, state)


def test_a_projection_that_torch_rejects_is_refused(tmp_path):
    with pytest.raises(ValueError, match="proj_size"):
        torch.nn.LSTM(5, 3, proj_size=3)
    state = arrays_of(torch.nn.LSTM(5, 3)) | {"weight_hr_l0": np.eye(3, dtype=np.float32)}
    with pytest.raises(Refused, match="smaller projection"):
        export(tmp_path, state)


@pytest.mark.parametrize("prefix", ["", "cell."])
@pytest.mark.parametrize("part", ["norm.weight", "bias"])
def test_a_cell_with_parts_of_its_own_is_refused(tmp_path, prefix, part):
    state = arrays_of(torch.nn.LSTMCell(5, 7), prefix) | {prefix + part: np.ones(28)}
    with pytest.raises(Refused, match=f"parts of its own .{part};.*standard_cell=true"):
        export(tmp_path, state, assume_defaults=True)
    assert prefix + part in export(tmp_path, state, facts={"standard_cell": True})[1]


@pytest.mark.parametrize("suffix", LOADERS)
def test_a_stack_that_was_renamed_to_the_root_reads_back(tmp_path, suffix):
    module, path = torch_module(LSTM), tmp_path / f"root.{suffix}"
    np.savez(tmp_path / "in.npz", **arrays_of(module, "rnn."), head=np.ones((2, 14)))
    cudnn_convert.convert(tmp_path / "in.npz", path, rename={"rnn": ""})
    report = cudnn_convert.convert(path, tmp_path / "out.pt", strict=True)
    state, x = torch.load(tmp_path / "out.pt"), sequence(5)
    assert_close(run_in_torch(state, report.stacks[0], x), output_of(module, x))


def test_a_models_buffer_with_a_slots_name_is_kept(tmp_path):
    assert list(export(tmp_path, {"norm.exp_avg": np.ones(3)})[1]) == ["norm.exp_avg"]


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        ("chainer.npz", "npz", "under Chainer's names"),
        ("paddle.safetensors", "safetensors", "--from paddle"),
    ],
)
def test_other_frameworks_files_are_not_read_as_torchs(tmp_path, name, form, cause):
    source = DATA / "pytorch" / "foreign" / name
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "out.safetensors", source_format=form)


@pytest.mark.parametrize("suffix", LOADERS)
def test_files_with_the_first_version_of_our_metadata_open_whole(tmp_path, suffix):
    path = DATA / "release_0.1.0" / "state_dicts" / f"model.{suffix}"
    report = cudnn_convert.convert(path, tmp_path / "out.pt")
    found = [(stack.name, stack.cell, stack.go_backwards) for stack in report.stacks]
    assert found == [
        ("lstm", "lstm", False),
        ("backward", "rnn_relu", True),
        ("assumed", "rnn", False),
    ]
    stored = {name: torch.as_tensor(value) for name, value in LOADERS[suffix](path).items()}
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), stored, rtol=0, atol=0)
    with pytest.raises(Refused, match="assumed:cell=rnn_tanh"):
        cudnn_convert.convert(path, tmp_path / "out.onnx", stacks_only=True)


def test_a_lone_vector_is_a_buffer_only_if_it_is_described(tmp_path):
    recorded = case("raw/lstm_1layer")
    state = {"flat": np.load(recorded.entry).ravel()}
    assert list(export(tmp_path, state)[1]) == ["flat"]
    assert_recorded_outputs(recorded, tmp_path / "in.npz", tmp_path)
