"""The CPU functions against torch.nn, which has cuDNN's equations."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close
from tests.formats.tensorflow.graphs import buffer_of, frozen, session_of, v1
from tests.modules import CELLS, torch_module

STEPS, LENGTHS = 11, [11, 3, 7]


def expected(module, x, h, c, lengths):
    x, h, c = (torch.from_numpy(array).double() for array in (x, h, c))
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    with torch.no_grad():
        y, last = module.double()(packed, (h, c) if module.mode == "LSTM" else h)
    states = last if module.mode == "LSTM" else [last]
    return [tensor.numpy() for tensor in (pad_packed_sequence(y)[0], *states)]


def check(tmp_path, shape, dtype=np.float32, tolerance=1e-5, version=1, time_major=True):
    module = torch_module(shape, dtype=getattr(torch, np.dtype(dtype).name))
    source = frozen(tmp_path / "gpu.pb", module, dtype, version=version, time_major=time_major)
    report = cudnn_convert.convert(source, tmp_path / "cpu.pb", strict=True)
    assert report.gpu_only == ["encoder/op"]
    assert report.checked == ["parameters", "structure"]
    dice, cells = np.random.default_rng(0), shape.num_layers * shape.directions
    x = dice.standard_normal((STEPS, 3, shape.input_size)).astype(dtype)
    h, c = dice.standard_normal((2, cells, 3, shape.hidden_size)).astype(dtype)
    lengths = LENGTHS if version == 3 else [STEPS] * 3
    due = expected(module, x, h, c, lengths)
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan  # cuDNN never reads the padding
    if not time_major:
        x, due[0] = x.swapaxes(0, 1), due[0].swapaxes(0, 1)
        h, c, *due[1:] = (state.reshape(3, cells, -1) for state in (h, c, *due[1:]))
    feeds = {"x:0": x, "h:0": h, "c:0": c} | ({"lengths:0": lengths} if version == 3 else {})
    with session_of(tmp_path / "cpu.pb") as session:
        found = session.run(["y:0", "last_h:0", "last_c:0"][: len(due)], feeds)
        assert session.graph.get_tensor_by_name("y:0").shape[2] == shape.output_size
    for output, reference in zip(found, due, strict=True):
        assert output.dtype == dtype
        assert_close(output, reference, tolerance)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("version", "time_major"), [(1, True), (3, True), (3, False)])
def test_deep_bidirectional_stacks_with_states(tmp_path, cell, version, time_major):
    check(tmp_path, Shape(cell, 5, 7, 2, True), version=version, time_major=time_major)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-12)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_half_and_double(tmp_path, cell, dtype, tolerance):
    check(tmp_path, Shape(cell, 6, 6, 3), dtype, tolerance, version=2)


@pytest.mark.parametrize("steps", [0, 1, 2, 4, 9, 10])
def test_any_number_of_steps(tmp_path, steps):
    module = torch_module(Shape("gru", 2, 1, 1, True))
    cudnn_convert.convert(frozen(tmp_path / "gpu.pb", module), tmp_path / "cpu.pb")
    x = np.random.default_rng(0).standard_normal((steps, 1, 2)).astype(np.float32)
    state = np.zeros((2, 1, 1), np.float32)
    with session_of(tmp_path / "cpu.pb") as session:
        y = session.run("y:0", {"x:0": x, "h:0": state, "c:0": state})
    assert y.shape == (steps, 1, 2)
    if steps:
        assert_close(y, expected(module, x, state, state, [steps])[0])


@pytest.mark.parametrize(
    "options",
    [{"input_mode": "skip_input"}, {"input_mode": "auto_select"}, {"version": 3, "num_proj": 2}],
)
def test_a_buffer_of_unknown_layout_is_refused(tmp_path, options):
    source = frozen(tmp_path / "gpu.pb", torch_module(Shape("lstm", 7, 7)), **options)
    for name in ("cpu.pb", "cpu.safetensors"):
        with pytest.raises(Refused, match="layout is not known"):
            cudnn_convert.convert(source, tmp_path / name)


def test_a_tiled_state_gives_the_sizes(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, None, 5])
        h = tf.tile(tf.ones([2, 1, 7]), [1, tf.shape(x)[1], 1])
        params = buffer_of(torch_module(Shape("gru", 5, 7, 2)))
        tf.raw_ops.CudnnRNN(input=x, input_h=h, input_c=0.0, params=params, rnn_mode="gru")
    (tmp_path / "gpu.pb").write_bytes(graph.as_graph_def().SerializeToString())
    checkpoint = cudnn_convert.load(tmp_path / "gpu.pb")
    assert (checkpoint.stacks[0].shape, checkpoint.notes) == (Shape("gru", 5, 7, 2), [])


def test_an_op_inside_a_loop_and_a_gradient_inside_a_function(tmp_path):
    module = torch_module(Shape("gru", 4, 4))
    flat = np.concatenate([p.detach().numpy().ravel() for p in module.parameters()])
    model = tf.Module()
    model.params = tf.Variable(flat)

    def once(x):
        h = tf.zeros([1, 3, 4])
        return tf.raw_ops.CudnnRNN(
            input=x, input_h=h, input_c=0.0, params=model.params, rnn_mode="gru"
        )[0]

    def twice(x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, once(y)), (0, x))[1]

    signature = [tf.TensorSpec([6, 3, 4])]
    model.serve = tf.function(twice, input_signature=signature)
    model.train = tf.function(lambda x: tf.gradients(once(x), x)[0], input_signature=signature)
    tf.saved_model.save(model, tmp_path / "gpu")
    report = cudnn_convert.convert(tmp_path / "gpu", tmp_path / "cpu")
    assert any("gradient" in note.message for note in report.notes if note.kind == "dropped")
    loaded, x = tf.saved_model.load(tmp_path / "cpu"), torch.randn(6, 3, 4)
    assert_close(loaded.serve(x.numpy()), module(module(x)[0])[0].detach())
    with pytest.raises(tf.errors.InvalidArgumentError, match="no longer be trained"):
        loaded.train(x.numpy())
