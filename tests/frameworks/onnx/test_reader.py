import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

import cudnn_convert
from cudnn_convert.rnn.forward import run_stack
from tests.cases import DATA, assert_close, assert_recorded_outputs, case, cases, convertible
from tests.frameworks.onnx.graphs import (
    HIDDEN,
    X,
    graph_of,
    joined,
    model_of,
    recurrent,
    weights,
    write,
)
from tests.frameworks.onnx.running import run_onnx

node = helper.make_node
EXPORTED = DATA / "onnx" / "exported"


def assert_read_as_it_runs(path):
    source = cudnn_convert.load(path)
    assert not source.refusals
    assert_close(run_stack(source.stacks[0], X), joined(run_onnx(path, X)[0]))
    return source


@pytest.mark.parametrize("recorded", convertible("onnx"), ids=str)
def test_recorded_outputs(recorded, tmp_path):
    assert_recorded_outputs(recorded, recorded.entry, tmp_path)


@pytest.mark.parametrize("recorded", [c for c in cases("onnx") if c.refuse], ids=str)
def test_other_cells_are_described_but_not_given_to_torch(recorded, tmp_path):
    x, y = recorded.probe()
    assert_close(run_stack(cudnn_convert.load(recorded.entry).stacks[0], x), y)
    with pytest.raises(cudnn_convert.Refused, match=r"it has|cannot express"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors")


def test_other_layers_load_into_torch(tmp_path):
    import torch

    recorded = case("onnx/gru_tagger")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors", strict=True)
    state = {k: torch.tensor(v) for k, v in load_file(tmp_path / "out.safetensors").items()}
    y = torch.tensor(recorded.probes["model.x"]).long()
    usages = {stack.target_name: stack.usage for stack in report.stacks}
    for name in ("embed", *usages, "out"):
        module = eval({**report.modules, **usages}[name], {"nn": torch.nn})
        module.load_state_dict({key: state[f"{name}.{key}"] for key in module.state_dict()})
        y = module(y.transpose(0, 1))[0].transpose(0, 1) if name in usages else module(y)
    assert_close(y.detach().numpy(), recorded.probes["model.y"])


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"] * 2}),
        ("LSTM", {"activations": ["sigmoid", "softsign", "softsign"] * 2}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"] * 2, "activation_alpha": [0.3, 1.0] * 2}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"activations": ["Sigmoid"] * 2}),
    ],
)
def test_activations(kind, attributes, tmp_path):
    nodes = [recurrent(kind, direction="bidirectional", **attributes)]
    assert_read_as_it_runs(write(tmp_path, model_of(nodes, weights(kind, 2))))


@pytest.mark.parametrize(
    "attributes",
    [
        {"clip": 0.5},
        {"input_forget": 1},
        {"novelty": 1},
        {"linear_before_reset": 1},
        {"activations": ["Sigmoid", "Tanh", "Relu"] * 2},
        {"activations": ["Sigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Relu"]},
        {"activations": ["Sigmoid", "LeakyRelu", "LeakyRelu"] * 2},
        {"activations": ["HardSigmoid", "Tanh", "Tanh"] * 2, "activation_alpha": [0.3]},
        {"activations": ["HardSigmoid", "Tanh", "Tanh"] * 2, "activation_beta": [0.4, 0.4]},
        {"activations": ["Sigmoid"]},
    ],
)
def test_other_equations_are_refused(attributes, tmp_path):
    nodes = [recurrent(direction="bidirectional", **attributes)]
    path = write(tmp_path, model_of(nodes, weights("LSTM", 2)))
    for name in ("out.safetensors", "out.onnx"):
        with pytest.raises(cudnn_convert.Refused, match=r"cannot express|Y \(lstm\): it has"):
            cudnn_convert.convert(path, tmp_path / name, stacks_only=True)


