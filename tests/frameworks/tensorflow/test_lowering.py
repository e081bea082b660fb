"""The CPU functions against torch.nn, which has cuDNN's equations."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, run_in_torch
from tests.frameworks.tensorflow.graphs import buffer_of, frozen, session_of, v1
from tests.modules import CELLS, output_of, sequence, torch_module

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
    h = h[..., : shape.state_size].copy()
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


@pytest.mark.parametrize("time_major", [True, False])
def test_a_projection(tmp_path, time_major):
    shape = Shape("lstm", 5, 7, 2, True, 3)
    check(tmp_path, shape, version=3, time_major=time_major)
    assert_both_outputs(tmp_path, tmp_path / "gpu.pb", torch_module(shape))


def assert_both_outputs(folder, source, module, facts=None):
    """The rewritten graph, and exports of it and of the source, compute this module."""
    x, cpu = sequence(module.input_size), folder / "cpu.pb"
    cudnn_convert.convert(source, cpu, facts=facts or {}, force=True, runtime=True)
    for path, told in ((source, facts), (cpu, None)):
        output = folder / f"{path.stem}.safetensors"
        report = cudnn_convert.convert(path, output, facts=told or {}, strict=True)
        assert_close(run_in_torch(load_file(output), report.stacks[0], x), output_of(module, x))
    with session_of(cpu) as session:
        sizes = {name: session.graph.get_tensor_by_name(name).shape for name in ("h:0", "c:0")}
        if sizes["h:0"][1] is None and not module.proj_size:
            states = {name: np.zeros((size[0], 3, size[2])) for name, size in sizes.items()}
            assert_close(session.run("y:0", {"x:0": x, **states}), output_of(module, x))


def skipping(shape):
    """A module that hands its input to every gate, and cuDNN's buffer without those matrices."""
    module = torch_module(shape)
    state = module.state_dict()
    skipped = [name for name in state if name.startswith("weight_ih_l0")]
    for name in skipped:
        state[name].copy_(torch.eye(7).repeat(len(state[name]) // 7, 1))
    kept = [
        n for kind in ("weight", "bias") for n in state if n.startswith(kind) and n not in skipped
    ]
    return module, np.concatenate([state[name].numpy().ravel() for name in kept])


@pytest.mark.parametrize("mode", ["skip_input", "auto_select"])
@pytest.mark.parametrize("shape", [Shape("lstm", 7, 7, 2, True), Shape("gru", 7, 7)], ids=str)
def test_a_skipped_input_matrix(tmp_path, shape, mode):
    module, buffer = skipping(shape)
    source = frozen(tmp_path / "gpu.pb", module, buffer=buffer, input_mode=mode)
    assert_both_outputs(tmp_path, source, module)


def test_auto_select_keeps_a_matrix_that_is_not_square(tmp_path):
    module = torch_module(Shape("rnn_relu", 5, 7))
    source = frozen(tmp_path / "gpu.pb", module, input_mode="auto_select")
    assert_both_outputs(tmp_path, source, module)


@pytest.mark.parametrize("adds_bias", [True, False])
def test_cudnn_5_kept_room_for_the_skipped_matrix(tmp_path, adds_bias):
    shape = Shape("gru", 7, 7, 2)
    source = frozen(tmp_path / "gpu.pb", torch_module(shape), input_mode="skip_input")
    with pytest.raises(Refused, match="skip_input_bias"):
        cudnn_convert.convert(source, tmp_path / "cpu.pb")
    module, _ = skipping(shape)
    module.state_dict()["bias_ih_l0"].mul_(adds_bias)
    assert_both_outputs(tmp_path, source, module, {"skip_input_bias": adds_bias})


@pytest.mark.parametrize("skips", [False, True])
def test_the_ops_that_cut_and_fill_such_a_buffer(tmp_path, skips):
    shape = Shape("lstm", 7, 7, 2, True, 0 if skips else 3)
    module, buffer = skipping(shape) if skips else (m := torch_module(shape), buffer_of(m))
    mode = "skip_input" if skips else "linear_input"
    common = {"num_layers": 2, "num_units": 7, "input_size": 7, "direction": "bidirectional"}
    common |= {"num_proj": shape.proj_size, "input_mode": mode}
    counts = {"num_params_weights": 32 if skips else 36, "num_params_biases": 32}
    with tf.Graph().as_default() as graph:
        params = v1.placeholder(tf.float32, name="params")
        weights, biases = tf.raw_ops.CudnnRNNParamsToCanonicalV2(params=params, **counts, **common)
        tf.identity(weights[-1], "last")
        tf.raw_ops.CudnnRNNCanonicalToParamsV2(weights=weights, biases=biases, name="p", **common)
        tf.raw_ops.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, name="size", **common)
    (tmp_path / "gpu.pb").write_bytes(graph.as_graph_def().SerializeToString())
    cudnn_convert.convert(tmp_path / "gpu.pb", tmp_path / "cpu.pb")
    with session_of(tmp_path / "cpu.pb") as session:
        last, packed, size = session.run(["last:0", "p:0", "size:0"], {"params:0": buffer})
    due = module.weight_hh_l1_reverse[-7:] if skips else module.weight_hr_l1_reverse
    assert_close(last, due.detach(), 0)
    assert_close(packed, buffer, 0)
    assert size == buffer.size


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
