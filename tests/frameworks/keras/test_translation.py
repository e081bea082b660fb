"""Models that Keras 2 or Keras 3 builds and runs here, loaded by the other one."""

import json
import zipfile

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close
from tests.frameworks.keras.files import edited_config, messages, outputs, randomised

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = np.array([[1, 2, 3, 4, 5], [3, 1, 4, 0, 0], [0, 0, 2, 7, 1], [5, 0, 2, 0, 3]], "int32")
OLD, NEW = tf_keras.layers, keras.layers


def saved(library, build, folder, *, masked=False):
    """`build` continues an embedding. Returns the file, and what the library computes for IDS."""
    ids = library.Input((5,), dtype="int32")
    model = library.Model(ids, build(library.layers.Embedding(9, 3, mask_zero=masked)(ids)))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(0.3 if "variance" in weight.name else -0.7, 0.7, weight.shape))
    path = folder / ("source.keras" if library is keras else "source.h5")
    model.save(path)
    return path, outputs(model, [tf.constant(IDS)])


def assert_computes(path, expected, **options):
    model = (keras if path.suffix == ".keras" else tf_keras).models.load_model(path, **options)
    for found, y in zip(outputs(model, [tf.constant(IDS)]), expected, strict=True):
        assert_close(found, y, 5e-5)
    return model


def crosses(library, build, folder, *, masked=False, **options):
    source, expected = saved(library, build, folder, masked=masked)
    output = folder / ("model.h5" if library is keras else "model.keras")
    report = cudnn_convert.convert(source, output)
    return assert_computes(output, expected, **options), report


def gru(layers, **options):
    return layers.GRU(3, return_sequences=True, **options)


def test_tensorflow_functions_become_operations(tmp_path):
    def build(x):
        x = gru(OLD)(x)
        return [
            x * np.array([1, 2, 3], "float32"),
            tf.subtract(np.array([1, 2, 3], "float32"), x),
            tf.stack([x], 1),
            tf.matmul(x, x, transpose_a=True),
            tf.matmul(x, x, transpose_b=True),
            tf.math.l2_normalize(x * 1e-7, -1),
            tf.where(x > 0, tf.nn.gelu(x), tf.nn.leaky_relu(x)),
            tf.clip_by_value(tf.reverse(x, [1]), -0.1, 0.1),
            tf.cast(tf.reduce_any(x < 0, -1), tf.float32),
            *tf.split(x, [1, 3, -1], 1),
            *tf.unstack(tf.tile(x, [1, 2, 1]), axis=2),
            tf.cumsum(x, 1)[..., None, 0],
            tf.math.reduce_variance(x, [1, 2], keepdims=True),
        ]

    crosses(tf_keras, build, tmp_path)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (lambda x: tf.cumsum(x, 1, reverse=True), "cumsum with reverse"),
        (lambda x: tf.linalg.band_part(x, 1, 0), "band_part"),
        (lambda x: tf.reduce_mean(tf.cast(x, tf.int32), 1), "reduce_mean of int32"),
        (lambda x: OLD.LocallyConnected1D(2, 2)(x), "LocallyConnected1D"),
    ],
)
def test_what_keras_3_lacks_is_refused(last, cause, tmp_path):
    source, _ = saved(tf_keras, lambda x: last(gru(OLD)(x)), tmp_path)
    with pytest.raises(Refused, match=rf"{cause}.*write \.h5"):
        cudnn_convert.convert(source, tmp_path / "model.keras")


def test_an_unknown_argument_is_refused(tmp_path):
    source, _ = saved(tf_keras, gru(OLD), tmp_path)
    with edited_config(source) as config:
        config["layers"][-1]["config"]["peepholes"] = True
    with pytest.raises(Refused, match="peepholes=True"):
        cudnn_convert.convert(source, tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("last", "cause"),
    [(lambda: NEW.Dense(2, "hard_silu"), "hard_silu"), (NEW.RMSNormalization, "RMSNormalization")],
)
def test_what_keras_2_lacks_is_refused(last, cause, tmp_path):
    source, _ = saved(keras, lambda x: last()(gru(NEW)(x)), tmp_path)
    with pytest.raises(Refused, match=rf"{cause}.*write \.keras"):
        cudnn_convert.convert(source, tmp_path / "model.h5")


def test_renorm_loads_in_keras_3(tmp_path):
    crosses(tf_keras, lambda x: OLD.BatchNormalization(renorm=True)(gru(OLD)(x)), tmp_path)


