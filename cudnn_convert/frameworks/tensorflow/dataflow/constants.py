"""What a graph's values are before it runs: constants, static shapes and slices."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import MAX_DEPTH, MAX_RANK, check_expansion, check_limit
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    SUMS,
    VARIABLES,
    Edge,
    Op,
    origin,
    passed_on,
)
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, tf

SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
SMALL = 64
"""A constant of at most this many numbers may be a shape or a setting, so it is loaded at once."""


def constant_tensor(op: Op) -> Tensor | None:
    proto = op.attribute("value", "tensor") if op.kind == "Const" else None
    if proto is None or proto.dtype not in DTYPES:
        return None
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    check_limit(len(shape), MAX_RANK, "a tensor's rank")

    def load() -> Array:
        # A short list of values repeats its last one.
        if not proto.tensor_content:
            check_expansion(8 * math.prod(shape), proto.ByteSize(), op.name)
        return np.asarray(tf.make_ndarray(proto))

    return Tensor(DTYPES[proto.dtype], shape, load) if min(shape, default=0) >= 0 else None


def small_constant(value: Edge) -> Any:
    """As a Python number or nested list; None if it is anything else."""
    op = origin(value).op
    tensor = constant_tensor(op)
    if not tensor or tensor.size > SMALL:
        return None
    # An unrolled graph has thousands of these axes, for which TensorFlow's decoder is slow.
    integers = op.attribute("value", "tensor").int_val
    if integers and tensor.shape == () and tensor.dtype == np.int32:
        return integers[0]
    return tensor.load().tolist()


def scalar(value: Edge) -> float | None:
    op = origin(value).op
    found = small_constant(op.source(0) if op.kind == "Cast" else value)
    return found if isinstance(found, int | float) else None


def _filling(value: Edge) -> Op:
    """The op that made a value's elements, before they were moved or repeated."""
    op = origin(value).op
    for _ in range(8):
        if op.kind in ("ExpandDims", "Cast", "Reshape", "Transpose", "Tile"):
            op = op.source(0).op
    return op


def is_zero(value: Edge) -> bool:
    op = _filling(value)
    if op.kind == "Const":  # without loading it: a state of zeros may be large
        proto = op.attribute("value", "tensor")
        listed = (*proto.float_val, *proto.double_val, *proto.half_val, *proto.int_val)
        return not any(listed) and not proto.tensor_content.strip(b"\0")
    return op.kind == "ZerosLike" or (op.kind == "Fill" and scalar(op.source(1)) == 0)


def is_ones(value: Edge) -> bool:
    op = _filling(value)
    if tensor := constant_tensor(op):
        return not is_zero(value) and bool((tensor.load() == 1).all())
    return op.kind == "OnesLike" or (op.kind == "Fill" and scalar(op.source(1)) == 1)


def is_filler(op: Op) -> bool:
    """A constant of zeros that no variable was frozen to, such as an initial state."""
    if op.kind != "Const" or op.attribute("value", "tensor").tensor_content:
        return False
    return is_zero(Edge(op)) and not any(u.kind in ("Identity", *SUMS) for u in op.consumers)


def is_full_length(lengths: Edge, sequence: Edge, time_axis: int) -> bool:
    """Whether every row gets the sequence's own length, as Keras fills in where it has no mask."""
    if lengths.op.kind != "Fill":
        return False
    length = lengths.op.source(1)
    if (number := scalar(length)) is not None:
        return (static_shape(sequence) or [])[time_axis : time_axis + 1] == [number]
    return is_axis_size(length.op)


def is_axis_size(op: Op) -> bool:
    """Whether it is cut from a shape, as `tf.shape(x)[0]` is. A static shape is a constant."""
    return op.kind == "StridedSlice" and op.source(0).op.kind in ("Shape", "Const")


