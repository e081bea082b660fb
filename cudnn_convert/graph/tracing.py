"""A graph under construction. Its values know their type and shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import FLOAT16, Array, DType, is_float
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph import operators
from cudnn_convert.graph.layers import Activation, Layer
from cudnn_convert.graph.nodes import (
    INT64,
    Dims,
    GraphWeight,
    LayerCall,
    ModelCall,
    Node,
    Operand,
    Primitive,
    Scope,
    ShapeError,
    Value,
)
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class State:
    """An input and an output through which a recurrent layer goes on from one call to the next."""

    input: Value
    output: Value


class Graph:
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        """Of all floating-point weights and arithmetic."""
        self.nodes: list[Node] = []
        self.literals: dict[Value, Array] = {}
        """Sizes, axes and numbers."""
        self.weights: dict[Value, GraphWeight] = {}
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.states: list[State] = []
        """Those among the inputs and outputs that are states. They come last."""
        self.shared: dict[object, Any] = {}
        """What an expansion made once for all calls of its layer."""
        self.readable_names: dict[str, str] = {}
        """What generated code calls the layers whose paths are only numbers or ids."""
        self.current = Scope()
        self._value_names, self._node_names = UniqueNames(), UniqueNames()
        self._constants: dict[object, Value] = {}

    @contextmanager
    def scope(self, path: str, trainable: bool = True) -> Iterator[None]:
        """Attributes the nodes and weights that are added meanwhile to a layer of the source."""
        frozen = not (trainable and self.current.trainable)
        with self.within(replace(self.current, path=path, trainable=not frozen)):
            yield

    @contextmanager
    def nested_model(self, path: str) -> Iterator[None]:
        with self.within(replace(self.current, models=(*self.current.models, ModelCall(path)))):
            yield

    @contextmanager
    def recording(self) -> Iterator[list[Node]]:
        """Collects the nodes that are added meanwhile, for an expansion or a loop's body."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def unique(self, name: str) -> str:
        """A free name for a value."""
        return self._value_names.claim(_encodable(name))

    def node_name(self, name: str) -> str:
        """A free name for a node, which a value may have too."""
        return self._node_names.claim(_encodable(name))

    def fresh(self, label: str, dtype: DType, dims: Dims) -> Value:
        """A value that nothing produces yet."""
        return Value(self, self.unique(f"{self.current.path}/{label}"), dtype, tuple(dims))

    def add_input(self, name: str, dims: Dims, dtype: DType | None = None) -> Value:
        self.inputs.append(Value(self, self.unique(name), dtype or self.dtype, tuple(dims)))
        return self.inputs[-1]

    def output(self, name: str, value: Value) -> None:
        self.outputs.append(replace(value, name=self.unique(name)))
        self.nodes.append(Primitive([value], self.outputs[-1:], self.current, "Identity"))

    def is_state(self, value: Value) -> bool:
        return any(value is state.input for state in self.states)

    def weight(self, tensor: Tensor, label: str = "weight", *, trainable: bool = True) -> Value:
        """Stored once, however often it is asked for."""
        if tensor not in self._constants:
            dtype = self.dtype if is_float(tensor.dtype) else tensor.dtype
            value = self._constants[tensor] = self.fresh(label, dtype, tensor.shape)
            scope = self.current if trainable else replace(self.current, trainable=False)
            self.weights[value] = GraphWeight(tensor, label, scope)
        return self._constants[tensor]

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
        if key not in self._constants:
            value = Value(self, self.unique("/constant"), array.dtype, array.shape)
            self._constants[key], self.literals[value] = value, array
        return self._constants[key]

    def value(self, operand: Value | Tensor | float | Sequence[float]) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.weight(operand) if isinstance(operand, Tensor) else self.literal(operand)

    def op(self, kind: str, *inputs: Operand, dims: Dims | None = None, **attributes: Any) -> Value:
        """A primitive with one output. Give `dims` where ONNX cannot infer as much as is known."""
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
        stack: Stack | None = None,
        **attributes: Any,
    ) -> list[Value]:
        """A primitive with several outputs. Attributes that are None are left out."""
        values = [None if operand is None else self.value(operand) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        attributes = {key: value for key, value in attributes.items() if value is not None}
        names = [self.unique(f"{self.current.path}/{kind}") for _ in range(count)]
        name = name or self.node_name(names[0])
        proto = operators.node_proto(kind, values, names, name, attributes)
        types = operators.output_types(proto, list(filter(None, values)), self.literals)
        outputs = [
            self._checked(output, dtype, inferred if dims is None else dims)
            for output, (dtype, inferred) in zip(names, types, strict=True)
        ]
        self.nodes.append(Primitive(values, outputs, self.current, kind, attributes, name, stack))
        return outputs

    def call(
        self, layer: Layer, inputs: Sequence[Value | None], expand: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Records a call of a layer. `expand` adds its primitives, and gives its outputs."""
        with self.scope(self.current.path, layer.trainable):
            scope = self.current
            with self.recording() as expansion:
                results = expand()
        outputs = [replace(y) if y in inputs else y for y in results]
        self.nodes.append(LayerCall(inputs, outputs, scope, layer, expansion))
        return outputs

    def alias(self, x: Value) -> Value:
        """The same numbers, as a value that can be told from `x`."""
        return self.call(Activation("linear"), [x], lambda: [x])[0]

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        outer, self.current = self.current, scope
        try:
            yield
        finally:
            self.current = outer

    def _half_product(self, factors: list[Value], dims: Dims | None) -> Value:
        """onnxruntime crashes as it loads a float16 MatMul of unequal ranks behind a Transpose that
        moves the first axis. So there is a new first axis, which nothing moves.
        """
        low, high = sorted(x.rank for x in factors)
        if low == high or high < 3:
            return self.multi("MatMul", 1, *factors, dims=dims)[0]
        raised = [x.op("Unsqueeze", [0]) if x.rank > 2 else x for x in factors]
        return self.multi("MatMul", 1, *raised)[0].op("Squeeze", [0], dims=dims)

    def _checked(self, name: str, dtype: DType, dims: Dims | None) -> Value:
        if dims is None:
            raise ShapeError(f"the rank of {name} cannot be worked out")
        value = Value(self, name, dtype, tuple(dims))
        if any(size is not None and size < 1 for size in value.shape) and dtype != INT64:
            raise ShapeError(f"its input is too small: the result would have the shape {value}")
        return value


def _encodable(name: str) -> str:
    return name.replace("\0", "_").encode(errors="replace").decode() or "_"
