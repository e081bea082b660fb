"""What a graph's values are before it runs: weights, constants and static shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import MAX_DEPTH, MAX_RANK, check_expansion, check_limit
from cudnn_convert.core.arrays import Array, common_dtype, is_float
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    VARIABLES,
    Edge,
    ExpandedGraph,
    Op,
    origin,
)
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, tf

SUMS = frozenset({"Add", "AddV2", "BiasAdd", "AddN"})

_SMALL = 64
_REARRANGED_INPUT = {"Split": 1} | dict.fromkeys(
    ("SplitV", "StridedSlice", "Slice", "Transpose", "Reshape", "Unpack", "Squeeze", "ExpandDims"),
    0,
)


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
    tensor = constant_tensor(origin(value).op)
    return tensor.load().tolist() if tensor and tensor.size <= _SMALL else None


def scalar(value: Edge) -> float | None:
    op = origin(value).op
    found = small_constant(op.source(0) if op.kind == "Cast" else value)
    return found if isinstance(found, int | float) else None


def is_zero(value: Edge) -> bool:
    op = origin(value).op
    for _ in range(8):
        if op.kind not in ("ExpandDims", "Cast", "Reshape", "Transpose", "Tile"):
            break
        op = op.source(0).op
    if op.kind == "Const":
        proto = op.attribute("value", "tensor")
        listed = (*proto.float_val, *proto.double_val, *proto.half_val)
        return not any(listed) and not proto.tensor_content.strip(b"\0")
    return op.kind == "ZerosLike" or (op.kind == "Fill" and scalar(op.source(1)) == 0)


def is_filler(op: Op) -> bool:
    """A constant of zeros that no variable was frozen to, such as an initial state."""
    if op.kind != "Const" or op.attribute("value", "tensor").tensor_content:
        return False
    return is_zero(Edge(op)) and not any(u.kind in ("Identity", *SUMS) for u in op.consumers)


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
    unchanged = op.kind in ("Cast", "ZerosLike", "ReverseV2", "ReverseSequence")
    if not op.inputs or not (
        unchanged or origin(value) != value or op.kind in ("Transpose", "ExpandDims", "Pack")
    ):
        return None
    shape = static_shape(op.inputs[value.port if op.kind == "IdentityN" else 0], depth)
    if shape is None or op.kind not in ("Transpose", "ExpandDims", "Pack"):
        return shape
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


class GraphWeights:
    """Ties a graph's variables and constants to stored tensors, and follows what is made of them.

    A weight's key is its name in the checkpoint or, for a constant, its node's name.
    """

    def __init__(
        self, graph: ExpandedGraph, stored: Mapping[str, Tensor], object_keys: Mapping[int, str]
    ) -> None:
        self.keys: dict[Op, str] = {}
        self.tensors = dict(stored)
        self.assigned: dict[Op, list[Op]] = {}
        """The ops that assign to each variable."""
        self._folded: dict[Edge, Tensor | None] = {}
        self._expressions: dict[Hashable, Tensor] = {}
        self._stored_bytes = sum(tensor.nbytes for tensor in stored.values())
        named: dict[Hashable, str] = {}
        for op in graph.ops:
            if op.kind in ("Assign", "AssignVariableOp"):
                self.assigned.setdefault(op.source(0).op, []).append(op)
            elif (tensor := constant_tensor(op)) and tensor.ndim and is_float(tensor.dtype):
                if (op.home, op.name) not in named:
                    own = f"{op.home[1]}/{op.name}" if op.name in self.tensors else op.name
                    key = named[op.home, op.name] = unique_name(own, self.tensors)
                    self.tensors[key] = tensor
                    if tensor.nbytes < 1 << 31:  # no protobuf holds more
                        self._stored_bytes += tensor.nbytes
                self.keys[op] = named[op.home, op.name]
        self._restored_names: dict[Op, list[str]] = {}
        for op in graph.ops:
            if op.kind in VARIABLES:
                restored = (self.restored_key(step.source(1)) for step in self.assigned.get(op, ()))
                candidates = (op.name, *restored, re.sub(r"/part_[0-9]+\Z", "", op.name))
            else:
                candidates = (object_keys.get(graph.objects.get(op, -1)),)
            if found := next((key for key in candidates if key in stored), None):
                self.keys[op] = found

    def restored_key(self, value: Edge) -> str | None:
        op = value.op
        if op.kind not in ("RestoreV2", "RestoreSlice", "Restore"):
            return None
        if op not in self._restored_names:
            proto = op.source(1).op.attribute("value", "tensor")
            self._restored_names[op] = [n.decode() for n in proto.string_val] if proto else []
        names = self._restored_names[op]
        return names[value.port] if value.port < len(names) else None

    def roots(self, value: Edge) -> list[str] | None:
        """The weights of which a value is a rearrangement; None if anything else goes into it."""
        found: dict[str, None] = {}
        seen, pending = set(), [value]
        while pending:
            op = origin(pending.pop()).op
            if op in seen:
                continue
            seen.add(op)
            if op in self.keys:
                found[self.keys[op]] = None
            elif op.kind == "Cast" or op.kind in _REARRANGED_INPUT:
                pending.append(op.source(_REARRANGED_INPUT.get(op.kind, 0)))
            elif op.kind in ("ConcatV2", "Concat", "Pack") or _packs(op):
                pending += reversed(op.inputs[3:] if _packs(op) else op.inputs)
            elif op.kind not in ("Const", "Fill", "ZerosLike"):
                return None
        return list(found)

    def fold(self, value: Edge, depth: int = 0) -> Tensor | None:
        """The value, if it is a rearrangement of weights. Equal expressions give one object."""
        value = origin(value)
        if value not in self._folded:
            self._folded[value] = None  # ends a cycle
            self._folded[value] = self._fold(value, depth + 1) if depth < MAX_DEPTH else None
        return self._folded[value]

    def _fold(self, value: Edge, depth: int) -> Tensor | None:
        op = value.op
        if is_filler(op) and op in self.keys:  # each call of a Keras LSTM has zeros of its own
            zeros = self.tensors[self.keys[op]]
            return self._shared((zeros.shape, zeros.dtype), zeros)
        if op in self.keys:
            partitioned = op.name != self.keys[op] and re.search(r"/part_[0-9]+\Z", op.name)
            return None if partitioned else self.tensors[self.keys[op]]
        if op.kind in ("ConcatV2", "Pack") or _packs(op):
            return self._join(op, depth)
        if op.kind == "Fill":
            shape, filler = static_shape(value), scalar(op.source(1))
            dtype = DTYPES.get(op.attribute("T", "type"))
            if shape is None or not all(shape) or filler is None or dtype is None:
                return None
            sizes = tuple(size or 0 for size in shape)
            return self._shared((sizes, filler, dtype), Tensor.full(sizes, filler, dtype))
        if op.kind not in ("Cast", "ZerosLike", *_REARRANGED_INPUT):
            return None
        data = _REARRANGED_INPUT.get(op.kind, 0)
        tensor = self.fold(op.source(data), depth)
        settings = [small_constant(v) for index, v in enumerate(op.inputs) if index != data]
        if tensor is None or None in settings:
            return None
        if op.kind == "Cast":  # mixed precision: the variable's own type is the one to keep
            to = DTYPES.get(op.attribute("DstT", "type"))
            return tensor if to is not None and is_float(to) else None
        if op.kind == "ZerosLike":
            return self._shared((op.kind, tensor), Tensor.full(tensor.shape, 0.0, tensor.dtype))
        function = _rearrangement(value, settings)
        if function is None:
            return None
        shape = list(function(np.broadcast_to(np.zeros((), bool), tensor.shape)).shape)
        masks = sorted((name, a.i) for name, a in op.node.attr.items() if a.HasField("i"))
        key = (op.kind, value.port, tensor, repr(settings), *masks)
        return self._shared(key, tensor.derive(function, [size or 0 for size in shape]))

    def _join(self, op: Op, depth: int) -> Tensor | None:
        inputs = op.inputs[3:] if _packs(op) else op.inputs[: -1 if op.kind != "Pack" else None]
        folded = [self.fold(value, depth) for value in inputs]
        parts = [part for part in folded if part]
        axis = scalar(op.source(-1)) if op.kind == "ConcatV2" else op.attribute("axis", "i", 0)
        if not parts or len(parts) < len(folded) or not isinstance(axis, int):
            return None
        dtype = common_dtype({part.dtype for part in parts})
        if op.kind == "Pack":
            at = axis % (parts[0].ndim + 1)
            parts = [part.reshape(*part.shape[:at], 1, *part.shape[at:]) for part in parts]
        elif _packs(op):
            parts = [part.reshape(part.size) for part in parts]
        joined = concatenate([part.astype(dtype) for part in parts], axis)
        return self._shared((op.kind, axis, *folded), joined.once())

    def _shared(self, expression: Hashable, tensor: Tensor) -> Tensor:
        check_expansion(tensor.nbytes, self._stored_bytes, "a constant that the graph computes")
        return self._expressions.setdefault(expression, tensor)


def _packs(op: Op) -> bool:
    return op.kind.startswith("CudnnRNNCanonicalToParams") or bool(
        op.lowered and op.lowered.role == "pack"
    )


def _rearrangement(value: Edge, settings: list[Any]) -> Callable[[Array], Array] | None:
    op, port = value
    if op.kind == "Split":
        count = op.attribute("num_split", "i", 1)
        check_limit(count, 1 << 16, f"the number of outputs of {op.name}")
        return lambda array: np.split(array, count, settings[0])[port]
    if op.kind == "SplitV" and min(settings[0][:-1], default=0) >= 0:
        return lambda array: np.split(array, np.cumsum(settings[0][:-1]), settings[1])[port]
    if op.kind == "Slice":
        box = zip(*settings, strict=True)
        index = tuple(slice(start, None if size < 0 else start + size) for start, size in box)
        return lambda array: array[index]
    if op.kind == "StridedSlice":
        strided = slice_index(op)
        return lambda array: array[strided]
    squeezed = op.attribute("squeeze_dims", "list")
    functions: dict[str, Callable[[Array], Array]] = {
        "Transpose": lambda array: array.transpose(settings[0]),
        "Reshape": lambda array: array.reshape(settings[0]),
        "ExpandDims": lambda array: np.expand_dims(array, settings[0]),
        "Squeeze": lambda array: array.squeeze(tuple(squeezed.i if squeezed else ()) or None),
        "Unpack": lambda array: np.moveaxis(array, op.attribute("axis", "i", 0), 0)[port],
    }
    return functions.get(op.kind)


def slice_index(op: Op) -> tuple[Any, ...]:
    """A StridedSlice as NumPy's index; empty unless its bounds are constants."""
    bounds = [small_constant(op.source(index)) for index in (1, 2, 3)]
    if not all(isinstance(bound, list) for bound in bounds):
        return ()
    return tuple(_strided(op, *axis) for axis in enumerate(zip(*bounds, strict=True)))


def _strided(op: Op, axis: int, bounds: tuple[int, int, int]) -> Any:
    def marked(mask: str) -> bool:
        return bool(op.attribute(f"{mask}_mask", "i", 0) >> axis & 1)

    begin, end, step = bounds
    if marked("ellipsis") or marked("new_axis"):
        return ... if marked("ellipsis") else None
    if marked("shrink_axis"):
        return begin
    return slice(None if marked("begin") else begin, None if marked("end") else end, step)
