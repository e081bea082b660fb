"""Operators that reshape, cut, join, look up or make values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cudnn_convert.frameworks.mxnet.model.arithmetic import at_least_vector, dtype_of
from cudnn_convert.frameworks.mxnet.model.call import NodeCall
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value
from cudnn_convert.graph.shaping import Free, Size

_MOST_PARTS = 1 << 16


def reshape(call: NodeCall) -> Value:
    node, old = call.node, shaping.sizes(call.x)
    if node.text("order", "C") != "C":
        raise Unsupported(f"the order {node.text('order')}")
    codes = list(node.integers("shape"))
    if not codes:  # the older form, in which 0 is the size to infer
        codes = [size or -1 for size in node.integers("target_shape")]
        if node.flag("keep_highest"):
            codes[:1] = [0]
    if node.flag("reverse"):
        return shaping.reshape(call.x, _decoded(codes[::-1], old[::-1])[::-1])
    return shaping.reshape(call.x, _decoded(codes, old))


def _decoded(codes: Sequence[int], old: list[Size]) -> list[Size]:
    """0 keeps an axis, -1 is inferred, -2 keeps the rest, -3 joins two and -4 splits one."""
    new: list[Size] = []
    pending = iter(codes)
    for code in pending:
        count = {-2: len(old), -3: 2}.get(code, 1)
        taken, old = old[:count], old[count:]
        if code in (0, -3, -4) and len(taken) < count:
            raise ShapeError(f"its input has too few axes for the shape {tuple(codes)}")
        if code == -4:
            parts = next(pending, 0), next(pending, 0)
            new += [_divided(taken[0], max(parts)) if part == -1 else part for part in parts]
        elif code == -3:
            new.append(shaping.product(taken))
        else:
            new += taken if code in (0, -2) else [code]
    return new


def _divided(size: Size, divisor: int) -> Size:
    if divisor < 1 or (isinstance(size, int) and size % divisor):
        raise ShapeError(f"an axis cannot be split into parts of {divisor}")
    if isinstance(size, Free):
        return size if divisor == 1 else Free(size.value / divisor)
    return size // divisor


def reshape_like(call: NodeCall) -> Value:
    def span(side: str) -> slice:
        return slice(*(call.node.integer(f"{side}_{key}", None) for key in ("begin", "end")))

    new = shaping.sizes(call.x)
    new[span("lhs")] = shaping.sizes(call.value(1))[span("rhs")]
    return shaping.reshape(call.x, new)


def flatten(call: NodeCall) -> Value:
    x = call.x
    if x.rank <= 2:
        return x if x.rank == 2 else shaping.unsqueeze(x, 1)
    step = call.steps.without_axis(x, 1) if x.rank == 3 else None
    return step or shaping.regroup(x, 1, x.rank)


def transpose(call: NodeCall) -> Value:
    axes = call.node.integers("axes") or reversed(range(call.x.rank))
    return shaping.transpose(call.x, [shaping.axis_of(call.x, axis) for axis in axes])


def swap_axes(call: NodeCall) -> Value:
    return shaping.swap(call.x, call.node.integer("dim1", 0), call.node.integer("dim2", 0))


def expand_dims(call: NodeCall) -> Value:
    return call.steps.unsqueeze(call.x, call.node.integer("axis", 0))


def squeeze(call: NodeCall) -> Value:
    x, axes = call.x, call.node.integers("axis")
    if not call.node.text("axis"):
        if None in x.shape:
            raise Unsupported(
                f"it names no axis, so the sizes of {x} decide which it drops; fix all of them "
                "with --input-shape"
            )
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    return at_least_vector(shaping.squeeze(x, *axes))


def slice_(call: NodeCall) -> Value:
    node, x = call.node, call.x
    begins, ends = node.bounds("begin"), node.bounds("end")
    steps = node.bounds("step") or (None,) * len(begins)
    for axis, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        if begin or end is not None or step not in (None, 1):
            x = shaping.cut(x, axis, begin, end, step or 1)
    return x


def slice_axis(call: NodeCall) -> Value:
    axis, begin, end = (call.node.integer(key, None) for key in ("axis", "begin", "end"))
    return shaping.cut(call.x, axis or 0, begin, end)


def slice_like(call: NodeCall) -> Value:
    x, other = call.x, call.value(1)
    named = call.node.integers("axes") or range(x.rank)
    axes, dims = [shaping.axis_of(x, axis) for axis in named], list(x.dims)
    for axis in axes:
        dims[axis] = other.dims[shaping.axis_of(other, axis)]
    ends = shaping.vector(call.builder, [shaping.sizes(other)[axis] for axis in axes])
    return x.op("Slice", [0] * len(axes), ends, axes, dims=dims)


def split(call: NodeCall) -> list[Value]:
    node, x = call.node, call.x
    count = node.integer("num_outputs", node.integer("sections", 1))
    axis = shaping.axis_of(x, node.integer("axis", 1))
    size, dims, squeezed = x.shape[axis], list(x.dims), node.flag("squeeze_axis")
    if not 0 < count <= _MOST_PARTS or (size and (size != count if squeezed else size % count)):
        raise ShapeError(f"axis {axis} of {x} does not split into {count}")
    if size == count:
        steps = call.steps.unstack(x, axis, count)
        return [step if squeezed else call.steps.unsqueeze(step, axis) for step in steps]
    if size:
        width = size // count
        return [shaping.cut(x, axis, start, start + width) for start in range(0, size, width)]
    dims[axis] = 1 if squeezed else None
    parts = call.builder.multi("Split", count, x, axis=axis, dims=dims)
    return [shaping.squeeze(part, axis) for part in parts] if squeezed else parts


def split_at(call: NodeCall) -> list[Value]:
    """Into equal sections, or else at each part's first index."""
    node, axis = call.node, call.node.integer("axis", 1)
    if node.integer("sections", 0):
        return split(call)
    bounds = itertools.pairwise([*node.integers("indices"), None])
    parts = [shaping.cut(call.x, axis, start, stop) for start, stop in bounds]
    return [shaping.squeeze(part, axis) for part in parts] if node.flag("squeeze_axis") else parts


