"""Cells that were written by hand. Their arithmetic decides what they are, not their names."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells
from tf_keras.src.layers.rnn.legacy_cell_wrappers import DropoutWrapper

import cudnn_convert
from cudnn_convert.rnn.forward import run_stack
from tests.cases import assert_close
from tests.frameworks.tensorflow.model.models import (
    X,
    assert_converts,
    checkpoint,
    freeze,
    randomised,
    v1,
)


def product(value, name, columns=4, **options):
    shape = [value.shape[1], columns]
    return tf.matmul(value, v1.get_variable(name, shape), **options)


def per_gate_lstm(x, h, c):
    i, f, g, o = (
        product(x, f"W{n}") + product(h, f"U{n}") + v1.get_variable(n, [4]) for n in "ifgo"
    )
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return tf.sigmoid(o) * tf.tanh(c), c


def reordered_lstm(x, h, c):
    """TensorFlow's names, but the state comes first, and the gates are in another order."""
    total = product(tf.concat([h, x], 1), "kernel", 16) + v1.get_variable("bias", [16])
    o, f, i, g = tf.split(total, 4, 1)
    c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(g)
    return tf.sigmoid(o) * tf.tanh(c), c


def inverted_gru(x, h):
    z, r = (tf.sigmoid(product(x, f"W{n}") + product(h, f"U{n}", transpose_b=True)) for n in "zr")
    return ((1 - z) * h + z * tf.tanh(product(x, "W") + product(r * h, "U")),)


def five_gates(x, h, c):
    total = product(tf.concat([x, h], 1), "kernel", 20) + v1.get_variable("bias", [20])
    i, g, f, o, _ = tf.split(total, 5, 1)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return tf.sigmoid(o) * tf.tanh(c), c


def rectified_by_where(x, h):
    y = tf.tanh(product(x, "W") + product(h, "U"))
    return (tf.where(y > 0, y, tf.zeros_like(y)),)


def scaled_state(x, h):
    return (
        tf.tanh(product(x, "kernel") + product(h * v1.get_variable("s", [4]), "recurrent_kernel")),
    )


class Cell(legacy_cells.RNNCell):
    output_size = 4

    def __init__(self, step):
        super().__init__(name="basic_lstm_cell" if step is reordered_lstm else "mine")
        self.step = step

    @property
    def state_size(self):
        return (4, 4) if self.step in (per_gate_lstm, reordered_lstm, five_gates) else (4,)

    def call(self, x, states):
        states = self.step(x, *states)
        return states[0], states


def saved(step, is_unrolled, folder):
    return saved_run(lambda: Cell(step), is_unrolled, folder)


def saved_run(cell, is_unrolled, folder):
    def build():
        x = v1.placeholder(tf.float32, [None, 8, 4], "x")
        if not is_unrolled:
            return v1.nn.dynamic_rnn(cell(), x, dtype=tf.float32)[0]
        return tf.stack(v1.nn.static_rnn(cell(), tf.unstack(x, axis=1), dtype=tf.float32)[0], 1)

    return folder / "model.ckpt", checkpoint(build, folder / "model.ckpt", {"x": X})[0]


@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize(
    ("step", "node"), [(per_gate_lstm, "LSTM"), (reordered_lstm, "LSTM"), (inverted_gru, "GRU")]
)
def test_standard_equations_make_a_stack(step, node, is_unrolled, tmp_path):
    source, y = saved(step, is_unrolled, tmp_path)
    found = cudnn_convert.load(source)
    (stack,) = found.stacks
    assert not (found.tensors or found.refusals or found.other_computation)
    assert_close(run_stack(stack, X.swapaxes(0, 1)).swapaxes(0, 1), y)
    assert_converts(source, [X], y, node, output_nodes=["y0"])


@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize("step", [five_gates, rectified_by_where, scaled_state])
def test_other_equations_make_none(step, is_unrolled, tmp_path):
    source, y = saved(step, is_unrolled, tmp_path)
    assert all(stack.variant.opaque for stack in cudnn_convert.load(source).stacks)
    assert_converts(source, [X], y, "" if is_unrolled else "Scan", output_nodes=["y0"])


def starts_positive(x):
    return x[:, :1] > 0


HANDOVERS = {
    "kept by a mask": lambda x, y, h: tf.where(starts_positive(x), y, h),
    "kept by a conditional": lambda x, y, h: tf.cond(x[0, 0] > 0, lambda: y, lambda: h),
    "kept by its own sign": lambda x, y, h: tf.where(h > 0, h, y),
    "halves exchanged": lambda x, y, h: tf.concat(tf.split(y, 2, 1)[::-1], 1),
    "shifted": lambda x, y, h: tf.slice(tf.concat([y, x], 1), [0, 2], [-1, 4]),
    "reset before the step": lambda x, y, h: y,
}


@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize("name", HANDOVERS)
def test_a_state_that_is_not_simply_passed_on_is_no_bare_stack(name, is_unrolled, tmp_path):
    class Mine(legacy_cells.RNNCell):
        state_size = output_size = 4

        def call(self, x, h):
            if name == "reset before the step":
                h = tf.where(starts_positive(x), h, tf.zeros_like(h))
            y = tf.tanh(product(x, "W") + product(h, "U"))
            return y, HANDOVERS[name](x, y, h)

    source, y = saved_run(Mine, is_unrolled, tmp_path)
    assert_converts(source, [X], y, output_nodes=["y0"])
    with pytest.raises(cudnn_convert.Refused):
        cudnn_convert.convert(source, tmp_path / "bare.keras")


