import json
import sys
import zipfile

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.rnn import layout
from tests.cases import case


def convert(name, path, **options):
    recorded = case(name)
    return cudnn_convert.convert(
        recorded.entry, path, facts=recorded.facts, runtime=True, **options
    )


def whole_model(path, recorded, **arrays):
    arrays = {"inputs": recorded.probes["model.x"], "expect": recorded.probes["model.y"]} | arrays
    return cudnn_convert.verify(path, runtime=True, **arrays)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors", "m.npz", "m.onnx", "m.keras", "m.h5"])
def test_an_export_runs_in_its_library(tmp_path, name):
    assert convert("raw/bigru_2layer", tmp_path / name).checked == ["parameters", "runtime"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("keras/cudnn_lstm_model", "m.keras"),
        ("keras/cudnn_lstm_model", "m.onnx"),
        ("tensorflow/frozen_cudnn_lstm", "m.pb"),
        ("tf2export/gru", "m"),
    ],
)
def test_a_whole_model_runs_and_is_held_to_a_recording(tmp_path, source, name):
    recorded, path = case(source), tmp_path / name
    assert "runtime" in convert(source, path).checked
    assert whole_model(path, recorded).checked == ["outputs", "runtime"]
    with pytest.raises(cudnn_convert.CheckFailed, match="the model differs"):
        whole_model(path, recorded, expect=recorded.probes["model.y"] + 0.01)
    with pytest.raises(cudnn_convert.UsageError, match="the model takes"):
        whole_model(path, recorded, inputs=np.ones((1,) * 6))


def test_mixed_precision_is_held_to_its_own_tolerance(tmp_path):
    import keras

    layer = keras.layers.LSTM(7, dtype="mixed_float16")
    keras.Sequential([keras.Input((None, 5)), layer]).save(tmp_path / "m.keras")
    assert cudnn_convert.verify(tmp_path / "m.keras", runtime=True).checked == ["runtime"]


@pytest.mark.parametrize("name", ["m.onnx", "m.keras"])
def test_it_catches_what_reading_back_cannot(tmp_path, monkeypatch, name):
    """A wrong gate order that the writer and the reader share."""
    monkeypatch.setattr(layout.Layout, "gates", lambda self, cell: "rzn")
    recorded = case("raw/bigru_2layer")
    assert cudnn_convert.convert(recorded.entry, tmp_path / f"a{name}", facts=recorded.facts).ok
    with pytest.raises(cudnn_convert.CheckFailed, match="does not compute what it should"):
        convert("raw/bigru_2layer", tmp_path / name)
    assert not (tmp_path / name).exists()
    with pytest.raises(cudnn_convert.CheckFailed, match="does not compute what it should"):
        cudnn_convert.verify(tmp_path / f"a{name}", runtime=True)


@pytest.mark.parametrize(
    "name", ["onnx/external_data", "onnx/unfolded", "pytorch/zip_whole_module"]
)
def test_other_peoples_files_run(name):
    assert cudnn_convert.verify(case(name).entry, runtime=True).checked == ["runtime"]


@pytest.mark.parametrize(
    ("source", "name", "options", "reason"),
    [
        ("raw/lstm_1layer", "m.t7", {}, "no library for torch7"),
        ("raw/lstm_1layer", "m.ckpt", {}, "no graph"),
        ("raw/lstm_1layer", "m.h5", {"layout": "cudnn"}, "needs cuDNN"),
        ("keras/cudnn_lstm_weights", "m.h5", {}, "weights alone"),
        ("keras/nested_model", "m.h5", {}, "for Keras 2"),
    ],
)
def test_checked_claims_only_what_ran(tmp_path, source, name, options, reason):
    report = convert(source, tmp_path / name, **options)
    assert "runtime" not in report.checked
    assert any(reason in note.message and "not run" in note.message for note in report.warnings)


def test_a_missing_library_is_the_environments_fault(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(cudnn_convert.EnvironmentFault, match="pip install onnxruntime"):
        convert("raw/lstm_1layer", tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "activation",
    [
        {"class_name": "__lambda__", "config": {"value": ["", None, None]}},
        {"class_name": "function", "module": "builtins", "config": "print"},
        {"class_name": "Mine", "module": "my_layers", "config": {}, "registered_name": "Mine"},
    ],
)
def test_keras_is_never_handed_code(tmp_path, monkeypatch, activation):
    import keras

    cudnn_convert.convert(case("keras/cudnn_lstm_model").entry, tmp_path / "a.keras")
    with zipfile.ZipFile(tmp_path / "a.keras") as old, zipfile.ZipFile(tmp_path / "b", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][-1]["config"]["activation"] = activation
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    monkeypatch.setattr(keras.saving, "load_model", pytest.fail)
    with pytest.raises(cudnn_convert.Refused, match="never run"):
        cudnn_convert.verify(tmp_path / "b", runtime=True)


@pytest.mark.parametrize("op", ["PyFunc", "WriteFile"])
def test_tensorflow_runs_no_code_and_touches_no_file(tmp_path, op):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "input")
        effect = (
            tf.compat.v1.py_func(pytest.fail, [x], tf.float32)
            if op == "PyFunc"
            else tf.io.write_file(str(tmp_path / "made"), "text")
        )
        with tf.control_dependencies([effect]):
            tf.identity(x * 2, "output")
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(cudnn_convert.Refused, match=op):
        cudnn_convert.verify(
            tmp_path / "m.pb", runtime=True, inputs=np.ones((1, 2)), expect=np.ones((1, 2))
        )
    assert not (tmp_path / "made").exists()


def test_the_libraries_keep_quiet(command, tmp_path):
    source = case("keras/cudnn_lstm_model").entry
    done = command("convert", source, tmp_path / "m.keras", "--runtime", "--json", "--quiet")
    assert (done.stderr, done.report["checked"][-1]) == ("", "runtime")
