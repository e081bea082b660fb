"""Reads the operations that use weights as typed layers, whether or not Blocks hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.cntk.file.ops import DELAYS, SUM_OVER_TIME
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode
from cudnn_convert.frameworks.cntk.read.window_axes import WindowAxis, window_axes
from cudnn_convert.graph.layers import BatchNorm, Conv, ConvTranspose, Embedding, Layer, Linear
from cudnn_convert.graph.nodes import ShapeError


@dataclass(frozen=True)
class FoundLayer:
    layer: Layer
    weights: tuple[str, ...]
    """The uids of its weight, its bias and its statistics, as far as it has them."""
    plus: CntkNode | None = None
    """The node that adds the bias, if the layer can stand for that node too."""


def read_layers(
    checkpoint: Checkpoint, graph: CntkGraph, names: dict[str, str], in_stacks: Container[CntkNode]
) -> dict[CntkNode, FoundLayer]:
    """Every use of a layer. The checkpoint gets each layer once, to export."""
    finder, layers = _LayerFinder(graph, names, in_stacks), {}
    taken = {stack.name for stack in checkpoint.stacks}
    owners: dict[str, str] = {}
    for node in graph.nodes:
        if node in in_stacks or not (found := finder.find(node)):
            continue
        sources = tuple(names[uid] for uid in found.weights)
        is_new = not owners.keys() >= set(sources)
        name = _free_name(node, sources[0], taken) if is_new else owners[sources[-1]]
        roles = zip(("weight", "bias"), found.weights, strict=False)
        frozen = found.layer.frozen | {role for role, uid in roles if not graph.is_trained(uid)}
        layer = replace(found.layer, name=name, sources=sources, frozen=frozen)
        layers[node] = replace(found, layer=layer)
        if is_new:
            owners |= {source: name for source in sources if source not in owners}
            taken.add(name)
            checkpoint.layers.append(layer)
            if "pads" in layer.unknown:
                message = "no `padding` of torch.nn pads as CNTK does here; write .py or .onnx"
                checkpoint.export_notes.append(Note("surroundings", name, message))
    return layers


def _free_name(node: CntkNode, source: str, taken: set[str]) -> str:
    name = source.rpartition(".")[0] or node.name or source
    return unique_name(f"{name}_{node.uid}", taken) if name in taken else name


@dataclass
class _LayerFinder:
    graph: CntkGraph
    names: Container[str]
    in_stacks: Container[CntkNode]

    def find(self, node: CntkNode) -> FoundLayer | None:
        finders: dict[str, Callable[[CntkNode], FoundLayer | None]] = {
            "Times": self._times,
            "Gather": self._gather,
            "Convolution": self._convolution,
            "BatchNormalization": self._batch_norm,
        }
        return finders[node.op](node) if node.op in finders else None

    def _tensor(self, value: str | None) -> Tensor | None:
        return self.graph.weight(value) if value in self.names and value else None

    def _bias(self, node: CntkNode, shape: tuple[int, ...]) -> str | None:
        """The weight that is added to a node's output."""
        users = self.graph.users[node.output]
        if len(users) != 1 or users[0].op != "Plus":
            return None
        found = (v for v in users[0].inputs if (t := self._tensor(v)) and t.shape == shape)
        return next(found, None)

    def _plus(self, node: CntkNode) -> CntkNode | None:
        """The node that adds a bias, unless something needs the value before it."""
        (plus,) = self.graph.users[node.output]
        return None if node.output in self.graph.outputs or plus in self.in_stacks else plus

    def _along_time(self, node: CntkNode) -> tuple[CntkNode, bool]:
        """A convolution layer's last node before its bias, and whether delays pad its input."""
        last = node
        if node.scope and node.kind == "Convolution":
            for op in ("GatherPacked", "TransposeAxes", "ToSequence"):
                last = next((user for user in self.graph.users[last.output] if user.op == op), last)
        window = self.graph.producer(node.inputs[1])
        parts = map(self.graph.producer, window.inputs if window and window.op == "Splice" else ())
        return last, last is node and any(part and part.op in DELAYS for part in parts)

    def _times(self, node: CntkNode) -> FoundLayer | None:
        (uid, x), rank = node.inputs, node.attributes["outputRank"]
        weight = self._tensor(uid)
        if weight is None or not 0 < rank < weight.ndim or not weight.size:
            return None
        if node.attributes.get("inferInputRankToMap") == SUM_OVER_TIME:
            return None
        outputs = math.prod(weight.shape[-rank:])
        matrix = weight.reshape(weight.size // outputs, outputs)
        added, producer = self._bias(node, weight.shape[-rank:]), self.graph.producer(x)
        one_hot = producer.op == "OneHot" if producer else self.graph.variables[x].get("is_sparse")
        if node.kind == "Embedding" or (one_hot and not added and node.kind != "Dense"):
            return FoundLayer(Embedding(matrix), (uid,))
        if added and (bias := self._tensor(added)):
            layer = Linear(matrix.transpose(), bias.reshape(outputs))
            return FoundLayer(layer, (uid, added), self._plus(node))
        return FoundLayer(Linear(matrix.transpose()), (uid,))

    def _gather(self, node: CntkNode) -> FoundLayer | None:
        table = self._tensor(node.inputs[1])
        if table is None or table.ndim != 2 or "axis" in node.attributes:
            return None
        return FoundLayer(Embedding(table), (node.inputs[1],))

    def _convolution(self, node: CntkNode) -> FoundLayer | None:
        (uid, x), attributes = node.inputs, node.attributes
        weight = self._tensor(uid)
        if weight is None or not 3 <= weight.ndim <= 5 or not all(attributes["sharing"]):
            return None
        rank, groups = weight.ndim - 2, attributes.get("groups", 1)
        transposed = bool(attributes.get("transpose"))
        outputs, inputs = weight.shape[1::-1] if transposed else weight.shape[:2]
        depth = inputs if transposed else inputs * groups
        shape = None if attributes.get("sequential") else self.graph.stored_shapes.get(x)
        if shape and (len(shape), shape[0]) != (rank + 1, depth):
            return None  # its kernel slides along the channels too, or has no axis of outputs
        try:
            axes = window_axes(node, weight.shape[2:])
        except ShapeError:
            return None
        lengths = shape[1:] if shape else [None] * rank
        if groups > 1 and any(map(WindowAxis.breaks_groups, axes, lengths)):
            return None
        last, delayed = self._along_time(node)
        by_channel = self._bias(last, (outputs, *[1] * rank))
        added = by_channel or self._bias(last, (outputs, *[1] * (rank - 1)))
        bias, pads = self._tensor(added), _padding(node, axes, delayed)
        layer = (ConvTranspose if transposed else Conv)(
            weight,
            bias and bias.reshape(outputs),
            strides=[axis.stride for axis in axes],
            pads=pads or (),
            dilations=[axis.dilation for axis in axes],
            groups=groups,
            unknown=frozenset({"pads"} if pads is None else ()),
        )
        if isinstance(layer, Conv) and _is_uneven_same(layer, axes):
            layer = replace(layer, pads="same")
        plus = self._plus(node) if by_channel and last is node else None
        return FoundLayer(layer, (uid, added) if added else (uid,), plus)

    def _batch_norm(self, node: CntkNode) -> FoundLayer | None:
        parts = [t.reshape(t.size) for v in node.inputs[1:5] if (t := self._tensor(v))]
        if len(parts) != 4 or len({part.size for part in parts}) > 1:
            return None
        scale, offset, mean, variance = parts
        rank = len(self.graph.stored_shapes.get(node.inputs[0], ()))
        axes = min(3, max(1, rank - 1)) if node.attributes["spatial"] else 1
        epsilon = node.attributes["epsilon"]
        layer = BatchNorm(scale, offset, mean, variance, epsilon, spatial_axes=axes)
        # The momentum is 1 - exp(-samples in a batch / this), and a file has no batch size.
        time_constant = node.attributes.get("normalizationTimeConstant")
        if time_constant in (0, math.inf):
            layer = replace(layer, momentum=0.0 if time_constant else 1.0)
        # The sixth input counts the samples seen, which only training uses.
        return FoundLayer(layer, tuple(uid for uid in node.inputs[1:] if uid in self.names))


def _padding(node: CntkNode, axes: list[WindowAxis], delayed: bool) -> list[tuple[int, int]] | None:
    """(before, after) by axis; None if that depends on the size of the input."""
    if max(node.attributes.get("outputShape") or [0]) > 0:
        return None
    if delayed:
        if axes[0].stride > 1 or axes[0].span % 2 == 0:
            return None
        axes = [replace(axes[0], automatic=True), *axes[1:]]
    length = 1 if node.attributes.get("transpose") else None
    pads = [pair for axis in axes if (pair := axis.pads(length))]
    return pads if len(pads) == len(axes) else None


def _is_uneven_same(layer: Conv, axes: list[WindowAxis]) -> bool:
    """Whether its padding is torch.nn's "same", and no number can say that."""
    same = [((axis.span - 1) // 2, axis.span // 2) for axis in axes]
    is_uneven = any(before != after for before, after in same)
    return is_uneven and set(layer.strides) == {1} and layer.pads == same