def test_lora_is_merged_for_keras_2(tmp_path):
    _, report = crosses(keras, lambda x: NEW.Dense(2, lora_rank=2)(gru(NEW)(x)), tmp_path)
    assert "LoRA" in messages(report, "merged")


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_nested_model_that_is_called_with_a_dict(library, tmp_path):
    def build(x):
        layers = library.layers
        first, second = (library.Input((5, 3), name=name) for name in "za")
        inner = library.Model([first, second], layers.Subtract()([gru(layers)(first), second]))
        return inner({"z": x, "a": layers.Dense(3)(x)})

    crosses(library, build, tmp_path)
    # A further conversion of the output binds the inputs in the same way.
    source, expected = saved(library, build, tmp_path)
    output = tmp_path / ("again.h5" if library is keras else "again.keras")
    cudnn_convert.convert(source, output)
    cudnn_convert.convert(output, tmp_path / "again.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "again.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: IDS})
    assert_close(found, tf.nest.flatten(expected)[0], 5e-5)


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_mask_that_is_an_input_goes_as_far_as_it_did(library, tmp_path):
    x, mask = library.Input((5, 3)), library.Input((5,), dtype="bool")
    model = library.Model([x, mask], library.layers.LSTM(2)(gru(library.layers)(x, mask=mask)))
    source, output = (
        tmp_path / name for name in ("a.h5", "a.keras")[:: 1 - 2 * (library is keras)]
    )
    model.save(source)
    cudnn_convert.convert(source, output)
    inputs = [tf.random.stateless_normal((4, 5, 3), (0, 0)), tf.constant(IDS > 0)]
    other = tf_keras if library is keras else keras
    assert_close(other.models.load_model(output)(inputs).numpy(), model(inputs).numpy(), 5e-5)


def test_keras_2s_masks_reach_the_same_layers_in_keras_3(tmp_path):
    def build(x):
        y = gru(OLD)(x)
        return [
            OLD.LSTM(2)(gru(OLD)(x, mask=None)),
            OLD.GRU(2)(tf.nn.softmax(y)),
            OLD.LSTM(2)(OLD.Concatenate(axis=-2)([x, y])),
            OLD.LSTM(2)(OLD.Activation("hard_sigmoid")(OLD.Multiply()([x, y]))),
            tf_keras.Sequential([OLD.Dense(2), OLD.GRU(2)])(y),
        ]

    crosses(tf_keras, build, tmp_path, masked=True)


def test_a_mask_that_keras_3_ended_stays_ended_in_keras_2(tmp_path):
    crosses(keras, lambda x: NEW.LSTM(2)(gru(NEW)(x)), tmp_path, masked=True)


@pytest.mark.parametrize(
    ("build", "masked"),
    [
        (gru(OLD, recurrent_activation="hard_sigmoid"), False),
        (lambda x: OLD.GRU(2)(gru(OLD)(x)), True),
    ],
    ids=["hard_sigmoid", "masks"],
)
def test_keras_3_does_not_load_an_h5_that_it_would_compute_differently(build, masked, tmp_path):
    source, expected = saved(tf_keras, build, tmp_path, masked=masked)
    cudnn_convert.convert(source, tmp_path / "model.h5")
    assert_computes(tmp_path / "model.h5", expected)
    with pytest.raises(Exception, match="This file is for Keras 2"):
        keras.models.load_model(tmp_path / "model.h5")
    cudnn_convert.convert(tmp_path / "model.h5", tmp_path / "model.keras")
    assert_computes(tmp_path / "model.keras", expected)


def test_training_does_not_undo_the_scaling_for_hard_sigmoid(tmp_path):
    layer = OLD.LSTM(
        3,
        recurrent_activation="hard_sigmoid",
        kernel_constraint=tf_keras.constraints.MaxNorm(0.8),
        kernel_regularizer="l2",
    )
    model, report = crosses(tf_keras, layer, tmp_path)
    before = model(IDS).numpy()
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    model.train_on_batch(IDS, before)
    assert_close(model(IDS).numpy(), before)
    assert "kernel_constraint" in messages(report, "dropped")
    assert "1.44 times by L2" in messages(report, "changed")


def test_a_bidirectional_is_stated_as_keras_3_states_it(tmp_path):
    def config_of(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))["config"]["layers"][-1]["config"]

    model, _ = crosses(tf_keras, OLD.Bidirectional(gru(OLD)), tmp_path)
    model.save(tmp_path / "own.keras")
    ours, own = config_of(tmp_path / "model.keras"), config_of(tmp_path / "own.keras")
    for key in ("name", "go_backwards"):
        assert ours["backward_layer"]["config"][key] == own["backward_layer"]["config"][key]
    assert ours["dtype"].items() <= own["dtype"].items()


def test_a_users_activation_is_found_in_custom_objects(tmp_path):
    def halved(x):
        return x / 2

    crosses(tf_keras, gru(OLD, activation=halved), tmp_path, custom_objects={"halved": halved})


