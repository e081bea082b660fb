"""The shared pieces, judged by torch."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from cudnn_convert import Refused
from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checks.readback import check_parameters
from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.onnx.read import reader
from cudnn_convert.frameworks.onnx.write.model import write_model
from cudnn_convert.graph import functional as layers
from cudnn_convert.graph import shaping, windows
from cudnn_convert.graph.layers import Pool
from cudnn_convert.graph.nodes import INT64
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.stack import Shape, Variant
from tests.cases import assert_close
from tests.frameworks.onnx.running import run_onnx
from tests.modules import output_of, sequence, stack_of, torch_module


def builder_for(*stacks):
    return Builder(Checkpoint(None, stacks=list(stacks)), Options())


@pytest.fixture
def run(tmp_path):
    """Saves these outputs, reads the file back, and runs it."""

    def finish(builder, outputs, *inputs):
        for value in outputs:
            builder.output("y", value)
        written = write_model(builder, tmp_path / "model.onnx", builder.options)
        builder.notes += written.notes
        output = reader.read(tmp_path / "model.onnx", Facts())
        check_parameters(builder.source.stacks, written, output)
        return run_onnx(tmp_path / "model.onnx", *inputs)

    return finish


@pytest.mark.parametrize(
    "shape",
    [
        Shape("lstm", 3, 5, 2, True),
        Shape("lstm", 3, 5, 2, True, 2),
        Shape("rnn_relu", 3, 4, 2, True),
    ],
)
def test_states_and_lengths(shape, run):
    module, lengths, x = torch_module(shape), np.array([6, 2, 4]), sequence(3)
    sizes = [shape.state_size, shape.hidden_size][: 1 + (shape.cell == "lstm")]
    starts = [torch.randn(4, 3, size) for size in sizes]
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False)
    with torch.no_grad():
        y, finals = module(packed, tuple(starts) if starts[1:] else starts[0])
    due = [torch.nn.utils.rnn.pad_packed_sequence(y)[0], *itertools.chain(*finals)]
    due = due if starts[1:] else [due[0], *finals]

    builder = builder_for(stack := stack_of(module))
    ports = [builder.input("x", [None, "batch", 3]), builder.input("lengths", ["batch"], INT64)]
    given = [[builder.weight(Tensor.of(row.numpy())) for row in start] for start in starts]
    h, c = [*given, ()][:2]
    result = builder.stack(stack, ports[0], initial_h=h, initial_c=c, lengths=ports[1])
    found = run(builder, [result.y, *result.h, *result.c], x, lengths)
    for ours, theirs in zip(found, due, strict=True):
        assert_close(ours, theirs.numpy())


def test_a_reset_starts_the_sequence_again(run):
    module, x = torch_module(Shape("gru", 3, 4, 2, True)), sequence(3)
    reset = np.arange(6)[:, None].repeat(3, 1) == 2
    builder = builder_for(stack := stack_of(module))
    ports = builder.input("x", [6, 3, 3]), builder.input("reset", [6, 3], reset.dtype)
    (y,) = run(builder, [builder.stack(stack, ports[0], reset=ports[1]).y], x, reset)
    due = [output_of(module, x[:2]), np.zeros((1, 3, 8)), output_of(module, x[3:])]
    assert_close(y, np.concatenate(due))


def test_a_clipped_cell_with_peepholes(run):
    stack = stack_of(torch_module(Shape("lstm", 3, 4)))
    cell = replace(stack.layers[0][0], peepholes=Tensor.of(sequence(4)[0]))
    stack = replace(stack, layers=((cell,),), variant=Variant(cell_clip=0.2), go_backwards=True)
    builder = builder_for(stack)
    (y,) = run(builder, [builder.stack(stack, builder.input("x", [6, 3, 3])).y], sequence(3))
    assert_close(y, run_stack(stack, sequence(3)))


def test_a_stack_called_twice_and_one_that_no_output_needs(run):
    module = torch_module(Shape("gru", 4, 4, 2))
    used, idle = stack_of(module), stack_of(torch_module(Shape("lstm", 4, 2)), "idle")
    builder = builder_for(used, idle)
    x = builder.input("x", [None, None, 4])
    builder.stack(idle, x)
    (y,) = run(builder, [builder.stack(used, builder.stack(used, x).y).y], sequence(4))
    assert_close(y, output_of(module, output_of(module, sequence(4))))
    assert [(note.kind, note.where) for note in builder.notes] == [("dropped", "idle")]


@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize("length", [7, 8, 9])
def test_pooling(stated, length, run):
    builder, x = builder_for(), sequence(length)
    port = builder.input("x", [None, 3, length if stated else None])
    outputs, due = [], []
    for window, stride, pad, ceil in itertools.product([2, 3], [1, 2, 4], [0, 1], [False, True]):
        settings = {"strides": [stride], "pads": [pad], "ceil": ceil}
        arguments = torch.tensor(x), window, stride, pad
        outputs.append(windows.pool(port, Pool("max", [window], **settings)))
        due.append(functional.max_pool1d(*arguments, ceil_mode=ceil))
        for count in (False, True):
            layer = Pool("average", [window], count_pads=count, **settings)
            outputs.append(windows.pool(port, layer))
            due.append(functional.avg_pool1d(*arguments, ceil, count))
    for ours, theirs in zip(run(builder, outputs, x), due, strict=True):
        assert_close(ours, theirs.numpy())


def test_a_grouped_transposed_convolution(run):
    x, weight, bias = torch.randn(2, 4, 5), torch.randn(4, 3, 3), torch.randn(6)
    builder = builder_for()
    y = windows.transposed_convolution(
        builder.input("x", [None, 4, None]),
        Tensor.of(weight.numpy()),
        Tensor.of(bias.numpy()),
        strides=[3],
        pads=[1],
        groups=2,
        extra=[2],
    )
    due = functional.conv_transpose1d(x, weight, bias, 3, 1, 2, 2)
    assert_close(run(builder, [y], x)[0], due.numpy())


def test_all_failures_are_collected_but_not_their_consequences(tmp_path):
    builder = builder_for()
    x = builder.input("x", ["batch", 3])
    y = builder.layer("first", "Odd", None, x)
    y = builder.layer("second", "Reverse", shaping.reverse, y, 0)
    builder.layer("third", "Dense", layers.dense, x, Tensor.full((2, 4), 1, FLOAT32))
    builder.output("y", y)
    with pytest.raises(Refused, match=r"(?s)2 layers.*first \(Odd\).*third.*--stacks-only"):
        builder.check_complete()


def test_an_input_of_unknown_rank_asks_for_its_shape():
    with pytest.raises(Refused, match="--input-shape"):
        builder_for().input("x", None)
    given = Builder(Checkpoint(None), Options(input_shapes=[(None, 4)]))
    assert given.input("x", None).shape == (None, 4)
