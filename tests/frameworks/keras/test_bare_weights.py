"""What weights without a model leave open, and what settles it."""

import json
import shutil

import keras
import numpy as np
import pytest
import tf_keras
from keras import layers
from safetensors.numpy import load_file

import cudnn_convert
from cudnn_convert.errors import Refused, UnreadableSource, UsageError
from tests.cases import assert_close, assert_recorded_outputs, case
from tests.frameworks.keras.files import assert_runs, copy_of, messages, randomised

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(1).normal(size=(2, 6, 3)).astype(np.float32)
STANDARD = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def model_of(library, *parts):
    return randomised(library.Sequential([library.Input((6, 3)), *parts]))


def odd_gru(library, units=4, name="odd", **changes):
    settings = {"activation": "relu", "use_bias": False, "reset_after": False} | changes
    return model_of(
        library, library.layers.GRU(units, return_sequences=True, name=name, **settings)
    )


def saved(model, folder):
    path = folder / ("m.weights.h5" if isinstance(model, keras.Model) else "m.h5")
    model.save_weights(path)
    return path


def assert_stack_runs(source, model, **options):
    path = source.with_name("stacks.keras")
    report = cudnn_convert.convert(source, path, stacks_only=True, force=True, **options)
    assert_runs(path, {"model.x": X, "model.y": model(X).numpy()})
    return report


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_open_facts_are_refused_until_they_are_given_or_shown(library, tmp_path):
    model = odd_gru(library)
    source = saved(model, tmp_path)
    with pytest.raises(Refused) as refusal:
        assert_stack_runs(source, model)
    for key in ("activation", "recurrent_activation", "reset_after", "go_backwards"):
        assert f"--set odd:{key}=" in str(refusal.value)
    facts = STANDARD | {"activation": "relu", "reset_after": False, "go_backwards": False}
    assert_stack_runs(source, model, facts=facts)

    (tmp_path / "vocabulary.json").write_text('{"class_name": 7}')
    (tmp_path / "any_name.json").write_text(model.to_json())
    for options in ({}, {"architecture": tmp_path / "any_name.json"}):
        report = assert_stack_runs(source, model, strict=True, **options)
        assert "activation=relu" in messages(report, "inferred")
        assert "any_name.json" in messages(report, "inferred")


@pytest.mark.parametrize(
    "others",
    [
        [{"units": 5}],
        [{"name": "other"}],
        [{"use_bias": True}],
        [{}, {"activation": "tanh"}],
    ],
    ids=["size", "name", "weights", "disagreement"],
)
def test_another_models_json_is_no_evidence(others, tmp_path):
    source = saved(odd_gru(keras), tmp_path)
    for index, changes in enumerate(others):
        (tmp_path / f"{index}.json").write_text(odd_gru(keras, **changes).to_json())
    with pytest.raises(Refused, match="--set odd:activation="):
        cudnn_convert.convert(source, tmp_path / "out.npz")


def test_a_setting_overrules_a_json_that_was_only_found(tmp_path):
    model = odd_gru(keras)
    (tmp_path / "stale.json").write_text(odd_gru(keras, activation="tanh").to_json())
    assert_stack_runs(saved(model, tmp_path), model, facts={"activation": "relu"})


def test_a_named_architecture_must_have_the_sizes_of_the_weights(tmp_path):
    source = saved(model_of(keras, layers.GRU(4), layers.Dense(2)), tmp_path)
    (tmp_path / "a.json").write_text(model_of(keras, layers.GRU(4), layers.Dense(5)).to_json())
    with pytest.raises(UsageError, match="units=5"):
        cudnn_convert.convert(source, tmp_path / "out.keras", architecture=tmp_path / "a.json")


def test_the_json_of_cudnn_layers_is_no_evidence_for_plain_weights(tmp_path):
    recorded = case("keras/cudnn_lstm_weights")
    config = json.loads((recorded.folder / "architecture.json").read_text())
    for layer in config["config"]["layers"][:2]:
        layer["class_name"], layer["config"]["go_backwards"] = "LSTM", True
    (tmp_path / "plain.json").write_text(json.dumps(config))
    report = assert_recorded_outputs(recorded, copy_of("cudnn_lstm_weights", tmp_path), tmp_path)
    assert [stack.go_backwards for stack in report.stacks] == [None, None]


def test_cudnn_weights_leave_only_the_direction_open(tmp_path):
    source = copy_of("cudnn_lstm_weights", tmp_path)
    with pytest.raises(Refused, match="does not show 2 facts") as refusal:
        cudnn_convert.convert(source, tmp_path / "out.onnx", stacks_only=True)
    assert "--set first:go_backwards=false" in str(refusal.value)
    cudnn_convert.convert(source, tmp_path / "plain.h5", strict=True)
    assert_recorded_outputs(case("keras/cudnn_lstm_weights"), tmp_path / "plain.h5", tmp_path)


@pytest.mark.parametrize(
    ("name", "gates"),
    [("plain_hard_sigmoid_weights", "hard_sigmoid"), ("keras3_weights", "sigmoid")],
)
def test_the_default_is_that_of_the_version_that_wrote_the_weights(name, gates, tmp_path):
    checkpoint = cudnn_convert.load(copy_of(name, tmp_path), assume_defaults=True)
    assert checkpoint.stacks[0].variant.recurrent_activation == gates
    assert checkpoint.stacks[0].origins["recurrent_activation"] == "assumed"


