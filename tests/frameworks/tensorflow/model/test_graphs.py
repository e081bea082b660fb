"""Graphs of TensorFlow 1's cells, loops and conditionals, and the choice of a graph's ends."""

import shlex

import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from tf_keras.src.layers.rnn import legacy_cell_wrappers as wrappers
from tf_keras.src.layers.rnn import legacy_cells as cells

import cudnn_convert
from cudnn_convert.errors import Refused, UsageError
from tests.cases import assert_close, case
from tests.frameworks.tensorflow import graphs
from tests.frameworks.tensorflow.model.models import (
    X,
    assert_converts,
    checkpoint,
    freeze,
    run_onnx,
    v1,
)

LENGTHS = np.array([5, 1, 7], np.int32)


def sequence(steps=None):
    return v1.placeholder(tf.float32, [None, steps, 4], "x")


def lengths():
    return v1.placeholder(tf.int32, [None], "lengths")


def check(build, folder, nodes, feeds=None, inputs=None, **options):
    feeds = {"x": X, **(feeds or {})}
    expected = checkpoint(build, folder / "model.ckpt", feeds)
    names = [f"y{number}" for number in range(len(expected))]
    given = [np.asarray(feeds[name]) for name in inputs or feeds]
    return assert_converts(
        folder / "model.ckpt", given, expected, nodes, output_nodes=names, **options
    )


@pytest.mark.parametrize(
    "name",
    [
        *("tensorflow/block_fused_adam", "tensorflow/cudnn_gru_shared", "tensorflow/tf012_bilstm"),
        *("tensorflow/frozen_cudnn_v3_lengths", "tensorflow/frozen_keras_cudnn"),
        *("tensorflow/lstm_projection", "tensorflow/sharded_partitioned"),
        *("tensorflow/stack_bidirectional", "tf2export/masked_classifier", "tf2export/states"),
    ],
)
def test_recorded_outputs(name, tmp_path):
    recorded = case(name)
    feeds = graphs.feeds_of(recorded)
    fetches = {recorded.about["output"]: "model.y", **recorded.about.get("fetches", {})}
    path = tmp_path / "model.onnx"
    cudnn_convert.convert(recorded.entry, path, input_nodes=[*feeds], output_nodes=[*fetches])
    types = (port.type.tensor_type.elem_type for port in onnx.load(path).graph.input)
    inputs = map(
        np.ndarray.astype, feeds.values(), map(onnx.helper.tensor_dtype_to_np_dtype, types)
    )
    for found, key in zip(run_onnx(path, *inputs), fetches.values(), strict=True):
        assert_close(found, recorded.probes[key])


def test_a_list_of_cells_with_lengths_and_states_is_one_module(tmp_path):
    def build():
        x, cell = sequence(), cells.MultiRNNCell([cells.LSTMCell(3), cells.LSTMCell(3)])
        start = tf.nest.map_structure(
            lambda zeros: zeros + x[:, 0, :3], cell.zero_state(3, tf.float32)
        )
        return v1.nn.dynamic_rnn(cell, x, lengths(), start)[::-1]

    model = check(build, tmp_path, "LSTM LSTM", {"lengths": LENGTHS})
    assert [(type(part), part.num_layers) for part in model.children()] == [(torch.nn.LSTM, 2)]


def test_a_residual_connection_does_not_need_a_loop(tmp_path):
    def build():
        both = [wrappers.ResidualWrapper(cells.GRUCell(4)) for _ in range(2)]
        return v1.nn.bidirectional_dynamic_rnn(*both, sequence(), lengths(), dtype=tf.float32)

    check(build, tmp_path, "GRU", {"lengths": LENGTHS})


def test_one_direction_may_have_lengths_of_its_own(tmp_path):
    def build():
        x, n = sequence(), lengths()
        with v1.variable_scope("bidirectional_rnn"):
            ahead = v1.nn.dynamic_rnn(cells.BasicRNNCell(3), x, n, dtype=tf.float32, scope="fw")
            behind = v1.nn.dynamic_rnn(
                cells.BasicRNNCell(3), x[:, ::-1], dtype=tf.float32, scope="bw"
            )
        return ahead[0], behind[0][:, ::-1]

    check(build, tmp_path, "RNN RNN", {"lengths": LENGTHS})


