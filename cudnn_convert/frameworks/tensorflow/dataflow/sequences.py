"""Follows a sequence back to where it comes from, through the ops that only move its values.

Those are the arrays of loops, cuts into steps, transposes, reversals and joins of features. Any
other op ends the search, so nothing that changes a value is taken for wiring.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import WITHIN_STEP
from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    is_full_length,
    scalar,
    slice_index,
    small_constant,
)
from cudnn_convert.frameworks.tensorflow.dataflow.loop_bounds import takes_every_step
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    CONCATS,
    SUMS,
    Edge,
    Op,
    concat_inputs,
    origin,
)
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.dataflow.sources import (
    before_padding,
    fed_back,
    is_loop_state,
    sources,
)
from cudnn_convert.frameworks.tensorflow.dataflow.weights import GraphWeights

_PER_STEP = WITHIN_STEP | {"MatMul", "Squeeze"}
_READS = {"TensorArrayRead": 2, "TensorListGetItem": 0}
_FILLS = {"TensorArrayScatter": 2, "TensorListFromTensor": 0}
_GATHERS = {"TensorArrayGather": 2, "TensorListStack": 0}
"""The ops of a loop's arrays without their versions, and the input to follow."""
_WRITES = ("TensorArrayWrite", "TensorListSetItem")
_MOST_VIEWS = 2000


class SequenceView(NamedTuple):
    """A sequence as the graph holds it at one place."""

    values: tuple[Edge, ...]
    """A whole sequence, a loop's current step, or each step of an unrolled sequence."""
    time_axis: int | None
    """None unless it is a whole sequence."""
    reversed: bool = False
    """Against the place where the search began."""
    masked: bool = False
    """Whether lengths or a mask lie between there and here."""

    @property
    def op(self) -> Op:
        return self.values[0].op


class SequenceFlow:
    def __init__(self, runs: Iterable[Run], weights: GraphWeights) -> None:
        self._weights = weights
        self._runs = {(run.outputs, run.time_axis): run for run in runs}

    def run_at(self, view: SequenceView) -> Run | None:
        """The run whose output this is."""
        return self._runs.get((view.values, view.time_axis))

    def inputs_of(self, run: Run) -> list[SequenceView]:
        return self.parts(SequenceView(run.inputs, run.time_axis))

    def is_output_of(
        self, views: Sequence[SequenceView], row: Sequence[Run], backwards: bool
    ) -> bool:
        """Whether these are the runs' outputs side by side, in the order of time or against it."""
        found = [(self.run_at(view), view.reversed) for view in views]
        return found == [(run, run.backwards != backwards) for run in row]

    def parts(self, start: SequenceView, through_arithmetic: bool = False) -> list[SequenceView]:
        """Where the search ends, for each block of the sequence's features in order."""
        found: list[SequenceView] = []
        pending = [start]
        seen: set[SequenceView] = set()
        for _ in range(_MOST_VIEWS):
            if not pending:
                return found
            view = _normalised(pending.pop())
            if through_arithmetic and view in seen:
                continue
            seen.add(view)
            earlier = [] if self.run_at(view) else self._before(view)
            if through_arithmetic and not earlier and not self.run_at(view):
                earlier = self._operands(view)
            pending += reversed(earlier)
            if not earlier:
                found.append(view)
        return [start]

    def orient(self) -> dict[Run, set[Run]]:
        """Sets each run's direction. Returns the runs that each one depends on."""
        reads = {
            run: self.parts(SequenceView(run.inputs, run.time_axis), through_arithmetic=True)
            for run in self._runs.values()
        }
        below = {run: set(filter(None, map(self.run_at, views))) for run, views in reads.items()}
        for run in TopologicalSorter(below).static_order():
            below[run] = below[run].union(*(below[lower] for lower in below[run]))
            for view in reads[run][:1]:
                lower = self.run_at(view)
                run.backwards = view.reversed != bool(lower and lower.backwards)
        return below

    def _before(self, view: SequenceView) -> list[SequenceView]:
        op = view.op
        if any(value.op.kind != op.kind for value in view.values):
            return []
        if op.kind in CONCATS:
            return _joined(view)
        if view.time_axis is not None:
            return _before_sequence(view, view.time_axis)
        if len(view.values) > 1:
            return _before_steps(view)
        if not (sequence := _sequence_read_by(op)):
            return []
        read = _indexed(view, op.source(1), sequence, 0)
        is_whole = not read.masked and takes_every_step(op.source(1).op, sequence)
        return [read._replace(masked=not is_whole)]

    def _operands(self, view: SequenceView) -> list[SequenceView]:
        """What an op that treats each step alike computes from, without its weights."""
        if any(v.op.kind != view.op.kind or v.op.kind not in _PER_STEP for v in view.values):
            return []
        if view.time_axis is not None and view.op.kind in ("StridedSlice", "Squeeze"):
            return []
        columns = zip(*(value.op.inputs for value in view.values), strict=False)
        return [
            view._replace(values=column)
            for column in columns
            if self._weights.roots(column[0]) is None and len(set(column)) == len(column)
        ]


