"""Turns the states of recurrent layers into inputs and outputs, so a model runs chunk by chunk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from cudnn_convert.errors import Refused
from cudnn_convert.graph import shaping
from cudnn_convert.graph.expansions import call_again
from cudnn_convert.graph.free_time import free_time
from cudnn_convert.graph.layers import Recurrent, UnpackSteps
from cudnn_convert.graph.nodes import (
    Dims,
    LayerCall,
    Loop,
    Node,
    Primitive,
    RecurrentInputs,
    Value,
    all_nodes,
    live_nodes,
)
from cudnn_convert.graph.time_axis import TimeFlow, follow_time
from cudnn_convert.graph.time_rules import origin
from cudnn_convert.graph.timings import Steps
from cudnn_convert.graph.tracing import Graph, State

WITHOUT_STREAMING = "Leave out --streaming to convert it for whole sequences"


def stream(graph: Graph, keep_length: bool = False) -> TimeFlow:
    """Gives states to every recurrence over time, so that chunks give what one call would.

    A time axis of fixed length is freed, unless `keep_length` is set.
    """
    flow = follow_time(graph)
    if flow.obstacles:
        layer, cause = flow.obstacles[0]
        raise Refused(
            f"--streaming: {layer or 'the model'} looks across time: {cause}. {WITHOUT_STREAMING}"
        )
    if not flow.recurrences:
        raise Refused(f"--streaming: the model has no recurrent layer. {WITHOUT_STREAMING}")
    if not keep_length and free_time(graph, flow):
        flow = follow_time(graph)
    _StateAdder(graph, flow.recurrences, _repeating_outputs(graph, flow)).run()
    return flow


def keep_states(graph: Graph) -> TimeFlow | None:
    """Gives states to the layers that keep them in the source, whatever else the model does.

    The flow of time is returned only if chunks then give what one call would.
    """
    nodes = live_nodes(graph.nodes, graph.outputs)
    calls = {node: name for node in all_nodes(nodes) if (name := _stateful_name(node))}
    if not calls:
        return None
    counts = Counter(calls.values())
    for node, name in calls.items():
        if counts[name] > 1 or node not in nodes:
            raise Refused(
                f"{name} is stateful and runs more than once in a call of the model, so one state "
                "cannot stand for it. Pass --stacks-only to write the recurrent stacks alone"
            )
    flow = follow_time(graph)
    is_seamless = flow.recurrences.keys() == calls.keys() and not _repeating_outputs(graph, flow)
    _StateAdder(graph, calls, ()).run()
    return flow if is_seamless and not flow.obstacles else None


def _stateful_name(node: Node) -> str | None:
    if isinstance(node, Loop):
        return node.scope.path if node.stateful else None
    layer = node.layer if isinstance(node, LayerCall) else None
    return layer.stack.name if isinstance(layer, Recurrent) and layer.stateful else None


def _repeating_outputs(graph: Graph, flow: TimeFlow) -> list[Node]:
    """Where a masked step repeats the latest output, which may be in an earlier chunk."""
    return [
        node
        for node in graph.nodes
        if isinstance(node, LayerCall) and isinstance(node.layer, UnpackSteps) and node.layer.repeat
        if isinstance(steps := flow.of(node.outputs[0]), Steps) and steps.axis == 1
    ]


class _StateAdder:
    """Zeros start a sequence, so a state holds the difference from the layer's own initial one."""

    def __init__(
        self, graph: Graph, recurrences: Collection[Node], repeating: Collection[Node]
    ) -> None:
        self.graph, self.recurrences, self.repeating = graph, recurrences, repeating
        self._makers = {
            y.name: n for n in graph.nodes if isinstance(n, Primitive) for y in n.outputs
        }
        self._finals: list[tuple[Value, Value]] = []
        """Each state's input, and the value for its output."""
        self._starts: dict[tuple[str, bool], tuple[Value | None, Value]] = {}
        """The old and new initial h of a last layer, by its output's name and its direction."""

    def run(self) -> None:
        graph = self.graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            with graph.within(node.scope):
                self._add(node)
        for state, final in self._finals:
            graph.output(f"{state.name}_next", final)
            graph.states.append(State(state, graph.outputs[-1]))

    def _add(self, node: Node) -> None:
        layer = node.layer if isinstance(node, LayerCall) else None
        if isinstance(node, Loop) and node in self.recurrences:
            self._loop(node)
        elif isinstance(layer, Recurrent) and node in self.recurrences:
            self._stack(node, layer)
        elif isinstance(layer, UnpackSteps):
            self._unpack(node, layer)
        else:
            self.graph.nodes.append(node)

    def _stack(self, node: Node, layer: Recurrent) -> None:
        stack, old = layer.stack, RecurrentInputs.of(node.inputs, layer.stack)
        batch = old.x.dims[0 if layer.batch_first else 1]
        own_h, own_c = ([self._unless_zero(x) for x in states] for states in (old.h, old.c))
        h_input, h = self._start(f"{stack.name}_h", [batch, stack.shape.state_size], own_h)
        c_input, c = None, list[Value]()
        if own_c:
            c_input, c = self._start(f"{stack.name}_c", [batch, stack.shape.hidden_size], own_c)
        # A native node folds the projection away, and with it the state that follows it.
        layer = replace(layer, needs_loop=layer.needs_loop or bool(stack.shape.proj_size))
        call_again(node, layer, old._replace(h=h, c=c).flat())
        for direction in range(stack.shape.directions):
            cell = direction - stack.shape.directions
            key = node.outputs[0].name, stack.runs_backwards(direction)
            self._starts[key] = own_h[cell], h[cell]
        finals = node.outputs[1:]
        self._finish(h_input, finals[: len(h)], own_h)
        if c_input:
            self._finish(c_input, finals[len(h) :], own_c)

    def _loop(self, loop: Loop) -> None:
        count, starts, added = loop.state_count, [], []
        for index, given in enumerate(filter(None, loop.inputs[:count])):
            own = [self._unless_zero(given)]
            state, (start,) = self._start(f"{loop.scope.path}_state{index}", given.dims, own)
            if None in given.dims:
                start = shaping.expand(start, shaping.sizes(given))
            starts.append(start)
            added.append((state, own))
        self.graph.nodes.append(replace(loop, inputs=[*starts, *loop.inputs[count:]]))
        for (state, own), final in zip(added, loop.outputs, strict=False):
            self._finish(state, [final], own)

    def _unpack(self, node: Node, layer: UnpackSteps) -> None:
        """Before a chunk's first unmasked step, the latest output is the h that it starts from."""
        y, mask, before = node.inputs
        assert y
        cut = self._makers.get(y.name)  # of one direction from both
        whole = cut.first_input if cut and cut.kind == "Slice" else y
        old, new = self._starts.get((whole.name, layer.backwards), (None, None))
        is_start = self._unless_zero(before) is old
        repeats_start = new and is_start and (before or node in self.repeating)
        if repeats_start:
            call_again(node, layer, [y, mask, new])
        elif node in self.repeating:
            raise Refused(
                f"--streaming: {node.scope.path} repeats its latest output at masked steps, and "
                f"its state does not show that output. {WITHOUT_STREAMING}"
            )
        else:
            self.graph.nodes.append(node)

    def _start(
        self, name: str, dims: Dims, own: Sequence[Value | None]
    ) -> tuple[Value, list[Value]]:
        """A new input, and the initial state of each cell."""
        state = self.graph.add_input(name, [len(own), *dims])
        rows = [shaping.select(state, 0, index) for index in range(len(own))]
        return state, [row + x if x else row for row, x in zip(rows, own, strict=True)]

    def _finish(self, state: Value, finals: Sequence[Value], own: Sequence[Value | None]) -> None:
        rows = [final - x if x else final for final, x in zip(finals, own, strict=True)]
        self._finals.append((state, shaping.concat([shaping.unsqueeze(x, 0) for x in rows], 0)))

    def _unless_zero(self, state: Value | None) -> Value | None:
        constant = self.graph.literals.get(origin(state, self._makers)) if state else None
        is_zero = constant is not None and not constant.any()
        return None if is_zero else state