def test_the_operations_in_an_h5_of_keras_3(tmp_path):
    source, expected = saved(keras, lambda x: keras.ops.tanh(gru(NEW)(x)[:, -1]), tmp_path)
    keras.models.load_model(source).save(tmp_path / "source.h5")
    cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "model.keras")
    assert_computes(tmp_path / "model.keras", expected)


def test_silu_in_a_recurrent_layer(tmp_path):
    crosses(keras, gru(NEW, activation="silu"), tmp_path)


def test_an_operation_in_a_frozen_model(tmp_path):
    steps = tf_keras.Input((5, 3))
    crosses(tf_keras, tf_keras.Model(steps, gru(OLD)(steps)[:, -1], trainable=False), tmp_path)


def test_causal_attention_that_may_see_only_padding_is_refused(tmp_path):
    def build(x):
        return gru(OLD)(OLD.Attention()([1 - x, x], use_causal_mask=True))

    source, _ = saved(tf_keras, build, tmp_path, masked=True)
    with pytest.raises(Refused, match="where all is masked"):
        cudnn_convert.convert(source, tmp_path / "model.keras")


ALL_PADDING = np.array([[1, 2, 3, 4, 5], [0, 0, 0, 0, 0], [0, 0, 2, 7, 1]], "int32")


def test_rows_that_are_entirely_masked_keep_their_equal_weights(tmp_path):
    ids = tf_keras.Input((5,), dtype="int32")
    values = OLD.Embedding(9, 3, mask_zero=True)(ids)
    query, states = OLD.Embedding(9, 3)(ids), gru(OLD)(values)
    softmax = OLD.Softmax()(tf.reduce_sum(query, -1), mask=tf.not_equal(ids, 0))
    attended = OLD.AdditiveAttention()([query, values], return_attention_scores=True)
    other_mask = OLD.Masking(1.0)(query)
    results = [softmax, *attended, gru(OLD)(OLD.Attention()([other_mask, values]))]
    model = randomised(
        tf_keras.Model(ids, [*results, OLD.Attention(name="usual")([query, states])])
    )
    model.save(tmp_path / "source.h5")
    report = cudnn_convert.convert(tmp_path / "source.h5", tmp_path / "model.keras")
    found = outputs(keras.models.load_model(tmp_path / "model.keras"), [ALL_PADDING])
    for y, expected in zip(found, outputs(model, [ALL_PADDING]), strict=True):
        assert_close(y, expected)
    assert "usual" not in messages(report, "changed")


class Scaled(OLD.Layer):
    def call(self, x):
        return 2 * x


def test_a_custom_layers_mask_is_open_only_where_it_would_get_lost(tmp_path):
    output = tmp_path / "model.keras"
    source, _ = saved(tf_keras, lambda x: gru(OLD)(gru(OLD)(Scaled(name="own")(x))), tmp_path)
    with pytest.raises(Refused, match="own:makes_mask=false"):
        cudnn_convert.convert(source, output)
    with pytest.raises(Refused, match="the mask that own makes"):
        cudnn_convert.convert(source, output, facts={"makes_mask": True})
    cudnn_convert.convert(source, output, facts={"makes_mask": False})
    source, _ = saved(tf_keras, lambda x: OLD.Dense(2)(Scaled()(gru(OLD)(gru(OLD)(x)))), tmp_path)
    assert not cudnn_convert.convert(source, output, force=True).warnings


def test_a_frozen_cell_inside_a_bidirectional_is_found_by_its_name(tmp_path):
    def build(x):
        layer = OLD.Bidirectional(OLD.RNN([OLD.GRUCell(3), OLD.GRUCell(3)]))
        y = layer(x)
        layer.forward_layer.cell.cells[0].trainable = False
        return y

    crosses(tf_keras, build, tmp_path)


def test_bare_weights_do_not_show_the_direction_inside_a_bidirectional(tmp_path):
    import onnxruntime

    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    wrapped = gru(OLD, go_backwards=True)
    model = randomised(tf_keras.Sequential([OLD.Input((5, 3)), OLD.Bidirectional(wrapped)]))
    model.save_weights(source := tmp_path / "weights.h5")
    facts = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    output = tmp_path / "model.onnx"
    with pytest.raises(Refused, match="go_backwards"):
        cudnn_convert.convert(source, output, stacks_only=True, facts=facts)
    cudnn_convert.convert(source, output, stacks_only=True, facts=facts | {"go_backwards": True})
    session = onnxruntime.InferenceSession(output)
    y = session.run(None, {session.get_inputs()[0].name: x.swapaxes(0, 1)})[0]
    assert_close(y[::-1].swapaxes(0, 1), model(x))
