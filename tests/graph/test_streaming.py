"""States and the time axis on graphs built by hand, judged by torch.nn on the whole sequence."""

import numpy as np
import pytest
import torch

from cudnn_convert import Refused
from cudnn_convert.checks.whole_model import check_whole_model
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks import REFERENCE
from cudnn_convert.frameworks.onnx.write.model import write_model
from cudnn_convert.graph import functional, loops, shaping, windows
from cudnn_convert.graph.layers import Pool
from cudnn_convert.graph.nodes import INT64
from cudnn_convert.graph.streaming import keep_states, stream
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close
from tests.frameworks.onnx.running import run_onnx
from tests.graph.test_builder import builder_for
from tests.modules import output_of, sequence, stack_of, torch_module

GRU = torch_module(Shape("gru", 4, 4))


def weight(*shape):
    return Tensor.of(np.random.default_rng(0).standard_normal(shape).astype(np.float32))


def started(module=GRU, time="time", batch="batch"):
    """A builder, its stack, and its time-major input."""
    builder = builder_for(stack := stack_of(module))
    return builder, stack, builder.input("x", [time, batch, module.input_size])


@pytest.fixture
def streamed(tmp_path):
    """Streams these outputs, checks the model, and gives its own outputs for each chunk."""

    def run(builder, outputs, *chunks):
        for y in outputs:
            builder.output("y", y)
        builder.time_flow, checked, path = stream(builder), [], tmp_path / "model.onnx"
        write_model(builder, path, builder.options)
        check_whole_model(builder, REFERENCE, path, checked)
        assert "streaming" in checked
        states = [np.zeros([n or 3 for n in state.input.shape]) for state in builder.states]
        found = []
        for chunk in chunks:
            results = run_onnx(path, *chunk, *states)
            found.append(results[: len(outputs)])
            states = results[len(outputs) :]
        return list(zip(*found, strict=True))

    return run


@pytest.mark.parametrize("shape", [Shape("lstm", 4, 5, 2), Shape("lstm", 4, 5, 2, False, 2)])
def test_a_learned_initial_state_and_lengths(shape, streamed):
    module, lengths, x = torch_module(shape), np.array([6, 1, 4]), sequence(4)
    starts = [torch.randn(2, 1, size) for size in (shape.state_size, shape.hidden_size)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False)
    with torch.no_grad():
        y, (_, last_c) = module(packed, tuple(start.expand(-1, 3, -1) for start in starts))

    builder, stack, port = started(module)
    h, c = ([builder.weight(Tensor.of(row.numpy())) for row in start] for start in starts)
    given = builder.input("lengths", ["batch"], INT64)
    result = builder.stack(stack, port, initial_h=h, initial_c=c, lengths=given)
    live = functional.positions(port, 0, 2).op("Less", given)
    masked = (result.y + 1) * shaping.unsqueeze(live.cast(builder.dtype), 2)
    ys, cs = streamed(builder, [masked, result.c[1]], (x[:2], [2, 1, 2]), (x[2:], [4, 0, 2]))
    expected = torch.nn.utils.rnn.pad_packed_sequence(y, padding_value=-1)[0] + 1
    assert_close(np.concatenate(ys), expected.numpy())
    assert_close(cs[-1], last_c[1].numpy())


@pytest.mark.parametrize(("time", "batch"), [("time", "batch"), ("time", 3), (3, "batch"), (3, 3)])
@pytest.mark.parametrize("batch_first", [False, True])
def test_steps_that_are_merged_with_the_batch(time, batch, batch_first, streamed):
    builder, stack, port = started(time=time, batch=batch)
    port = shaping.swap(port, 0, 1) if batch_first else port
    y = builder.stack(stack, functional.per_step(port, lambda x: x * 2), batch_first=batch_first).y
    x = sequence(4)
    (ys,) = streamed(builder, [functional.softmax(shaping.regroup(y, 0, 2))], [x[:2]], [x[2:]])
    ys = [y.reshape(3, -1, 4).swapaxes(0, 1) if batch_first else y.reshape(-1, 3, 4) for y in ys]
    assert_close(np.concatenate(ys), torch.tensor(output_of(GRU, x * 2)).softmax(-1).numpy())


