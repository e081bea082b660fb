"""Which stacks, or which shapes of an undescribed buffer, a recording may belong to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint import Buffer
from cudnn_convert.errors import UsageError
from cudnn_convert.facts import Facts
from cudnn_convert.notes import listed
from cudnn_convert.rnn.compare import cells_of, rows_of
from cudnn_convert.rnn.infer import FIELDS, shapes_that_fit
from cudnn_convert.rnn.packed import packed_size, unpack
from cudnn_convert.rnn.stack import Shape, Stack
from cudnn_convert.verification.network import Cells

_LONGEST_CHAIN = 32


def chains(stacks: Sequence[Stack], input_size: int) -> Iterator[tuple[int, Cells]]:
    """Runs of neighbouring stacks that take this input, each with how many stacks it has.

    A file may hold as several stacks what was recorded as one: by layer, or by direction.
    """
    for start in range(len(stacks)):
        yield from _chains_from(stacks[start : start + _LONGEST_CHAIN], input_size)


def named_chains(stacks: Sequence[Stack], input_size: int) -> list[Cells]:
    """The ways to run all these stacks in this order."""
    found = [cells for count, cells in _chains_from(stacks, input_size) if count == len(stacks)]
    if not found:
        sizes = [
            f"{s.name} takes {s.shape.input_size}, gives {s.shape.output_size}" for s in stacks
        ]
        raise UsageError(f"--inputs has {input_size} features a step, but {listed(sizes)}")
    return found


def output_size(cells: Cells) -> int:
    return sum(cell.stack.shape.state_size for cell in cells[-1])


def buffer_shapes(buffer: Buffer, facts: Facts, inputs: int, outputs: int) -> list[Shape]:
    """The candidates with these widths. The output's width also gives a projection's size."""
    settings = (facts.find(buffer.name, key) for key in FIELDS)
    given = {setting.key: setting.value for setting in settings if setting}
    shapes = list(buffer.candidates)
    for both in (False, True):
        known = {"cell": "lstm", "input_size": inputs, "bidirectional": both}
        known |= {"proj_size": outputs // (1 + both)}
        if all(given.get(key, value) == value for key, value in known.items()):
            shapes += shapes_that_fit(buffer.tensor.size, given | known)
    fitting = (s for s in shapes if (s.input_size, s.output_size) == (inputs, outputs))
    return list(dict.fromkeys(fitting))


def shapes_like(buffer: Buffer, facts: Facts, stacks: Sequence[Stack]) -> list[Shape]:
    """The candidates that some stacks make up. tanh against ReLU stays open."""
    found: dict[Shape, None] = {}
    for width in dict.fromkeys(stack.shape.input_size for stack in stacks):
        for _, cells in chains(stacks, width):
            first = cells[0][0].stack.shape
            due = replace(first, num_layers=len(cells), bidirectional=len(cells[0]) == 2)
            if packed_size(due) == buffer.tensor.size:
                fitting = buffer_shapes(buffer, facts, width, due.output_size)
                plain = due.cell.startswith("rnn")
                like = (s for s in fitting if replace(s, cell=due.cell if plain else s.cell) == due)
                found |= dict.fromkeys(like)
    return list(found)


def buffer_stack(buffer: Buffer, shape: Shape, facts: Facts) -> Stack:
    backwards = facts.find(buffer.name, "go_backwards")
    return replace(
        unpack(buffer.name, buffer.tensor, shape),
        layout="cudnn",
        go_backwards=bool(backwards and backwards.value) and not shape.bidirectional,
        origins={key: "given" if facts.find(buffer.name, key) else "inferred" for key in FIELDS},
    )


def _chains_from(stacks: Sequence[Stack], width: int) -> Iterator[tuple[int, Cells]]:
    if not stacks or stacks[0].shape.input_size != width:
        return
    first, *others = stacks
    starts = [(1, rows_of(first))]
    halves = sorted(stacks[:2], key=lambda stack: stack.go_backwards)
    lone = first.shape.num_layers == first.shape.directions == 1
    if others and lone and others[0].shape == first.shape and halves[1].go_backwards:
        starts += [(2, [cells_of(halves)])] * (not halves[0].go_backwards)
    for count, cells in starts:
        yield count, cells
        for more, rest in _chains_from(stacks[count:], output_size(cells)):
            yield count + more, [*cells, *rest]