def test_a_joined_state_and_a_clipped_projection_stay_a_loop(tmp_path):
    def build():
        cell = cells.LSTMCell(3, num_proj=2, proj_clip=0.05, state_is_tuple=False)
        return v1.nn.dynamic_rnn(cell, sequence(), lengths(), dtype=tf.float32)

    check(build, tmp_path, "Scan", {"lengths": LENGTHS})


@pytest.mark.parametrize("has_lengths", [False, True])
def test_unrolled_steps(has_lengths, tmp_path):
    def build():
        steps, n = tf.unstack(sequence(8), axis=1), lengths() if has_lengths else None
        cell = cells.MultiRNNCell([cells.BasicLSTMCell(3), cells.BasicLSTMCell(3)])
        ys, states = v1.nn.static_rnn(cell, steps, sequence_length=n, dtype=tf.float32)
        return tf.stack(ys, 1), states

    check(build, tmp_path, "" if has_lengths else "LSTM LSTM", has_lengths and {"lengths": LENGTHS})


@pytest.mark.parametrize("is_fixed", [False, True])
def test_training_is_left_behind(is_fixed, tmp_path):
    def build():
        x, keep = sequence(), v1.placeholder(tf.float32, name="keep")
        is_training = v1.placeholder_with_default(False, [])
        x = tf.cond(is_training, lambda: x + tf.random.normal(tf.shape(x)), lambda: x * 2)
        cell = wrappers.DropoutWrapper(cells.GRUCell(3), keep, keep)
        return v1.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]

    options = {"constants": {"keep": 1}, "inputs": ["x"]} if is_fixed else {}
    check(build, tmp_path, "GRU", {"keep": np.float32(1)}, **options)


def test_a_block_lstm_gives_its_cell_state_at_every_step(tmp_path):
    def build():
        x, zeros = tf.transpose(sequence(), [1, 0, 2]), tf.zeros([3, 2])
        kernel, bias = (
            v1.get_variable(f"lstm_fused_cell/{name}", shape)
            for name, shape in (("kernel", [6, 8]), ("bias", [8]))
        )
        results = tf.raw_ops.BlockLSTM(
            cell_clip=-1,
            seq_len_max=tf.cast(tf.reduce_max(lengths()), tf.int64),
            x=x,
            cs_prev=zeros,
            h_prev=zeros,
            w=kernel,
            b=bias,
            **dict.fromkeys(("wci", "wcf", "wco"), tf.zeros(2)),
        )
        return results.h, results.cs

    check(build, tmp_path, "LSTM Scan", {"lengths": LENGTHS})


def test_an_input_node_may_be_a_copy_of_the_zero_state(tmp_path):
    def build():
        steps, state = tf.unstack(sequence(8), axis=1), tf.identity(tf.zeros([3, 2]), "state")
        return v1.nn.static_rnn(cells.GRUCell(2), steps, state)[1]

    options = {"input_nodes": ["x", "state"]}
    check(build, tmp_path, None, {"state": X[:, 0, :2]}, **options)


def test_a_cudnn_op_inside_a_loop(tmp_path):
    module = torch.nn.GRU(4, 3)

    def each(x):
        zeros = tf.zeros([1, 1, 3])
        params = tf.constant(graphs.buffer_of(module))
        return tf.raw_ops.CudnnRNN(
            input=x[:, None], input_h=zeros, input_c=0.0, params=params, rnn_mode="gru"
        )[0][:, 0]

    source = freeze(lambda x: tf.map_fn(each, x), tmp_path / "m.pb", tf.TensorSpec((None, None, 4)))
    expected = module(torch.from_numpy(X).transpose(0, 1))[0].transpose(0, 1)
    assert_converts(source, [X], expected.detach().numpy(), "Scan")


@pytest.mark.parametrize("steps", [None, 8])
@pytest.mark.parametrize("is_cell", [False, True])
@pytest.mark.parametrize("is_functional", [False, True])
def test_a_scan_in_reverse(is_functional, is_cell, steps, tmp_path):
    w, u = np.random.default_rng(2).uniform(-1, 1, (2, 4, 4)).astype(np.float32)

    def build(x=None):
        x = tf.transpose(sequence(steps) if x is None else x, [1, 0, 2])
        matrices = (w, u) if is_functional else [v1.get_variable(name, [4, 4]) for name in "wu"]

        def step(h, x):
            return tf.tanh(x @ matrices[0] + h @ matrices[1]) if is_cell else 0.9 * h + x

        return tf.transpose(tf.scan(step, x, tf.zeros_like(x[0]), reverse=True), [1, 0, 2])

    if not is_functional:
        check(build, tmp_path, "RNN" if is_cell else "Scan")
        return
    module = tf.Module()
    module.run = tf.function(build, [tf.TensorSpec((None, steps, 4))], autograph=False)
    tf.saved_model.save(module, tmp_path / "saved", module.run)
    assert_converts(tmp_path / "saved", [X], module.run(X))