@pytest.mark.parametrize("limit", ["3", "8", "all", "all but one"])
def test_a_loop_that_stops_early_is_no_bare_stack(limit, tmp_path):
    def build():
        x = tf.transpose(v1.placeholder(tf.float32, [None, 8, 4], "x"), [1, 0, 2])
        length = tf.shape(x)[0]
        steps = {"3": 3, "8": 8, "all": length, "all but one": length - 1}[limit]
        cell, xs = legacy_cells.BasicRNNCell(4), tf.TensorArray(tf.float32, 8).unstack(x)

        def step(t, h, ys):
            h = cell(xs.read(t), h)[0]
            return t + 1, h, ys.write(t, h)

        start = 0, tf.zeros_like(x[0]), tf.TensorArray(tf.float32, steps)
        return tf.transpose(
            tf.while_loop(lambda t, *_: t < steps, step, start)[2].stack(), [1, 0, 2]
        )

    source = tmp_path / "model.ckpt"
    (y,) = checkpoint(build, source, {"x": X})
    if y.shape[1] < 8:
        with pytest.raises(cudnn_convert.Refused, match="lengths or mask"):
            cudnn_convert.convert(source, tmp_path / "bare.keras")
    else:
        cudnn_convert.convert(source, tmp_path / "bare.keras")
        assert_close(keras.saving.load_model(tmp_path / "bare.keras")(X), y)


@pytest.mark.parametrize("length", [3, 8])
def test_a_filled_length_is_a_mask_unless_it_is_the_whole_sequence(length, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 8, 4], "x")
        lengths = tf.fill(tf.shape(x)[:1], length)
        x = tf.reverse_sequence(x, lengths, 1)
        y, _ = v1.nn.dynamic_rnn(legacy_cells.BasicRNNCell(4), x, dtype=tf.float32)
        return tf.reverse_sequence(y, lengths, 1)

    (y,) = checkpoint(build, tmp_path / "model.ckpt", {"x": X})
    found = cudnn_convert.load(tmp_path / "model.ckpt")
    bare = run_stack(found.stacks[0], X.swapaxes(0, 1)).swapaxes(0, 1)
    assert np.allclose(bare, y, atol=1e-5) == (length == 8) == (not found.other_computation)


@pytest.mark.parametrize("kind", ["joined", "list", "one", "dropout"])
def test_stock_cells_pass_their_states_on_under_lengths(kind, tmp_path):
    def cell():
        if kind == "joined":
            return legacy_cells.LSTMCell(4, state_is_tuple=False)
        if kind == "dropout":
            keep = v1.placeholder_with_default(1.0, ())
            return DropoutWrapper(legacy_cells.LSTMCell(4), keep, keep, keep)
        layers = [legacy_cells.BasicRNNCell(4) for _ in range(3 if kind == "list" else 1)]
        return legacy_cells.MultiRNNCell(layers, state_is_tuple=False)

    def build():
        x = v1.placeholder(tf.float32, [None, 8, 4], "x")
        lengths = v1.placeholder(tf.int32, [None], "lengths")
        return v1.nn.dynamic_rnn(cell(), x, lengths, dtype=tf.float32)[0]

    (y,) = checkpoint(build, tmp_path / "model.ckpt", {"x": X, "lengths": [8, 8, 8]})
    (stack,) = cudnn_convert.load(tmp_path / "model.ckpt").stacks
    assert not stack.variant.opaque
    assert_close(run_stack(stack, X.swapaxes(0, 1)).swapaxes(0, 1), y)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_keras_cell_with_a_matrix_for_each_gate_runs_both_ways(is_frozen, tmp_path):
    layers = tf_keras.layers

    class Gru(layers.Layer):
        state_size = output_size = 4

        def build(self, _):
            for name in ("wz", "uz", "wr", "ur", "wn", "un"):
                setattr(self, name, self.add_weight(name, (4, 4)))

        def call(self, x, states):
            (h,) = states
            z, r = tf.sigmoid(x @ self.wz + h @ self.uz), tf.sigmoid(x @ self.wr + h @ self.ur)
            h += z * (tf.tanh(x @ self.wn + r * (h @ self.un)) - h)
            return h, [h]

    ahead, behind = (layers.RNN(Gru(), True, go_backwards=way) for way in (False, True))
    x = tf_keras.Input((None, 4))
    with tf_keras.utils.custom_object_scope({"Gru": Gru}):
        both = layers.Bidirectional(ahead, backward_layer=behind)
        model = randomised(tf_keras.Model(x, both(x)))
    source = tmp_path / ("frozen.pb" if is_frozen else "saved")
    if is_frozen:
        freeze(model, source, tf.TensorSpec((None, None, 4)))
    else:
        model.save(source)
    (stack,) = cudnn_convert.load(source).stacks
    assert_close(run_stack(stack, X.swapaxes(0, 1)).swapaxes(0, 1), np.asarray(model(X)))
    assert_converts(source, [X], model(X), "GRU")
