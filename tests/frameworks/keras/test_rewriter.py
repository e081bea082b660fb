import json

import h5py
import keras
import numpy as np
import pytest
import tf_keras
from keras import layers

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.keras.rewrite.rewriter import check_structure
from tests.cases import assert_close, assert_recorded_outputs, case, cases
from tests.frameworks.keras.files import MORE, assert_runs, copy_of, edited_config, messages, more

pytestmark = pytest.mark.filterwarnings("ignore")


def architecture_of(recorded):
    path = recorded.folder / "architecture.json"
    return path if path.exists() else None


@pytest.mark.parametrize("recorded", cases("keras"), ids=str)
def test_keras_3_runs_the_archive(recorded, tmp_path):
    path = tmp_path / "model.keras"
    report = cudnn_convert.convert(recorded.entry, path, architecture=architecture_of(recorded))
    assert report.checked == ["parameters", "structure"]
    assert_runs(path, recorded.probes, recorded.tolerance)


class Scale(layers.Layer):
    def build(self, shape):
        self.w, self.b = self.add_weight(shape=shape[-1:]), self.add_weight(shape=shape[-1:])

    def call(self, x):
        return x * self.w + self.b


@pytest.mark.parametrize("name", sorted(path.name for path in MORE.iterdir() if path.is_dir()))
def test_keras_3_computes_what_keras_2_did(name, tmp_path):
    source, probes = more(name)
    cudnn_convert.convert(source, tmp_path / "model.keras")
    assert_runs(tmp_path / "model.keras", probes, custom_objects={"Scale": Scale})


@pytest.mark.parametrize(
    "name", ["keras21_sequential", "odd_names", "multi_gpu", "tfkeras1_crnn", "keras3_archive"]
)
def test_one_h5_serves_keras_3_too(name, tmp_path):
    recorded = case(f"keras/{name}")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "model.h5")
    assert not report.warnings
    assert_runs(tmp_path / "model.h5", recorded.probes)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (case("keras/seq2seq").entry, "initial states"),
        (case("keras/nested_model").entry, "nested models"),
        (case("keras/plain_hard_sigmoid").entry, "wrong numbers"),
        (more("keras22_mask_stacked")[0], "masks"),
    ],
)
def test_the_report_says_when_an_h5_is_not_for_keras_3(source, why, tmp_path):
    assert why in messages(cudnn_convert.convert(source, tmp_path / "model.h5"), "caution")


@pytest.mark.parametrize("name", ["weights.h5", "model.weights.h5"])
def test_rewritten_weights_load_into_plain_layers(name, tmp_path):
    recorded = case("keras/cudnn_lstm_weights")
    architecture = architecture_of(recorded) if name == "model.weights.h5" else None
    cudnn_convert.convert(recorded.entry, tmp_path / name, architecture=architecture)
    both = [layers.LSTM(7, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input((None, 5)), *both, layers.Dense(2)])
    model.load_weights(tmp_path / name)
    assert_close(model(recorded.probes["model.x"]), recorded.probes["model.y"])
    assert not messages(assert_recorded_outputs(recorded, tmp_path / name, tmp_path), "assumed")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("cudnn_lstm_weights", "model.keras"),
        ("cudnn_lstm_weights", "model.weights.h5"),
        ("keras3_weights", "model.h5"),
    ],
)
def test_bare_weights_keep_their_form(source, name, tmp_path):
    with pytest.raises(Refused, match="--architecture"):
        cudnn_convert.convert(case(f"keras/{source}").entry, tmp_path / name)


def test_the_name_must_fit_the_format(tmp_path):
    with pytest.raises(UsageError, match=r"\.keras"):
        cudnn_convert.convert(case("keras/seq2seq").entry, tmp_path / "a.keras", to="keras-h5")


def test_custom_layers_are_named(tmp_path):
    report = cudnn_convert.convert(more("keras22_custom")[0], tmp_path / "a.h5")
    assert "Scale is passed through unopened" in messages(report, "carried")


def test_the_way_back_gives_the_cudnn_weights_that_keras_wrote(tmp_path):
    source = case("keras/cudnn_gru_optimizer").entry
    cudnn_convert.convert(source, tmp_path / "cpu.keras")
    cudnn_convert.convert(source, tmp_path / "cpu.h5")
    cudnn_convert.convert(tmp_path / "cpu.h5", tmp_path / "gpu.h5", layout="cudnn")
    with h5py.File(source) as before, h5py.File(tmp_path / "gpu.h5") as after:
        for name in ("kernel", "recurrent_kernel", "bias"):
            path = f"model_weights/cu_dnngru_3/cu_dnngru_3/{name}:0"
            np.testing.assert_array_equal(after[path], before[path])
        layer = json.loads(after.attrs["model_config"])["config"]["layers"][1]
    assert layer["class_name"] == "CuDNNGRU"
    assert not layer["config"].keys() & {"activation", "reset_after", "use_bias"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (case("keras/plain_convertible").entry, "plain RNN"),
        (case("keras/plain_hard_sigmoid").entry, "hard_sigmoid"),
        (case("keras/plain_gru_reset_before").entry, "reset gate"),
        (more("keras22_mask_stacked")[0], "masked"),
    ],
)
def test_a_layer_without_a_cudnn_form_is_refused(source, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "gpu.h5", layout="cudnn")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 5e-5), ("bfloat16", 5e-2)])
def test_dtype_reaches_every_weight(dtype, tolerance, tmp_path):
    recorded = case("keras/cudnn_lstm_model")
    cudnn_convert.convert(recorded.entry, tmp_path / "model.keras", dtype=dtype)
    model = assert_runs(tmp_path / "model.keras", recorded.probes, tolerance)
    assert {weight.dtype for weight in model.weights} == {dtype}


