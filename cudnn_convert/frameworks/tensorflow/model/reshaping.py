"""Ops that make, move and pick elements. On constants and sizes they are done at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import MAX_RANK
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.constants import SLICE_MASKS, SMALL, numpy_index
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.op_call import (
    Handler,
    Item,
    OpCall,
    checked_axis,
    is_known,
    shape_of,
    sizes_item,
    tidy,
)
from cudnn_convert.frameworks.tensorflow.model.tracer import Size, dims_of
from cudnn_convert.graph import shaping
from cudnn_convert.graph.layers import Embedding
from cudnn_convert.graph.nodes import BOOL, INT64, Unsupported, Value


def _shape(at: OpCall) -> Item:
    dims = shape_of(at.item(at.port))
    if at.op.kind == "Size":
        return sizes_item(at.graph.quotient(dims, []))
    return sizes_item(len(dims) if at.op.kind == "Rank" else dims)


def _filled(at: OpCall, dims: Sequence[Size], filler: Item) -> Item:
    numbers = [size for size in dims if isinstance(size, int)]
    is_small = len(numbers) == len(dims) and math.prod(numbers) <= SMALL
    if is_small and isinstance(filler, np.ndarray):
        return np.full(numbers, filler, filler.dtype)
    x = at.translator.as_value(filler)
    return at.with_fill(shaping.expand(x, [at.graph.free(size) for size in dims]), x)


def _filled_like(at: OpCall) -> Item:
    number = np.asarray(at.op.kind == "OnesLike").astype(at.dtype("T"))
    return _filled(at, shape_of(at.item(0)), tidy(number))


def _range(at: OpCall) -> Item:
    bounds = at.items()
    count = None
    if all(map(is_known, bounds)):
        count = max(0, math.ceil((bounds[1] - bounds[0]) / bounds[2]))
        if count <= SMALL:
            return np.asarray(bounds[0] + np.arange(count) * bounds[2], bounds[0].dtype)
    if at.value(1).dtype == INT64 and is_known(bounds[0]) and is_known(bounds[2]):
        count = at.sizes(1)[0] if (bounds[0], bounds[2]) == (0, 1) else count
    return at.graph.op("Range", *map(at.value, range(3)), dims=[count])


def _reshape(at: OpCall) -> Item:
    x, dims = at.item(0), at.sizes(1)
    if isinstance(at.item(1), Value):  # any of these sizes may be -1
        return at.value(0).op("Reshape", at.value(1), dims=[None] * len(dims))
    if not isinstance(x, Value) and not all(isinstance(size, int) for size in dims):
        return views.reshape(at.value(0), dims)
    if shape_of(x) == dims:
        return x
    shape: Any = dims  # all numbers, unless x is a value
    return at.moved(lambda array: array.reshape(shape), lambda x: views.reshape(x, dims))


def _transpose(at: OpCall) -> Item:
    x = at.item(0)
    order = at.axes(1, len(shape_of(x)))
    if order == sorted(order):
        return x
    if isinstance(x, Tensor):
        return at.translator.weights.derived(x, x.transpose(*order))
    return at.moved(lambda array: array.transpose(order), lambda x: views.transpose(x, order))


def _expand_dims(at: OpCall) -> Item:
    (axis,) = at.axes(1, len(shape_of(at.item(0))) + 1)
    return at.moved(lambda array: np.expand_dims(array, axis), lambda x: views.unsqueeze(x, axis))


def _squeeze(at: OpCall) -> Item:
    dims = shape_of(at.item(0))
    axes = sorted({checked_axis(axis, len(dims)) for axis in at.attribute("squeeze_dims")})
    if not axes and any(isinstance(size, str) for size in dims):
        raise Unsupported("it drops whichever axes have size 1; fix the sizes with --input-shape")
    axes = axes or [axis for axis, size in enumerate(dims) if size == 1]

    def on_value(x: Value) -> Value:
        for axis in reversed(axes):
            x = views.squeeze(x, axis)
        return x

    return at.moved(lambda array: array.squeeze(tuple(axes)), on_value)


def _concat(at: OpCall) -> Item:
    parts = at.items()
    place = 0 if at.op.kind == "Concat" else len(parts) - 1
    del parts[place]
    (axis,) = at.axes(place, len(shape_of(parts[0])))
    if all(isinstance(part, np.ndarray) for part in parts):
        return tidy(np.concatenate(parts, axis))
    if all(isinstance(part, Tensor) for part in parts):
        return at.translator.weights.joined(parts, axis)
    values = [at.translator.as_value(part) for part in parts if 0 not in shape_of(part)]
    lengths = [x.shape[0] if x.rank == 1 and x.dtype == INT64 else None for x in values]
    if all(lengths) and sum(filter(None, lengths)) <= MAX_RANK and any(map(is_known, parts)):
        indices = (index for index in range(len(at.op.inputs)) if index != place)
        return sizes_item([size for index in indices for size in at.sizes(index)])
    return views.concat(values, axis)


def _pack(at: OpCall) -> Item:
    parts = at.items()
    axis = checked_axis(at.attribute("axis"), len(shape_of(parts[0])) + 1)
    if all(isinstance(part, np.ndarray) for part in parts):
        return tidy(np.stack(parts, axis))
    values = [at.translator.as_value(part) for part in parts]
    if not values[0].rank and values[0].dtype == INT64:
        return sizes_item([at.sizes(index)[0] for index in range(len(parts))])
    y = views.stack(values, axis)
    is_uniform = len({at.graph.fill_of(x) for x in values}) == 1
    return at.with_fill(y, values[0]) if is_uniform else y


def _unpack(at: OpCall) -> Item:
    at.ignore("num")
    axis, port = checked_axis(at.attribute("axis"), len(shape_of(at.item(0)))), at.port
    return at.moved(lambda array: array.take(port, axis), lambda x: views.select(x, axis, port))


def _split(at: OpCall) -> Item:
    data, place = (1, 0) if at.op.kind == "Split" else (0, 2)
    dims, count = shape_of(at.item(data)), at.attribute("num_split")
    (axis,) = at.axes(place, len(dims))
    sizes = [at.graph.combine("FloorDiv", dims[axis], count)] * count if data else at.sizes(1)
    if -1 in sizes:
        rest = dims[axis]
        for size in sizes:
            rest = rest if size == -1 else at.graph.combine("Sub", rest, size)
        sizes[sizes.index(-1)] = rest
    ends: list[Size] = [0]
    for size in sizes[: at.port + 1]:
        ends.append(at.graph.combine("Add", ends[-1], size))
    return _indexed(at, [*[slice(None)] * axis, slice(*ends[-2:])], data)


def _slice(at: OpCall) -> Item:
    """A size that is computed at run time is taken not to be -1."""
    index = []
    for start, size, whole in zip(at.sizes(1), at.sizes(2), shape_of(at.item(0)), strict=True):
        takes_rest = size == -1 or (start, size) == (0, whole)
        index.append(slice(start, None if takes_rest else at.graph.combine("Add", start, size)))
    return _indexed(at, index)


def _strided_slice(at: OpCall) -> Item:
    at.ignore(*SLICE_MASKS)  # `numpy_index` reads them
    index = numpy_index(at.op, zip(at.sizes(1), at.sizes(2), at.constant(3), strict=True))
    if ... in index:
        place, used = index.index(...), sum(part not in (None, ...) for part in index)
        index[place : place + 1] = [slice(None)] * (len(shape_of(at.item(0))) - used)
    return _indexed(at, index)


def _indexed(at: OpCall, index: Sequence[Any], data: int = 0) -> Item:
    """NumPy's indexing, with sizes for numbers."""

    def on_value(x: Value) -> Value:
        axis = 0
        for part in index:
            if part is None:
                x = views.unsqueeze(x, axis)
            elif isinstance(part, slice):
                x = cut(x, axis, part)
            elif isinstance(part, int):
                x = views.select(x, axis, part)
            else:
                x = x.op("Gather", at.size_value(part), axis=axis)
            axis += not isinstance(part, int | str)
        return x

    bounds = ((p.start, p.stop) if isinstance(p, slice) else (p,) for p in index)
    if any(isinstance(bound, str) for bound in itertools.chain(*bounds)):
        return on_value(at.value(data))
    return at.moved(lambda array: array[tuple(index)], on_value, data)


