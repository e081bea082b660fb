"""Finds the recurrent nodes that get their sequence in reverse, as after `x[::-1]`."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
)
from cudnn_convert.frameworks.onnx.read.data_flow import OnnxValue, Visit

_STEPWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Clip", "Cast", "Dropout", "Relu", "LeakyRelu"),
    *("PRelu", "Elu", "Selu", "Gelu", "Erf", "Tanh", "Sigmoid", "Softplus", "Exp", "Log", "Sqrt"),
    *("BatchNormalization", "LayerNormalization", "MatMul", "Concat", "Split"),
}
"""They keep every axis in its place, and the steps in their order."""


class _Sequence(NamedTuple):
    edge: OnnxValue | None
    time_axis: int
    rank: int
    is_reversed: bool
    """On the way from here to the recurrent node."""


def behind_reversals(visits: Iterable[Visit]) -> set[Visit]:
    """Follows each node's time axis back through the graph, and counts the reversals on it."""
    found: set[Visit] = set()
    for visit in (visit for visit in visits if visit.kind in CELLS):
        pending = [_Sequence(visit.input(0), _time_axis(visit), 3, False)]
        seen, orders = set(pending), set()
        while pending:
            at = pending.pop()
            producer = at.edge.producer if at.edge else None
            if producer and producer.kind in CELLS:
                orders.add(at.is_reversed != (producer in found))
            elif producer and (sources := _sources(producer, at)):
                pending += set(sources) - seen
                seen.update(sources)
            else:
                orders.add(at.is_reversed)
        if orders == {True}:
            found.add(visit)
    return found


def reversed_axes(visit: Visit) -> list[int]:
    """The axes along which a node turns the order round."""
    if visit.kind == "ReverseSequence":
        return [visit.attributes.get("time_axis", 0)]
    if visit.kind == "Slice":
        steps = visit.integers(4) or []
        axes = visit.integers(3) or range(len(steps))
        return [axis for axis, step in zip(axes, steps, strict=False) if step < 0]
    if visit.kind == "Gather" and _counts_down(visit):
        return [visit.attributes.get("axis", 0)]
    return []


def _counts_down(gather: Visit) -> bool:
    indices = gather.input(1)
    if indices and indices.producer and indices.producer.kind == "Range":
        return min(indices.producer.integers(2) or [0]) < 0
    numbers = gather.integers(1) or []
    return len(numbers) > 1 and all(a > b and (a < 0) == (b < 0) for a, b in pairwise(numbers))


def _time_axis(recurrent: Visit) -> int:
    return int(recurrent.attributes.get("layout") == 1)


def _sources(visit: Visit, at: _Sequence) -> list[_Sequence]:
    """The same sequence in a node's inputs; none where the node is not known to keep it."""
    kind, axis, rank = visit.kind, at.time_axis, at.rank
    first = at._replace(edge=visit.input(0))
    if kind in _STEPWISE:
        return [at._replace(edge=edge) for edge in visit.inputs if edge and not edge.tensor]
    if kind in ("Slice", "ReverseSequence") or reversed_axes(visit):
        turned = any(given % rank == axis for given in reversed_axes(visit))
        return [first._replace(is_reversed=at.is_reversed != turned)]
    if kind == "Transpose":
        order = visit.attributes.get("perm") or range(rank)[::-1]
        return [first._replace(time_axis=order[axis])] if len(order) == rank else []
    if kind == "Gather":
        return _gathered(visit, at)
    axes = visit.attributes.get("axes") or visit.integers(1) or []
    if kind == "Squeeze" and axes:
        return _with_axes(first, axes)
    if kind == "Unsqueeze" and axes:
        kept = [a for a in range(rank) if a not in {given % rank for given in axes}]
        return [first._replace(time_axis=kept.index(axis), rank=len(kept))] if axis in kept else []
    if kind == "Reshape" and rank == 3 and axis < 2 and joined_directions(visit):
        return [first._replace(rank=4)]
    return []


def _gathered(gather: Visit, at: _Sequence) -> list[_Sequence]:
    data, indices = gather.input(0), gather.input(1)
    axis = gather.attributes.get("axis", 0)
    if data and data.tensor and data.tensor.ndim == 2 and axis == 0:  # an embedding
        return [at._replace(edge=indices, rank=at.rank - 1)] if at.time_axis < at.rank - 1 else []
    if indices and indices.tensor and not indices.tensor.ndim:
        return _with_axes(at._replace(edge=data), [axis])
    return []


def _with_axes(at: _Sequence, removed: list[int]) -> list[_Sequence]:
    """The sequence as it was before these axes were removed."""
    rank = at.rank + len(removed)
    kept = [axis for axis in range(rank) if axis not in {given % rank for given in removed}]
    return [at._replace(time_axis=kept[at.time_axis], rank=rank)]


def joined_directions(reshape: Visit) -> OnnxValue | None:
    """The Y of a recurrent node, if this is the Reshape that puts its directions side by side."""
    moved = reshape.source(0)
    if not moved or moved.attributes.get("perm") not in ([0, 2, 1, 3], [2, 0, 1, 3]):
        return None
    recurrent = moved.source(0)
    return moved.input(0) if recurrent and recurrent.kind in CELLS else None