def test_weights_behind_constant_chains(tmp_path):
    w, r, b = weights().values()
    arrays = {
        "w16": w[0].T.astype("float16"),
        "r8": (r * 100).astype("int8").ravel(),
        "scale": np.float32(0.01),
        "shape": np.array(r.shape),
        "order": np.array([1, 0]),
        "zero": np.array([0]),
        "half": np.array([1, b.size // 2]),
    }
    nodes = [
        node("Cast", ["w16"], ["w32"], to=onnx.TensorProto.FLOAT),
        node("Transpose", ["w32"], ["rows"]),
        node("Unsqueeze", ["rows", "zero"], ["W"]),
        node("DequantizeLinear", ["r8", "scale"], ["flat"]),
        node("Reshape", ["flat", "shape"], ["square"]),
        node("Neg", ["square"], ["R"]),
        node("Constant", [], ["both"], value=numpy_helper.from_array(b.reshape(2, -1))),
        node("Gather", ["both", "order"], ["swapped"]),
        node("Split", ["swapped"], ["first", "second"]),
        node("ConstantOfShape", ["half"], ["ones"], value=numpy_helper.from_array(np.ones(1, "f"))),
        node("Add", ["first", "ones"], ["raised"]),
        node("Concat", ["raised", "second"], ["B"], axis=-1),
        recurrent(),
    ]
    assert assert_read_as_it_runs(write(tmp_path, model_of(nodes, arrays))).tensors == {}


def test_indices_as_attributes_and_values_in_typed_fields(tmp_path):
    arrays = weights("GRU")
    w = np.tile(arrays.pop("W")[0], 2)
    nodes = [
        node("Slice", ["wide"], ["rows"], starts=[2], ends=[-1], axes=[1]),
        node("Unsqueeze", ["rows"], ["W"], axes=[0]),
        recurrent("GRU"),
    ]
    model = model_of(nodes, arrays, opset=9)
    model.graph.initializer.append(helper.make_tensor("wide", onnx.TensorProto.FLOAT, w.shape, w))
    assert_read_as_it_runs(write(tmp_path, model))


def test_branches_share_the_outer_weights(tmp_path):
    branches = {
        f"{side}_branch": graph_of(
            [node("Neg", ["W"], [f"{side}_w"]), recurrent("LSTM", ["X", f"{side}_w", "R"], side)],
            inputs=(),
            output=side,
        )
        for side in ("then", "else")
    }
    model = model_of([node("If", ["on"], ["Y"], **branches)], weights() | {"on": True})
    first, second = assert_read_as_it_runs(write(tmp_path, model)).stacks
    assert first.layers == second.layers


def test_a_node_in_a_function_takes_its_callers_inputs_and_attributes(tmp_path):
    inner = recurrent("GRU", ["x", "w", "r", "b"], "y", name="gru")
    inner.attribute.append(helper.make_attribute_ref("direction", onnx.AttributeProto.STRING))
    inner.attribute[-1].ref_attr_name = "way"
    opsets = [helper.make_opsetid("", 17)]
    function = helper.make_function("local", "Cell", list("xwrb"), ["y"], [inner], opsets, ["way"])
    call = node("Cell", list("XWR"), ["Y"], "encoder", domain="local", way="reverse")
    model = model_of([call], weights("GRU"), functions=[function])
    (stack,) = assert_read_as_it_runs(write(tmp_path, model)).stacks
    assert (stack.name, stack.go_backwards, stack.has_bias) == ("encoder/gru", True, False)


@pytest.mark.parametrize("name", ["mxnet_bilstm", "tf2onnx_bilstm"])
def test_other_exporters_files_load_into_torch(name, tmp_path):
    import torch

    path = EXPORTED / f"{name}.onnx"
    report = cudnn_convert.convert(path, tmp_path / "out.safetensors", strict=True)
    state = load_file(tmp_path / "out.safetensors")
    (stack,) = report.stacks
    ids = np.array([[1, 4, 0, 2], [3, 3, 6, 5]], "float32")
    y = torch.tensor(ids).long()
    embedding, dense = report.modules.items()
    for label, usage in (embedding, (stack.target_name, stack.usage), dense):
        module = eval(usage, {"nn": torch.nn})
        module.load_state_dict(
            {k: torch.tensor(state[f"{label}.{k}"]) for k in module.state_dict()}
        )
        y = module(y.transpose(0, 1))[0].transpose(0, 1) if usage == stack.usage else module(y)
    assert_close(y.detach().numpy(), run_onnx(path, ids)[0])


def test_a_recurrence_in_a_loop_is_not_luggage(tmp_path):
    with pytest.raises(cudnn_convert.Refused, match="while_loop: a recurrence that runs step by"):
        cudnn_convert.convert(EXPORTED / "tf2onnx_loop.onnx", tmp_path / "out.safetensors")


def test_a_stored_state_is_kept_and_reported_but_zeros_are_not(tmp_path):
    state = np.ones((1, 2, HIDDEN), "float32")
    nodes = [recurrent(inputs=["X", "W", "R", "B", "", "h0", "c0"])]
    path = write(tmp_path, model_of(nodes, weights() | {"h0": state, "c0": 0 * state}))
    source = cudnn_convert.load(path)
    assert list(source.tensors) == ["h0"]
    assert [note.message for note in source.export_notes] == ["it starts from the stored state h0"]


@pytest.mark.parametrize(
    ("nodes", "arrays", "cause"),
    [
        ([recurrent(inputs=["X", "X", "R"])], weights(), "W is not a constant"),
        ([recurrent()], weights("LSTM", 2), "does not fit its direction"),
        ([recurrent()], weights("GRU"), "shape"),
        ([recurrent(layout=2)], weights(), "unknown layout"),
        ([recurrent("GRU", ["X", "W", "R", "B", "", "", "X"])], weights("GRU"), "more inputs"),
        ([node("DynamicQuantizeLSTM", ["X"], ["Y"], domain="com.microsoft")], {}, "not supported"),
        ([node("MatMul", ["X", "weight_hh"], ["Y"])], {"weight_hh": X}, "no LSTM, GRU or RNN"),
    ],
)
def test_what_makes_no_stack_is_refused(nodes, arrays, cause, tmp_path):
    with pytest.raises(cudnn_convert.Refused, match=cause):
        cudnn_convert.convert(write(tmp_path, model_of(nodes, arrays)), tmp_path / "out.npz")
