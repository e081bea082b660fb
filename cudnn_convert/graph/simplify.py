"""Rewrites a graph's nodes as a person would write them, for a target that people read.

Dead and repeated nodes go, transposes and reversals cancel, and cuts that are joined again
disappear. No stack is left that runs only backwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cudnn_convert.graph import layers, shaping
from cudnn_convert.graph.nodes import (
    BOOL,
    LayerCall,
    Loop,
    Node,
    Primitive,
    RecurrentInputs,
    Value,
    live_nodes,
)
from cudnn_convert.graph.tracing import Graph

_SWAP = [1, 0, 2]
_OPPOSITES = {
    "Squeeze": "Unsqueeze",
    "Unsqueeze": "Squeeze",
    "ReverseSequence": "ReverseSequence",
    "Slice": "Slice",  # if it is a flip
}
_POINTWISE = frozenset(
    {"Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus"}
)


def simplified(
    graph: Graph, is_kept: Callable[[LayerCall], bool]
) -> tuple[list[Node], list[Value]]:
    """The nodes, and the values of the graph's outputs.

    A layer that is not kept gives way to its expansion. Channels move to axis 1, as in torch.nn.
    """
    return _Simplifier(graph, is_kept).run(graph.nodes, graph.outputs)


class _Simplifier:
    def __init__(self, graph: Graph, is_kept: Callable[[LayerCall], bool]) -> None:
        self._graph, self._literals, self._is_kept = graph, graph.literals, is_kept
        self._same_as: dict[Value, Value] = {}
        self._makers: dict[Value, Node] = {}
        self._computed: dict[object, Primitive] = {}
        """The primitives so far, by all that their results depend on."""
        self._nodes: list[Node] = []

    def run(
        self, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> tuple[list[Node], list[Value]]:
        outer = self._nodes, dict(self._computed)  # a loop's values stay inside it
        self._nodes = []
        for node in nodes:
            self._add(node)
        results = [self._same_as.get(value, value) for value in outputs]
        done = live_nodes(self._nodes, results)
        self._nodes, self._computed = outer
        return done, results

    def _add(self, node: Node) -> None:
        node = replace(node, inputs=[x and self._same_as.get(x, x) for x in node.inputs])
        if isinstance(node, Primitive) and node.kind == "Reshape":
            node = self._with_first_source(node)
        if isinstance(node, Loop):
            body, results = self.run(node.body, node.body_outputs)
            self._nodes.append(replace(node, body=body, body_outputs=results))
        elif same := self._unchanged_value(node):
            self._same_as[node.outputs[0]] = same
        elif isinstance(node, LayerCall) and not self._is_kept(node):
            for inner in node.expansion:
                self._add(inner)
        elif isinstance(node, Primitive) and node.kind == "Transpose":
            self._add_transpose(node)
        elif not (
            self._add_before_transpose(node)
            or self._add_before_merge(node)
            or self._add_with_channels_first(node)
            or self._add_as_forward_stack(node)
            or self._add_with_reversed_mask(node)
            or self._add_as_any(node)
        ):
            self._append(node)

    def _append(self, node: Node) -> None:
        if isinstance(node, Primitive):
            key = (
                node.kind,
                *node.inputs,
                repr(node.attributes),
                len(node.outputs),
                node.scope.models,
            )
            if (earlier := self._computed.setdefault(key, node)) is not node:
                self._same_as.update(zip(node.outputs, earlier.outputs, strict=True))
                return
        self._nodes.append(node)
        self._makers[node.outputs[0]] = node

    def _source(self, user: Node, index: int = 0) -> Node | None:
        """The node that gives one of a node's inputs, if it is in the same nested model."""
        value = user.inputs[index] if user.inputs else None
        maker = self._makers.get(value) if value else None
        return maker if maker and maker.scope.models == user.scope.models else None

    def _maker(self, user: Node, kind: str, index: int = 0) -> Primitive | None:
        """That node, if it is a primitive of this kind."""
        maker = self._source(user, index)
        return maker if isinstance(maker, Primitive) and maker.kind == kind else None

    def _unchanged_value(self, node: Node) -> Value | None:
        """The value that the node merely gives back, if there is one."""
        if isinstance(node, LayerCall):
            layer = node.layer
            is_linear = isinstance(layer, layers.Activation) and layer.function == "linear"
            is_off = isinstance(layer, layers.Dropout) and not layer.rate
            return node.inputs[0] if is_linear or is_off else None
        assert isinstance(node, Primitive)
        x, y = node.inputs[0], node.outputs[0]
        # A Reshape keeps the number of elements, and so the size of one unknown axis.
        most_unknown = 1 if node.kind == "Reshape" else 0
        keeps_shape = x and x.dims.count(None) <= most_unknown and x.dims == y.dims
        if node.kind == "Identity" or (node.kind in ("Reshape", "Expand") and keeps_shape):
            return x
        opposite = _OPPOSITES.get(node.kind)
        if opposite and (maker := self._maker(node, opposite)):
            is_alike = (maker.inputs[1:], maker.attributes) == (node.inputs[1:], node.attributes)
            if is_alike and (node.kind != "Slice" or self._is_flip(node)):
                return maker.inputs[0]
        return self._rejoined(node) if node.kind == "Concat" else None

    def _is_flip(self, cut: Primitive) -> bool:
        """Whether a Slice is `shaping.reverse`."""
        bounds = [self._literals[x].tolist() for x in cut.used_values() if x in self._literals]
        return len(bounds) == 4 and (*bounds[:2], bounds[3]) == ([-1], [-shaping.END], [-1])

    def _rejoined(self, concat: Primitive) -> Value | None:
        """The value whose consecutive cuts are all that is joined here."""
        cuts = [self._maker(concat, "Slice", index) for index in range(len(concat.inputs))]
        whole = cuts[0] and cuts[0].inputs[0]
        if not whole:
            return None
        axis, position = concat.attributes["axis"] % whole.rank, 0
        for cut in cuts:
            if not cut or cut.inputs[0] is not whole:
                return None
            if not all(x in self._literals for x in cut.inputs[1:]):
                return None
            start, stop, *rest = (self._literals[x].tolist() for x in cut.inputs[1:] if x)
            if (start, rest) != ([position], [[axis], [1]]):
                return None
            (position,) = stop
        return whole if position == whole.shape[axis] else None

    def _with_first_source(self, reshape: Primitive) -> Primitive:
        """Of two reshapes in a row, only the second counts."""
        maker = self._maker(reshape, "Reshape")
        return replace(reshape, inputs=[maker.inputs[0], reshape.inputs[1]]) if maker else reshape

    def _add_before_merge(self, node: Node) -> bool:
        """Moves a node that treats all rows alike before the Reshape that merged axes into rows.

        That Reshape may then meet the one that splits the rows again.
        """
        maker = self._maker(node, "Reshape")
        if maker is None or not (whole := maker.inputs[0]) or not self._is_row_by_row(node):
            return False
        rows, y = maker.outputs[0], node.outputs[0]
        merged = whole.rank - rows.rank + 1
        row_shape = [size for size in y.shape[1:] if size]
        keeps_rows = (
            rows.rank and None not in rows.dims[1:] and whole.dims[merged:] == rows.dims[1:]
        )
        if merged < 2 or not keeps_rows or len(row_shape) != y.rank - 1:
            return False
        if isinstance(node, Primitive) and "axis" in node.attributes:
            node = replace(node, attributes={"axis": -1})
        early = replace(y, dims=(*whole.dims[:merged], *row_shape))
        self._add(replace(node, inputs=[whole, *node.inputs[1:]], outputs=[early]))
        shape = self._graph.literal([-1, *row_shape])
        self._add(Primitive([early, shape], [y], node.scope, "Reshape"))
        return True

    def _is_row_by_row(self, node: Node) -> bool:
        """Whether it takes any number of leading axes, and computes nothing across them."""
        if isinstance(node, LayerCall) and isinstance(node.layer, layers.Embedding):
            return True
        if isinstance(node, Primitive) and node.kind in ("Add", "Sub", "Mul", "Div", "Cast"):
            return all(x in self._literals and x and not x.rank for x in node.inputs[1:])
        return _is_pointwise(node) or _is_along_last_axis(node)

    def _add_transpose(self, node: Primitive) -> None:
        order, x = node.attributes["perm"], node.inputs[0]
        if maker := self._maker(node, "Transpose"):
            order, x = [maker.attributes["perm"][axis] for axis in order], maker.inputs[0]
        if x and order == sorted(order):
            self._same_as[node.outputs[0]] = x
        else:
            self._append(replace(node, inputs=[x], attributes={"perm": order}))

    def _add_before_transpose(self, node: Node) -> bool:
        """Moves a node before the Transpose that feeds it, which may then meet its reverse."""
        maker = self._maker(node, "Transpose")
        if maker is None:
            return False
        order = maker.attributes["perm"]
        layer = node.layer if isinstance(node, LayerCall) else None
        if isinstance(node, LayerCall) and isinstance(layer, layers.Recurrent):
            has_reset = node.inputs[2] is not None
            if order != _SWAP or has_reset:
                return False
            node = replace(node, layer=replace(layer, batch_first=not layer.batch_first))
        elif not (_is_pointwise(node) or (_is_along_last_axis(node) and order[-1] == max(order))):
            return False
        self._add_then_transpose(replace(node, inputs=[maker.inputs[0], *node.inputs[1:]]), order)
        return True

    def _add_with_channels_first(self, node: Node) -> bool:
        if not isinstance(node, LayerCall):
            return False
        layer, x = node.layer, node.inputs[0]
        if not isinstance(layer, layers.BatchNorm | layers.GroupNorm | layers.PReLU):
            return False
        assert x
        order = list(range(x.rank))
        order.insert(1, order.pop(layer.axis % x.rank))
        has_one_slope = isinstance(layer, layers.PReLU) and layer.weight.size == 1
        if order == sorted(order) or has_one_slope:
            return False
        moved = replace(x, dims=tuple(x.dims[axis] for axis in order))
        self._add(Primitive([x], [moved], node.scope, "Transpose", {"perm": order}))
        first = self._same_as.get(moved, moved)
        back = [order.index(axis) for axis in range(x.rank)]
        self._add_then_transpose(replace(node, inputs=[first], layer=replace(layer, axis=1)), back)
        return True

    def _add_then_transpose(self, node: Node, order: list[int]) -> None:
        """Adds a node whose first output needs this order of its axes to be what it was."""
        y = node.outputs[0]
        early = replace(y, dims=tuple(y.dims[order.index(axis)] for axis in range(y.rank)))
        self._add(replace(node, outputs=[early, *node.outputs[1:]]))
        self._add(Primitive([early], [y], node.scope, "Transpose", {"perm": order}))

    def _add_as_forward_stack(self, node: Node) -> bool:
        """torch.nn runs no direction backwards alone. The reversals may then meet others."""
        layer = node.layer if isinstance(node, LayerCall) else None
        if not (isinstance(layer, layers.Recurrent) and layer.stack.go_backwards):
            return False
        inputs, axis = RecurrentInputs.of(node.inputs, layer.stack), int(layer.batch_first)
        x = self._reversed(node, inputs.x, axis, inputs.lengths)
        reset = inputs.reset and self._reversed(node, inputs.reset, axis, inputs.lengths)
        forward = replace(layer, stack=replace(layer.stack, go_backwards=False))
        y, *finals = node.outputs
        in_running_order = replace(y)
        given = inputs._replace(x=x, reset=reset).flat()
        self._add(LayerCall(given, [in_running_order, *finals], node.scope, forward, []))
        self._same_as[y] = self._reversed(node, in_running_order, axis, inputs.lengths)
        return True

    def _add_with_reversed_mask(self, node: Node) -> bool:
        """Reversing packed steps within their lengths is flipping the steps and their mask."""
        if isinstance(node, Primitive) and node.kind == "ReverseSequence":
            pack = self._source(node)
            if not (isinstance(pack, LayerCall) and isinstance(pack.layer, layers.PackSteps)):
                return False
            if list(node.inputs) != list(pack.outputs):
                return False
            lengths = self._same_as[pack.outputs[1]] = replace(pack.outputs[1])
            flipped = [self._reversed(node, x, 1) for x in pack.used_values()]
            self._append(replace(pack, inputs=flipped, outputs=[node.outputs[0], lengths]))
            return True
        layer = node.layer if isinstance(node, LayerCall) else None
        reversal = self._maker(node, "ReverseSequence")
        if not (reversal and isinstance(layer, layers.UnpackSteps)):
            return False
        (_, mask, before), (y,) = node.inputs, node.outputs
        assert mask
        inputs, unpacked = [reversal.inputs[0], self._reversed(node, mask, 1), before], replace(y)
        mirrored = replace(layer, backwards=layer.repeat and not layer.backwards)
        self._append(LayerCall(inputs, [unpacked], node.scope, mirrored, []))
        self._same_as[y] = self._reversed(node, unpacked, 1)
        return True

    def _reversed(self, user: Node, x: Value, axis: int, lengths: Value | None = None) -> Value:
        with self._graph.within(user.scope), self._graph.recording() as nodes:
            if lengths:
                y = replace(x)
                axes = {"time_axis": axis, "batch_axis": 1 - axis}
                nodes.append(Primitive([x, lengths], [y], user.scope, "ReverseSequence", axes))
            else:
                y = shaping.reverse(x, axis)
        self._add(nodes[0])
        return self._same_as.get(y, y)

    def _add_as_any(self, node: Node) -> bool:
        """ONNX reduces booleans only as numbers, where torch needs no casts."""
        is_cast = isinstance(node, Primitive) and node.kind == "Cast"
        largest = self._maker(node, "ReduceMax") if is_cast else None
        cast = largest and self._maker(largest, "Cast")
        if not (largest and cast and node.outputs[0].dtype == cast.first_input.dtype == BOOL):
            return False
        self._append(replace(largest, inputs=cast.inputs, outputs=node.outputs))
        return True


def _is_pointwise(node: Node) -> bool:
    if isinstance(node, Primitive):
        return node.kind in _POINTWISE
    layer = node.layer if isinstance(node, LayerCall) else None
    if isinstance(layer, layers.Activation):
        return "max" not in layer.function  # softmax and its kin look along an axis
    return isinstance(layer, layers.Dropout) and not layer.shared_axes


def _is_along_last_axis(node: Node) -> bool:
    """Of an input that has other axes too."""
    rank = node.first_input.rank
    if isinstance(node, LayerCall):
        return isinstance(node.layer, layers.Linear) and rank > 1
    if not isinstance(node, Primitive) or node.kind not in ("Softmax", "LogSoftmax"):
        return False
    return rank > 1 and node.attributes.get("axis", -1) in (-1, rank - 1)
