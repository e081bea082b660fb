"""The weights outside the stacks. Sources are Keras's files and torch.nn's modules."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import cudnn_convert
from tests.cases import case
from tests.checks.verify.ports import mismatch

OTHER_NAMES = {"embed": "tokens", "first": "zeta", "second": "alpha", "norm": "bn", "head": "out"}
NUMBERED = {"first": "fc1", "second": "fc2"}


@pytest.fixture
def state():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(9, 4), "rnn": nn.GRU(4, 6), "first": nn.Linear(6, 6)}
    layers |= {"second": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6), "head": nn.Linear(6, 3)}
    model = nn.ModuleDict(layers)
    model["norm"](torch.randn(8, 6))
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def written(path, state, names=None):
    def renamed(name):
        layer, dot, role = name.partition(".")
        return (names or {}).get(layer, layer) + dot + role

    save_file({renamed(name): array.copy() for name, array in state.items()}, path)
    return path


def swapped(state, *roles):
    pairs = [(f"first.{role}", f"second.{role}") for role in roles]
    return state | {a: state[b] for pair in pairs for a, b in (pair, pair[::-1])}


def differing(report):
    return {weight.name: weight.remark for weight in report.weights if not weight.ok}


DAMAGE = {
    "another order": lambda w: np.random.default_rng(0).permutation(w.ravel()).reshape(w.shape),
    "transposed": lambda w: w.T,
    "NaN": lambda w: w * np.nan,
    "differ by up to": lambda w: w + 1e-4 * (w == w.max()),
}


@pytest.mark.parametrize("names", [None, OTHER_NAMES])
@pytest.mark.parametrize("name", ["embed.weight", "second.weight", "head.weight"])
@pytest.mark.parametrize("remark", DAMAGE)
def test_a_damaged_weight_is_a_mismatch(tmp_path, state, names, name, remark):
    port = state | {name: DAMAGE[remark](state[name])}
    report = mismatch(written(tmp_path / "a", state), written(tmp_path / "b", port, names))
    assert list(differing(report)) == [name]
    assert remark in report.error.message


@pytest.mark.parametrize("names", [None, OTHER_NAMES, NUMBERED])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_correct_port_passes_under_any_names(tmp_path, state, names, dtype):
    port = {name: array.astype(dtype) for name, array in state.items() if "tracked" not in name}
    a, b = written(tmp_path / "a", state), written(tmp_path / "b", port, names)
    report = cudnn_convert.verify(a, b)
    assert (len(report.weights), report.unpaired_weights) == (11, [])


def test_a_port_may_number_its_layers_from_another_start(tmp_path, state):
    a = written(tmp_path / "a", state, NUMBERED)
    assert cudnn_convert.verify(
        a, written(tmp_path / "b", state, {"first": "fc0", "second": "fc1"})
    ).ok


@pytest.mark.parametrize(
    ("roles", "names_a", "names_b"),
    [
        (("weight", "bias"), None, None),
        (("weight", "bias"), {"first": "dense", "second": "dense_1"}, NUMBERED),
        (("weight",), None, OTHER_NAMES),
        (("bias",), None, OTHER_NAMES),
        (("bias",), None, None),
    ],
)
def test_layers_that_changed_places(tmp_path, state, roles, names_a, names_b):
    a = written(tmp_path / "a", state, names_a)
    assert len(differing(mismatch(a, written(tmp_path / "b", swapped(state, *roles), names_b)))) > 1


def test_mean_and_variance_are_not_interchangeable(tmp_path, state):
    mean, variance = "norm.running_mean", "norm.running_var"
    port = state | {mean: state[variance], variance: state[mean]}
    report = mismatch(written(tmp_path / "a", state), written(tmp_path / "b", port, OTHER_NAMES))
    assert set(differing(report)) == {mean, variance}


def test_what_has_no_partner_is_listed_and_stack_leaves_weights_out(tmp_path, state):
    a = written(tmp_path / "a", state)
    port = {name: array for name, array in state.items() if "head" not in name}
    report = cudnn_convert.verify(a, written(tmp_path / "b", port | {"extra": np.arange(5.0)}))
    assert sorted(report.unpaired_weights) == ["A: head.bias", "A: head.weight", "B: extra"]
    b = written(tmp_path / "b", state | {"head.bias": -state["head.bias"]})
    assert cudnn_convert.verify(a, b, stacks=["rnn"]).weights == []


def test_a_matrix_of_unknown_orientation_may_be_either_way_round(tmp_path, state):
    source = {name: array for name, array in state.items() if name != "head.weight"}
    a = written(tmp_path / "a", source | {"Variable_3": state["head.weight"].T})
    assert cudnn_convert.verify(a, written(tmp_path / "b", state)).unpaired_weights == []
    port = state | {"head.weight": 2 * state["head.weight"]}
    assert list(differing(mismatch(a, written(tmp_path / "b", port)))) == ["Variable_3"]


def test_a_batch_normalisation_that_torch_folded_in(tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"conv": nn.Conv1d(3, 5, 2), "norm": nn.BatchNorm1d(5)})
    model["norm"](model["conv"](torch.randn(4, 3, 9)))
    fused = nn.utils.fuse_conv_bn_eval(*model.eval().values())
    a = written(tmp_path / "a", {name: t.numpy() for name, t in model.state_dict().items()})
    port = {f"fused.{name}": t.numpy() for name, t in fused.state_dict().items()}
    assert cudnn_convert.verify(a, written(tmp_path / "b", port)).unpaired_weights == []
    assert mismatch(a, written(tmp_path / "b", port | {"fused.bias": port["fused.bias"] + 0.01}))


@pytest.mark.parametrize("name", ["keras/tfkeras2_crnn", "cntk/embedding_tagger"])
def test_every_weight_is_compared_across_formats(tmp_path, name):
    source, export, model = case(name).entry, tmp_path / "m.safetensors", tmp_path / "m.onnx"
    for output in (export, model):
        cudnn_convert.convert(source, output)
        assert cudnn_convert.verify(source, output).unpaired_weights == []
    state = load_file(export)
    others = [weight.partner for weight in cudnn_convert.verify(source, export).weights]
    assert others
    for key in others:
        damaged = written(tmp_path / "damaged", state | {key: state[key] + 0.01})
        assert [w.partner for w in mismatch(source, damaged).weights if not w.ok] == [key]
        assert mismatch(damaged, model)
    cudnn_convert.convert(source, model, stacks_only=True, force=True)
    assert len(cudnn_convert.verify(source, model).unpaired_weights) == len(others)
