"""Frees a time axis of fixed length, in a graph where nothing looks across time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.graph import layers, shaping
from cudnn_convert.graph.expansions import call_again
from cudnn_convert.graph.nodes import LayerCall, Node, Primitive, Value, live_nodes
from cudnn_convert.graph.time_axis import TimeFlow
from cudnn_convert.graph.timings import Product, Steps
from cudnn_convert.graph.tracing import Graph

_OPAQUE_TO_TIME = (layers.Recurrent, layers.PackSteps, layers.UnpackSteps)
"""Time is not followed through their expansions, so those are made again."""


def free_time(graph: Graph, flow: TimeFlow) -> bool:
    """False if it is free already, or stays: it is one step, or constants have its length too."""
    length, *others = {x.shape[axis] for x, axis in flow.axes.items()}
    if length is None or length == 1 or others or flow.has_repeated_constants:
        return False
    _TimeFreer(graph, flow, length).run()
    return True


class _TimeFreer:
    def __init__(self, graph: Graph, flow: TimeFlow, length: int) -> None:
        self.graph, self.flow, self.length = graph, flow, length
        is_taken = any("time" in x.dims for x in graph.inputs)
        self._name = "steps" if is_taken else "time"
        self._freed = functools.cache(self._with_free_time)

    def run(self) -> None:
        graph = self.graph
        graph.nodes = self._rewritten(live_nodes(graph.nodes, graph.outputs))
        graph.inputs = list(map(self._freed, graph.inputs))
        graph.outputs = list(map(self._freed, graph.outputs))

    def _with_free_time(self, value: Value) -> Value:
        steps = self.flow.of(value)
        if not isinstance(steps, Steps):
            return value
        dims = list(value.dims)
        is_alone = dims[steps.axis] == self.length and steps.inner == Product()
        dims[steps.axis] = self._name if is_alone else None
        return replace(value, dims=tuple(dims))

    def _rewritten(self, nodes: Sequence[Node]) -> list[Node]:
        with self.graph.recording() as done:
            for old in nodes:
                inputs = [x and self._freed(x) for x in old.inputs]
                node = replace(old, inputs=inputs, outputs=list(map(self._freed, old.outputs)))
                with self.graph.within(node.scope):
                    self._add(node, old)
        return done

    def _add(self, node: Node, old: Node) -> None:
        if isinstance(node, LayerCall) and isinstance(node.layer, _OPAQUE_TO_TIME):
            call_again(node, node.layer, node.inputs)
            return
        if isinstance(node, LayerCall):
            node.expansion = self._rewritten(node.expansion)
        steps = self.flow.of(old.first_input)
        if isinstance(node, Primitive) and isinstance(steps, Steps):
            node.inputs = self._operands(node, steps.axis, old.outputs[0])
        self.graph.nodes.append(node)

    def _operands(self, node: Primitive, time_axis: int, old: Value) -> list[Value | None]:
        """Without the old length in their sizes and indices."""
        graph, result = self.graph, self.flow.of(old)
        x, *others = node.used_values()
        if node.kind in ("Reshape", "Expand") and isinstance(result, Steps):
            return [x, self._shape(others[0], result.axis - old.rank, old.shape[result.axis])]
        if node.kind == "Gather" and not isinstance(result, Steps):
            return [x, graph.literal(np.full([1] * others[0].rank, -1))]
        if node.kind == "Slice" and all(each in graph.literals for each in others):
            starts, stops, *rest = (graph.literals[each].tolist() for each in others)
            for index, axis in enumerate(rest[0] if rest else range(len(starts))):
                if axis % x.rank == time_axis:
                    starts[index] = 0 if isinstance(result, Steps) else -1
                    stops[index] = shaping.END
            return [x, graph.literal(starts), graph.literal(stops), *others[2:]]
        return list(node.inputs)

    def _shape(self, shape: Value, place: int, old_size: int | None) -> Value:
        """`place` counts from the end."""
        count = shape.shape[0] or 0
        if count < -place:
            return shape
        size: shaping.Size = -1
        if old_size:
            x, axis = next(iter(self.flow.axes.items()))
            size = shaping.product([shaping.sizes(self._freed(x))[axis], old_size // self.length])
        if shape in self.graph.literals:
            sizes = self.graph.literals[shape].tolist()
        else:
            sizes = [shaping.Free(shaping.cut(shape, 0, at, at + 1)) for at in range(count)]
        sizes[place] = size
        return shaping.vector(self.graph, sizes)
