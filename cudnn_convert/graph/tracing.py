"""An ONNX graph under construction, whose values know their type and shape."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cudnn_convert.core.arrays import FLOAT16, Array, DType, is_float
from cudnn_convert.core.tensor import Tensor

OPSET = 17
INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(bool)

Dims: TypeAlias = Sequence[int | str | None]
"""A free axis is None, or its name."""


class Unsupported(Exception):
    """Why a layer has no exact form here, as a phrase."""


class Misfit(Unsupported):
    """A layer does not fit the shape or type of its input."""


@dataclass(frozen=True, eq=False)
class Value:
    """An edge of the graph. Arithmetic on it adds nodes, and broadcasts as NumPy does."""

    graph: Graph
    name: str
    dtype: DType
    dims: tuple[int | str | None, ...]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None for a free axis."""
        return tuple(size if isinstance(size, int) else None for size in self.dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    def op(self, kind: str, *others: Operand, **attributes: Any) -> Value:
        """A node whose first input is this value."""
        return self.graph.op(kind, self, *others, **attributes)

    def like(self, other: Value | Tensor | float) -> Value:
        """A number as a constant of this value's type; a tensor as a weight."""
        if isinstance(other, Value | Tensor):
            return self.graph.value(other)
        return self.graph.literal(other, self.dtype)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(dtype))

    def info(self) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, self.dims)

    def __add__(self, other: Value | Tensor | float) -> Value:
        return self.op("Add", self.like(other))

    def __sub__(self, other: Value | Tensor | float) -> Value:
        return self.op("Sub", self.like(other))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | Tensor | float) -> Value:
        return self.op("Mul", self.like(other))

    def __truediv__(self, other: Value | Tensor | float) -> Value:
        return self.op("Div", self.like(other))

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __str__(self) -> str:
        return f"({', '.join('?' if size is None else str(size) for size in self.shape)})"


Operand: TypeAlias = Value | Tensor | float | Sequence[int] | Sequence[float] | None
"""A tensor is a weight, a float has the graph's type, an int is int64, None skips an input."""