def _normalised(view: SequenceView) -> SequenceView:
    """Without masks and dropout, and with unrolled steps in the order in which they were made."""
    found = [before_padding(value) for value in view.values]
    values = tuple(value for value, _ in found)
    view = view._replace(values=values, masked=view.masked or any(masked for _, masked in found))
    places = [(value.op.number, value.port) for value in values]
    if places[0] > places[-1] and places == sorted(places, reverse=True):
        return view._replace(values=values[::-1], reversed=not view.reversed)
    return view


def _joined(view: SequenceView) -> list[SequenceView]:
    features = (-1, 1 if view.time_axis is None else 2)
    blocks, axes = zip(*(concat_inputs(value.op) for value in view.values), strict=True)
    if any(scalar(axis) not in features for axis in axes) or len(set(map(len, blocks))) > 1:
        return []
    return [view._replace(values=column) for column in zip(*blocks, strict=True)]


def _before_sequence(view: SequenceView, axis: int) -> list[SequenceView]:
    op = view.op
    if moved := _moved(op, axis):
        takes_all = op.kind != "ReverseSequence" or is_full_length(op.source(1), op.inputs[0], axis)
        masked = view.masked or not takes_all
        return [SequenceView((op.source(0),), moved[0], view.reversed != moved[1], masked)]
    if op.kind == "Pack" and op.attribute("axis", "i", 0) % 3 == axis:
        return [view._replace(values=tuple(op.inputs), time_axis=None)]
    array = _input_of(op, _GATHERS)
    if array is None or axis != 0 or array.op.kind != "Exit":
        return []
    writes = [v.op for v in sources(array.op.source(0)) if v.op.kind.startswith(_WRITES)]
    if len(writes) != 1:
        return []
    return [_indexed(view, writes[0].source(1), writes[0].source(2), None)]


def _before_steps(view: SequenceView) -> list[SequenceView]:
    """The sequence that an unrolled layer's steps were cut from, if they are all of it."""
    op = view.op
    if op.kind == "Unpack":
        whole = tuple(Edge(op, port) for port in range(op.attribute("num", "i", 0))[: 1 << 16])
        axis = op.attribute("axis", "i", 0) % 3
        fits = view.values == whole and axis < 2
        return [view._replace(values=(op.source(0),), time_axis=axis)] if fits else []
    if op.kind != "StridedSlice" or len({value.op.source(0) for value in view.values}) > 1:
        return []
    indices = [slice_index(value.op) for value in view.values]
    for axis in (0, 1):
        times = [index[axis] for index in indices if len(index) > axis]
        forwards = list(range(len(indices)))
        if times in (forwards, forwards[::-1]):
            # Nothing shows that these are all steps and all features, as with a mask.
            return [SequenceView((op.source(0),), axis, view.reversed != (times != forwards), True)]
    return []


def _indexed(view: SequenceView, index: Edge, value: Edge, time_axis: int | None) -> SequenceView:
    """A loop reads or writes `value` at this index. Any but 0, 1, 2... counts as a mask."""
    stride = _stride(index)
    from_start = stride == 1 and scalar(index.op.source(0)) == 0
    masked = view.masked or not from_start
    return SequenceView((value,), time_axis, view.reversed != (stride == -1), masked)