def concat(call: NodeCall) -> Value:
    if call.node.attrs.get("axis") == "None":
        raise Unsupported("it flattens its inputs")
    axis = call.node.integer("dim", 1)
    return call.steps.concat(_sized(call, call.values(), axis), axis)


def stack(call: NodeCall) -> Value:
    axis = call.node.integer("axis", 0)
    parts = [call.steps.unsqueeze(value, axis) for value in call.values()]
    return call.steps.concat(_sized(call, parts, axis), axis)


def _sized(call: NodeCall, parts: list[Value], axis: int) -> list[Value]:
    """Gives the zeros of `begin_state` the batch size of the values that they are joined with."""
    unsized = [ref.node in call.unsized for ref in call.node.inputs]
    if all(unsized) or not any(unsized):
        return parts
    sized = parts[unsized.index(False)]
    shape = shaping.sizes(sized)

    def expanded(part: Value) -> Value:
        shape[shaping.axis_of(sized, axis)] = shaping.sizes(part)[axis]
        return shaping.expand(part, shape)

    return [expanded(part) if open_ else part for part, open_ in zip(parts, unsized, strict=True)]


def pad(call: NodeCall) -> Value:
    widths, mode = call.node.integers("pad_width"), call.node.text("mode")
    if len(widths) != 2 * call.x.rank:
        raise ShapeError(f"it takes {len(widths) // 2} axes, not {call.x}")
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return shaping.pad(call.x, pairs, call.node.number("constant_value", 0.0), mode)


def tile(call: NodeCall) -> Value:
    repeats = call.node.integers("reps")
    x = shaping.unsqueeze(call.x, *range(len(repeats) - call.x.rank))
    return x.op("Tile", [1] * (x.rank - len(repeats)) + list(repeats))


def repeat(call: NodeCall) -> Value:
    axis = call.node.integer("axis", None)
    x = shaping.regroup(call.x, 0, call.x.rank) if axis is None else call.x
    return _repeated(x, shaping.axis_of(x, axis or 0), call.node.integer("repeats", 1))


def upsample(call: NodeCall) -> Value:
    if call.node.text("sample_type") != "nearest" or len(call.node.inputs) > 1:
        raise Unsupported("any but the nearest-neighbour form with one input")
    scale = call.node.integer("scale", 1)
    return _repeated(_repeated(call.image, 2, scale), 3, scale)


