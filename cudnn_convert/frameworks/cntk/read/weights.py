"""The weights outside the stacks: their names, and the torch.nn layers that they make."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable

from cudnn_convert.checkpoint import torch_layers
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.cntk.file.ops import CONSTANT, DELAYS, SUM_OVER_TIME
from cudnn_convert.frameworks.cntk.file.schema import Record
from cudnn_convert.frameworks.cntk.read.constants import Statics
from cudnn_convert.frameworks.cntk.read.graph import Graph, Node
from cudnn_convert.graph.layers import Layer


def name_weights(graph: Graph, statics: Statics, in_stacks: set[Node]) -> dict[str, str]:
    """By uid, the name of each weight that something other than a stack's cells uses."""
    wanted = {}
    for uid in dict.fromkeys([*(v for node in graph.nodes for v in node.inputs), *graph.outputs]):
        tensor, variable = graph.weight(uid), graph.variables.get(uid, {})
        if tensor is None:
            continue
        users = [user for user in graph.users[uid] if user.op in DELAYS or user not in in_stacks]
        own, scope = variable.get("name", ""), users[0].scope if users else ()
        if not users and uid not in graph.outputs:
            continue
        # The 1 of `1 - x` inside a layer, and a state of zeros, are arithmetic and not weights.
        if variable["kind"] == CONSTANT and not own and users:
            if tensor.size == 1 and all(user.scope for user in users):
                continue
            if all(user.op in DELAYS for user in users) and statics.is_zero(uid):
                continue
        path = [block.name for block in scope[:-1] if block.name]
        path += [block.name or block.uid for block in scope[-1:]]
        wanted[uid] = ".".join([*path, own]) if own else uid
    counts = Counter(wanted.values())
    names: dict[str, str] = {}
    taken: set[str] = set()
    for uid, name in wanted.items():
        names[uid] = unique_name(name if counts[name] == 1 else _with_uid(name, uid), taken)
        taken.add(names[uid])
    return names


def _with_uid(name: str, uid: str) -> str:
    path, dot, leaf = name.rpartition(".")
    return f"{path}_{uid}.{leaf}" if dot else f"{leaf}_{uid}"


