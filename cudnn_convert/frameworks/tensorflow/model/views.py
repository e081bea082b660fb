"""Moves elements as `shaping` does, but cancels moves that undo each other.

Transposes are kept outermost, and reversals just inside them. So the sequence that a recurrent
layer reads, and its direction, can be told from the last two nodes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudnn_convert.frameworks.tensorflow.model.tracer import Size, Tracer, dims_of
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Node, Value

_SWAP = [1, 0, 2]


class SequenceReading(NamedTuple):
    """A time-major sequence, as a rearrangement of another one."""

    base: Value
    batch_first: bool
    reversed: bool


def tracer_of(x: Value) -> Tracer:
    assert isinstance(x.graph, Tracer)
    return x.graph


def first_input(node: Node) -> Value:
    return next(node.used_values())


def untransposed(x: Value) -> tuple[Value, list[int]]:
    node = tracer_of(x).made_by(x, "Transpose")
    return (first_input(node), node.attributes["perm"]) if node else (x, list(range(x.rank)))


def transpose(x: Value, order: Sequence[int]) -> Value:
    inner, earlier = untransposed(x)
    return shaping.transpose(inner, [earlier[axis] for axis in order])


def swap(x: Value) -> Value:
    """Between batch-first and time-major."""
    return transpose(x, [1, 0, *range(2, x.rank)])


def reverse(x: Value, axis: int, lengths: Value | None = None) -> Value:
    """With `lengths`, the axis is 0 or 1 and the other one is the batch."""
    inner, order = untransposed(x)
    if lengths and sorted(order[:2]) != [0, 1]:
        inner, order = x, list(range(x.rank))
    axis = order[axis]
    y = _unreversed(inner, axis, lengths)
    if y is None and lengths:
        y = inner.op(
            "ReverseSequence", lengths, time_axis=axis, batch_axis=1 - axis, dims=inner.dims
        )
    return shaping.transpose(y or shaping.reverse(inner, axis), order)


def _unreversed(x: Value, axis: int, lengths: Value | None) -> Value | None:
    graph = tracer_of(x)
    node = graph.made_by(x, "ReverseSequence" if lengths else "Slice")
    if node is None:
        return None
    if lengths:
        matches = node.inputs[1] is lengths and node.attributes["time_axis"] == axis
        return first_input(node) if matches else None
    return first_input(node) if shaping.reverse(first_input(node), axis) is x else None


def reading_of(x: Value, lengths: Value | None = None) -> SequenceReading:
    """Looks through a swap of batch and time, and a reversal within these lengths."""
    inner, order = untransposed(x)
    if order != _SWAP:
        inner = x
    base = _unreversed(inner, int(order == _SWAP), lengths)
    return SequenceReading(base or inner, order == _SWAP, base is not None)


def unsqueeze(x: Value, axis: int) -> Value:
    return shaping.unsqueeze(x, axis % (x.rank + 1))


def select(x: Value, axis: int, index: int) -> Value:
    """One position, without its axis."""
    inner, order = untransposed(x)
    if inner is not x:
        rest = [source - (source > order[axis]) for source in order if source != order[axis]]
        return transpose(select(inner, order[axis], index), rest)
    if x.dims[axis] == 1 and index in (0, -1):
        return squeeze(x, axis)
    unreversed = _unreversed(x, axis, None)
    return select(unreversed, axis, -1 - index) if unreversed else shaping.select(x, axis, index)


def squeeze(x: Value, axis: int) -> Value:
    graph = tracer_of(x)
    if graph.made_by(x, "Transpose") and x.dims[axis] == 1:
        return select(x, axis, 0)
    node = graph.made_by(x, "Unsqueeze")
    if node and graph.numbers(node.inputs[1]) == [axis]:
        return first_input(node)
    return shaping.squeeze(x, axis)


def reshape(x: Value, dims: Sequence[Size]) -> Value:
    """One size may be -1."""
    graph = tracer_of(x)
    rest = graph.quotient(dims_of(x), [size for size in dims if size != -1])
    target = [rest if size == -1 else size for size in dims]
    if node := graph.made_by(x, "Reshape"):
        x = first_input(node)
    if target == dims_of(x):
        return x
    sizes = [rest if size == -1 and isinstance(rest, int) else size for size in dims]
    return x.op("Reshape", graph.size_vector(sizes), dims=target)


def concat(parts: Sequence[Value], axis: int) -> Value:
    inners, orders = zip(*map(untransposed, parts), strict=True)
    if any(order != orders[0] for order in orders):
        return shaping.concat(parts, axis)
    axis = orders[0][axis]
    return shaping.transpose(shaping.concat(inners, axis), orders[0])


def stack(parts: Sequence[Value], axis: int) -> Value:
    """Joins values along a new axis. All steps of one sequence give that sequence."""
    graph, count = tracer_of(parts[0]), len(parts)
    nodes = [graph.made_by(part, "Gather") for part in parts]
    picks = [
        (n.inputs[0], n.attributes.get("axis", 0), graph.numbers(n.inputs[1])) for n in nodes if n
    ]
    if len(picks) == count and (whole := picks[0][0]) and whole.dims[old := picks[0][1]] == count:
        order = [source for source in range(whole.rank) if source != old]
        order.insert(axis, old)
        for steps in (range(count), range(-count, 0)):
            if picks == [(whole, old, step) for step in steps]:
                return transpose(whole, order)
            if picks == [(whole, old, step) for step in reversed(steps)]:
                return transpose(reverse(whole, old), order)
    return shaping.concat([shaping.unsqueeze(part, axis) for part in parts], axis)
