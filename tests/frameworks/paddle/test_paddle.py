import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.detect import source_format
from tests.cases import DATA, assert_close, assert_recorded_outputs, case, cases
from tests.frameworks.exported import Trials

NAME_TABLE = "StructuredToParameterName@@"
LAYERS = DATA / "paddle" / "layers"


def unpickled(path):
    state = pickle.loads(path.read_bytes())
    del state[NAME_TABLE]
    return state


@pytest.mark.parametrize("recorded", cases("paddle"), ids=str)
def test_stacks_give_paddles_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    assert {stack.name for stack in report.stacks} == {stack["name"] for stack in recorded.stacks}


@pytest.mark.parametrize(
    ("name", "facts"), [("tagger", {}), ("layers/safetensors", {"mix:layer": "linear"})]
)
def test_ordinary_layers_load_into_torch(name, facts, tmp_path):
    recorded = case(f"paddle/{name}")
    cudnn_convert.convert(recorded.entry, tmp_path / "out.pt", facts=facts)
    model = nn.Module()
    model.embedding, model.conv = nn.Embedding(9, 4), nn.Conv1d(4, 5, 3, padding=1)
    model.norm, model.act = nn.BatchNorm1d(5).eval(), nn.PReLU(5)
    model.rnn, model.layer_norm = nn.LSTM(5, 3, 1, True, True, 0, True), nn.LayerNorm(6)
    model.mix, model.out = nn.Linear(6, 6, bias=False), nn.Linear(6, 6)
    model.load_state_dict(torch.load(tmp_path / "out.pt"))
    x = model.embedding(torch.from_numpy(recorded.probes["model.x"])).mT
    x = model.rnn(model.act(model.norm(model.conv(x))).mT)[0]
    assert_close(model.out(model.mix(model.layer_norm(x))).detach(), recorded.probes["model.y"])


@pytest.mark.parametrize(
    ("embed", "rnn"),
    [((4, 6), (6, 3)), ((3, 8), (6, 3)), ((3, 8), (3, 3))],
    ids=["before the stack", "after it", "after it, at its input's width"],
)
def test_a_linear_that_is_named_like_an_embedding_is_open(embed, rnn, tmp_path):
    """Paddle would skip the matrix for its shape, and keep its random one."""
    model = nn.ModuleDict({"embed": nn.Linear(*embed, bias=False), "rnn": nn.LSTM(*rnn)})
    torch.save(model.state_dict(), tmp_path / "in.pt")
    with pytest.raises(Refused, match="embed:layer"):
        cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pdparams")


def test_an_embedding_that_feeds_the_stack_needs_no_setting(tmp_path):
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "rnn": nn.LSTM(4, 3)})
    torch.save(model.state_dict(), tmp_path / "in.pt")
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pdparams")
    assert_close(unpickled(tmp_path / "out.pdparams")["embed.weight"], model.embed.weight.detach())


def test_a_pickled_module_says_what_its_lone_matrices_are(tmp_path):
    layers = {"a": nn.Embedding(4, 4), "b": nn.Linear(4, 4, bias=False), "rnn": nn.LSTM(4, 3)}
    torch.save(nn.ModuleDict(layers), tmp_path / "in.pt")
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pdparams", strict=True)
    found = unpickled(tmp_path / "out.pdparams")
    assert_close(found["a.weight"], layers["a"].weight.detach())
    assert_close(found["b.weight"], layers["b"].weight.detach().T)


def test_a_lone_square_matrix_is_open(tmp_path):
    source = LAYERS / "safetensors" / "model.safetensors"
    with pytest.raises(Refused, match="mix:layer"):
        cudnn_convert.convert(source, tmp_path / "out.pt", assume_defaults=True)
    assert cudnn_convert.convert(source, tmp_path / "out.pt", stacks_only=True).stacks


@pytest.mark.parametrize("name", ["out.pdparams", "out.safetensors"])
@pytest.mark.parametrize("source", ["stacks", "tagger"])
def test_torchs_weights_become_what_paddle_saved(source, name, tmp_path):
    recorded, facts = (
        case(f"paddle/{source}"),
        {"mix:layer": "linear", "embedding:layer": "embedding"},
    )
    cudnn_convert.convert(recorded.entry, tmp_path / "torch.npz")
    cudnn_convert.convert(tmp_path / "torch.npz", tmp_path / name, to="paddle", facts=facts)
    found = (unpickled if name.endswith("pdparams") else load_file)(tmp_path / name)
    if "act.weight" in found:  # a state dict does not show that this vector is a PReLU's
        found["act._weight"] = found.pop("act.weight")
    np.testing.assert_equal(found, unpickled(recorded.entry))
    assert source_format(tmp_path / name).name == "paddle"


@pytest.mark.parametrize("name", ["out.pdparams", "out.safetensors"])
def test_the_direction_survives_our_file(name, tmp_path):
    recorded = case("paddle/cells")
    cudnn_convert.convert(recorded.entry, tmp_path / name, to="paddle", facts=recorded.facts)
    assert_recorded_outputs(recorded, tmp_path / name, tmp_path, facts={})
    cudnn_convert.convert(recorded.entry, tmp_path / name, to="paddle", force=True)
    with pytest.raises(Refused, match="back:go_backwards"):
        cudnn_convert.convert(tmp_path / name, tmp_path / "out.onnx", stacks_only=True)


