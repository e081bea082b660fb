"""Files of Keras 1, judged by the outputs that Keras 1.2.2 computed."""

import shutil

import h5py
import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import DATA, Case, assert_close, assert_recorded_outputs
from tests.frameworks.keras.files import arrays, assert_runs, edited_config, messages, outputs

pytestmark = pytest.mark.filterwarnings("ignore")

FOLDER = DATA / "keras" / "keras1"
MODELS = ["defaults", "bare", "siamese", "merged", "channels_first", "theano"]
GATES = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def converted(name, output):
    described = FOLDER / name / "architecture.json"
    architecture = described if described.exists() else None
    report = cudnn_convert.convert(FOLDER / name / "model.h5", output, architecture=architecture)
    return dict(np.load(FOLDER / name / "probes.npz")), report


@pytest.mark.parametrize("name", MODELS)
def test_keras_3_computes_what_keras_1_did(name, tmp_path):
    probes, _ = converted(name, tmp_path / "model.keras")
    assert_runs(tmp_path / "model.keras", probes)


@pytest.mark.parametrize("name", ["defaults", "siamese", "merged"])
def test_keras_2_computes_what_keras_1_did(name, tmp_path):
    import tf_keras

    probes, _ = converted(name, tmp_path / "model.h5")
    found = outputs(tf_keras.models.load_model(tmp_path / "model.h5"), arrays(probes, "x"))
    for y, expected in zip(found, arrays(probes, "y"), strict=True):
        assert_close(y, expected)


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_computes_what_keras_1_did(name, tmp_path):
    import onnxruntime

    probes, _ = converted(name, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = {
        port.name: x.astype(port.type[7:-1].replace("float", "float32"))
        for port, x in zip(session.get_inputs(), arrays(probes, "x"), strict=True)
    }
    for y, expected in zip(session.run(None, feed), arrays(probes, "y"), strict=True):
        assert_close(y, expected)


def test_joined_and_separate_gates_export_with_the_json_beside_them(tmp_path):
    recorded = Case(FOLDER / "bare")
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    assert [stack.name for stack in report.stacks] == ["lstm_2", "lstm_3"]


def test_weights_alone_need_their_activations_and_become_weights_of_keras_2(tmp_path):
    import tf_keras

    recorded = Case(FOLDER / "bare")
    source = shutil.copyfile(recorded.entry, tmp_path / "weights.h5")
    with pytest.raises(Refused, match=r"recurrent_activation \(hard_sigmoid by default"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")
    assert_recorded_outputs(recorded, source, tmp_path, GATES)
    cudnn_convert.convert(source, tmp_path / "plain.h5")
    layers = tf_keras.layers
    stacks = [layers.LSTM(units, return_sequences=True) for units in (7, 4)]
    model = tf_keras.Sequential([layers.Input((6, 5)), *stacks, layers.Dense(2)])
    model.load_weights(tmp_path / "plain.h5")
    assert_close(model(recorded.probes["model.x"]), recorded.probes["model.y"])


def test_a_kernel_without_its_config_is_not_given_an_order(tmp_path):
    source = shutil.copyfile(FOLDER / "channels_first" / "model.h5", tmp_path / "weights.h5")
    with pytest.raises(Refused, match=r"convolution2d_1_W.*--architecture"):
        cudnn_convert.convert(source, tmp_path / "plain.h5")
    report = cudnn_convert.convert(source, tmp_path / "out.npz", facts=GATES)
    assert "convolution2d_1" in messages(report, "unadapted")


@pytest.mark.parametrize("ending", [".keras", ".onnx"])
def test_a_layer_without_an_equivalent_stops_only_a_whole_model(ending, tmp_path):
    with pytest.raises(Refused, match="BatchNormalization of Keras 1 with mode=2"):
        converted("highway", tmp_path / f"model{ending}")
    _, report = converted("highway", tmp_path / "model.safetensors")
    assert "highway_1" in messages(report, "unadapted")


def test_an_unknown_setting_is_refused_by_name(tmp_path):
    source = shutil.copyfile(FOLDER / "defaults" / "model.h5", tmp_path / "source.h5")
    with edited_config(source) as layers:
        layers[3]["config"]["zoneout"] = 0.5
    with pytest.raises(Refused, match="GRU of Keras 1 with zoneout"):
        cudnn_convert.convert(source, tmp_path / "model.keras")
    with pytest.raises(Refused, match="gru_1 has recurrent weights"):
        cudnn_convert.convert(source, tmp_path / "model.safetensors")


def test_keras_0_is_refused_with_advice(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["nb_layers"] = 1
    with pytest.raises(Refused, match=r"Keras 0\.x"):
        cudnn_convert.load(tmp_path / "old.h5")
