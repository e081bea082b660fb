"""Models that Keras 3 exports here, on its CPU path and as it would on a GPU machine."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import cudnn_convert
from cudnn_convert.rnn.forward import run_stack
from tests.cases import assert_close

layers = keras.layers
X = np.random.default_rng(0).uniform(-1, 1, (3, 6, 5)).astype(np.float32)


def exported(build, path, gpu=False):
    """Returns Keras's own output for X."""
    x = keras.Input((None, 5))
    model = keras.Model(x, build(x))
    dice = np.random.default_rng(1)
    model.set_weights([dice.uniform(-0.5, 0.5, w.shape) for w in model.get_weights()])
    flags = {**tf.sysconfig.get_build_info(), "is_cuda_build": True}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=gpu),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=flags),
    ):
        model.export(path, verbose=False)
    return np.asarray(model(X))


def through(stacks):
    y = X.swapaxes(0, 1)
    for stack in stacks:
        y = run_stack(stack, y)
    return y.swapaxes(0, 1)


def test_a_layer_called_twice_is_one_stack(tmp_path):
    layer = layers.LSTM(5, return_sequences=True)
    due = exported(lambda x: layer(layer(x)), tmp_path / "gpu", gpu=True)
    (stack,) = cudnn_convert.load(tmp_path / "gpu").stacks
    assert_close(through([stack, stack]), due)


def test_every_cell_of_a_backward_loop_runs_backwards(tmp_path):
    layer = layers.RNN([layers.LSTMCell(7), layers.GRUCell(4)], True, go_backwards=True)
    due = exported(layer, tmp_path / "model")
    assert_close(through(cudnn_convert.load(tmp_path / "model").stacks), due[:, ::-1])


def test_a_frozen_bidirectional_layer_is_one_stack(tmp_path):
    layer = layers.Bidirectional(layers.GRU(7, return_sequences=True), name="both")
    due = exported(layer, tmp_path / "model")
    loaded = tf.saved_model.load(tmp_path / "model")
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
    (tmp_path / "frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    (stack,) = cudnn_convert.load(tmp_path / "frozen.pb").stacks
    assert stack.name.partition("/")[2] == "both"
    assert_close(through([stack]), due)


def test_mixed_precision_is_rewritten(tmp_path):
    layer = layers.LSTM(7, return_sequences=True, dtype="mixed_float16")
    due = exported(layer, tmp_path / "gpu", gpu=True)
    assert cudnn_convert.convert(tmp_path / "gpu", tmp_path / "cpu", runtime=True).gpu_only
    loaded = tf.saved_model.load(tmp_path / "cpu")
    assert_close(loaded.serve(X), due, 3e-3)
