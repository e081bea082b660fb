"""The step of training after a rewrite, against the step that the source's Keras takes."""

import json

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import cudnn_convert
from tests.cases import assert_close, case
from tests.frameworks.keras.files import copy_of, messages, randomised
from tests.frameworks.tensorflow.graphs import in_tensorflow_1, needs_tensorflow_1

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=shape).astype("float32") for shape in ((4, 3, 2), (4, 2)))
LEGACY = tf_keras.optimizers.legacy


def trained(library, optimizer, loss="mse", metrics=("mae",), cell="GRU", **options):
    layers = library.layers
    stack = getattr(layers, cell)(3, unroll=True, name="stack", **options)
    frozen = layers.Dense(3, trainable=False)
    parts = [layers.Input((3, 2)), stack, frozen, layers.Dense(3), layers.Dense(2)]
    model = randomised(library.Sequential(parts))
    model.compile(optimizer, loss, metrics=list(metrics), run_eagerly=True)
    for scale in (3.0, -1.0):
        model.train_on_batch(X, scale * Y)
    return model


def loaded(path):
    model = (keras if path.suffix == ".keras" else tf_keras).models.load_model(path)
    model.run_eagerly = True
    return model


def step(model):
    before = model.get_weights()
    model.train_on_batch(X, Y)
    return [new - old for new, old in zip(model.get_weights(), before, strict=True)]


def assert_same_steps(found, expected):
    for change, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(change, reference, rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize(
    ("library", "optimizer"),
    [
        (tf_keras, lambda: LEGACY.Adam(0.01, amsgrad=True, decay=0.3)),
        (tf_keras, lambda: LEGACY.SGD(0.02, momentum=0.9, nesterov=True)),
        (tf_keras, lambda: LEGACY.Adamax(0.01)),
        (tf_keras, lambda: tf_keras.optimizers.AdamW(0.01, weight_decay=0.2)),
        (tf_keras, lambda: tf_keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True)),
        (keras, lambda: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 5))),
        (keras, lambda: keras.optimizers.Adadelta(1.0)),
    ],
)
def test_the_other_generation_takes_the_same_step(library, optimizer, tmp_path):
    model = trained(library, optimizer(), loss=library.losses.Huber(0.5))
    names = ("source.keras", "model.h5") if library is keras else ("source.h5", "model.keras")
    source, output = (tmp_path / name for name in names)
    model.save(source)
    assert "optimizer" not in messages(cudnn_convert.convert(source, output), "dropped")
    converted = loaded(output)
    assert_same_steps(step(converted), step(model))
    assert len(converted.test_on_batch(X, Y)) == 2
    keras.models.load_model(output)


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_slots_follow_their_weights_to_cudnn_and_back(cell, name, tmp_path):
    model = trained(tf_keras, LEGACY.Adam(0.01), cell=cell)
    model.save(tmp_path / "source.h5")
    cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "gpu.h5", layout="cudnn")
    # Keras's own conversion of the weights moves the slots of the two kernels alike.
    on_gpu, plain = tf_keras.models.load_model(tmp_path / "gpu.h5"), model.layers[0]
    convert = tf_keras.src.saving.legacy.hdf5_format.preprocess_weights_for_loading
    momenta = [on_gpu.optimizer.get_slot(w, "m").numpy() for w in on_gpu.layers[0].weights]
    expected = [model.optimizer.get_slot(w, "m").numpy() for w in plain.weights]
    expected[2] = expected[2] * (2 if cell == "LSTM" else 1)  # it adds the two biases
    for found, slot in zip(convert(plain, momenta), expected, strict=True):
        assert_close(found, slot, 1e-7)
    report = cudnn_convert.convert(tmp_path / "gpu.h5", tmp_path / name)
    assert ("half as far" in messages(report, "changed")) == (cell == "LSTM")
    assert_same_steps(step(loaded(tmp_path / name)), step(model))


