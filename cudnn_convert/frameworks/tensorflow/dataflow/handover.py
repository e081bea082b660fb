"""What happens to a state between the step that computes it and the step that takes it."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.constants import small_constant
from cudnn_convert.frameworks.tensorflow.dataflow.dropout import dropout_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    CONCATS,
    READS_NO_VALUES,
    Edge,
    concat_inputs,
    origin,
)
from cudnn_convert.frameworks.tensorflow.dataflow.sources import fed_back, is_loop_state
from cudnn_convert.rnn.cells.terms import Cut

_MOST_PLACES = 200
_DEEPEST_MASK = 4


class Handover(NamedTuple):
    keeps_state: bool
    """Whether the next step gets the state as it is. A mask may hold it back."""
    has_mask: bool
    """Whether the next step may get something else: an older state, or zeros."""


class _Place(NamedTuple):
    value: Edge
    cuts: tuple[Cut, ...] = ()
    """A cell with `state_is_tuple=False` joins its states, and cuts them apart again. These are
    the cuts whose join is still to come."""
    crossed_loop: bool = False


def handover(new: Edge, taken: Edge, states: Collection[Edge]) -> Handover:
    """Follows what a step takes back to `new`. `states` are all that the run takes or computes."""
    seen: set[_Place] = set()
    ends: set[_Place] = set()
    conditions: list[Edge] = []
    pending = deque([_Place(taken)])
    while pending and len(seen) < _MOST_PLACES:
        place = pending.popleft()
        place = place._replace(value=origin(place.value, through_casts=True))
        if place in seen:
            continue
        seen.add(place)
        if place.value.op.kind.startswith("Select") and not dropout_ops(place.value.op):
            conditions.append(place.value.op.source(0))
        if earlier := _earlier(place):
            pending += earlier
        else:
            ends.add(place)
    arrivals = {end for end in ends if end.value == new and not end.cuts}
    others = [end.value for end in ends - arrivals]
    is_altered = any(other == new or _depends_on(other, {new}) for other in others)
    masks_itself = any(_depends_on(condition, states) for condition in conditions)
    return Handover(bool(arrivals) and not (is_altered or masks_itself), bool(others))


def _earlier(place: _Place) -> list[_Place]:
    """Where the value may come from. Empty if it is computed here."""
    value, cuts, crossed_loop = place
    op = value.op
    if is_loop_state(value):
        return [] if crossed_loop else [_Place(fed_back(value), cuts, crossed_loop=True)]
    values = []
    if dropout := dropout_ops(op):
        values = [dropout.x]
    elif op.kind == "Merge":
        values = op.inputs
    elif op.kind.startswith("Select"):
        values = op.inputs[1:]
    elif cut := _cut(value):
        values = [op.source(1 if op.kind == "Split" else 0)]
        cuts = (*cuts, cut) if cut.parts > 1 else cuts
    elif op.kind in CONCATS and cuts:
        parts, _ = concat_inputs(op)
        if len(parts) == cuts[-1].parts:
            values, cuts = [parts[cuts[-1].start]], cuts[:-1]
    return [_Place(each, cuts, crossed_loop) for each in values]


def _cut(value: Edge) -> Cut | None:
    """Which part the value is, and of how many. A frozen graph does not state their widths."""
    op = value.op
    if op.kind == "Split":
        return Cut(value.port, parts=op.attribute("num_split", "i", 1))
    if op.kind != "Slice":
        return None
    whole = op.inputs[0]
    slices = (user for user in whole.op.consumers if user.kind == "Slice")
    begins = {user: small_constant(user.source(1)) for user in slices if user.inputs[0] == whole}
    if not all(isinstance(begin, list) for begin in begins.values()):
        return None
    in_order = sorted(set(map(tuple, begins.values())))
    if any(in_order[0]):
        return None
    return Cut(in_order.index(tuple(begins[op])), parts=len(in_order))


def _depends_on(value: Edge, states: Collection[Edge]) -> bool:
    """Whether a few ops compute it from the values of any of these states."""
    earlier = {value}
    for _ in range(_DEEPEST_MASK):
        ops = (v.op for v in earlier if not (is_loop_state(v) or v.op.kind in READS_NO_VALUES))
        earlier = {origin(operand) for op in ops for operand in op.inputs}
        if any(operand in states for operand in earlier):
            return True
    return False
