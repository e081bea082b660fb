"""Which stacks, or which shapes of an undescribed buffer, a recording may belong to."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.checkpoint.buffers import USUAL_PACKING, unpack_with_facts
from cudnn_convert.checkpoint.checkpoint import Buffer
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checks.verify.network import Cells, stack_names
from cudnn_convert.core.arrays import FLOAT64
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.compare import StackCell, cells_of, rows_of
from cudnn_convert.rnn.infer import FIELDS, shapes_that_fit
from cudnn_convert.rnn.packed import unpack
from cudnn_convert.rnn.stack import BufferShape, Shape, Stack

_LONGEST_CHAIN = 32


def chains(stacks: Sequence[Stack], input_size: int) -> Iterator[Cells]:
    """Runs of neighbouring stacks that take this input.

    A file may hold as several stacks what was recorded as one: by layer, or by direction.
    """
    for start in range(len(stacks)):
        yield from _chains_from(stacks[start : start + _LONGEST_CHAIN], input_size)


def named_chains(stacks: Sequence[Stack], input_size: int) -> list[Cells]:
    """The ways to run all these stacks in this order."""
    every = _chains_from(stacks, input_size)
    found = [cells for cells in every if len(stack_names(cells)) == len(stacks)]
    if not found:
        raise UsageError(wrong_width(stacks, input_size))
    return found


def wrong_width(stacks: Sequence[Stack], input_size: int) -> str:
    sizes = [f"{s.name} takes {s.shape.input_size}, gives {s.shape.output_size}" for s in stacks]
    return f"--inputs has {input_size} features a step, but {listed(sizes) or 'there is no stack'}"


def output_size(cells: Cells) -> int:
    return sum(cell.stack.shape.state_size for cell in cells[-1])


def buffer_shapes(buffer: Buffer, facts: Facts, inputs: int, outputs: int) -> list[BufferShape]:
    """The candidates with these widths. The output's width also gives a projection's size."""
    settings = (facts.find(buffer.name, key) for key in FIELDS)
    given = {setting.key: setting.value for setting in settings if setting}
    if facts.assume_defaults:
        given = USUAL_PACKING | given
    shapes = list(buffer.candidates)
    for directions in (1, 2):
        known = {"cell": "lstm", "input_size": inputs, "bidirectional": directions == 2}
        known |= {"proj_size": outputs // directions}
        if all(given.get(key, value) == value for key, value in known.items()):
            shapes += shapes_that_fit(buffer.tensor.size, given | known)
    fitting = (s for s in shapes if (s.input_size, s.output_size) == (inputs, outputs))
    return list(dict.fromkeys(fitting))


def shapes_like(buffer: Buffer, facts: Facts, stacks: Sequence[Stack]) -> list[BufferShape]:
    """The candidates that some stacks make up. tanh against ReLU stays open.

    Where the sizes leave several, as a GRU with one bias does, those with the stacks' values win.
    """
    found: dict[BufferShape, bool] = {}
    for width in dict.fromkeys(stack.shape.input_size for stack in stacks):
        fitting = functools.cache(functools.partial(buffer_shapes, buffer, facts, width))
        for cells in chains(stacks, width):
            first = cells[0][0].stack.shape
            sizes = replace(first, num_layers=len(cells), bidirectional=len(cells[0]) == 2)
            for shape in fitting(sizes.output_size):
                if _sizes(shape) == _sizes(sizes):
                    same = _same_biases(unpack(buffer.name, buffer.tensor, shape), cells[0][0])
                    found[shape] = found.get(shape, False) or same
    return [shape for shape, same in found.items() if same] or list(found)


def buffer_stack(buffer: Buffer, shape: Shape, facts: Facts) -> Stack:
    backwards = facts.find(buffer.name, "go_backwards")
    return replace(
        unpack_with_facts(buffer.tensor, BufferShape.of(shape), facts.about(buffer.name)),
        layout="cudnn",
        go_backwards=bool(backwards and backwards.value) and not shape.bidirectional,
        origins={key: "given" if facts.find(buffer.name, key) else "inferred" for key in FIELDS},
    )


def _sizes(shape: Shape) -> tuple[int, ...]:
    """What a stack and a buffer can have in common, whatever the activation."""
    return shape.gate_rows, shape.hidden_size, shape.num_layers, shape.directions, shape.proj_size


def _same_biases(stack: Stack, other: StackCell) -> bool:
    """Whether the first cell has the other's recurrent bias of the candidate, roughly."""
    hidden = stack.shape.hidden_size
    ours, theirs = (
        weights.br.load()[-hidden:].astype(FLOAT64) if weights.br else np.zeros(hidden)
        for weights in (stack.layers[0][0], other.weights)
    )
    return bool(np.allclose(ours, theirs, rtol=0.01, atol=1e-6))


def _chains_from(stacks: Sequence[Stack], width: int) -> Iterator[Cells]:
    """Those that start with the first stack."""
    if not stacks or stacks[0].shape.input_size != width:
        return
    starts = [(rows_of(stacks[0]), stacks[1:])]
    if len(stacks) > 1 and _are_halves(stacks[0], stacks[1]):
        halves = sorted(stacks[:2], key=lambda stack: stack.go_backwards)
        starts.append(([cells_of(halves)], stacks[2:]))
    for cells, later in starts:
        yield cells
        for rest in _chains_from(later, output_size(cells)):
            yield [*cells, *rest]


def _are_halves(first: Stack, second: Stack) -> bool:
    """Whether two stacks can be the directions of one bidirectional layer."""
    is_same_cell = first.cell_count == 1 and first.shape == second.shape
    return is_same_cell and first.go_backwards != second.go_backwards