def test_the_slots_of_scaled_gates_are_scaled(tmp_path):
    model = trained(tf_keras, LEGACY.Adam(0.01, epsilon=1e-12), recurrent_activation="hard_sigmoid")
    model.save(tmp_path / "source.h5")
    report = cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "model.keras")
    assert "Adam or RMSprop 0.833 times" in messages(report, "changed")
    assert_same_steps(step(loaded(tmp_path / "model.keras")), step(model))


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_the_state_of_keras_2_2_loads(name, tmp_path):
    source = case("keras/cudnn_gru_optimizer").entry
    assert not messages(cudnn_convert.convert(source, tmp_path / name), "dropped")
    optimizer = loaded(tmp_path / name).optimizer
    variables = optimizer.variables if name == "model.keras" else optimizer.weights
    with h5py.File(source) as file:
        group = file["optimizer_weights"]
        stored = [group[key][()] for key in group.attrs["weight_names"]]
    sums = [
        sorted(np.sum(np.square(v)) for v in each if np.size(v) > 1) for each in (stored, variables)
    ]
    np.testing.assert_allclose(sums[1], sums[0], rtol=1e-4)
    keras.models.load_model(tmp_path / name)


def with_rate(rate, folder):
    source = copy_of("cudnn_gru_optimizer", folder)
    with h5py.File(source, "a") as file:
        settings = json.loads(file.attrs["training_config"])
        settings["optimizer_config"]["config"]["lr"] = rate
        file.attrs["training_config"] = json.dumps(settings)
    return source


@pytest.mark.parametrize("name", ["cpu.h5", "cpu.keras"])
def test_the_learning_rate_of_keras_2_2_is_kept(name, tmp_path):
    report = cudnn_convert.convert(with_rate(0.25, tmp_path), tmp_path / name)
    assert not messages(report, "dropped")
    assert ("compile=False" in messages(report, "caution")) == (name == "cpu.h5")
    optimizer = loaded(tmp_path / name).optimizer
    assert float(optimizer.learning_rate) == 0.25
    assert int(optimizer.iterations) > 0
    keras.models.load_model(tmp_path / name, compile=False)


@needs_tensorflow_1
def test_keras_2_2_goes_on_with_its_own_rate(tmp_path):
    cudnn_convert.convert(with_rate(0.25, tmp_path), tmp_path / "cpu.h5")
    script = (
        "import sys, keras; optimizer = keras.models.load_model(sys.argv[1]).optimizer\n"
        "rate, steps = keras.backend.batch_get_value([optimizer.lr, optimizer.iterations])\n"
        "assert rate == 0.25 and steps > 0"
    )
    in_tensorflow_1(script, tmp_path / "cpu.h5")


def test_what_needs_custom_objects_is_dropped_by_name(tmp_path):
    def own(y_true, y_pred):
        return (y_true - y_pred) ** 2

    source, output = tmp_path / "source.h5", tmp_path / "model.keras"
    trained(tf_keras, LEGACY.Adam(), metrics=[own, "accuracy"]).save(source)
    assert "the metric own" in messages(cudnn_convert.convert(source, output), "dropped")
    assert set(loaded(output).test_on_batch(X, Y, return_dict=True)) == {"loss", "accuracy"}
    trained(tf_keras, LEGACY.Adam(), loss=own).save(source)
    assert "the loss own" in messages(cudnn_convert.convert(source, output, force=True), "dropped")
    assert not keras.models.load_model(output).compiled


def test_state_that_does_not_match_the_weights_is_dropped(tmp_path):
    model = trained(tf_keras, LEGACY.Adam())
    model.layers[1].trainable, model.layers[2].trainable = True, False  # both of the same shapes
    model.save(tmp_path / "source.h5")
    report = cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "model.keras")
    assert "optimizer state: its variables do not match" in messages(report, "dropped")
    assert int(loaded(tmp_path / "model.keras").optimizer.iterations) == 0


def test_each_output_keeps_its_loss_and_weight(tmp_path):
    layers, x = tf_keras.layers, tf_keras.Input((3, 2))
    states = layers.Bidirectional(layers.GRU(2, unroll=True))(x)
    heads = [layers.Dense(2, name=name)(layers.BatchNormalization()(states)) for name in "ba"]
    model = tf_keras.Model(x, heads)
    model.compile("adam", {"a": "mae", "b": "mse"}, ["mse"], {"a": 3.0}, run_eagerly=True)
    model.train_on_batch(X, [Y, -Y])
    model.save(tmp_path / "source.h5")
    cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "model.keras")
    converted = loaded(tmp_path / "model.keras")
    for each in (model, converted):
        each.train_on_batch(X, [2 * Y, Y])
    for found, expected in zip(converted.trainable_weights, model.trainable_weights, strict=True):
        assert_close(found.numpy(), expected.numpy(), 2e-6)