def cut(x: Value, axis: int, part: slice[Any, Any, Any]) -> Value:
    graph, step = views.tracer_of(x), part.step or 1
    start, stop = part.start, part.stop
    if step == 1 and start in (None, 0) and stop in (None, x.dims[axis]):
        return x
    if step == -1 and start in (None, -1) and stop is None:
        return views.reverse(x, axis)
    if not (isinstance(start, str) or isinstance(stop, str)):
        return shaping.cut(x, axis, start, stop, step)
    if step < 0:
        raise Unsupported("a backward slice with bounds that are computed at run time")
    stop = shaping.END if stop is None else stop
    bounds = graph.size_vector([start or 0]), graph.size_vector([stop])
    dims = [None if place == axis else size for place, size in enumerate(x.dims)]
    return x.op("Slice", *bounds, [axis], [step], dims=dims)


def _reverse(at: OpCall) -> Item:
    if at.op.kind == "Reverse":
        axes = [axis for axis, marked in enumerate(at.constant(1)) if marked]
    else:
        axes = at.axes(1, len(shape_of(at.item(0))))
    steps = (-1 if axis in axes else 1 for axis in range(max(axes, default=-1) + 1))
    return _indexed(at, [slice(None, None, step) for step in steps])


def _reverse_sequence(at: OpCall) -> Item:
    x, lengths = at.value(0), at.value(1)
    time, batch = (checked_axis(at.attribute(name), x.rank) for name in ("seq_dim", "batch_dim"))
    if at.graph.fill_of(lengths) == x.dims[time]:
        return views.reverse(x, time)
    order = [time, batch, *(axis for axis in range(x.rank) if axis not in (time, batch))]
    y = views.reverse(views.transpose(x, order), 0, lengths)
    return views.transpose(y, [order.index(axis) for axis in range(x.rank)])


