"""Ties a graph's variables and constants to stored tensors, and follows what is made of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import MAX_DEPTH, check_expansion, check_limit
from cudnn_convert.core.arrays import Array, common_dtype, is_float
from cudnn_convert.core.names import natural_order, unique_name
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    constant_tensor,
    is_filler,
    scalar,
    slice_index,
    small_constant,
    static_shape,
)
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    CONCATS,
    VARIABLES,
    Edge,
    ExpandedGraph,
    Op,
    concat_inputs,
    origin,
)
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES

_PARTITION = re.compile(r"(.*)/part_([0-9]+)")
_REARRANGED_INPUT = {"Split": 1} | dict.fromkeys(
    ("SplitV", "StridedSlice", "Slice", "Transpose", "Reshape", "Unpack", "Squeeze", "ExpandDims"),
    0,
)


class GraphWeights:
    """A weight's key is its name in the checkpoint or, for a constant, its node's name."""

    def __init__(
        self, graph: ExpandedGraph, stored: Mapping[str, Tensor], object_keys: Mapping[int, str]
    ) -> None:
        self.keys: dict[Op, str] = {}
        self.tensors = dict(stored)
        self.assigned: dict[Op, list[Op]] = {}
        """The ops that assign to each variable."""
        self._partitions: dict[str, dict[str, Tensor]] = {}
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

    def is_partition(self, op: Op) -> bool:
        """Whether the op is one part of a variable that the checkpoint holds whole."""
        is_part = op.kind in VARIABLES and _PARTITION.fullmatch(op.name)
        return bool(is_part) and self.keys[op] != op.name

    def partitions(self, key: str) -> dict[str, Tensor]:
        """A variable's parts in order, by their nodes' names. Empty unless one axis is divided."""
        if key not in self._partitions:
            whole, parts = self.tensors[key], self._partitions.setdefault(key, {})
            ops = {op.name: op for op, its_key in self.keys.items() if its_key == key}
            names = sorted(filter(_PARTITION.fullmatch, ops), key=natural_order)
            shapes = [[size or 0 for size in static_shape(Edge(ops[n])) or ()] for n in names]
            axis, *others = np.flatnonzero(np.not_equal(shapes[0], whole.shape)).tolist() or [0]
            ends = np.cumsum([0, *(shape[axis] for shape in shapes)]).tolist()
            if not others and ends[-1] == whole.shape[axis]:
                for name, (start, stop) in zip(names, pairwise(ends), strict=True):
                    parts[name] = whole.slice(start, stop, axis)
        return self._partitions[key]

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
            elif parts := _joined(op):
                pending += reversed(parts)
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
            key = self.keys[op]
            return self.partitions(key).get(op.name) if self.is_partition(op) else self.tensors[key]
        if _joined(op):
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
            return tensor if op.holds_floats("DstT") else None
        if op.kind == "ZerosLike":
            return self._shared((op.kind, tensor), Tensor.full(tensor.shape, 0.0, tensor.dtype))
        function = _rearrangement(value, settings)
        if function is None:
            return None
        shape = function(np.broadcast_to(False, tensor.shape)).shape
        masks = sorted((name, a.i) for name, a in op.node.attr.items() if a.HasField("i"))
        expression = (op.kind, value.port, tensor, repr(settings), *masks)
        return self._shared(expression, tensor.derive(function, shape))

    def _join(self, op: Op, depth: int) -> Tensor | None:
        folded = [self.fold(value, depth) for value in _joined(op)]
        parts = [part for part in folded if part]
        axis = scalar(concat_inputs(op)[1]) if op.kind in CONCATS else op.attribute("axis", "i", 0)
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


def _joined(op: Op) -> list[Edge]:
    """The parts that the op puts together; none for any other op."""
    if op.kind in CONCATS:
        return concat_inputs(op)[0]
    if _packs(op):
        return op.inputs[3:]
    return op.inputs if op.kind == "Pack" else []


def _packs(op: Op) -> bool:
    is_ours = op.lowered is not None and op.lowered.role == "pack"
    return is_ours or op.kind.startswith("CudnnRNNCanonicalToParams")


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
