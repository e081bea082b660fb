import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import cudnn_convert
from tests.cases import assert_close, case
from tests.frameworks.onnx.graphs import X, joined, model_of, recurrent, weights, write
from tests.frameworks.onnx.running import run_onnx


@pytest.mark.parametrize("name", ["gru_tagger", "external_data", "peepholes"])
def test_the_whole_model_is_kept(tmp_path, name):
    recorded = case(f"onnx/{name}")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "copy.onnx", strict=True)
    assert (report.mode, report.checked) == ("rewrite", ["parameters", "structure"])
    found = run_onnx(tmp_path / "copy.onnx", recorded.probes["model.x"])
    assert_close(found[0], recorded.probes["model.y"])


def test_the_output_cannot_take_the_name_of_the_external_data(tmp_path):
    with pytest.raises(cudnn_convert.UsageError, match="external data"):
        cudnn_convert.convert(case("onnx/external_data").entry, tmp_path / "model.onnx.data")


def test_another_dtype_is_refused(tmp_path):
    with pytest.raises(cudnn_convert.Refused, match="--stacks-only"):
        cudnn_convert.convert(case("onnx/gru_tagger").entry, tmp_path / "m.onnx", dtype="float16")


def test_a_stray_tensor_with_the_name_of_a_stacks_is_not_carried(tmp_path):
    model = onnx.load(case("onnx/gru_tagger").entry)
    stray = numpy_helper.from_array(case("onnx/gru_tagger").probes["model.y"], "old.weight_ih_l0")
    model.graph.initializer.append(stray)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(cudnn_convert.Refused, match="in no stack"):
        cudnn_convert.convert(tmp_path / "m.onnx", tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("opset", "attributes", "dtype", "cause"),
    [(6, {}, "f8", "float64"), (17, {"layout": 1}, "f4", "layout=1"), (17, {}, "f8", "float64")],
)
def test_a_model_that_onnxruntime_cannot_run_is_not_copied(
    tmp_path, opset, attributes, dtype, cause
):
    arrays = {name: array.astype(dtype) for name, array in weights().items()}
    path = write(tmp_path, model_of([recurrent(**attributes)], arrays, opset))
    assert cause in cudnn_convert.inspect(path).gpu_only[0]
    with pytest.raises(cudnn_convert.Refused, match=f"{cause}.*--stacks-only"):
        cudnn_convert.convert(path, tmp_path / "out.onnx")
    cudnn_convert.convert(path, tmp_path / "out.onnx", stacks_only=True)
    runnable = write(tmp_path, model_of([recurrent()], weights()), "runnable.onnx")
    assert_close(run_onnx(tmp_path / "out.onnx", X)[0], joined(run_onnx(runnable, X)[0]))


@pytest.mark.parametrize(("kind", "opset"), [("LSTM", 6), ("GRU", 2), ("RNN", 1)])
def test_an_old_opset_is_upgraded(tmp_path, kind, opset):
    """The operands lie at axis 1, which has the length of the last one too."""
    arrays = weights(kind) | {
        "shift": np.arange(4, dtype="f4") - 2,
        "slope": np.arange(4, dtype="f4"),
    }
    nodes = [
        recurrent(kind, output="H", output_sequence=1),
        helper.make_node("Transpose", ["H"], ["T"], perm=[0, 3, 1, 2]),
        helper.make_node("Add", ["T", "shift"], ["S"], broadcast=1, axis=1),
        helper.make_node("PRelu", ["S", "slope"], ["P"]),
        helper.make_node("Tanh", ["P"], ["Y"]),
    ]
    path, x = write(tmp_path, model_of(nodes, arrays, opset)), np.concatenate([X, -X], axis=1)[:4]
    report = cudnn_convert.inspect(path)
    assert f"opset {opset}" in report.gpu_only[0]
    assert report.next_command.endswith("-cpu.onnx")
    assert "runtime" in cudnn_convert.convert(path, tmp_path / "plain.onnx").checked
    cudnn_convert.convert(path, tmp_path / "out.onnx", runtime=True)
    today = write(tmp_path, model_of([recurrent(kind)], weights(kind)), "today.onnx")
    y = run_onnx(today, x)[0] + arrays["shift"]
    expected = np.tanh(np.where(y < 0, y * arrays["slope"], y)).transpose(0, 3, 1, 2)
    assert_close(run_onnx(tmp_path / "out.onnx", x)[0], expected)


@pytest.mark.parametrize("opset", [6, 7, 8])
def test_the_zero_states_of_an_old_pytorch_export(tmp_path, opset):
    lstm, path = torch.nn.LSTM(X.shape[2], 4, 2, bidirectional=True), tmp_path / "old.onnx"
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "time", 1: "batch"}}}
    x = torch.from_numpy(X)
    torch.onnx.export(lstm, (x,), path, dynamo=False, opset_version=max(opset, 7), **names)
    model = onnx.load(path)
    model.opset_import[0].version = opset
    onnx.save(model, path)
    assert "ConstantFill" in cudnn_convert.inspect(path).gpu_only[-1]
    assert "runtime" in cudnn_convert.convert(path, tmp_path / "new.onnx").checked
    assert_close(run_onnx(tmp_path / "new.onnx", X)[0], lstm(x)[0].detach().numpy())
    notes = cudnn_convert.convert(path, tmp_path / "new.safetensors").notes
    assert not any("initial state" in note.message for note in notes)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_inspect_suggests_source_for_cells_that_torch_nn_lacks(tmp_path, kind):
    """ONNX's GRU resets before its matrix by default, and the LSTM gets peepholes."""
    node, arrays = recurrent(kind), weights(kind)
    if kind == "LSTM":
        node.input.extend([""] * (7 - len(node.input)) + ["P"])
        arrays["P"] = np.ones((1, 3 * arrays["R"].shape[2]), "f4")
    path = write(tmp_path, model_of([node], arrays))
    assert cudnn_convert.inspect(path).next_command.endswith("-cpu.py --stacks-only")
    assert "runtime" in cudnn_convert.convert(path, tmp_path / "m.py", stacks_only=True).checked


def test_an_old_operator_that_cannot_be_upgraded_is_named(tmp_path):
    nodes = [recurrent(output="H"), helper.make_node("GlobalLpPool", ["H"], ["Y"])]
    path = write(tmp_path, model_of(nodes, weights(), 1))
    with pytest.raises(cudnn_convert.Refused, match=r"opset 1.*GlobalLpPool.*--stacks-only"):
        cudnn_convert.convert(path, tmp_path / "out.onnx")


def test_weights_that_are_not_read_are_copied_but_stop_an_export(tmp_path):
    model = model_of([recurrent()], weights())
    model.graph.initializer.append(
        onnx.helper.make_tensor("table", onnx.TensorProto.INT4, [2], [1, 2])
    )
    path = write(tmp_path, model)
    cudnn_convert.convert(path, tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == path.read_bytes()
    with pytest.raises(cudnn_convert.Refused, match=r"table: .*--stacks-only"):
        cudnn_convert.convert(path, tmp_path / "out.safetensors")