def test_time_major_is_not_guessed(tmp_path):
    source = saved(model_of(tf_keras, tf_keras.layers.LSTM(4, time_major=True)), tmp_path)
    report = cudnn_convert.convert(source, tmp_path / "out.npz", facts=STANDARD)
    assert report.stacks[0].batch_first is None


def test_keras_2s_weights_tree_does_not_say_which_hard_sigmoid(tmp_path):
    gates = {"recurrent_activation": "hard_sigmoid"}
    model = model_of(tf_keras, tf_keras.layers.LSTM(4, return_sequences=True, **gates))
    model.save_weights(str(source := tmp_path / "m.weights.h5"))
    facts = STANDARD | gates | {"go_backwards": False}
    with pytest.raises(Refused, match="keras_version"):
        assert_stack_runs(source, model, facts=facts)
    assert_stack_runs(source, model, facts=facts | {"keras_version": "2.15"})


def test_a_rewrite_needs_no_fact_of_a_layer_that_it_leaves_alone(tmp_path):
    source = saved(odd_gru(tf_keras), tmp_path)
    report = cudnn_convert.convert(source, tmp_path / "wide.h5", dtype="float64", strict=True)
    assert "activation=..., recurrent_activation=..., reset_after=..." in report.stacks[0].usage
    with pytest.raises(Refused, match="--set odd:reset_after="):
        cudnn_convert.convert(source, tmp_path / "gpu.h5", layout="cudnn")


def test_the_printed_layer_has_keras_2s_hard_sigmoid_in_keras_3(tmp_path):
    recorded = case("keras/plain_hard_sigmoid_weights")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "out.h5")
    code = report.stacks[0].usage[:-1] + ", return_sequences=True)"
    x, y = (array.swapaxes(0, 1) for array in recorded.probe())
    layer = eval(code, vars(layers) | {"keras": keras})
    model = keras.Sequential([keras.Input(x.shape[1:]), layer, layers.Dense(2)])
    model.load_weights(tmp_path / "out.h5")
    assert_close(layer(x), y)


class LSTMWithGain(tf_keras.layers.LSTM):
    def build(self, shape):
        super().build(shape)
        self.gain = self.add_weight("gain", (self.units,))


class Gained(layers.LSTM):
    def build(self, shape):
        super().build(shape)
        self.gain = self.add_weight(shape=(self.units,))


class Holder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = Gained(4)

    def call(self, x):
        return self.encoder(x)


@pytest.mark.parametrize("make", [Holder, lambda: model_of(tf_keras, LSTMWithGain(4))])
def test_a_layer_with_a_weight_beside_its_cell_is_no_plain_layer(make, tmp_path):
    (model := make())(X)
    with pytest.raises(Refused, match="has recurrent weights"):
        cudnn_convert.convert(saved(model, tmp_path), tmp_path / "out.npz", facts=STANDARD)


@pytest.fixture
def sharded(tmp_path):
    both = layers.Bidirectional(layers.LSTM(4, return_sequences=True))
    model = model_of(keras, both)
    model.save_weights(tmp_path / "s.weights.json", max_shard_size=4e-7)
    return model


def test_sharded_weights_are_read_through_their_index(sharded, tmp_path):
    index = tmp_path / "s.weights.json"
    assert_stack_runs(
        index, sharded, facts=STANDARD | {"go_backwards": False}, source_format="keras-h5"
    )
    cudnn_convert.convert(index, tmp_path / "one.weights.h5", source_format="keras-h5")
    clone = keras.models.clone_model(sharded)
    clone.load_weights(tmp_path / "one.weights.h5")
    assert_close(clone(X), sharded(X))
    (tmp_path / "s_00001.weights.h5").unlink()
    with pytest.raises(UnreadableSource, match=r"s_00001\.weights\.h5 is missing"):
        cudnn_convert.load(index, source_format="keras-h5")


def test_one_shard_is_refused_with_or_without_its_index(sharded, tmp_path):
    shards = sorted(tmp_path.glob("s_*.h5"))
    assert len(shards) > 1
    (tmp_path / "alone").mkdir()
    for shard in (*shards, *(shutil.copy(each, tmp_path / "alone") for each in shards)):
        with pytest.raises(Refused, match="shard"):
            cudnn_convert.convert(shard, tmp_path / "out.npz", facts=STANDARD)


def test_an_int8_scale_is_not_taken_for_a_bias(tmp_path):
    model = model_of(keras, layers.Dense(2, use_bias=False))
    model.layers[0].quantize("int8")
    report = cudnn_convert.convert(saved(model, tmp_path), tmp_path / "out.safetensors")
    assert not report.modules
    assert not any("bias" in name for name in load_file(tmp_path / "out.safetensors"))
    assert messages(report, "unadapted")


def test_an_index_that_is_no_json_is_named_as_such(sharded, tmp_path):
    index = tmp_path / "s.weights.json"
    index.write_text("// edited\n" + index.read_text())
    with pytest.raises(UnreadableSource, match="not valid JSON"):
        cudnn_convert.load(index)
