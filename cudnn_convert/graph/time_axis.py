"""Finds a model's time axis, and the layers that look across it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cudnn_convert.graph import layers
from cudnn_convert.graph.nodes import (
    LayerCall,
    Loop,
    Node,
    Primitive,
    RecurrentInputs,
    Value,
    live_nodes,
)
from cudnn_convert.graph.time_rules import USES_LENGTH, USES_POSITION, TimeRules, origin
from cudnn_convert.graph.timings import (
    Latest,
    LooksAcrossTime,
    Product,
    StepCount,
    Steps,
    Timing,
)
from cudnn_convert.graph.tracing import Graph

_OTHER_STEPS = "its steps are not those of the model's input"
_STARTS_FROM_CHUNK = "its initial state is computed from the sequence"


class TimeFlow:
    """Follows the given axes of the inputs through the graph."""

    def __init__(self, graph: Graph, axes: Mapping[Value, int]) -> None:
        self.axes = axes
        self.recurrences: dict[Node, Steps] = {}
        """The recurrent layers and loops that carry a state along time."""
        self.lengths: set[Value] = set()
        """The inputs that say how many of each row's steps count."""
        self.obstacles: list[tuple[str, str]] = []
        """Each layer that looks across time, and how. Later ones may follow from the first."""
        self._inputs = {x.name: x for x in graph.inputs}
        self._rules = TimeRules(graph.literals)
        self._rules.timings = {x.name: Steps(axis, x.dims[axis]) for x, axis in axes.items()}
        self._follow(live_nodes(graph.nodes, graph.outputs))
        for y in graph.outputs:
            timing = self.of(y)
            if isinstance(timing, StepCount):
                self.obstacles.append((y.name, USES_LENGTH))
            elif isinstance(timing, Steps) and timing.holds != "data":
                self.obstacles.append((y.name, USES_POSITION))

    @property
    def has_repeated_constants(self) -> bool:
        return self._rules.has_repeated_constants

    def of(self, value: Value | None) -> Timing | None:
        return self._rules.of(value)

    def places(self) -> set[tuple[str, int, Product]]:
        """Where time lies in each value that has steps."""
        timings = self._rules.timings.items()
        return {(name, t.axis, t.inner) for name, t in timings if isinstance(t, Steps)}

    def _follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            try:
                timings = self._timings(node)
            except LooksAcrossTime as cause:
                self.obstacles.append((node.scope.path, str(cause)))
                timings = [self._after_obstacle(node, y) for y in node.outputs]
            pairs = zip(node.outputs, timings, strict=False)
            self._rules.timings |= {y.name: timing for y, timing in pairs if timing}

    def _after_obstacle(self, node: Node, y: Value) -> Timing:
        """A guess. It lets the search for the time axis get past, say, a convolution."""
        same_rank = (self.of(x) for x in node.used_values() if x.rank == y.rank)
        return next((timing for timing in same_rank if isinstance(timing, Steps)), Latest())

    def _timings(self, node: Node) -> Sequence[Timing | None]:
        if isinstance(node, Primitive):
            return [self._length_mask(node) or self._rules.apply(node)] * len(node.outputs)
        if isinstance(node, Loop):
            return self._loop(node)
        assert isinstance(node, LayerCall)
        first = self.of(node.inputs[0])
        match node.layer:
            case layers.Recurrent():
                return self._recurrent(node, node.layer)
            case layers.PackSteps() if isinstance(first, Steps) and first.axis == 1:
                self._require_steps(node.inputs[1], 1)
                return [replace(first, holds="packed"), StepCount()]
            case layers.UnpackSteps() if isinstance(first, Steps) and first.axis == 1:
                return [replace(first, holds="data")]
            case layers.PackSteps() | layers.UnpackSteps():
                return [first] * len(node.outputs)
            case layers.Placeholder() if any(map(self.of, node.inputs)):
                raise LooksAcrossTime("its code is unknown, so it may use any step")
        self._follow(live_nodes(node.expansion, node.outputs))
        return []

    def _recurrent(self, node: LayerCall, layer: layers.Recurrent) -> list[Timing]:
        inputs, time_axis = RecurrentInputs.of(node.inputs, layer.stack), int(layer.batch_first)
        steps, finals = self.of(inputs.x), len(node.outputs) - 1
        if not isinstance(steps, Steps) or steps.axis == 2:
            raise LooksAcrossTime(_OTHER_STEPS)
        starts = [timing for timing in map(self.of, (*inputs.h, *inputs.c)) if timing]
        if steps.axis != time_axis:  # it runs within each step, as over the letters of a word
            if not all(isinstance(start, Steps) and start.axis == 0 for start in starts):
                raise LooksAcrossTime(_STARTS_FROM_CHUNK)
            return [steps, *[replace(steps, axis=0)] * finals]
        self.recurrences[node] = steps
        if layer.stack.go_backwards or layer.stack.shape.bidirectional:
            raise LooksAcrossTime("it has a backward direction")
        if starts:
            raise LooksAcrossTime(_STARTS_FROM_CHUNK)
        if steps.holds == "positions":
            raise LooksAcrossTime(USES_POSITION)
        if inputs.reset:
            self._require_steps(inputs.reset, time_axis)
        if inputs.lengths and not self._counts_this_chunk(inputs.lengths):
            raise LooksAcrossTime("its lengths are no input of the model")
        return [steps, *[Latest()] * finals]

    def _loop(self, loop: Loop) -> list[Timing]:
        count = loop.state_count
        sequences = [timing for timing in map(self.of, loop.inputs[count:]) if timing]
        if not any(map(self.of, loop.used_values())):
            return []
        steps = sequences[0] if sequences else None
        if not isinstance(steps, Steps) or steps.axis != 0:
            raise LooksAcrossTime(_OTHER_STEPS)
        if count:
            self.recurrences[loop] = steps
        if count and loop.backwards:
            raise LooksAcrossTime("it has a backward direction")
        if any(map(self.of, loop.inputs[:count])):
            raise LooksAcrossTime(_STARTS_FROM_CHUNK)
        for x in loop.inputs[count:]:
            self._require_steps(x, 0)
        # The body is given single steps, so any timing in it comes from outside.
        if any(map(self._uses_sequence, loop.body)):
            raise LooksAcrossTime("each of its steps uses the whole sequence")
        return [*[Latest()] * count, *[steps] * (len(loop.outputs) - count)]

    def _uses_sequence(self, node: Node) -> bool:
        if isinstance(node, Primitive) and node.kind == "Shape":
            return self._rules.apply(node) is not None
        return any(map(self.of, node.used_values()))

    def _require_steps(self, value: Value | None, axis: int) -> None:
        assert value
        timing = self.of(value)
        if timing is None:
            self._rules.require_uniform(value, axis)
        elif not (isinstance(timing, Steps) and (timing.axis, timing.holds) == (axis, "data")):
            raise LooksAcrossTime(USES_POSITION)

    def _length_mask(self, node: Primitive) -> Steps | None:
        """`position < length` holds in a chunk, because the lengths are then the chunk's too."""
        if node.kind not in ("Less", "GreaterOrEqual"):
            return None
        positions, lengths = node.used_values()
        steps = self.of(positions)
        if not isinstance(steps, Steps) or steps.holds != "positions":
            return None
        axis = steps.axis + node.outputs[0].rank - positions.rank
        return replace(steps, axis=axis, holds="data") if self._counts_this_chunk(lengths) else None

    def _counts_this_chunk(self, lengths: Value) -> bool:
        """Whether these lengths are the chunk's own, or an input that the caller can make so."""
        lengths = origin(lengths, self._rules.makers)
        if timing := self.of(lengths):
            return isinstance(timing, StepCount) and timing.is_exact
        if lengths.name in self._inputs:
            self.lengths.add(self._inputs[lengths.name])
        return lengths.name in self._inputs


def follow_time(graph: Graph) -> TimeFlow:
    """An input's time axis is one that a recurrent layer steps along, or that lines up with one."""
    trials = {
        x: [TimeFlow(graph, {x: axis}) for axis in range(x.rank)] for x in graph.inputs if x.rank
    }
    axes = {}
    for x, flows in trials.items():
        if stepped := [axis for axis, flow in enumerate(flows) if flow.recurrences]:
            axes[x] = min(stepped, key=lambda axis: _doubts(x.dims[axis], flows[axis]))
    places = TimeFlow(graph, axes).places()
    lengths = {x.dims[axis] for x, axis in axes.items()}
    for x, flows in trials.items():
        for axis, (size, flow) in enumerate(zip(x.dims, flows, strict=True)):
            has_same_name = isinstance(size, str) and size in lengths
            if has_same_name or (size != 1 and places & flow.places()):
                axes.setdefault(x, axis)
    return TimeFlow(graph, axes)


def _doubts(size: int | str | None, flow: TimeFlow) -> tuple[bool, bool]:
    """Reasons to prefer another axis. Without any, the outermost is time."""
    is_merged = all(steps.inner != Product() for steps in flow.recurrences.values())
    return is_merged, size == 1