def static_shape(value: Edge, depth: int = 0) -> list[int | None] | None:
    """As far as the graph notes it, or builds it from constants."""
    op = value.op
    noted = op.attribute("_output_shapes", "list")
    shape = _dimensions(noted.shape[value.port]) if noted and noted.shape[value.port :] else None
    if (shape and all(shape[::2])) or depth > MAX_DEPTH:
        return shape
    built = _built_shape(value, depth + 1)
    if shape is None or built is None or len(built) != len(shape):
        return built if shape is None else shape
    return [size or other for size, other in zip(shape, built, strict=True)]


def _built_shape(value: Edge, depth: int) -> list[int | None] | None:
    op = value.op
    if op.kind in ("Placeholder", "PlaceholderWithDefault", *VARIABLES):
        return _dimensions(op.attribute("shape", "shape")) or None
    if tensor := constant_tensor(op):
        return list(tensor.shape)
    if op.kind in ("Fill", "Reshape", "BroadcastTo"):
        return _sizes(op.source(0 if op.kind == "Fill" else 1))
    if op.kind == "Tile":  # a learned initial state, repeated for each row of the batch
        shape, counts = static_shape(op.inputs[0], depth), _sizes(op.source(1))
        pairs = zip(shape, counts, strict=False) if shape and counts else ()
        return [size * count if size and count else None for size, count in pairs] or None
    if op.kind.startswith("CudnnRNN") and value.port in (1, 2):
        return static_shape(op.source(value.port), depth)
    if earlier := passed_on(value):
        return static_shape(earlier, depth)
    if op.kind in ("Cast", "ZerosLike", "ReverseV2", "ReverseSequence"):
        return static_shape(op.inputs[0], depth)
    adds_or_moves_axes = op.kind in ("Transpose", "ExpandDims", "Pack")
    if not adds_or_moves_axes or (shape := static_shape(op.inputs[0], depth)) is None:
        return None
    axes = op.attribute("axis", "i", 0) if op.kind == "Pack" else small_constant(op.source(1))
    if op.kind == "Transpose":
        return [shape[axis] for axis in axes] if axes and len(axes) == len(shape) else None
    if not isinstance(axes, int):
        return None
    at = axes % (len(shape) + 1)
    return [*shape[:at], len(op.inputs) if op.kind == "Pack" else 1, *shape[at:]]


def _sizes(vector: Edge) -> list[int | None] | None:
    packed = list(map(scalar, vector.op.inputs)) if vector.op.kind == "Pack" else None
    sizes = packed or small_constant(vector)
    if not isinstance(sizes, list):
        return None
    return [size if isinstance(size, int) and size > 0 else None for size in sizes]


def _dimensions(proto: Any) -> list[int | None] | None:
    if proto is None or proto.unknown_rank:
        return None
    return [dim.size if dim.size > 0 else None for dim in proto.dim]


def slice_index(op: Op) -> tuple[Any, ...]:
    """A StridedSlice as NumPy's index; empty unless its bounds are constants."""
    bounds = [small_constant(op.source(index)) for index in (1, 2, 3)]
    if not all(isinstance(bound, list) for bound in bounds):
        return ()
    return tuple(numpy_index(op, zip(*bounds, strict=True)))


def numpy_index(op: Op, bounds: Iterable[tuple[Any, Any, int]]) -> list[Any]:
    """Applies a StridedSlice's masks to the begin, end and step of each axis."""
    masks = {name: op.attribute(name, "i", 0) for name in SLICE_MASKS}
    index: list[Any] = []
    for axis, (begin, end, step) in enumerate(bounds):
        marked = {name for name, mask in masks.items() if mask >> axis & 1}
        if "ellipsis_mask" in marked:
            index.append(...)
        elif "new_axis_mask" in marked:
            index.append(None)
        elif "shrink_axis_mask" in marked:
            index.append(begin)
        else:
            start = None if "begin_mask" in marked else begin
            index.append(slice(start, None if "end_mask" in marked else end, step))
    return index
