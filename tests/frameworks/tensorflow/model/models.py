"""Saves models with TensorFlow, and compares their conversions with what TensorFlow computed."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.pytorch.module.running import run_module, to_module

v1 = tf.compat.v1
X = np.random.default_rng(0).uniform(-1, 1, (3, 8, 4)).astype(np.float32)
IDS = np.array([[3, 1, 4, 1, 5, 0], [0, 0, 2, 6, 0, 5], [7, 0, 0, 0, 0, 0]], np.int32)


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {p.name: x for p, x in zip(session.get_inputs(), inputs, strict=True)})


def recurrent_nodes(path):
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    return " ".join(kind for kind in kinds if kind in ("LSTM", "GRU", "RNN", "Scan"))


def assert_converts(source, inputs, expected, nodes=None, **options):
    """To both targets. Gives the PyTorch model."""
    path = source.parent / "model.onnx"
    cudnn_convert.convert(source, path, force=True, **options)
    expected = tf.nest.flatten(expected)
    for found, y in zip(run_onnx(path, *inputs), expected, strict=True):
        assert found.dtype == np.asarray(y).dtype
        assert_close(found * 1, np.asarray(y) * 1)
    assert nodes is None or recurrent_nodes(path) == nodes, recurrent_nodes(path)
    _, model = to_module(source, source.parent, **options)
    for found, y in zip(run_module(model, *inputs), expected, strict=True):
        assert_close(found * 1, np.asarray(y) * 1)
    return model


def randomised(model):
    dice = np.random.default_rng(1)
    for weight in model.weights:
        low = 0.1 if "variance" in weight.name else -0.5
        weight.assign(dice.uniform(low, 0.5, weight.shape).astype(np.float32))
    return model


def export(model, path, gpu=False):
    """Keras 3's export, perhaps as on a machine with a GPU."""
    flags = {**tf.sysconfig.get_build_info(), "is_cuda_build": True}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=gpu),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=flags),
    ):
        model.export(path, verbose=False)
    return path


def freeze(function, path, *specs):
    """As TensorFlow 2 freezes: functions are inlined, and loops get TensorFlow 1's form."""
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    path.write_bytes(frozen.SerializeToString())
    return path


def checkpoint(build, path, feeds):
    """A TensorFlow 1 graph with random variables. Gives its outputs, named y0, y1 and so on."""
    was_functional = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            ys = [tf.identity(y, f"y{n}") for n, y in enumerate(tf.nest.flatten(build()))]
            dice = np.random.default_rng(1)
            for variable in v1.global_variables():
                low = 0.1 if "variance" in variable.name else -0.5
                value = dice.uniform(low, 0.5, variable.shape.as_list())
                session.run(variable.initializer, {variable.initializer.inputs[1]: value})
            v1.train.Saver().save(session, str(path), write_state=False)
            return session.run(ys, {f"{name}:0": x for name, x in feeds.items()})
    finally:
        if was_functional:
            v1.enable_control_flow_v2()
