"""Replaces a loop by computations on whole sequences.

A recognised cell becomes a recurrent layer, and whatever treats each step alike gets a time axis.
Anything else in the body means that the loop stays.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.stacks import CountedSteps, StackResults
from cudnn_convert.graph import layers, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.nodes import LayerCall, Node, Primitive, Value, live_nodes

if TYPE_CHECKING:
    from cudnn_convert.frameworks.tensorflow.model.translator import Translator

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Neg", "Abs", "Exp", "Sqrt", "Erf", "Cast"}
    | {"LeakyRelu", "Where", "Not", "And", "Or", "Equal", "Less", "Greater", "GreaterOrEqual"}
)


class NotLiftable(Exception):
    pass


@dataclass(frozen=True)
class LoopState:
    current: Value
    """Its stand-in in the body."""
    start: Value
    next: Value
    edges: tuple[Edge, list[Edge]]
    """Its start and its results in TensorFlow's graph."""
    is_wanted: bool
    """Whether its final value is used."""


@dataclass(frozen=True)
class LoopBody:
    counter: Value
    sequences: dict[Value, Value]
    """By the stand-in for their steps."""
    states: list[LoopState]
    outputs: list[Value]
    nodes: list[Node]
    varying: set[Value]
    """The stand-ins, and all that is computed from them."""

    def lengths(self, column: Value, counts_if: bool) -> Value | None:
        """The lengths, if a step counts by being before them, where `column` is `counts_if`."""
        graph = views.tracer_of(column)
        if column.dims[1:] != (1,) or not (node := graph.made_by(column, "Unsqueeze")):
            return None
        test = graph.maker(views.first_input(node))
        if not isinstance(test, Primitive):
            return None
        sides = {("Less", True): 0, ("Greater", True): 1, ("GreaterOrEqual", False): 0}
        side = sides.get((test.kind, counts_if))
        if side is None or test.inputs[side] is not self.counter:
            return None
        return None if test.inputs[1 - side] in self.varying else test.inputs[1 - side]


class StepGate(NamedTuple):
    """A step counts in the rows where `column`, of shape (batch, 1), equals `counts_if`."""

    column: Value
    counts_if: bool


class Lifted(NamedTuple):
    sequence: Value
    gates: frozenset[StepGate] = frozenset()
    """At steps that these mask, the loop computes something else than the sequence holds."""


def lifted(translator: Translator, body: LoopBody) -> tuple[dict[Value, Value], list[Value]]:
    """The final states by their stand-ins, and each output's sequence."""
    lifter = _Lifter(translator, body)
    finals = {state.current: lifter.final(state) for state in body.states if state.is_wanted}
    return finals, [lifter.exact(y) for y in body.outputs]