def _tile(at: OpCall) -> Item:
    x, counts = at.value(0), at.sizes(1)
    if all(count == 1 for count in counts):
        return x
    dims = [at.graph.combine("Mul", *pair) for pair in zip(dims_of(x), counts, strict=True)]
    return at.with_fill(x.op("Tile", at.graph.size_vector(counts), dims=dims), x)


def _pad(at: OpCall) -> Item:
    x, amounts = at.value(0), at.item(1)
    if not isinstance(amounts, np.ndarray):
        amounts = sizes_item(_flat_sizes(at, at.value(1))).reshape(-1, 2)
    pairs = amounts.tolist()
    if at.op.kind == "MirrorPad":
        is_reflected = at.attribute("mode") == "REFLECT"
        for axis, (before, after) in enumerate(at.constant(1)):
            first = int(is_reflected)
            parts = [shaping.cut(x, axis, first, first + before)] if before else []
            parts += [shaping.cut(x, axis, -after - first, -first or None)] if after else []
            mirrored = [views.reverse(part, axis) for part in parts]
            place = 1 if before else 0
            x = shaping.concat([*mirrored[:place], x, *mirrored[place:]], axis)
        return x
    dims = [
        at.graph.combine("Add", size, at.graph.combine("Add", *pair))
        for size, pair in zip(dims_of(x), pairs, strict=True)
    ]
    y = x.cast(INT64) if x.dtype == BOOL else x  # Pad takes no booleans in onnxruntime
    fill = at.value(2).cast(y.dtype) if at.op.kind == "PadV2" else y.like(0)
    pads = at.graph.size_vector(amounts.T.ravel().tolist())
    return y.op("Pad", pads, fill, dims=dims).cast(x.dtype)