def _stride(index: Edge) -> float | None:
    if not is_loop_state(index):
        return None
    change = origin(fed_back(index)).op
    if change.kind not in (*SUMS, "Sub") or change.source(0) != index:
        return None
    step = scalar(change.source(1))
    return -step if step and change.kind == "Sub" else step


def _sequence_read_by(op: Op) -> Edge | None:
    """The sequence from which an op in a loop takes one step."""
    filled = _input_of(op, _READS)
    return filled and _input_of(filled.op, _FILLS)


def _input_of(op: Op, kinds: dict[str, int]) -> Edge | None:
    return next((op.source(at) for kind, at in kinds.items() if op.kind.startswith(kind)), None)


def sequence_read(run: Run) -> SequenceView | None:
    """The whole sequence that a run's first step takes its input from, and from which end."""
    # The input may be masked or cast on its way, or pass through other cells in the same loop.
    pending = deque(run.inputs[:1])
    seen: set[Edge] = set()
    while pending and len(seen) < _MOST_VIEWS:
        value = origin(pending.popleft())
        op = value.op
        if value in seen or is_loop_state(value):
            continue
        seen.add(value)
        if sequence := _sequence_read_by(op):
            view, from_the_end = upstream(sequence, 0), _stride(op.source(1)) == -1
        elif op.kind == "Unpack":  # unrolled
            view = upstream(op.source(0), op.attribute("axis", "i", 0) % 3)
            from_the_end = 0 < value.port == op.attribute("num", "i", 0) - 1
        else:
            pending += op.inputs if op.kind in _PER_STEP else ()
            continue
        return view._replace(reversed=view.reversed != from_the_end)
    return None


def upstream(sequence: Edge, time_axis: int) -> SequenceView:
    """A whole sequence before it was transposed, reversed or cast."""
    backwards = False
    for _ in range(_MOST_VIEWS):
        sequence = origin(sequence)
        op = sequence.op
        if change := _moved(op, time_axis):
            time_axis, backwards = change[0], backwards != change[1]
        elif op.kind != "Cast":
            break
        sequence = op.source(0)
    return SequenceView((origin(sequence),), time_axis, backwards)


def _moved(op: Op, time_axis: int) -> tuple[int, bool] | None:
    """If the op only swaps batch and time, or reverses time: its input's time axis, and which."""
    if op.kind == "Transpose":
        order = _permutation(op.source(1))
        return (order[time_axis], False) if order in ([1, 0, 2], [0, 1, 2]) else None
    reversed_axes = _reversed_axes(op)
    return (time_axis, bool(reversed_axes)) if reversed_axes in ([], [time_axis]) else None


def _permutation(value: Edge) -> Any:
    op = value.op
    if op.kind == "ConcatV2" and len(op.inputs) == 3 and op.source(1).op.kind == "Range":
        # `dynamic_rnn` writes it as [1, 0] followed by range(2, rank).
        return [1, 0, 2] if small_constant(op.source(0)) == [1, 0] else None
    return small_constant(value)


def _reversed_axes(op: Op) -> list[int] | None:
    """Of a tensor of rank 3; None if the op does anything else to it."""
    if op.kind == "ReverseSequence":
        return [op.attribute("seq_dim", "i") % 3]
    if op.kind in ("Reverse", "ReverseV2"):
        axes = small_constant(op.source(1))
        if not isinstance(axes, list):
            return None
        marked = [axis for axis, flag in enumerate(axes) if flag]  # TensorFlow 0.12's form
        return marked if op.kind == "Reverse" else [axis % 3 for axis in axes]
    index = list(slice_index(op)) if op.kind == "StridedSlice" else []
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [slice(None, None, 1)] * (4 - len(index))
    forwards = (slice(None, None, 1), slice(0, None, 1))
    backwards = (slice(None, None, -1), slice(-1, None, -1))
    if not index or any(item not in (*forwards, *backwards) for item in index):
        return None
    return [axis for axis, item in enumerate(index) if item in backwards]
