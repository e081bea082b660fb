"""What each function of the table is given."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from cudnn_convert.checkpoint.builder import MISSING, Builder
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, SymbolNode, passed_on
from cudnn_convert.frameworks.mxnet.model.time_steps import TimeSteps
from cudnn_convert.frameworks.mxnet.read.layers import layer_key
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Layer
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class SymbolModel:
    """The part of a symbol that inference needs, with RNN nodes for its unrolled cells."""

    nodes: list[SymbolNode]
    inputs: list[SymbolNode]
    outputs: list[tuple[str, Ref]]
    losses: list[str]
    weights: dict[str, Tensor]
    stacks: dict[SymbolNode, Stack]
    layers: dict[object, Layer]
    frozen: set[str]
    """The names of the weights that training leaves alone."""

    def stored(self, ref: Ref) -> Tensor | None:
        node = passed_on(ref).node
        return self.weights.get(node.name) if node.is_variable else None


@dataclass(frozen=True)
class NodeCall:
    """One node, and the values that the nodes before it gave."""

    builder: Builder
    model: SymbolModel
    results: dict[SymbolNode, list[Value]]
    node: SymbolNode = field(default_factory=lambda: SymbolNode("null", ""))
    steps: TimeSteps = field(default_factory=TimeSteps)
    unsized: set[SymbolNode] = field(default_factory=set)
    """Constants that leave an axis to MXNet's shape inference; here it has the size 1."""

    def at(self, node: SymbolNode) -> NodeCall:
        computed = [ref.node for ref in node.inputs if ref.node in self.results]
        if computed and self.unsized.issuperset(computed):
            self.unsized.add(node)
        return replace(self, node=node)

    @property
    def x(self) -> Value:
        return self.value(0)

    @property
    def image(self) -> Value:
        """The first input of an operator that takes only (batch, channels, height, width)."""
        if self.x.rank != 4:
            raise ShapeError(f"it takes 4 axes, not {self.x}")
        return self.x

    @property
    def layer(self) -> Layer | None:
        """What the reader made of the node. None if the graph computes one of its weights."""
        return self.model.layers.get(layer_key(self.node))

    def value(self, index: int) -> Value:
        return self.value_of(self.node.inputs[index])

    def values(self) -> list[Value]:
        """All inputs, in one type."""
        values = [self.value_of(ref) for ref in self.node.inputs]
        mixed = len({value.dtype for value in values}) > 1
        return [value.cast(self.builder.dtype) for value in values] if mixed else values

    def value_of(self, ref: Ref) -> Value:
        if ref.node not in self.results:
            name, tensor = ref.node.name, self.model.stored(ref)
            if tensor is None:
                raise Unsupported(f"the .params file lacks {name}")
            return self.builder.weight(tensor, name, trainable=name not in self.model.frozen)
        outputs = self.results[ref.node]
        if outputs is not MISSING and ref.output >= len(outputs):
            raise Unsupported(f"it uses output {ref.output} of {ref.node.name}, a training aid")
        return outputs[ref.output]

    def along_last_axis(self, layer: Layer, x: Value) -> Value:
        """Calls a layer that would take all steps of a sequence at once, just as well as one."""
        y = apply(layer, x)
        key = layer if layer.weights else repr(layer.settings)
        self.steps.each_step(y, [x], key, partial(apply, layer))
        return y
