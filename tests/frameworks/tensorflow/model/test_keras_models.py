"""SavedModels and frozen graphs that Keras 2 and 3 make here."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close
from tests.frameworks.tensorflow.model.models import (
    IDS,
    X,
    assert_converts,
    export,
    freeze,
    randomised,
    run_onnx,
)

BOTH = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])


def saved(library, build, x, folder, gpu=False, batch=None, steps=None):
    given = library.Input((steps, *x.shape[2:]), batch, dtype=x.dtype.name)
    model = randomised(library.Model(given, build(library.layers, given)))
    if library is keras:
        export(model, folder / "saved", gpu)
    else:
        model.export(str(folder / "saved"))
    return model, folder / "saved"


def masked(layers, ids):
    x = layers.Embedding(8, 4, mask_zero=True)(ids)
    both = layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.2))(x)
    repeating, state = layers.GRU(3, return_sequences=True, return_state=True)(x)
    last = layers.SimpleRNN(2, go_backwards=True)(x)
    return [both, repeating, state, last]


def speech(layers, x):
    x = layers.Conv1D(6, 3, padding="causal", dilation_rate=2, activation="relu")(x)
    x = layers.BatchNormalization()(x)
    x = layers.MaxPooling1D(2, padding="same")(layers.Conv1D(4, 2, strides=2, padding="same")(x))
    x = layers.GRU(5, return_sequences=True, recurrent_dropout=0.2, reset_after=False)(x)
    return layers.TimeDistributed(layers.Dense(3, activation="softmax"))(layers.Dropout(0.5)(x))


def attention(layers, ids):
    x = layers.Embedding(8, 4, mask_zero=True)(ids)
    x = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True) + layers.Attention()([x, x])
    x = layers.LayerNormalization()(layers.AdditiveAttention()([x, x]))
    pooled = [layers.GlobalAveragePooling1D()(x), layers.GlobalMaxPooling1D()(x)]
    return layers.Dense(2, activation="gelu")(layers.Concatenate()(pooled))


def spatial(layers, x):
    x = layers.SeparableConv1D(4, 3, padding="same", depth_multiplier=2)(x)
    x = layers.Conv1DTranspose(4, 3, strides=2, padding="same")(layers.ZeroPadding1D((1, 2))(x))
    x = layers.Cropping1D((2, 0))(layers.UpSampling1D()(layers.AveragePooling1D(3, 2, "same")(x)))
    x = layers.Conv2D(4, 2, dilation_rate=2, padding="same")(layers.Reshape((-1, 2, 2))(x))
    x = layers.GroupNormalization(2)(
        layers.LeakyReLU()(layers.MaxPooling2D()(layers.UpSampling2D()(x)))
    )
    return layers.UnitNormalization()(layers.PReLU(shared_axes=[1, 2])(x))


@BOTH
@pytest.mark.parametrize(
    ("build", "x", "nodes"),
    [(masked, IDS, "LSTM GRU RNN"), (speech, X, "GRU"), (attention, IDS, ""), (spatial, X, "")],
    ids=["masked", "speech", "attention", "spatial"],
)
def test_a_saved_model_computes_what_tensorflow_does(library, build, x, nodes, tmp_path):
    # Keras 3 exports a TimeDistributed that fails unless the length is fixed.
    is_fixed = build is spatial or (build, library) == (speech, keras)
    _, source = saved(library, build, x, tmp_path, steps=8 if is_fixed else None)
    loaded = tf.saved_model.load(source)
    converted = assert_converts(source, [x], loaded.serve(x), nodes)
    if build is speech:
        kinds = [type(module) for module in converted.modules()]
        assert {torch.nn.Conv1d, torch.nn.BatchNorm1d, torch.nn.Linear} <= set(kinds)


@BOTH
def test_a_frozen_graph_with_loops_and_unrolled_steps(library, tmp_path):
    layers, x = library.layers, library.Input((8, 4))
    y = layers.Bidirectional(layers.LSTM(3, return_sequences=True, unroll=True))(x)
    y = layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)], return_sequences=True)(y)
    model = randomised(library.Model(x, layers.Dense(2)(layers.Flatten()(y))))
    source = freeze(model, tmp_path / "frozen.pb", tf.TensorSpec((None, 8, 4)))
    assert_converts(source, [X], model(X), "LSTM GRU LSTM")


def test_a_frozen_graph_with_a_mask_has_one_plain_output(tmp_path):
    layers, x = keras.layers, keras.Input((None, 4))
    y = layers.Bidirectional(layers.GRU(3, return_sequences=True))(layers.Masking()(x))
    model, padded = randomised(keras.Model(x, y)), X * (np.arange(8) % 3 > 0)[:, None]
    source = freeze(model, tmp_path / "frozen.pb", tf.TensorSpec((None, None, 4)))
    assert_converts(source, [padded], model(padded), "GRU")


@pytest.mark.parametrize(("library", "gpu"), [(keras, True), (keras, False), (tf_keras, False)])
def test_stateful_layers_stream(library, gpu, tmp_path):
    def build(layers, x):
        x = layers.LSTM(3, stateful=True, return_sequences=True)(x)
        return layers.GRU(2, "gelu", stateful=True)(x)  # that activation makes it a loop

    model, source = saved(library, build, X, tmp_path, gpu, batch=3)
    report = cudnn_convert.convert(source, tmp_path / "model.onnx")
    states = [np.zeros((1, 3, size), np.float32) for size in (3, 3, 2)]
    assert len(report.states) == 3
    for chunk in np.split(X, 2, 1):
        y, *states = run_onnx(tmp_path / "model.onnx", chunk, *states)
        assert_close(y, np.asarray(model(chunk)))


def test_a_gpu_export_skips_padding_wherever_it_is(tmp_path):
    def build(layers, ids):
        x = layers.Embedding(8, 4, mask_zero=True)(ids)
        return layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)

    model, source = saved(keras, build, IDS, tmp_path, gpu=True)
    assert_converts(source, [IDS], model(IDS), "LSTM")


def test_inputs_keep_the_order_of_the_model(tmp_path):
    x, h = keras.Input((None, 4), name="x"), keras.Input((3,), name="h")
    model = randomised(keras.Model([x, h], keras.layers.GRU(3)(x, initial_state=h)))
    inputs = [X, X[:, 0, :3]]
    assert_converts(export(model, tmp_path / "saved", gpu=True), inputs, model(inputs), "GRU")


def test_a_cell_of_the_users_own_stays_a_loop(tmp_path):
    class Leaky(keras.layers.SimpleRNNCell):
        def call(self, x, states):
            y = 0.3 * super().call(x, states)[0] + 0.7 * states[0]
            return y, [y]

    model, source = saved(keras, lambda layers, x: layers.RNN(Leaky(3), True)(x), X, tmp_path)
    assert_converts(source, [X], model(X), "Scan")


def test_dropout_that_stays_on_is_refused(tmp_path):
    def build(layers, x):
        return layers.Dropout(0.5)(x, training=True)

    _, source = saved(tf_keras, build, X, tmp_path)
    with pytest.raises(Refused, match="at random in inference") as refusal:
        cudnn_convert.convert(source, tmp_path / "model.onnx")
    name = str(refusal.value).partition("--constant ")[2].partition("=0")[0]
    assert_converts(source, [X], X, constants={name: 0})
