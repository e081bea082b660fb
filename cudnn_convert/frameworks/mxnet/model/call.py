"""What each function of the table is given."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from cudnn_convert.checkpoint.builder import MISSING, Builder
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.file.symbol import Node, Ref, passed_on
from cudnn_convert.graph.nodes import Unsupported, Value
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class Model:
    """The part of a symbol that inference needs, with RNN nodes for its unrolled cells."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[tuple[str, Ref]]
    losses: list[str]
    weights: dict[str, Tensor]
    stacks: dict[Node, Stack]

    def stored(self, ref: Ref) -> Tensor | None:
        node = passed_on(ref).node
        return self.weights.get(node.name) if node.is_variable else None


@dataclass(frozen=True)
class Call:
    """One node, and the values that the nodes before it gave."""

    builder: Builder
    model: Model
    results: dict[Node, list[Value]]
    node: Node = field(default_factory=lambda: Node("null", ""))
    reversals: dict[Value, Value] = field(default_factory=dict)
    """Values that are each other's reverse in time, so that two reversals cancel."""
    unsized: set[Node] = field(default_factory=set)
    """Constants that leave an axis to MXNet's shape inference; here it has the size 1."""

    def at(self, node: Node) -> Call:
        computed = [ref.node for ref in node.inputs if ref.node in self.results]
        if computed and self.unsized.issuperset(computed):
            self.unsized.add(node)
        return replace(self, node=node)

    @property
    def x(self) -> Value:
        return self.value(0)

    def value(self, index: int) -> Value:
        return self.value_of(self.node.inputs[index])

    def values(self) -> list[Value]:
        """All inputs, in one type."""
        values = [self.value_of(ref) for ref in self.node.inputs]
        mixed = len({value.dtype for value in values}) > 1
        return [value.cast(self.builder.dtype) for value in values] if mixed else values

    def value_of(self, ref: Ref) -> Value:
        if ref.node not in self.results:
            return self.builder.weight(self._required(ref), ref.node.name)
        outputs = self.results[ref.node]
        if outputs is not MISSING and ref.output >= len(outputs):
            raise Unsupported(f"it uses output {ref.output} of {ref.node.name}, a training aid")
        return outputs[ref.output]

    def weight(self, index: int) -> Tensor | Value:
        """A layer's parameter, which the graph may compute."""
        ref = self.node.inputs[index]
        return self.model.stored(ref) or (
            self.value_of(ref) if ref.node in self.results else self._required(ref)
        )

    def bias(self) -> Tensor | Value | None:
        return self.weight(2) if len(self.node.inputs) > 2 else None

    def _required(self, ref: Ref) -> Tensor:
        tensor = self.model.stored(ref)
        if tensor is None:
            raise Unsupported(f"the .params file lacks {ref.node.name}")
        return tensor