def test_keras_3s_mask_operations_are_left_out_of_an_h5(tmp_path):
    tokens = keras.Input((4,))
    model = keras.Model(tokens, layers.LSTM(3)(layers.Embedding(9, 2, mask_zero=True)(tokens)))
    model.save(tmp_path / "model.keras")
    cudnn_convert.convert(tmp_path / "model.keras", tmp_path / "model.h5")
    x = np.array([[3.0, 1, 0, 0], [0, 5, 2, 8]])
    assert_runs(tmp_path / "model.h5", {"model.x": x, "model.y": model(x).numpy()})


def test_a_subclassed_model_keeps_its_weights_and_shows_its_stacks(tmp_path):
    class Tagger(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.encoder, self.head = layers.Bidirectional(layers.GRU(3)), layers.Dense(2)

        def call(self, x):
            return self.head(self.encoder(x))

    model, x = Tagger(), np.random.default_rng(0).normal(size=(2, 4, 5)).astype(np.float32)
    probes = {"model.x": x, "model.y": model(x).numpy()}
    model.save(tmp_path / "a.keras")
    report = cudnn_convert.convert(tmp_path / "a.keras", tmp_path / "b.keras")
    assert [(stack.cell, stack.bidirectional) for stack in report.stacks] == [("gru", True)]
    assert_runs(tmp_path / "b.keras", probes, custom_objects={"Tagger": Tagger})


def test_time_major_has_no_form_in_keras_3(tmp_path):
    path = copy_of("tfkeras2_crnn", tmp_path)
    with edited_config(path) as config:
        config["layers"][-2]["config"]["time_major"] = True
    with pytest.raises(Refused, match="time_major"):
        cudnn_convert.convert(path, tmp_path / "model.keras")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_the_same_input_gives_the_same_bytes(name, tmp_path, command):
    source = case("keras/nested_model").entry
    cudnn_convert.convert(source, tmp_path / name)
    command("convert", source, tmp_path / f"again_{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"again_{name}").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [('"softmax"', '"relu"', "activation"), ('["encoder", 0, 1', '["encoder", 0, 2', "wiring")],
)
def test_the_structure_check_notices_a_change(old, new, what, tmp_path):
    source, path = case("keras/seq2seq").entry, tmp_path / "model.h5"
    cudnn_convert.convert(source, path)
    with h5py.File(path, "a") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    with pytest.raises(CheckFailed, match=what):
        check_structure(cudnn_convert.load(source), cudnn_convert.load(path), Options())


def test_a_norm_constraint_does_not_follow_its_weights_into_the_other_layout(tmp_path):
    path, recorded = copy_of("cudnn_lstm_model", tmp_path), case("keras/cudnn_lstm_model")
    with edited_config(path) as config:
        unit_norm = {"class_name": "UnitNorm", "config": {"axis": 0}}
        config["layers"][1]["config"]["kernel_constraint"] = unit_norm
    report = cudnn_convert.convert(path, tmp_path / "model.keras")
    assert "kernel_constraint" in messages(report, "dropped")
    model = assert_runs(tmp_path / "model.keras", recorded.probes)
    assert not any(weight.constraint for weight in model.weights)


def test_a_custom_layer_that_still_creates_the_old_layout_fails_to_load(tmp_path):
    class Encoder(tf_keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.inner = tf_keras.layers.LSTM(3, name="inner")

        def call(self, x):
            return self.inner(x)

    model = tf_keras.Sequential([tf_keras.Input((4, 2)), Encoder(name="encoder")])
    model.save(tmp_path / "cpu.h5")
    facts = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    report = cudnn_convert.convert(
        tmp_path / "cpu.h5", tmp_path / "gpu.h5", layout="cudnn", facts=facts
    )
    assert "creates it as CuDNNLSTM(3)" in messages(report, "caution")
    with pytest.raises(ValueError, match="shape"):
        tf_keras.models.load_model(tmp_path / "gpu.h5", {"Encoder": Encoder})
    cudnn_convert.convert(tmp_path / "gpu.h5", tmp_path / "again.h5", strict=True)
    again = tf_keras.models.load_model(tmp_path / "again.h5", {"Encoder": Encoder})
    x = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
    assert_close(again(x), model(x))
