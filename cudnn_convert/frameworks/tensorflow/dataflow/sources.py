"""Follows one step's value back through loops, conditionals, masks and dropout."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from cudnn_convert.frameworks.tensorflow.dataflow.constants import is_ones, is_zero, scalar
from cudnn_convert.frameworks.tensorflow.dataflow.dropout import dropout_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    CONCATS,
    Edge,
    Op,
    concat_inputs,
    origin,
)

_MOST_OPS = 200


def is_loop_state(value: Edge) -> bool:
    op = origin(value).op
    is_fed_back = op.kind == "Merge" and any(v.op.kind == "NextIteration" for v in op.inputs)
    return is_fed_back or op.kind == "LoopVariable"


def fed_back(state: Edge) -> Edge:
    """What a loop passes to its next iteration as this variable."""
    value = origin(origin(state).op.inputs[-1])
    return value.op.source(0) if value.op.kind == "NextIteration" else value


def sources(value: Edge) -> Iterator[Edge]:
    """What the value may be in inference, in this iteration of a loop or from an earlier one."""

    def choices(op: Op) -> list[Edge]:
        if op.kind in ("Merge", "NextIteration", "LoopVariable"):
            return op.inputs
        return op.inputs[1:] if op.kind.startswith("Select") else []

    return _follow(value, choices)


def state_sources(state: Edge) -> list[Edge]:
    """What a step's state may be, or be part of. A loop's variable ends the search."""

    def choices(op: Op) -> list[Edge]:
        # A cell with `state_is_tuple=False` joins its states, and cuts them apart again.
        if op.kind in CONCATS:
            return concat_inputs(op)[0]
        if op.kind in ("Split", "Slice"):
            return [op.source(1 if op.kind == "Split" else 0)]
        return op.inputs[1:] if op.kind.startswith("Select") else _branches(op)

    return list(_follow(state, choices))


def before_padding(value: Edge) -> tuple[Edge, bool]:
    """The value before dropout and before zeros replace padded steps, and whether they do."""

    def choices(op: Op) -> list[Edge]:
        test = op.source(0).op if op.kind.startswith("Select") else op
        compares_lengths = test.kind.startswith(("Greater", "Less")) and not test.holds_floats("T")
        return op.inputs[1:] if test is not op and compares_lengths else _branches(op)

    found = list(_follow(value, choices))
    live = [choice for choice in found if not is_zero(choice)]
    return (live[0], len(found) > 1) if len(live) == 1 else (origin(value), False)


def before_dropout_mask(value: Edge) -> Edge:
    """Keras multiplies inputs and states by a dropout mask, which is all ones in inference."""
    value = origin(value, through_casts=True)
    if value.op.kind == "Mul" and all(map(_is_mask_of_ones, sources(value.op.source(1)))):
        return origin(value.op.inputs[0], through_casts=True)
    return value


def _is_mask_of_ones(mask: Edge) -> bool:
    if mask.op.kind == "Mul" and scalar(mask.op.source(1)) == 1:  # as in Keras 2.0's dropout
        mask = mask.op.source(0)
    return is_ones(mask)


def _branches(op: Op) -> list[Edge]:
    """Of a conditional's result."""
    return op.inputs if op.kind == "Merge" and not is_loop_state(Edge(op)) else []


def _follow(value: Edge, choices: Callable[[Op], list[Edge]]) -> Iterator[Edge]:
    """The values at which a search through casts, dropout and each op's `choices` ends."""
    seen: set[Edge] = set()
    pending = deque([value])
    while pending and len(seen) < _MOST_OPS:
        value = origin(pending.popleft(), through_casts=True)
        if value in seen:
            continue
        seen.add(value)
        dropout = dropout_ops(value.op)
        if earlier := [dropout.x] if dropout else choices(value.op):
            pending += earlier
        else:
            yield value
    yield from pending