class Graph:
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        """Of all floating-point weights and arithmetic."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.NodeProto] = []
        """Sizes, axes and numbers. They precede all nodes, so subgraphs see them too."""
        self.weights: dict[str, Tensor] = {}
        self.cell_weights: set[str] = set()
        """The weights that are read back as part of a stack, not as tensors."""
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self._scope = ""
        self._names: dict[str, int] = {}
        self._node_names: dict[str, int] = {}
        self._known: dict[object, Value] = {}
        self._literals: dict[str, onnx.TensorProto] = {}

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Names the nodes and weights that are added meanwhile after a layer."""
        outer, self._scope = self._scope, name
        try:
            yield
        finally:
            self._scope = outer

    def unique(self, name: str) -> str:
        """A free name for a value."""
        return _claim(self._names, name)

    def node_name(self, name: str) -> str:
        """A free name for a node, which a value may have too."""
        return _claim(self._node_names, name)

    def fresh(self, label: str, dtype: DType, dims: Dims) -> Value:
        """A value that nothing produces yet."""
        return Value(self, self.unique(f"{self._scope}/{label}"), dtype, tuple(dims))

    def add_input(self, name: str, dims: Dims, dtype: DType | None = None) -> Value:
        self.inputs.append(Value(self, self.unique(name), dtype or self.dtype, tuple(dims)))
        return self.inputs[-1]

    def output(self, name: str, value: Value) -> None:
        self.outputs.append(Value(self, self.unique(name), value.dtype, value.dims))
        self.nodes.append(helper.make_node("Identity", [value.name], [self.outputs[-1].name]))

    def weight(self, tensor: Tensor, label: str = "weight", axes: Sequence[int] = ()) -> Value:
        """An initializer, transposed by `axes`; stored once however often it is asked for."""
        key = tensor, tuple(axes)
        if key not in self._known:
            stored = (tensor.transpose(*axes) if axes else tensor).astype(self.dtype)
            value = self._known[key] = self.fresh(label, stored.dtype, stored.shape)
            self.weights[value.name] = stored
        return self._known[key]

    def literal(
        self, numbers: float | Sequence[float] | Array, dtype: DType | None = None
    ) -> Value:
        """A small constant. Without a type, integers are int64 and floats have the graph's."""
        array = np.asarray(numbers)
        if dtype is None and (array.dtype.kind in "iu" or not array.size):
            dtype = INT64
        with np.errstate(over="ignore"):
            array = array.astype(dtype or (self.dtype if is_float(array.dtype) else array.dtype))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            name = self.unique("/constant")
            self._known[key] = Value(self, name, array.dtype, array.shape)
            proto = self._literals[name] = numpy_helper.from_array(array)
            self.constants.append(helper.make_node("Constant", [], [name], value=proto))
        return self._known[key]

    def value(self, operand: Value | Tensor | float | Sequence[float]) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.weight(operand) if isinstance(operand, Tensor) else self.literal(operand)

    def op(self, kind: str, *inputs: Operand, dims: Dims | None = None, **attributes: Any) -> Value:
        """A node with one output. Give `dims` where ONNX cannot infer as much as is known."""
        if kind == "MatMul" and self.dtype == FLOAT16:
            return self._half_product([self.value(x) for x in inputs if x is not None], dims)
        return self.multi(kind, 1, *inputs, dims=dims, **attributes)[0]

    def multi(
        self,
        kind: str,
        count: int,
        *inputs: Operand,
        dims: Dims | None = None,
        name: str = "",
        **attributes: Any,
    ) -> list[Value]:
        """A node with several outputs. Attributes that are None are left out."""
        values = [None if operand is None else self.value(operand) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        outputs = [self.unique(f"{self._scope}/{kind}") for _ in range(count)]
        names = [value.name if value else "" for value in values]
        name = name or self.node_name(outputs[0])
        node = helper.make_node(kind, names, outputs, name, **attributes)
        types = self._infer(node, [value for value in values if value])
        self.nodes.append(node)
        return [self._described(output, types[output], dims) for output in outputs]

    def _half_product(self, factors: list[Value], dims: Dims | None) -> Value:
        """onnxruntime crashes as it loads a float16 MatMul of unequal ranks behind a Transpose that
        moves the first axis. So there is a new first axis, which nothing moves.
        """
        low, high = sorted(x.rank for x in factors)
        if low == high or high < 3:
            return self.multi("MatMul", 1, *factors, dims=dims)[0]
        raised = [x.op("Unsqueeze", [0]) if x.rank > 2 else x for x in factors]
        return self.multi("MatMul", 1, *raised)[0].op("Squeeze", [0], dims=dims)

    def _infer(self, node: onnx.NodeProto, values: list[Value]) -> dict[str, onnx.TypeProto]:
        types = {value.name: value.info().type for value in values}
        data = {name: self._literals[name] for name in types if name in self._literals}
        try:
            return onnx.shape_inference.infer_node_outputs(
                _schema(node.op_type), node, types, data, opset_imports=opsets()
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as fault:
            cause = str(fault).rpartition("Error] ")[2].strip()
            shapes = " and ".join(map(str, values))
            raise Misfit(f"{node.op_type} cannot take {shapes}: {cause}") from None

    def _described(self, name: str, kind: onnx.TypeProto, dims: Dims | None) -> Value:
        tensor = kind.tensor_type
        if dims is None:
            if not tensor.HasField("shape"):
                raise Misfit(f"the rank of {name} cannot be worked out")
            dims = [
                d.dim_value if d.HasField("dim_value") else d.dim_param or None
                for d in tensor.shape.dim
            ]
        value = Value(self, name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(dims))
        if any(size is not None and size < 1 for size in value.shape) and value.dtype != INT64:
            raise Misfit(f"its input is too small: the result would have the shape {value}")
        return value


def _claim(taken: dict[str, int], name: str) -> str:
    """Counts the repeats of each name, so that many of them take no longer each."""
    base = candidate = name.replace("\0", "_").encode(errors="replace").decode() or "_"
    while candidate in taken:
        taken[base] += 1
        candidate = f"{base}_{taken[base]}"
    taken[candidate] = 0
    return candidate


def opsets() -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid("", OPSET)]


@functools.cache
def _schema(kind: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(kind, OPSET)
