"""The values and nodes of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph.layers import Layer
from cudnn_convert.rnn.stack import Stack

if TYPE_CHECKING:
    from cudnn_convert.graph.tracing import Graph

INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(bool)

Dims: TypeAlias = Sequence[int | str | None]
"""A free axis is None, or its name."""


class Unsupported(Exception):
    """Why a layer has no exact form here, as a phrase."""


class ShapeError(Unsupported):
    """A layer does not fit the shape or type of its input."""


@dataclass(frozen=True, eq=False)
class Value:
    """An edge of the graph. Arithmetic on it adds nodes, and broadcasts as NumPy does."""

    graph: Graph
    name: str
    """A layer that changes nothing at inference gives a new value with its input's name."""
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
        """A primitive whose first input is this value."""
        return self.graph.op(kind, self, *others, **attributes)

    def like(self, other: Value | Tensor | float) -> Value:
        """A number as a constant of this value's type; a tensor as a weight."""
        if isinstance(other, Value | Tensor):
            return self.graph.value(other)
        return self.graph.literal(other, self.dtype)

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.op("Cast", to=dtype)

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


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One use of a model inside another."""

    path: str


@dataclass(frozen=True)
class Scope:
    """The layer of the source that nodes and weights are being added for."""

    path: str = ""
    trainable: bool = True
    models: tuple[ModelCall, ...] = ()
    """The nested models around it, outermost first."""


@dataclass(frozen=True)
class GraphWeight:
    tensor: Tensor
    """At the source's precision."""
    label: str
    scope: Scope


@dataclass(eq=False)
class Node:
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    scope: Scope

    @property
    def first_input(self) -> Value:
        return next(self.used_values())

    def used_values(self) -> Iterator[Value]:
        return filter(None, self.inputs)


@dataclass(eq=False)
class Primitive(Node):
    """Has the name, attributes and meaning of an operator in ONNX's opset 17."""

    kind: str
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    stack: Stack | None = None
    """Of an LSTM, GRU or RNN: the one layer of a stack that it holds."""


@dataclass(eq=False)
class LayerCall(Node):
    layer: Layer
    expansion: list[Node]
    """The same computation in primitives, with the same inputs and outputs."""


@dataclass(eq=False)
class Loop(Node):
    """Steps along axis 0. Takes states and then sequences, and gives the same; so does its body."""

    name: str
    body: list[Node]
    body_inputs: Sequence[Value]
    body_outputs: Sequence[Value]
    state_count: int
    backwards: bool
    """Output t belongs to input t in either direction."""
    stateful: bool = False
    """Whether the source starts each call from the final states of the call before."""

    def used_values(self) -> Iterator[Value]:
        yield from super().used_values()
        yield from (value for node in self.body for value in node.used_values())


class RecurrentInputs(NamedTuple):
    """The inputs of a `Recurrent` call. Its outputs are y, each final h and each final c."""

    x: Value
    lengths: Value | None
    """(batch). Past a row's length the output is zero and the state stays."""
    reset: Value | None
    """A boolean with the first two axes of x. Where it holds, output and states become zero."""
    h: Sequence[Value | None]
    """By layer and then direction; each is None for zeros, or broadcasts to (batch, size)."""
    c: Sequence[Value | None]
    """Likewise for an LSTM; otherwise empty."""

    def flat(self) -> list[Value | None]:
        return [self.x, self.lengths, self.reset, *self.h, *self.c]

    @staticmethod
    def of(inputs: Sequence[Value | None], stack: Stack) -> RecurrentInputs:
        x, lengths, reset, *states = inputs
        assert x
        return RecurrentInputs(
            x, lengths, reset, states[: stack.cell_count], states[stack.cell_count :]
        )


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that these values come from."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.used_values())
    return kept[::-1]


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """With those inside expansions and loops."""
    for node in nodes:
        yield node
        if isinstance(node, LayerCall):
            yield from all_nodes(node.expansion)
        elif isinstance(node, Loop):
            yield from all_nodes(node.body)