class _Lifter:
    def __init__(self, translator: Translator, body: LoopBody) -> None:
        self.translator, self.graph, self.body = translator, translator.graph, body
        self.states = {state.current: state for state in body.states}
        items = translator.items
        self.cells = {
            items[step.states[0]]: cell
            for cell in translator.stacks.cells_in_loops
            for step in cell.run.steps
            if all(isinstance(items.get(e), Value) for e in (step.previous[0], step.states[0]))
            and items[step.previous[0]] in self.states
        }
        """By their output."""
        self._results: dict[Value, tuple[StackResults, StepGate | None]] = {}
        self._begun: set[Value] = set()
        self._done = {step: Lifted(x) for step, x in body.sequences.items()}

    def exact(self, step: Value) -> Value:
        if step not in self.body.varying or (found := self._lift(step)).gates:
            raise NotLiftable
        return found.sequence

    def final(self, state: LoopState) -> Value:
        for output, cell in self.cells.items():
            stand_ins = list(map(self.translator.value, cell.run.steps[0].previous))
            if state.current in stand_ins:
                return self._run(output)[0].finals[stand_ins.index(state.current)]
        return views.select(self.exact(state.next), 0, -1)

    def _gate(self, state: LoopState, new: Value) -> StepGate | None:
        """Under which the state becomes `new`, and otherwise stays. None if it always does."""
        if state.next is new:
            return None
        node = self.graph.made_by(state.next, "Where")
        column, *branches = node.used_values() if node else (new,)
        if set(branches) != {new, state.current} or column.dims[1:] != (1,):
            raise NotLiftable
        return StepGate(column, branches[0] is new)

    def _run(self, output: Value) -> tuple[StackResults, StepGate | None]:
        if output in self._results:
            return self._results[output]
        if output in self._begun:
            raise NotLiftable  # its own output decides which steps count
        self._begun.add(output)
        cell, value, stacks = self.cells[output], self.translator.value, self.translator.stacks
        step = cell.run.steps[0]
        x = value(step.x)
        pairs = list(zip(map(value, step.previous), map(value, step.states), strict=True))
        own = {x, *(old for old, _ in pairs)}
        inner = live_nodes([n for n in self.body.nodes if x not in n.outputs], [output])
        made = {y for node in inner for y in node.outputs}
        taken = {v for node in inner for v in node.used_values()} - made
        if (taken & self.body.varying) - own or not own - {x} <= self.states.keys():
            raise NotLiftable
        if x not in self.body.varying or not stacks.is_plain_step(step):
            raise NotLiftable
        states = [self.states[old] for old, _ in pairs]
        gate, *others = (self._gate(self.states[old], new) for old, new in pairs)
        sequence, gates = self._lift(x)
        if any(other != gate for other in others) or gates - {gate}:
            raise NotLiftable
        stateful = stacks.claim_states([state.edges for state in states])
        starts = [state.start for state in states]
        results = stacks.run_cell(cell, sequence, starts, self._steps(gate), stateful)
        self._results[output] = results, gate
        return results, gate

    def _steps(self, gate: StepGate | None) -> CountedSteps:
        if gate is None:
            return CountedSteps()
        if lengths := self.body.lengths(*gate):
            return CountedSteps(lengths=lengths)
        mask = self.exact(gate.column)
        return CountedSteps(mask=mask if gate.counts_if else mask.op("Not"))

    def _lift(self, step: Value) -> Lifted:
        if step not in self._done:
            node = self.graph.maker(step)
            if step in self.cells:
                results, gate = self._run(step)
                self._done[step] = Lifted(results.y, frozenset([gate] if gate else []))
            elif node is None:
                raise NotLiftable  # a state that is no cell's
            else:
                self._done[step] = self._masked(node) or self._with_time_axis(node)
        return self._done[step]

    def _masked(self, node: Node) -> Lifted | None:
        """A cell's output where the step counts, and elsewhere zeros or the latest output."""
        if not isinstance(node, Primitive) or node.kind != "Where":
            return None
        column, *branches = node.used_values()
        for counts_if, (output, other) in ((True, branches), (False, branches[::-1])):
            if output not in self.cells or self._run(output)[1] != (column, counts_if):
                continue
            results, state = self._run(output)[0], self.states.get(other)
            if self.graph.fill_of(other) == 0 and other.dims[1:] == output.dims[1:]:
                return Lifted(results.y)
            if state and state.next is node.outputs[0] and results.repeating:
                starts_from_zero = self.graph.fill_of(state.start) == 0
                return Lifted(results.repeating(None if starts_from_zero else state.start))
        return None

    def _with_time_axis(self, node: Node) -> Lifted:
        found = {x: self._lift(x) for x in node.used_values() if x in self.body.varying}
        gates = [each.gates for each in found.values()]
        inputs, rank = list(node.used_values()), node.outputs[0].rank
        first = found[inputs[0]].sequence if inputs[0] in found else None
        if isinstance(node, LayerCall):
            is_per_step = isinstance(node.layer, layers.Linear | layers.Activation | layers.Dropout)
            if not (first and is_per_step):
                raise NotLiftable
            with self.graph.scope(node.scope.path):
                return Lifted(apply(node.layer, first), gates[0])
        if not isinstance(node, Primitive):
            raise NotLiftable
        if node.kind == "Where":  # it leaves out what its own mask made wrong
            gates = [
                found[x].gates - {StepGate(inputs[0], counts_if)}
                for x, counts_if in zip(inputs[1:], (True, False), strict=True)
                if x in found
            ] + (gates[:1] if first else [])
        if node.kind in _ELEMENTWISE:
            operands = [
                shaping.unsqueeze(found[x].sequence, *range(1, 1 + rank - x.rank))
                if x in found
                else x
                for x in inputs
            ]
            y = self.graph.op(node.kind, *operands, **node.attributes)
        elif node.kind == "Concat" and all(x in found for x in inputs):
            axis = node.attributes["axis"] % rank + 1
            y = views.concat([found[x].sequence for x in inputs], axis)
        elif node.kind == "Unsqueeze" and first:
            y = shaping.unsqueeze(first, *(axis + 1 for axis in self.graph.numbers(inputs[1])))
        elif node.kind == "Slice" and first and len(found) == 1:
            axes = [axis + 1 for axis in self.graph.numbers(inputs[3])]
            dims = [first.dims[0], *node.outputs[0].dims]
            y = first.op("Slice", *inputs[1:3], axes, inputs[4], dims=dims)
        else:
            raise NotLiftable
        return Lifted(y, frozenset().union(*gates))
