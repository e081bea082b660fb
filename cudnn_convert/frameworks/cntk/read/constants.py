"""Values that depend on no input: weights, and what the graph computes from weights alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cudnn_convert.containers.limits import check_expansion
from cudnn_convert.core.arrays import FLOAT64, Array, cast, common_dtype, is_float
from cudnn_convert.core.ordering import dependency_order
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.cntk.file.ops import IDENTITIES, LOG_FLOOR, LOG_THRESHOLD
from cudnn_convert.frameworks.cntk.file.schema import DTYPES, Axis, Record
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode

T = TypeVar("T")

_MAX_STEPS = 24
"""From a stored tensor to a computed one. Each step is several frames deep when it is loaded."""

_ELEMENTWISE: dict[str, tuple[Callable[..., Array], int]] = {
    "Plus": (np.add, 2),
    "Minus": (np.subtract, 2),
    "ElementTimes": (np.multiply, 2),
    "LogPlus": (np.logaddexp, 2),
    "Negate": (np.negative, 1),
    "Exp": (np.exp, 1),
    "Tanh": (np.tanh, 1),
    "Abs": (np.abs, 1),
    # In CNTK these three stay finite outside their domains.
    "Reciprocal": (lambda x: np.where(x == 0, 0, 1 / x), 1),
    "Log": (lambda x: np.where(x < LOG_THRESHOLD, LOG_FLOOR, np.log(x)), 1),
    "Sqrt": (lambda x: np.sqrt(np.maximum(x, 0)), 1),
}


def numpy_axis(axis: Axis, rank: int) -> int | None:
    """NumPy's number for a static axis of a tensor of this rank; None for any other axis."""
    return (-1 - axis.number) % rank if -rank <= axis.number < rank else None


def slice_bounds(begin: int, end: int, size: int) -> tuple[int, int]:
    """An end of 0 is the end of the axis."""
    return begin if begin >= 0 else size + begin, end if end > 0 else size + end


def reshape_span(attributes: Record, rank: int) -> tuple[int, int, list[int]]:
    """NumPy's axes from and up to which a Reshape acts, and their new sizes; -1 is the rest."""

    def position(key: str, default: int) -> int:
        number = attributes[key].number if key in attributes else default
        return rank - min(rank, number if number >= 0 else rank + number)

    sizes = [max(size, -1) for size in attributes["newShape"][::-1]]
    return position("endAxis", rank), position("beginAxis", 0), sizes


class Constants:
    """Equal expressions give the same `Tensor`, which is how shared weights are known."""

    def __init__(self, graph: CntkGraph) -> None:
        self._graph = graph
        self._values = {uid: t for uid in graph.variables if (t := graph.weight(uid))}
        self._stored_bytes = sum(tensor.nbytes for tensor in self._values.values())
        self._steps: dict[str, int] = {}
        self._results: dict[tuple[object, ...], Any] = {}
        made: dict[object, Tensor | None] = {}
        for node in graph.nodes:
            inputs = [self._values[value] for value in node.inputs if value in self._values]
            steps = 1 + max((self._steps.get(value, 0) for value in node.inputs), default=0)
            if inputs and len(inputs) == len(node.inputs) and steps <= _MAX_STEPS:
                key = node.op, repr(sorted(node.attributes.items())), *inputs
                if tensor := made.setdefault(key, made.get(key) or _compute(node, inputs)):
                    check_expansion(tensor.nbytes, self._stored_bytes, f"the result of {node.uid}")
                    self._values[node.output], self._steps[node.output] = tensor, steps

    def apply(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a function of tensors once for each set of arguments."""
        if (key := (function, *arguments)) not in self._results:
            self._results[key] = function(*arguments)
        result: T = self._results[key]
        return result

    def get(self, value: str) -> Tensor | None:
        return self._values.get(value)

    def number(self, value: str) -> float | None:
        """The one number that a tensor holds, if it is a scalar."""
        tensor = self.get(value)
        return float(tensor.load().flat[0]) if tensor and tensor.size == 1 else None

    def is_zero(self, value: str) -> bool:
        tensor = self.get(value)
        return tensor is not None and not tensor.load().any()

    def behind(self, value: str) -> list[CntkNode]:
        """The nodes that compute a constant value."""
        node = self._graph.producer(value)
        return dependency_order([node], self._graph.upstream) if node and self.get(value) else []


def _elementwise(op: str, *inputs: Tensor) -> Tensor:
    """Computed in float64 and rounded once."""
    dtype = common_dtype([tensor.dtype for tensor in inputs])

    def compute() -> Array:
        with np.errstate(all="ignore"):
            result = _ELEMENTWISE[op][0](*(tensor.load().astype(FLOAT64) for tensor in inputs))
        return cast(np.asarray(result), dtype)

    return Tensor(dtype, np.broadcast_shapes(*(t.shape for t in inputs)), compute).once()


def _compute(node: CntkNode, inputs: list[Tensor]) -> Tensor | None:
    first, attributes = inputs[0], node.attributes
    if not all(is_float(tensor.dtype) for tensor in inputs):
        return None
    if node.op in _ELEMENTWISE and len(inputs) == _ELEMENTWISE[node.op][1]:
        return _elementwise(node.op, *inputs)
    if node.op in IDENTITIES:
        return first
    if node.op == "Cast" and is_float(dtype := DTYPES[attributes["newDataType"]]):
        return first.astype(dtype)
    if node.op == "Reshape":
        start, stop, sizes = reshape_span(attributes, first.ndim)
        rest = math.prod(first.shape[start:stop]) // max(1, abs(math.prod(sizes)))
        sizes = [rest if size < 0 else size for size in sizes]
        return first.reshape(*first.shape[:start], *sizes, *first.shape[stop:])
    if node.op == "TransposeAxes" and first.ndim == 2 and "axis1" in attributes:
        axes = {numpy_axis(attributes[key], 2) for key in ("axis1", "axis2")}
        return first.transpose() if axes == {0, 1} else None
    axis = numpy_axis(attributes["axis"], first.ndim) if "axis" in attributes else None
    if axis is not None and node.op == "Splice" and len({t.ndim for t in inputs}) == 1:
        return concatenate(inputs, axis).once()
    if axis is not None and node.op == "Slice" and attributes.get("sliceStrides", 1) == 1:
        bounds = slice_bounds(attributes["beginIndex"], attributes["endIndex"], first.shape[axis])
        return first.slice(*bounds, axis)
    return None
