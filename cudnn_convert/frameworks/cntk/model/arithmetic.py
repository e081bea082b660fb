"""Operations that compute within one sample."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.frameworks.cntk.file.ops import (
    ALL_AXES,
    ALL_STATIC_AXES,
    DYNAMIC_AXIS,
    LOG_FLOOR,
    LOG_THRESHOLD,
    SUM_OVER_TIME,
)
from cudnn_convert.frameworks.cntk.file.schema import DTYPES, Axis
from cudnn_convert.frameworks.cntk.model.dynamic_axes import BATCH, SEQUENCE, CntkValue, aligned
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import BatchNorm, Dropout
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value

_REDUCTIONS = {"LogSum": "LogSumExp"} | {n: n for n in ("Sum", "Mean", "Max", "Min", "Prod")}


def elementwise(function: Callable[..., Value]) -> Callable[..., CntkValue]:
    def convert(node: CntkNode, *items: CntkValue) -> CntkValue:
        shaped = aligned(items)
        # Broadcasting adds leading axes by itself, so a weight can stay as it is.
        values = [
            (new if old.dynamic else old).value for old, new in zip(items, shaped, strict=True)
        ]
        return shaped[0].holding(function(*values))

    return convert


def native(kind: str) -> Callable[..., CntkValue]:
    return elementwise(lambda x, *others: x.op(kind, *others).cast(x.dtype))


def is_zero(x: Value) -> Value:
    return x.op("Equal", x.like(0))


def log(x: Value) -> Value:
    return x.op("Greater", x.like(LOG_THRESHOLD)).op("Where", x.op("Log"), x.like(LOG_FLOOR))


def power(x: Value, exponent: Value) -> Value:
    """In CNTK a negative power of zero is zero, not infinite."""
    y, known = x.op("Pow", exponent), x.graph.literals.get(exponent)
    if known is not None and known.min() >= 0:
        return y
    return is_zero(x).op("Where", is_zero(exponent).cast(x.dtype), y)


def log_plus(x: Value, y: Value) -> Value:
    return x.op("Max", y) + (-(x - y).op("Abs")).op("Softplus")


def clip(x: Value, low: Value, high: Value) -> Value:
    """Where the bounds cross, whatever is not below the lower one becomes the upper one."""
    return x.op("Less", low).op("Where", low, x.op("Min", high))


def cast(node: CntkNode, x: CntkValue) -> CntkValue:
    """The whole graph has one floating-point type, so a narrower one only rounds."""
    dtype, own = DTYPES[node.attributes["newDataType"]], x.value.dtype
    if dtype.kind != "f":
        raise Unsupported("it casts to integers")
    return x.holding(x.value.cast(dtype).cast(own)) if dtype.itemsize < own.itemsize else x


def dropout(node: CntkNode, x: CntkValue) -> CntkValue:
    rate = node.attributes.get("dropoutRate", 0.0)
    return x.holding(apply(Dropout(rate, name=node.label), x.value))


def constant_like(node: CntkNode, x: CntkValue) -> CntkValue:
    fill = x.value.like(node.attributes["fillValue"])
    return x.holding(shaping.expand(fill, shaping.sizes(x.value)))


def over_sample(kind: str) -> Callable[[CntkNode, CntkValue], CntkValue]:
    """Without an axis, softmax, log_softmax and hardmax take all of a sample together."""

    def convert(node: CntkNode, x: CntkValue) -> CntkValue:
        y = x.flat().op(kind, axis=-1)
        return x.holding(y if x.rank == 1 else shaping.reshape(y, shaping.sizes(x.value)))

    return convert


def times(node: CntkNode, matrix: CntkValue, x: CntkValue) -> CntkValue:
    """In NumPy's order, x's last axes against the matrix's first."""
    if node.op == "TransposeTimes":
        matrix = matrix.widened(2)
        matrix = matrix.holding(shaping.swap(matrix.value, -1, -2))
    kept = node.attributes["outputRank"]
    matrix = matrix.widened(kept)
    summed = matrix.rank - kept
    x = x.widened(summed)
    if (kept, summed, matrix.dynamic) == (1, 1, 0):
        y = x.holding(x.value.op("MatMul", matrix.value))
    else:
        dynamic = max(x.dynamic, matrix.dynamic)
        left, right = x.widened(dynamic=dynamic).value, matrix.widened(dynamic=dynamic).value
        rows, columns = shaping.sizes(left)[dynamic : left.rank - summed], shaping.sizes(right)
        product = _as_matrices(left, dynamic, len(rows)).op(
            "MatMul", _as_matrices(right, dynamic, summed)
        )
        sizes = [*shaping.sizes(product)[:dynamic], *rows, *columns[dynamic + summed :]]
        y = CntkValue(shaping.reshape(product, sizes), dynamic, x.lengths or matrix.lengths)
    if node.attributes.get("inferInputRankToMap") == SUM_OVER_TIME and y.dynamic == SEQUENCE:
        return CntkValue(functional.reduce(y.padded(0), "Sum", [1]), BATCH)
    return y