@pytest.mark.parametrize("name", ["one_bias", "bfloat16"])
def test_second_names_that_are_shifted_by_a_missing_bias(name, tmp_path):
    cudnn_convert.convert(LAYERS / f"{name}.pdparams", tmp_path / "out.pt", strict=True)
    found = torch.load(tmp_path / "out.pt")["rnn.weight_ih_l1"]
    assert found.dtype == (torch.bfloat16 if name == "bfloat16" else torch.float32)
    expected = unpickled(LAYERS / "one_bias.pdparams")["rnn.1.cell.weight_ih"]
    assert_close(found.float(), expected, 4e-3)


def test_a_cell_of_the_users_class_is_open(tmp_path):
    with pytest.raises(Refused, match=r"(?s)peeping_cell.*own:standard_cell"):
        cudnn_convert.convert(LAYERS / "own.pdparams", tmp_path / "out.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state["rnn.bias_hh_l0_reverse"].fill(1), "values differ"),
        (lambda state: state.pop("rnn.0.cell_bw.weight_hh"), "lacks rnn.0.cell_bw.weight_hh"),
        (lambda state: state.pop("rnn.0.cell_bw.bias_hh"), "a bias or a projection is missing"),
        (lambda state: state.update({"lstm_0.w_0": np.ones((2, 8))}), "static program"),
    ],
)
def test_an_altered_file_is_refused(change, cause, tmp_path):
    state = unpickled(case("paddle/tagger").entry)
    change(state)
    (tmp_path / "in.pdparams").write_bytes(pickle.dumps(state))
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(tmp_path / "in.pdparams", tmp_path / "out.pt")


def test_flat_names_alone_and_slices(tmp_path):
    recorded = case("paddle/tagger")
    state = {k: v for k, v in unpickled(recorded.entry).items() if "_l0" in k}
    whole = state.pop("rnn.weight_ih_l0")
    slices = dict(zip(["a@@.0", "a@@.1"], np.split(whole.ravel(), 2), strict=True))
    table = {"rnn.weight_ih_l0": {"OriginShape": whole.shape, "slices": list(slices)}}
    state |= slices | {"UnpackBigParamInfor@@": table}
    (tmp_path / "in.pdparams").write_bytes(pickle.dumps(state, 2))
    assert_recorded_outputs(recorded, tmp_path / "in.pdparams", tmp_path)


@pytest.mark.parametrize("recorded", cases("paddle"), ids=str)
def test_half_a_file_is_unreadable(recorded, tmp_path):
    data, path = recorded.entry.read_bytes(), tmp_path / recorded.entry.name
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableSource):
        cudnn_convert.load(path)


def test_torchs_cells_under_like_names_are_not_claimed(tmp_path):
    model = nn.ModuleDict({"cell_fw": nn.LSTMCell(2, 3), "out": nn.Linear(3, 2)})
    save_file({k: v.numpy() for k, v in model.state_dict().items()}, tmp_path / "a.safetensors")
    assert source_format(tmp_path / "a.safetensors").name == "safetensors"


def test_a_file_that_torch_could_have_written_too_is_open(tmp_path):
    source, recorded = LAYERS / "square.safetensors", np.load(LAYERS / "square.npz")
    with pytest.raises(Refused, match=r"(?s)out\.weight transposed.*--from paddle.*saved_by"):
        cudnn_convert.convert(source, tmp_path / "out.pt")
    with pytest.raises(Refused, match="pass --from paddle"):
        cudnn_convert.convert(source, tmp_path / "out.pt", facts={"saved_by": "paddle"})
    cudnn_convert.convert(source, tmp_path / "out.pt", source_format="paddle")
    weight, bias = (torch.load(tmp_path / "out.pt")[f"out.{leaf}"] for leaf in ("weight", "bias"))
    assert_close(nn.functional.linear(torch.from_numpy(recorded["x"]), weight, bias), recorded["y"])
    cudnn_convert.convert(source, tmp_path / "same.pt", facts={"saved_by": "pytorch"}, strict=True)
    assert torch.equal(torch.load(tmp_path / "same.pt")["out.weight"], weight.T)


@pytest.mark.parametrize(
    ("sign", "metadata"),
    [(nn.Linear(4, 2), None), (nn.GRU(4, 4), None), (nn.BatchNorm1d(4), None), (None, "pt")],
)
def test_any_sign_of_torch_decides_it(sign, metadata, tmp_path):
    model = nn.ModuleDict({"cell": nn.GRUCell(3, 4), "out": nn.Linear(4, 4), "sign": sign})
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    save_file(arrays, tmp_path / "in.safetensors", metadata and {"format": metadata})
    cudnn_convert.convert(tmp_path / "in.safetensors", tmp_path / "out.pt", strict=True)
    assert torch.equal(torch.load(tmp_path / "out.pt")["out.weight"], model["out"].weight)


def test_dropped_numbers_are_in_the_report(tmp_path):
    saved = {"model": unpickled(case("paddle/tagger").entry), "mean": np.float32(2.1)}
    saved |= {"norm": {"std": [1.5, 2]}, "words": {f"word{n}": n for n in range(999)}}
    (tmp_path / "in.pdparams").write_bytes(pickle.dumps(saved))
    note = cudnn_convert.inspect(tmp_path / "in.pdparams", source_format="paddle").notes[0]
    assert note.message == "not weights: mean=2.1, words, norm.std=[1.5, 2]"


@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="PADDLE_PYTHON is not set")
def test_in_paddle(tmp_path):
    trials = Trials(tmp_path)
    for name in ("chainer/n_step", "paddle/stacks", "paddle/cells"):
        trials.add_stacks(case(name), ".pdparams")
        trials.add_stacks(case(name), ".safetensors", to="paddle")
    trials.add_layers(FORMATS["paddle"])
    trials.check("PADDLE_PYTHON", Path(__file__).parent / "run_in_paddle.py")
