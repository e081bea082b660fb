"""Hand-written cells, against what their frameworks computed. See the record_* scripts."""

import json

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.rnn.forward import run_stack
from tests.cases import DATA, assert_close
from tests.frameworks.onnx.running import run_onnx

FOLDER = DATA / "cells"
CELLS = {
    "cntk_joint_gates_gru.cntk": "gru",
    "cntk_one_peephole_lstm.cntk": "lstm",
    "mxnet_example_gru-0000.params": "gru",
    "mxnet_fused_lstm-0000.params": "lstm",
    "mxnet_per_gate_lstm-0000.params": "lstm",
    "mxnet_plain-0000.params": "rnn_relu",
    "torch7_hard_gru.t7": "gru",
}


def recorded(name):
    path = FOLDER / f"{name.partition('.')[0].removesuffix('-0000')}.npz"
    found = np.load(path) if path.exists() else json.loads(path.with_suffix(".json").read_text())
    return np.array(found["x"]), np.array(found["y"])


@pytest.mark.parametrize("name", CELLS)
def test_the_stack_computes_what_the_framework_did(name):
    checkpoint = cudnn_convert.load(FOLDER / name)
    (stack,) = checkpoint.stacks
    x, y = recorded(name)
    assert (stack.cell, checkpoint.refusals) == (CELLS[name], [])
    assert_close(run_stack(stack, x), y)


@pytest.mark.parametrize("name", [*CELLS, "mxnet_two_inputs-0000.params"])
def test_the_whole_model_does_too(name, tmp_path):
    cudnn_convert.convert(FOLDER / name, tmp_path / "model.onnx")
    x, y = recorded(name)
    axes = (1, 0, 2) if name.startswith("cntk") else (0, 1, 2)
    assert_close(run_onnx(tmp_path / "model.onnx", x.transpose(axes))[0], y.transpose(axes))


def test_a_layer_with_two_inputs_is_no_plain_cell():
    assert not cudnn_convert.load(FOLDER / "mxnet_two_inputs-0000.params").stacks


@pytest.mark.parametrize("z_keeps_the_state", [True, False])
def test_a_keras_cell_in_another_spelling(z_keeps_the_state, tmp_path):
    import keras

    class Cell(keras.layers.GRUCell):
        def call(self, inputs, states, training=False):
            (h,), ops = states, keras.ops
            xz, xr, xn = ops.split(inputs @ self.kernel + self.bias[0], 3, 1)
            hz, hr, hn = ops.split(h @ self.recurrent_kernel + self.bias[1], 3, 1)
            z, n = ops.sigmoid(xz + hz), ops.tanh(xn + ops.sigmoid(xr + hr) * hn)
            h = n + z * (h - n) if z_keeps_the_state else h + z * (n - h)
            return h, [h]

    dice = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((None, 5)), keras.layers.RNN(Cell(3), True)])
    model.set_weights([dice.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
    model.export(tmp_path / "model", verbose=False)
    (stack,) = cudnn_convert.load(tmp_path / "model", assume_defaults=True).stacks
    x = dice.uniform(-1, 1, (2, 4, 5)).astype(np.float32)
    assert not stack.variant.opaque
    assert_close(run_stack(stack, x.swapaxes(0, 1)).swapaxes(0, 1), model(x))
