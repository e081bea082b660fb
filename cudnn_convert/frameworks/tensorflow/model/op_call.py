"""What the function that translates one op works with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cudnn_convert.core.arrays import FLOAT32, Array, DType, is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, op_definition
from cudnn_convert.frameworks.tensorflow.model.tracer import Size, dims_of
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Unsupported, Value

if TYPE_CHECKING:
    from cudnn_convert.frameworks.tensorflow.model.translator import Translator

Item: TypeAlias = Any
"""What an edge of TensorFlow's graph is here: a `Value`, a stored `Tensor`, a `TensorArray`, or a
NumPy array that is known now. An array of objects holds sizes, some of which are names."""

_HARMLESS = frozenset(
    {"N", "use_cudnn_on_gpu", "validate_indices", "grad_a", "grad_b", "grad_x", "grad_y"}
)
"""Attributes that change no result."""


class OpCall:
    def __init__(self, translator: Translator, edge: Edge) -> None:
        self.translator, self.graph = translator, translator.graph
        self.op: Op = edge.op
        self.port: int = edge.port
        self._read = set(_HARMLESS)

    def item(self, index: int) -> Item:
        return self.translator.item(self.op.inputs[index])

    def items(self) -> list[Item]:
        return [self.translator.item(edge) for edge in self.op.inputs]

    def value(self, index: int) -> Value:
        return self.translator.as_value(self.item(index))

    def constant(self, index: int) -> Any:
        """As a number or a list."""
        item = self.item(index)
        if not is_known(item):
            raise Unsupported(f"its input {index + 1} is computed at run time")
        return item.tolist()

    def axes(self, index: int, rank: int) -> list[int]:
        return [checked_axis(axis, rank) for axis in np.ravel(self.constant(index)).tolist()]

    def sizes(self, index: int) -> list[Size]:
        """A vector of integers."""
        item = self.item(index)
        if isinstance(item, np.ndarray):
            return list(item.ravel().tolist())
        x = self.value(index)
        if not x.rank:
            return [self.graph.size_of(x)]
        if x.rank > 1 or x.shape[0] is None:
            raise Unsupported(f"the length of its input {index + 1} is not known")
        return [self.graph.size_of(shaping.cut(x, 0, at, at + 1)) for at in range(x.shape[0])]

    def size_value(self, size: Size) -> Value:
        return self.translator.as_value(sizes_item(size))

    def positions(self, count: Size) -> Value:
        """0, 1, 2..."""
        return self.graph.op("Range", 0, self.size_value(count), 1, dims=[count])

    def attribute(self, name: str) -> Any:
        """Text is decoded. One that the node leaves out has its default; None if it has none."""
        self._read.add(name)
        stated = self.op.node.attr
        return _decoded(stated[name]) if name in stated else self._default(name)

    def dtype(self, name: str) -> DType:
        code = self.attribute(name)
        if code not in DTYPES or DTYPES[code].kind == "c":
            raise Unsupported("its values are not real numbers")
        return DTYPES[code]

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def refuse_unread(self) -> None:
        """An attribute that the translation did not look at must have its default."""
        for name in sorted(self.op.node.attr):
            value = self.op.node.attr[name]
            if name in self._read or name.startswith("_") or value.HasField("type"):
                continue
            if _decoded(value) != self._default(name):
                raise Unsupported(f"its attribute {name}")

    def moved(
        self, on_array: Callable[[Array], Any], on_value: Callable[[Value], Value], index: int = 0
    ) -> Item:
        """Applies an op that only moves the elements of one input."""
        x = self.item(index)
        if isinstance(x, np.ndarray):
            return tidy(np.asarray(on_array(x), x.dtype))
        if isinstance(x, Tensor):
            shape = np.shape(on_array(np.broadcast_to(False, x.shape)))
            return self.translator.weights.derived(x, x.derive(on_array, shape))
        return self.with_fill(on_value(self.value(index)), self.value(index))

    def with_fill(self, y: Value, x: Value) -> Value:
        """Notes that `y` holds only elements of `x`."""
        if (fill := self.graph.fill_of(x)) is not None:
            self.graph.fills[y] = fill
        return y

    def _default(self, name: str) -> Any:
        definition = op_definition(self.op.kind)
        found = (each for each in (definition.attr if definition else ()) if each.name == name)
        return next((_decoded(each.default_value) for each in found), None)


Handler: TypeAlias = Callable[[OpCall], Item]


def _decoded(attribute: Any) -> Any:
    field = attribute.WhichOneof("value")
    if field == "list":
        return [item for _, items in attribute.list.ListFields() for item in items]
    value = field and getattr(attribute, field)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def is_known(item: Item) -> bool:
    """Whether it is an array of plain numbers."""
    return isinstance(item, np.ndarray) and item.dtype != object


def tidy(array: Array) -> Array:
    """Integers become int64, and floats at least float32. Sizes stay objects if one is free."""
    if array.dtype == object and any(isinstance(size, str) for size in array.flat):
        return array
    if is_float(array.dtype):
        return array.astype(FLOAT32) if array.itemsize < 4 else array
    return array if array.dtype.kind == "b" else array.astype(np.int64)


def sizes_item(sizes: Any) -> Array:
    return tidy(np.array(sizes, object))


def shape_of(item: Item) -> list[Size]:
    if not isinstance(item, Value | Tensor | np.ndarray):
        raise Unsupported("it takes a loop's array as a tensor")
    return dims_of(item) if isinstance(item, Value) else list(item.shape)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"its input has no axis {axis}")
    return axis % rank
