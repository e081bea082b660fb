"""Nodes that move elements and compute nothing. A negative axis counts from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from cudnn_convert.graph.nodes import Primitive, ShapeError, Value
from cudnn_convert.graph.tracing import Graph

END = 2**63 - 1


class Free(NamedTuple):
    """The size of a free axis, which is known only at run time."""

    value: Value
    """One int64, of rank 1."""
    name: str | None = None


Size: TypeAlias = int | Free


def axis_of(x: Value, axis: int) -> int:
    if not -x.rank <= axis < x.rank:
        raise ShapeError(f"its input {x} has no axis {axis}")
    return axis % x.rank


def sizes(x: Value) -> list[Size]:
    """For `reshape` and `expand`. The nodes of sizes that stay unused are not saved."""
    return [
        size if isinstance(size, int) else Free(x.op("Shape", start=axis, end=axis + 1), size)
        for axis, size in enumerate(x.dims)
    ]


def measured_axes(shape: Primitive) -> range:
    """Those that a Shape node asks for."""
    attributes = shape.attributes
    return range(shape.first_input.rank)[attributes.get("start") : attributes.get("end")]


def product(factors: Sequence[Size]) -> Size:
    known = math.prod(size for size in factors if isinstance(size, int))
    free = [size for size in factors if isinstance(size, Free)]
    if not free:
        return known
    total = free[0].value
    for size in free[1:]:
        total *= size.value
    return free[0] if known == len(free) == 1 else Free(total if known == 1 else total * known)


def vector(graph: Graph, shape: Sequence[Size]) -> Value:
    """The sizes as one int64 vector."""
    known = [size for size in shape if isinstance(size, int)]
    if len(known) == len(shape):
        return graph.literal(known)
    return graph.op("Concat", *([s] if isinstance(s, int) else s.value for s in shape), axis=0)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """One size may be -1. Take free sizes from `sizes` and `product`; 0 has no special meaning."""
    fixed = [size for size in shape if isinstance(size, int)]
    if any(size < 1 and size != -1 for size in fixed) or fixed.count(-1) > 1:
        raise ShapeError(f"{x} cannot take a shape with the sizes {fixed}")
    dims = [size.name if isinstance(size, Free) else None if size < 0 else size for size in shape]
    # Where both sides have the same free axes, the other sizes must account for each other.
    free = [size for size in x.dims if not isinstance(size, int)]
    names = [size.name for size in shape if isinstance(size, Free)]
    if None not in free and sorted(map(str, free)) == sorted(map(str, names)):
        count = math.prod(size for size in x.shape if size is not None)
        rest, remainder = divmod(count, abs(math.prod(fixed)))
        if remainder or (rest != 1 and -1 not in fixed):
            raise ShapeError(f"{x} cannot be reshaped to {dims}")
        dims = [rest if size == -1 else dim for size, dim in zip(shape, dims, strict=True)]
    return x.op("Reshape", vector(x.graph, shape), dims=dims)


def regroup(x: Value, start: int, stop: int, shape: Sequence[int] = (-1,)) -> Value:
    """Reshapes the axes from `start` up to `stop`, by default into one. One size may be -1."""
    old = sizes(x)
    count, new = product(old[start:stop]), list(shape)
    if isinstance(count, int):
        given = abs(math.prod(shape))
        new = [count // max(given, 1) if size == -1 else size for size in shape]
        if math.prod(new) != count:
            raise ShapeError(f"{count} elements of {x} cannot take the shape {tuple(shape)}")
    elif new == [-1]:
        return reshape(x, [*old[:start], count, *old[stop:]])
    return reshape(x, [*old[:start], *new, *old[stop:]])


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts to exactly this shape."""
    dims = [size.name if isinstance(size, Free) else size for size in shape]
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.rank > len(shape) or any(isinstance(b, int) and a not in (1, b, None) for a, b in pairs):
        raise ShapeError(f"{x} does not broadcast to {dims}")
    return x.op("Expand", vector(x.graph, shape), dims=dims)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{list(order)} is no order of the axes of {x}")
    return x if list(order) == sorted(order) else x.op("Transpose", perm=list(order))


def swap(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    order[axis_of(x, first)], order[axis_of(x, second)] = order[second], order[first]
    return transpose(x, order)


def move(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(x, target), order.pop(axis_of(x, source)))
    return transpose(x, order)


def unsqueeze(x: Value, *axes: int) -> Value:
    return x.op("Unsqueeze", axes) if axes else x


def squeeze(x: Value, *axes: int) -> Value:
    return x.op("Squeeze", axes) if axes else x


def cut(
    x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
) -> Value:
    """Python's `start:stop:step` along one axis."""
    axis = axis_of(x, axis)
    size, dims = x.shape[axis], list(x.dims)
    if size is not None:
        dims[axis] = len(range(size)[start:stop:step])
    elif (start, stop, abs(step)) != (None, None, 1):
        dims[axis] = None
    first, last = (0, END) if step > 0 else (-1, -END)
    bounds = [first if start is None else start], [last if stop is None else stop]
    return x.op("Slice", *bounds, [axis], [step], dims=dims)


def reverse(x: Value, axis: int) -> Value:
    return cut(x, axis, step=-1)


def select(x: Value, axis: int, index: int) -> Value:
    """One position, without its axis; -1 is the last step."""
    size = x.shape[axis_of(x, axis)]
    if size is not None and not -size <= index < size:
        raise ShapeError(f"{x} has no position {index} on axis {axis}")
    return x.op("Gather", index, axis=axis)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].op("Concat", *parts[1:], axis=axis)


def pad(
    x: Value, pads: Sequence[tuple[int, int]], fill: float = 0, mode: str = "constant"
) -> Value:
    """`pads` are (before, after) for the last axes; a negative one crops."""
    before, after = zip(*[(0, 0)] * (x.rank - len(pads)), *pads, strict=True)
    return x.op("Pad", [*before, *after], x.like(fill), mode=mode) if any(before + after) else x