class LayerFinder:
    """Goes by the operations that use a weight, so layers built without Blocks are found too."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, names: dict[str, str]) -> None:
        self.checkpoint, self.graph, self.names = checkpoint, graph, names
        self._taken = {stack.name for stack in checkpoint.stacks}

    def find(self, nodes: Iterable[Node]) -> None:
        finders: dict[str, Callable[[Node], Layer | None]] = {
            "Times": self._times,
            "Gather": self._gather,
            "Convolution": self._convolution,
            "BatchNormalization": self._batch_norm,
        }
        adapted: set[str] = set()
        for node in nodes:
            layer = finders[node.op](node) if node.op in finders else None
            if layer and not adapted.issuperset(layer.sources):
                adapted.update(layer.sources)
                self._taken.add(layer.name)
                self.checkpoint.layers.append(layer)

    def _tensor(self, value: str | None) -> Tensor | None:
        return self.graph.weight(value) if value in self.names and value else None

    def _head(self, node: Node, *values: str | None) -> tuple[str, list[str]]:
        """A layer's name and sources."""
        sources = [self.names[value] for value in values if value]
        name = sources[0].rpartition(".")[0] or node.name or sources[0]
        if name in self._taken:
            name = unique_name(f"{name}_{node.uid}", self._taken)
        return name, sources

    def _bias(self, node: Node, shape: tuple[int, ...]) -> str | None:
        """The weight that is added to a node's output."""
        users = self.graph.users[node.output]
        if len(users) != 1 or users[0].op != "Plus":
            return None
        found = (v for v in users[0].inputs if (t := self._tensor(v)) and t.shape == shape)
        return next(found, None)

    def _along_time(self, node: Node) -> tuple[Node, bool]:
        """A convolution layer's last node before its bias, and whether delays pad its input."""
        last = node
        if node.scope and node.scope[-1].kind == "Convolution":
            for op in ("GatherPacked", "TransposeAxes", "ToSequence"):
                last = next((user for user in self.graph.users[last.output] if user.op == op), last)
        window = self.graph.producer(node.inputs[1])
        parts = map(self.graph.producer, window.inputs if window and window.op == "Splice" else ())
        return last, last is node and any(part and part.op in DELAYS for part in parts)

    def _times(self, node: Node) -> Layer | None:
        (value, x), rank = node.inputs, node.attributes["outputRank"]
        weight = self._tensor(value)
        if weight is None or not 0 < rank < weight.ndim or not weight.size:
            return None
        outputs = math.prod(weight.shape[-rank:])
        matrix = weight.reshape(weight.size // outputs, outputs)
        if node.attributes.get("inferInputRankToMap") == SUM_OVER_TIME:
            return None
        added, producer = self._bias(node, weight.shape[-rank:]), self.graph.producer(x)
        one_hot = producer.op == "OneHot" if producer else self.graph.variables[x].get("is_sparse")
        kind = node.scope[-1].kind if node.scope else ""
        if kind == "Embedding" or (one_hot and not added and kind != "Dense"):
            return torch_layers.embedding(*self._head(node, value), matrix)
        bias = self._tensor(added)
        return torch_layers.linear(
            *self._head(node, value, added), matrix.transpose(), bias and bias.reshape(outputs)
        )

    def _gather(self, node: Node) -> Layer | None:
        table = self._tensor(node.inputs[1])
        if table is None or table.ndim != 2 or "axis" in node.attributes:
            return None
        return torch_layers.embedding(*self._head(node, node.inputs[1]), table)

    def _convolution(self, node: Node) -> Layer | None:
        weight, attributes = self._tensor(node.inputs[0]), node.attributes
        if weight is None or not 3 <= weight.ndim <= 5 or not all(attributes["sharing"]):
            return None
        rank, transposed = weight.ndim - 2, bool(attributes.get("transpose"))
        channels, shape = weight.shape[transposed], self.graph.stored_shapes.get(node.inputs[1])
        depth = weight.shape[not transposed] * (1 if transposed else attributes.get("groups", 1))
        if (
            shape
            and not attributes.get("sequential")
            and (len(shape), shape[0]) != (rank + 1, depth)
        ):
            return None  # its kernel slides along the channels too, or has no axis of outputs
        last, delayed = self._along_time(node)
        spread = (self._bias(last, (channels, *[1] * ones)) for ones in (rank, rank - 1))
        added = next(filter(None, spread), None)
        strides, dilations = (
            per_axis(attributes.get(key, [1]), rank) for key in ("strides", "dilation")
        )
        spans = [step * (size - 1) for step, size in zip(dilations, weight.shape[2:], strict=True)]
        head, bias = self._head(node, node.inputs[0], added), self._tensor(added)
        padding = _padding(attributes, strides, spans, delayed)
        if padding is torch_layers.UNKNOWN:
            message = "no `padding` of torch.nn pads as CNTK does here; ONNX holds the exact layer"
            self.checkpoint.export_notes.append(Note("surroundings", head[0], message))
        return torch_layers.convolution(
            *head,
            weight,
            bias and bias.reshape(channels),
            groups=attributes.get("groups", 1),
            transposed=transposed,
            stride=tuple(strides) if set(strides) != {1} else None,
            padding=padding,
            dilation=tuple(dilations) if set(dilations) != {1} else None,
        )

    def _batch_norm(self, node: Node) -> Layer | None:
        parts = [t.reshape(t.size) for v in node.inputs[1:5] if (t := self._tensor(v))]
        if len(parts) != 4 or len({part.size for part in parts}) > 1:
            return None
        # The sixth input counts the samples seen, which only training uses.
        head = self._head(node, *(value for value in node.inputs[1:] if value in self.names))
        dimensions = min(3, max(1, len(self.graph.stored_shapes.get(node.inputs[0], ())) - 1))
        return torch_layers.batch_norm(
            *head,
            parts[0],
            parts[1],
            parts[2],
            parts[3],
            eps=node.attributes["epsilon"],
            dimensions=dimensions if node.attributes["spatial"] else 1,
        )


def _padding(attributes: Record, strides: list[int], spans: list[int], delayed: bool) -> object:
    """torch.nn's `padding`, if one equals CNTK's for every size of input. A span is a width - 1."""
    automatic, lower, upper = (
        per_axis(attributes.get(key) or [0], len(spans))
        for key in ("autoPadding", "lowerPad", "upperPad")
    )
    if max(attributes.get("outputShape") or [0]) > 0 or lower != upper:
        return torch_layers.UNKNOWN
    if delayed and (strides[0] > 1 or spans[0] % 2):
        return torch_layers.UNKNOWN
    automatic[0] |= delayed
    axes = list(zip(automatic, strides, spans, lower, strict=True))
    # CNTK centres the windows in the input, which shifts them from a stride of 3 on.
    if not any(auto and (stride > 2 or span % 2) for auto, stride, span, _ in axes):
        pads = tuple(span // 2 if auto else stated for auto, _, span, stated in axes)
        return pads if any(pads) else None
    keeps_size = all(stride == 1 and (auto or not span) for auto, stride, span, _ in axes)
    return "same" if keeps_size and not attributes.get("transpose") else torch_layers.UNKNOWN


def per_axis(values: list[int] | tuple[int, ...], rank: int) -> list[int]:
    """A window's setting for its last axes in NumPy's order. The file's last value repeats."""
    return [values[min(axis, len(values) - 1)] for axis in reversed(range(rank))]