def _repeated(x: Value, axis: int, count: int) -> Value:
    shape = shaping.sizes(x)
    shape.insert(axis + 1, count)
    return shaping.regroup(shaping.expand(shaping.unsqueeze(x, axis + 1), shape), axis, axis + 2)


def broadcast(call: NodeCall) -> Value:
    node, shape = call.node, shaping.sizes(call.x)
    if node.op == "broadcast_like":
        other = shaping.sizes(call.value(1))
        axes = node.integers("lhs_axes") or range(len(other))
        new: Sequence[Size] = [other[axis] for axis in node.integers("rhs_axes") or axes]
    elif node.op == "broadcast_to":
        axes, new = range(len(node.integers("shape"))), node.integers("shape")
    else:
        axes, new = node.integers("axis"), node.integers("size")
    for axis, size in zip(axes, new, strict=True):
        shape[shaping.axis_of(call.x, axis)] = size or shape[axis]
    return shaping.expand(call.x, shape)


def take(call: NodeCall) -> Value:
    axis = shaping.axis_of(call.x, call.node.integer("axis", 0))
    return call.x.op("Gather", _indices(call, axis), axis=axis)


def pick(call: NodeCall) -> Value:
    x = call.x
    axis = shaping.axis_of(x, call.node.integer("axis", -1))
    indices = _indices(call, axis)
    if indices.rank < x.rank:
        indices = shaping.unsqueeze(indices, axis)
    y = x.op("GatherElements", indices, axis=axis)
    return y if call.node.flag("keepdims") else at_least_vector(shaping.squeeze(y, axis))


def _indices(call: NodeCall, axis: int) -> Value:
    """The second input, brought within an axis of the first."""
    indices = call.value(1).cast(INT64)
    size = shaping.squeeze(call.x.op("Shape", start=axis, end=axis + 1), 0)
    if call.node.text("mode") == "wrap":
        return indices.op("Mod", size)
    return indices.op("Clip", indices.like(0), size - 1)


def one_hot(call: NodeCall) -> Value:
    """An id out of range gives a row of `off_value`; ONNX's OneHot would wrap a negative one."""
    node, builder = call.node, call.builder
    depth = node.integer("depth", 1)
    classes = builder.op("Range", 0, depth, 1, dims=[depth])
    hot = shaping.unsqueeze(call.x.cast(INT64), -1).op("Equal", classes)
    on, off = node.number("on_value", 1.0), node.number("off_value", 0.0)
    return hot.op("Where", on, off).cast(dtype_of(call))


def constant(call: NodeCall) -> Value:
    node = call.node
    shape = node.integers("shape")
    if min(shape, default=0) < 1:
        call.unsized.add(node)
    fill = node.number("value", float(node.op == "_ones"))
    sizes = [max(size, 1) for size in shape or (1,)]
    return shaping.expand(call.builder.literal(fill, dtype_of(call)), sizes)


def arange(call: NodeCall) -> Value:
    node, dtype = call.node, dtype_of(call)
    start, step = node.number("start", 0.0), node.number("step", 1.0)
    stop, repeats = node.number("stop", None), node.integer("repeat", 1)
    if node.flag("infer_range") or not step:
        raise Unsupported("infer_range, or a step of 0")
    start, stop = (0.0, start) if stop is None else (start, stop)
    count = math.ceil((stop - start) / step)  # not //, which rounds 0.9 / 0.3 another way
    steps = call.builder.op("Range", 0, count, 1, dims=[count]).cast(dtype)
    # MXNet casts the start and the step, not the result.
    values = steps * steps.like(step) + steps.like(start)
    return values if repeats == 1 else _repeated(values, 0, repeats)


def arange_like(call: NodeCall) -> Value:
    node, x, axis = call.node, call.x, call.node.integer("axis", None)
    if node.integer("repeat", 1) != 1 or axis is None:
        raise Unsupported("repeat, or no axis")
    steps = functional.positions(x, axis, shaping.axis_of(x, axis) + 1).cast(x.dtype)
    return steps * x.like(node.number("step", 1.0)) + x.like(node.number("start", 0.0))