def test_ops_around_recurrent_layers(tmp_path):
    def function(x, n):
        mask = tf.sequence_mask(n, tf.shape(x)[1])
        rows = tf.stack([tf.range(tf.shape(x)[0]), n - 1], 1)
        return [
            tf.gather_nd(x, rows),
            tf.gather(x, n - 1, batch_dims=1),
            tf.where(mask[..., None], x, -x),
            tf.reduce_all(mask, 1),
            tf.one_hot(n - 2, 6, axis=0),
            tf.reverse_sequence(x, n, 1),
            x[:, -2::-2, 1:-1],
            tf.argmax(x, 2, tf.int32),
            tf.pad(x, [[0, 0], [2, 1], [0, 1]], "REFLECT"),
            tf.pad(x, [[0, 0], [2, 1], [0, 0]], "SYMMETRIC"),
            tf.cumsum(x, 1, exclusive=True, reverse=True),
            tf.split(x, [1, -1], 1)[1],
            (n - 4) // 3,
            (n - 4) % 3,
            x // 0.3,
            tf.math.divide_no_nan(x, tf.round(x)),
            tf.math.top_k(x, 2).indices,
            tf.einsum("...ij,...kj->...ik", x, x),
            tf.tile(x[:, :1], [1, tf.shape(x)[1], 1]),
            tf.reshape(x, [-1, 2 * tf.shape(x)[1]]),
        ]

    specs = tf.TensorSpec((None, None, 4)), tf.TensorSpec([None], tf.int32)
    source = freeze(function, tmp_path / "m.pb", *specs)
    assert_converts(source, [X, LENGTHS], function(tf.constant(X), tf.constant(LENGTHS)))


def test_all_ops_without_an_exact_form_are_listed(tmp_path):
    def function(x):
        return tf.math.lgamma(tf.math.cumprod(x)) + tf.random.normal([4])

    source = freeze(function, tmp_path / "m.pb", tf.TensorSpec((None, 4)))
    with pytest.raises(Refused, match=r"(?s)3 layers.*Lgamma.*Cumprod.*it is random"):
        cudnn_convert.convert(source, tmp_path / "model.onnx")


def test_a_variable_that_changes_at_every_call_is_refused(tmp_path):
    model = tf.Module()
    model.total = tf.Variable(tf.zeros(4))

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def accumulate(x):
        y = x + model.total
        model.total.assign_add(x[0])
        return y

    plain = tf.function(lambda x: x + model.total + 1, input_signature=accumulate.input_signature)
    source = tmp_path / "saved"
    tf.saved_model.save(model, source, {"accumulate": accumulate, "plain": plain})
    with pytest.raises(Refused, match="--signature accumulate\n  --signature plain"):
        cudnn_convert.convert(source, tmp_path / "model.onnx")
    with pytest.raises(Refused, match="changes a variable"):
        cudnn_convert.convert(source, tmp_path / "model.onnx", signature="accumulate")
    assert_converts(source, [X[0]], X[0] + 1, signature="plain")


def test_a_training_graph_names_its_likely_ends(command, tmp_path):
    source, path = case("tensorflow/cudnn_lstm_training_folder").entry, tmp_path / "model.onnx"
    with pytest.raises(Refused, match="does not say which") as refusal:
        cudnn_convert.convert(source, path)
    flags = shlex.split(str(refusal.value).splitlines()[1])
    assert flags == ["--input-node", "input", "--output-node", "output"]
    assert "runtime" in command("convert", source, path, *flags, "--json").report["checked"]


@pytest.mark.parametrize(
    "options",
    [{"output_nodes": ["nothing"]}, {"signature": "serve"}, {"constants": {"input": 1}}],
)
def test_flags_that_do_not_fit_the_graph(options, tmp_path):
    with pytest.raises(UsageError):
        cudnn_convert.convert(
            case("tensorflow/frozen_cudnn_lstm").entry, tmp_path / "m.onnx", **options
        )
