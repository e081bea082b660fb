"""What a graph computes besides its stacks, and what an export therefore lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
)
from cudnn_convert.frameworks.onnx.read.data_flow import DataFlow, OnnxValue, Visit
from cudnn_convert.frameworks.onnx.read.reversal import joined_directions

STATE_SLOTS = (5, 6)
LENGTHS_SLOT = 4

_OUR_LAYER = re.compile(r"(.*)/layer\d+(_\d+)?", re.DOTALL)
"""How our writer names the nodes of one stack."""


def other_computation(flow: DataFlow) -> list[str]:
    """Empty if each output is a stack's whole sequence, computed straight from an input."""
    found = [what for edge in flow.outputs for what in _unless_sequence(edge)]
    for visit in (visit for visit in flow.visits if visit.kind in CELLS):
        if not all(is_zero(visit.input(slot)) for slot in STATE_SLOTS):
            found.append(f"the initial state of {visit.name}")
        if visit.input(LENGTHS_SLOT):
            found.append(f"the sequence lengths of {visit.name}")
        x = _untransposed(visit.input(0))
        if x and not x.producer:
            continue
        feeders = _stacks_behind(x)
        if not feeders:
            found += _unless_sequence(x)
        elif not all(_same_stack(feeder, visit) for feeder in feeders):
            found.append(f"the connection from {feeders[0].name} to {visit.name}")
    return list(dict.fromkeys(found))


def is_zero(edge: OnnxValue | None) -> bool:
    """Whether an initial state is absent or all zeros."""
    values = edge and (edge.tensor or edge.elements)
    return edge is None or bool(values and not values.load().any())


def _unless_sequence(edge: OnnxValue | None) -> Iterator[str]:
    if _stacks_behind(edge):
        return
    edge = _untransposed(edge)
    if not edge or not edge.producer:
        yield "an output that no stack computes"
    elif edge.producer.kind in CELLS:
        yield f"the final state of {edge.producer.name}"
    else:
        yield f"{edge.producer.name} ({edge.producer.kind})"


def _same_stack(first: Visit, second: Visit) -> bool:
    names = [_OUR_LAYER.fullmatch(visit.name) for visit in (first, second)]
    return bool(names[0] and names[1] and names[0][1] == names[1][1])


def _untransposed(edge: OnnxValue | None) -> OnnxValue | None:
    """Whether time or the batch comes first is each format's own convention."""
    while edge and edge.producer and edge.producer.attributes.get("perm") == [1, 0, 2]:
        edge = edge.producer.input(0)
    return edge


def _stacks_behind(edge: OnnxValue | None) -> list[Visit]:
    """The recurrent nodes whose output sequence this is, with all their directions in order."""
    edge = _untransposed(edge)
    visit = edge.producer if edge else None
    if visit and visit.kind == "Reshape" and len(visit.integers(1) or range(3)) == 3:
        edge = joined_directions(visit)
    if whole := _sequence_of(edge):
        return [whole]
    is_joined = visit and visit.kind == "Concat" and visit.attributes.get("axis") in (2, -1)
    halves = [_direction_of(half) for half in (visit.inputs if visit and is_joined else [edge])]
    nodes = list(dict.fromkeys(half[0] for half in halves if half))
    every_direction = [(node, index) for node in nodes for index in range(_directions(node))]
    is_one_stack = all(_same_stack(nodes[0], node) for node in nodes[1:])
    return nodes if halves == every_direction and is_one_stack else []


def _sequence_of(edge: OnnxValue | None) -> Visit | None:
    """The recurrent node whose Y this is."""
    visit = edge.producer if edge and edge.slot == 0 else None
    return visit if visit and visit.kind in CELLS else None


def _direction_of(edge: OnnxValue | None) -> tuple[Visit, int] | None:
    """The recurrent node and the direction, if this is one direction of its Y."""
    visit = edge.producer if edge else None
    recurrent = _sequence_of(visit.input(0)) if visit else None
    if not visit or not recurrent:
        return None
    numbers = visit.attributes.get("axes") or visit.integers(1) or []
    if visit.kind == "Squeeze" and numbers in ([1], [-3]):
        return recurrent, 0
    if visit.kind == "Gather" and visit.attributes.get("axis") == 1 and len(numbers) == 1:
        return recurrent, numbers[0]
    return None


def _directions(recurrent: Visit) -> int:
    return 2 if recurrent.attributes.get("direction") == b"bidirectional" else 1
