import numpy as np
import onnx
import pytest
import torch

import cudnn_convert
from cudnn_convert.frameworks.onnx.write import saving
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, case
from tests.frameworks.onnx.running import run_onnx
from tests.modules import arrays_of, output_of, random_shape, sequence, torch_module


def exported(folder, arrays, name="model.onnx", **options):
    np.savez(folder / "source.npz", **arrays)
    return folder / name, cudnn_convert.convert(folder / "source.npz", folder / name, **options)


@pytest.mark.parametrize("seed", range(16))
def test_onnxruntime_gives_what_torch_does(seed, tmp_path):
    shape = random_shape(seed)
    module = torch_module(shape, seed, bias=bool(seed % 5))
    path, _ = exported(tmp_path, arrays_of(module, "rnn."), facts={"cell": shape.cell})
    x = sequence(shape.input_size)
    assert_close(run_onnx(path, x)[0], output_of(module, x))


def test_each_stack_has_an_input_and_an_output(tmp_path):
    first, second = torch_module(Shape("gru", 3, 4)), torch_module(Shape("lstm", 5, 2, 2, True))
    arrays = arrays_of(first, "a.") | arrays_of(second, "b.")
    path, _ = exported(tmp_path, arrays, facts={"a:go_backwards": True})
    x, other = sequence(3), sequence(5)[:4, :1]
    a, b = run_onnx(path, x, other)
    assert_close(a, output_of(first, x[::-1].copy())[::-1])
    assert_close(b, output_of(second, other))


@pytest.mark.parametrize(
    "name", ["onnx/peepholes", "onnx/gru_reset_before", "keras/plain_hard_sigmoid"]
)
def test_cells_that_cudnn_lacks(name, tmp_path):
    recorded = case(name)
    cudnn_convert.convert(recorded.entry, tmp_path / "model.onnx", stacks_only=True)
    xs, ys = zip(*map(recorded.probe, range(len(recorded.stacks))), strict=True)
    for found, due in zip(run_onnx(tmp_path / "model.onnx", *xs), ys, strict=True):
        assert_close(found, due)


@pytest.mark.parametrize(
    ("stored", "asked", "written", "tolerance"),
    [
        ("float64", None, "float32", 1e-5),
        ("float32", "float64", "float32", 1e-5),
        ("float32", "bfloat16", "float32", 1e-5),
        ("float16", None, "float16", 3e-3),
        ("float32", "float16", "float16", 3e-3),
    ],
)
def test_types_that_onnxruntime_cannot_run_become_float32(
    stored, asked, written, tolerance, tmp_path
):
    module = torch_module(Shape("lstm", 3, 5, 2, True, 2), dtype=getattr(torch, stored))
    path, report = exported(tmp_path, arrays_of(module, "rnn."), dtype=asked)
    (y,) = run_onnx(path, sequence(3))
    assert y.dtype == written
    assert_close(y, output_of(module.float(), sequence(3)), tolerance)
    assert any("to float32" in note.message for note in report.notes) == (written == "float32")


def test_shared_weights_are_stored_once(tmp_path):
    module = torch_module(Shape("gru", 3, 4))
    torch.save(torch.nn.ModuleDict({"a": module, "b": module}).state_dict(), tmp_path / "in.pt")
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert (len(graph.output), len(graph.initializer)) == (2, 3)


def test_weights_past_the_limit_go_to_a_file_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_MESSAGE_BYTES", 1000)
    module = torch_module(Shape("lstm", 3, 5, 2, True))
    path, report = exported(tmp_path, arrays_of(module, "rnn."), "große model.onnx")
    assert report.target.files == [str(path), f"{path}.data"]
    assert_close(run_onnx(path, sequence(3))[0], output_of(module, sequence(3)))


def test_an_activation_that_onnx_lacks_runs_in_a_scan(tmp_path):
    import keras

    layer = keras.layers.LSTM(4, activation="selu", return_sequences=True)
    model = keras.Sequential([keras.Input((None, 3)), layer])
    model.save(tmp_path / "m.keras")
    cudnn_convert.convert(tmp_path / "m.keras", tmp_path / "m.onnx", stacks_only=True)
    (y,) = run_onnx(tmp_path / "m.onnx", sequence(3))
    assert_close(y.swapaxes(0, 1), model(sequence(3).swapaxes(0, 1)))