def _as_matrices(x: Value, dynamic: int, row_axes: int) -> Value:
    sizes, cut = shaping.sizes(x), dynamic + row_axes
    parts = shaping.product(sizes[dynamic:cut]), shaping.product(sizes[cut:])
    return shaping.reshape(x, [*sizes[:dynamic], *parts])


def classes(ids: CntkValue) -> Value:
    """A plain cast would take -0.5 for class 0."""
    return ids.value.op("Floor").cast(INT64)


def one_hot(node: CntkNode, ids: CntkValue) -> CntkValue:
    count = node.attributes["numClass"]
    every = ids.value.graph.op("Range", 0, count, 1, dims=[count])
    hot = shaping.unsqueeze(classes(ids), ids.value.rank).op("Equal", every)
    y = ids.holding(hot.cast(ids.value.dtype))
    return y.holding(shaping.move(y.value, -1, y.axis(node.attributes["onehotAxis"])))


def gather(node: CntkNode, ids: CntkValue, table: CntkValue) -> CntkValue:
    if table.dynamic:
        raise Unsupported("it gathers from something other than a weight")
    axis = table.axis(node.attributes["axis"]) if "axis" in node.attributes else 0
    if axis:
        raise Unsupported("it gathers along an axis other than the first")
    return ids.holding(functional.embedding(ids.value, table.value))


def reduced_axes(node: CntkNode) -> list[Axis]:
    return list(node.attributes.get("axisVec") or [node.attributes["axis"]])


def reduce_elements(node: CntkNode, x: CntkValue) -> CntkValue:
    attributes = node.attributes
    name, keep = attributes["reductionOpName"], attributes.get("reductionKeepDimensions", True)
    listed = reduced_axes(node)
    numbers = {axis.number for axis in listed}
    if numbers & {ALL_AXES, DYNAMIC_AXIS}:
        raise Unsupported("it reduces over the batch, as only training does")
    if ALL_STATIC_AXES in numbers:
        y = _reduced(x.flat(), name, [-1], keep=False)
        return x.holding(y).widened(x.rank if keep else 0)
    x = x.widened(max(numbers) + 1)
    return x.holding(_reduced(x.value, name, [x.axis(axis) for axis in listed], keep))


def _reduced(x: Value, name: str, axes: list[int], keep: bool) -> Value:
    if name in _REDUCTIONS:
        return functional.reduce(x, _REDUCTIONS[name], axes, keep)
    if name not in ("Argmax", "Argmin") or len(axes) > 1:
        raise Unsupported(f"the reduction {name}")
    return x.op(f"Arg{name[3:].title()}", axis=axes[0], keepdims=int(keep)).cast(x.dtype)


def top_k(node: CntkNode, x: CntkValue) -> list[CntkValue]:
    axis, count = x.axis(node.attributes["axis"]), node.attributes["numItems"]
    both = x.value.graph.multi("TopK", 2, x.value, [count], axis=axis)
    return [x.holding(value.cast(x.value.dtype)) for value in both]


def batch_norm(
    node: CntkNode, x: CntkValue, *statistics: CntkValue, layer: BatchNorm | None = None
) -> CntkValue:
    """Spatial statistics are by channel; otherwise there is one for each element of a sample."""
    vectors = [item.flat() for item in statistics[:4]]
    spatial = node.attributes["spatial"]
    size = x.shape[0] if spatial and x.rank else math.prod(size or 0 for size in x.shape)
    if any(item.dynamic for item in statistics) or {v.shape for v in vectors} != {(size,)}:
        raise ShapeError(f"its statistics do not fit its input {x.value}")

    if layer and x.dynamic and x.rank == 1:
        return x.holding(apply(replace(layer, axis=x.dynamic), x.value))

    def normalise(batch: Value) -> Value:
        as_it_is = batch.rank == 2 or (spatial and x.rank)
        rows = batch if as_it_is else shaping.regroup(batch, 1, batch.rank)
        if layer:
            y = apply(layer, rows)
        else:
            y = rows.op("BatchNormalization", *vectors, epsilon=float(node.attributes["epsilon"]))
        return y if as_it_is else shaping.reshape(y, shaping.sizes(batch))

    return x.per_sample(normalise)


def cosine(node: CntkNode, x: CntkValue, y: CntkValue) -> CntkValue:
    left, right = aligned([x, y])
    a, b = left.flat(), right.flat()
    norms = functional.reduce(a, "L2", [-1]) * functional.reduce(b, "L2", [-1])
    return left.holding(functional.reduce(a * b, "Sum", [-1]) / norms)