def _flat_sizes(at: OpCall, x: Value) -> list[Size]:
    flat = views.reshape(x, [-1])
    return [at.graph.size_of(views.select(flat, 0, place)) for place in range(flat.shape[0] or 0)]


def _gather(at: OpCall) -> Item:
    table, ids = at.item(0), at.item(1)
    (axis,) = at.axes(2, len(shape_of(table))) if at.op.kind == "GatherV2" else [0]
    batch_axes = at.attribute("batch_dims")
    if batch_axes:
        if batch_axes != 1 or axis != 1:
            raise Unsupported("a gather with more than one batch axis, or along a later axis")
        x, index = at.value(0), at.value(1)
        dims = [*index.dims, *x.dims[2:]]
        return x.op("GatherND", views.unsqueeze(index, -1), batch_dims=1, dims=dims)
    if isinstance(table, np.ndarray) and is_known(ids) and ids.size <= SMALL:
        return at.moved(lambda array: array.take(ids, axis), lambda x: x)
    if isinstance(table, Tensor) and axis == 0:
        return look_up(at, table, at.value(1))
    return at.value(0).op("Gather", at.value(1), axis=axis)


def look_up(at: OpCall, table: Tensor, ids: Value) -> Value:
    if table.ndim != 2 or not is_float(table.dtype):
        return at.translator.as_value(table).op("Gather", ids)
    return at.translator.weights.apply(Embedding(table), ids)


def _gather_nd(at: OpCall) -> Item:
    """As one lookup in the flattened leading axes."""
    x, index = at.value(0), at.value(1)
    depth, dims = index.shape[-1], dims_of(x)
    if depth is None:
        raise Unsupported("the length of its indices is not known")
    flat = views.select(index, index.rank - 1, 0)
    for axis in range(1, depth):
        flat = flat * at.size_value(dims[axis]) + views.select(index, index.rank - 1, axis)
    return views.reshape(x, [-1, *dims[depth:]]).op("Gather", flat)


def _list_difference(at: OpCall) -> Item:
    removed = at.constant(1)
    kept = [(item, place) for place, item in enumerate(at.constant(0)) if item not in removed]
    return sizes_item([pair[at.port] for pair in kept])


def _band(at: OpCall) -> Item:
    x = at.value(0)
    rows, columns = map(at.positions, dims_of(x)[-2:])
    below = views.unsqueeze(rows, 1) - columns
    for distance, limit in ((below, at.constant(1)), (-below, at.constant(2))):
        if limit >= 0:
            inside = distance.op("LessOrEqual", limit)
            x = inside.op("And", x) if x.dtype == BOOL else inside.op("Where", x, x.like(0))
    return x


def _broadcast_shapes(at: OpCall) -> Item:
    pairs = itertools.zip_longest(at.sizes(0)[::-1], at.sizes(1)[::-1], fillvalue=1)
    return sizes_item([at.graph.combine("Max", *pair) for pair in pairs][::-1])


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("Shape", "ShapeN", "Size", "Rank", "VariableShape"), _shape),
    **dict.fromkeys(("ZerosLike", "OnesLike"), _filled_like),
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Reverse", "ReverseV2"), _reverse),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), _gather),
    "Fill": lambda at: _filled(at, at.sizes(0), at.item(1)),
    "BroadcastTo": lambda at: _filled(at, at.sizes(1), at.item(0)),
    "BroadcastArgs": _broadcast_shapes,
    "Range": _range,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "ExpandDims": _expand_dims,
    "Squeeze": _squeeze,
    "Pack": _pack,
    "Unpack": _unpack,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "ReverseSequence": _reverse_sequence,
    "Tile": _tile,
    "GatherNd": _gather_nd,
    "ListDiff": _list_difference,
    "MatrixBandPart": _band,
}