@pytest.mark.parametrize("batch", ["batch", 3])
def test_a_fixed_length_is_freed_where_sizes_and_indices_hold_it(batch, streamed):
    builder, stack, port = started(time=5, batch=batch)
    y = shaping.reshape(shaping.cut(builder.stack(stack, port).y, 0, 0, 5), [5, -1, 4])
    x = sequence(4)
    outputs = [y, shaping.select(y, 0, 4), shaping.cut(y, 0, 4, 5)]
    ys, picked, cut = streamed(builder, outputs, [x[:2]], [x[2:]])
    assert_close(np.concatenate([*ys, [picked[-1]], cut[-1]]), output_of(GRU, x)[[*range(6), 5, 5]])


def test_a_loop_of_any_kind(streamed):
    builder, _, port = started()
    ones = shaping.expand(port.like(1), shaping.sizes(port)[1:])
    _, ys = loops.scan(lambda before, now: ([total := before[0] + now[0]], [total]), [ones], [port])
    x = sequence(4)
    (found,) = streamed(builder, ys, [x[:1]], [x[1:]])
    assert_close(np.concatenate(found), 1 + x.cumsum(0))


def test_a_second_sequence_that_joins_after_the_recurrent_layer(streamed):
    builder, stack, port = started()
    y = builder.stack(stack, port).y * builder.input("gain", [None, "batch", 1])
    x, gain = sequence(4), sequence(1)
    (ys,) = streamed(builder, [y], (x[:2], gain[:2]), (x[2:], gain[2:]))
    assert_close(np.concatenate(ys), output_of(GRU, x) * gain)


def test_the_last_step_by_its_computed_index(streamed):
    builder, stack, port = started()
    last = shaping.select(port.op("Shape"), 0, 0).cast(np.dtype("int32")) - 1
    x = sequence(4)
    (ys,) = streamed(builder, [builder.stack(stack, port).y.op("Gather", last)], [x[:2]], [x[2:]])
    assert_close(ys[-1], output_of(GRU, x)[-1])


def channels_first(y):
    return shaping.transpose(y, [1, 2, 0])


def attention(y):
    rows = shaping.swap(y, 0, 1)
    return rows.op("MatMul", shaping.swap(rows, 1, 2))


ACROSS_TIME = {
    "convolves": lambda y: windows.convolution(channels_first(y), weight(2, 4, 2), pads=[(1, 0)]),
    "pools over": lambda y: windows.pool(channels_first(y), Pool("max", [2])),
    "reduces": lambda y: functional.reduce(y, "Mean", [0]),
    "Softmax": lambda y: functional.softmax(y, 0),
    "CumSum": lambda y: y.op("CumSum", 0),
    "reverses": lambda y: shaping.reverse(y, 0),
    "cuts": lambda y: shaping.cut(y, 0, 1),
    "pads": lambda y: shaping.pad(y, [(1, 0), (0, 0), (0, 0)]),
    "joins": lambda y: shaping.concat([y, y], 0),
    "picks": lambda y: shaping.select(y, 0, 0),
    "last step at earlier": lambda y: y * shaping.select(y, 0, -1),
    "attention": attention,
    "reshapes": lambda y: shaping.reshape(shaping.swap(y, 0, 1), [-1, 8]),
    "position": lambda y: y + functional.positions(y, 0).cast(y.dtype),
    "number of steps": lambda y: y / y.op("Shape", end=1).cast(y.dtype),
}


@pytest.mark.parametrize("time", ["time", 6])
@pytest.mark.parametrize("cause", ACROSS_TIME)
def test_what_looks_across_time_is_named(cause, time):
    builder, stack, port = started(time=time)
    y = builder.stack(stack, port).y
    with builder.scope("culprit"):
        y = ACROSS_TIME[cause](y)
    builder.output("y", y)
    with pytest.raises(Refused, match=f"culprit looks across time: .*{cause}"):
        stream(builder)


def test_a_decoder_that_starts_from_an_encoder():
    builder, stack, port = started()
    h = builder.stack(stack, port).h
    builder.output("y", builder.stack(stack, builder.input("z", [None, None, 4]), initial_h=h).y)
    with pytest.raises(Refused, match="initial state"):
        stream(builder)


def test_a_stateful_layer_that_is_called_twice():
    builder, stack, x = started()
    for _ in range(2):
        x = builder.stack(stack, x, stateful=True).y
    builder.output("y", x)
    with pytest.raises(Refused, match="more than once"):
        keep_states(builder)
