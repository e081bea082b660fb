"""Counted loops, in TensorFlow 1's form and the functional one.

The body is translated once, with a stand-in for each state and each step. If `lifting` can account
for all of it with recurrent layers, the loop disappears. Otherwise it stays a loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cudnn_convert.frameworks.tensorflow.dataflow.constants import scalar
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    ADDITIONS,
    Edge,
    FunctionCall,
    Op,
    origin,
)
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.lifting import (
    LoopBody,
    LoopState,
    NotLiftable,
    lifted,
)
from cudnn_convert.frameworks.tensorflow.model.op_call import Item, is_known, sizes_item
from cudnn_convert.frameworks.tensorflow.model.tensor_arrays import TensorArray
from cudnn_convert.frameworks.tensorflow.model.tracer import Size
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import INT64, Loop, Primitive, Unsupported, Value, live_nodes

if TYPE_CHECKING:
    from cudnn_convert.frameworks.tensorflow.model.translator import Translator

_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class LoopVariable:
    current: Edge
    """As the body reads it."""
    start: Edge
    next: Edge
    exits: tuple[Op, ...]


def _function(loop: Op, role: str) -> FunctionCall:
    return loop.calls[loop.attribute(role, "func").name]


def _head_of(end: Op) -> Op:
    """The While or the LoopCond that an Exit belongs to."""
    switch = end.inputs[0].op
    head = end.caller or (switch.inputs[1].op if switch.kind.endswith("Switch") else end)
    if not head.kind.endswith(("While", "LoopCond")):
        raise Unsupported("it ends no loop")
    return head


def forwarded(op: Op) -> Edge | None:
    """A loop's condition reads the body's variables, and an unchanged one ends as it began."""
    if op.kind == "Exit" and not op.caller:
        switch = op.inputs[0].op
        return op.inputs[0] if switch.inputs and switch.inputs[0].op.kind == "Identity" else None
    if op.kind not in ("Exit", "LoopVariable") or not op.caller:
        return None
    variable = _function(op.caller, "body").arguments[op.position]
    is_changed = variable.kind == "LoopVariable"
    return None if variable is op or (op.kind == "Exit" and is_changed) else Edge(variable)


def hidden_inputs(op: Op) -> list[Op]:
    """What the result of a functional loop or conditional depends on, besides its input."""
    if op.caller and op.kind == "Exit":
        condition = _function(op.caller, "cond").returned[0].op
        return [condition, _function(op.caller, "body").arguments[op.position]]
    return [op.caller.inputs[0].op] if op.caller and op.kind == "Merge" else []


def _parts(head: Op) -> tuple[Edge, list[LoopVariable]]:
    """The condition, and the variables that change."""
    if head.kind != "LoopCond":
        body = _function(head, "body")
        triples = zip(body.arguments, body.returned, body.results, strict=True)
        return _function(head, "cond").returned[0], [
            LoopVariable(Edge(op), op.inputs[0], new, (end,))
            for op, new, end in triples
            if op.kind == "LoopVariable"
        ]
    variables = []
    for switch in head.consumers:
        if switch.kind.endswith("Switch") and (merge := switch.inputs[0].op).kind == "Merge":
            start, new = sorted(merge.inputs, key=lambda edge: edge.op.kind == "NextIteration")
            exits = tuple(op for op in switch.consumers if op.kind == "Exit")
            variables.append(LoopVariable(Edge(merge), start, new.op.inputs[0], exits))
    return head.inputs[0], variables


def result(translator: Translator, end: Op) -> Item:
    head = _head_of(end)
    results = translator.once(head, lambda: _LoopTranslation(translator, head).results())
    if end not in results:
        raise Unsupported("how often its loop runs depends on the lengths")
    return results[end]


class _LoopTranslation:
    def __init__(self, translator: Translator, head: Op) -> None:
        self.translator, self.graph = translator, translator.graph
        condition, variables = _parts(head)
        self.counters = [variable for variable in variables if self._counts(variable)]
        needed = [v for v in variables if v.current.op in translator.needed]
        self._down_from = {v.current: size for v in needed if (size := self._counts_down(v))}
        self.longest: Value | None = None
        """Lengths, if the loop stops after the longest of them."""
        bounds = [bound for bound in self._bounds(condition) if bound != _NO_LIMIT]
        self.count = bounds[0]
        for bound in bounds[1:]:
            self.count = self.graph.combine("Min", self.count, bound)
        if isinstance(self.count, int) and self.count < 1:
            raise Unsupported("its loop never runs")
        self.countdowns = [v for v in needed if self._down_from.get(v.current) == self.count]
        """They take the counters' values in reverse. `from_end` is their stand-in."""
        self.from_end = self.graph.fresh("position", INT64, ())
        others = [v for v in needed if v not in (*self.counters, *self.countdowns)]
        self.writes = {variable: op for variable in others if (op := _write_of(variable))}
        self.states = [variable for variable in others if variable not in self.writes]

    def results(self) -> dict[Op, Item]:
        body = self._translated_body()
        if self.longest:
            self._require_idle_past_lengths(body)
        try:
            finals, sequences = lifted(self.translator, body)
        except NotLiftable:
            finals, sequences = self._scanned(body)
        results: dict[Op, Item] = {}
        for variable in self.counters if not self.longest else ():
            results |= dict.fromkeys(variable.exits, sizes_item(self.count))
        for variable in self.countdowns if not self.longest else ():
            results |= dict.fromkeys(variable.exits, sizes_item(-1))
        for variable, state in zip(self.states, body.states, strict=True):
            if state.current in finals:
                results |= dict.fromkeys(variable.exits, finals[state.current])
        for (variable, write), sequence in zip(self.writes.items(), sequences, strict=True):
            results |= dict.fromkeys(variable.exits, self._written(variable, write, sequence, body))
        return results

    def _counts(self, variable: LoopVariable) -> bool:
        """0, 1, 2..."""
        change = origin(variable.next).op
        if change.kind not in ADDITIONS or change.source(0) != variable.current:
            return False
        start = self.translator.item(variable.start)
        is_zero = is_known(start) and start.dtype == INT64 and start.tolist() == 0
        return is_zero and scalar(change.source(1)) == 1

    def _counts_down(self, variable: LoopVariable) -> Size | None:
        """n, if it is n - 1, n - 2... as in `tf.scan` with `reverse=True`."""
        change = origin(variable.next).op
        if change.kind != "Sub" or change.source(0) != variable.current:
            return None
        if scalar(change.source(1)) != 1 or change.holds_floats("T"):
            return None
        start = self.translator.item(variable.start)
        is_size = isinstance(start, np.ndarray) and not start.ndim
        return self.graph.combine("Add", np.asarray(start).item(), 1) if is_size else None

    def _bounds(self, condition: Edge) -> list[Size]:
        op = origin(condition).op
        if op.kind == "LogicalAnd":
            return [*self._bounds(op.inputs[0]), *self._bounds(op.inputs[1])]
        if op.kind == "GreaterEqual" and scalar(op.source(1)) == 0:
            position = op.source(0)
            if size := self._down_from.get(forwarded(position.op) or position):
                return [size]
        counted = op.source(0) if op.kind == "Less" else Edge(op)
        counters = [variable.current for variable in self.counters]
        if (forwarded(counted.op) or counted) not in counters:
            raise Unsupported(
                "its loop does not simply count its steps, as in a decoder that stops by itself"
            )
        limit, bound = op.source(1).op, op.inputs[1]
        while limit.kind == "LoopVariable" and (outer := forwarded(limit)):
            limit = origin(outer).op
        # `dynamic_rnn` stops at min(steps, max(1, max(lengths))).
        at_least_one = limit.source(1).op if limit.kind == "Minimum" else limit
        if at_least_one is not limit and at_least_one.kind == "Maximum":
            longest = at_least_one.source(1).op
            if longest.kind == "Max" and scalar(at_least_one.source(0)) == 1:
                self.longest, bound = self.translator.value(longest.inputs[0]), limit.inputs[0]
        if isinstance(size := self.translator.item(bound), np.ndarray):
            return [size.item()]
        return [self.graph.size_of(self.translator.value(bound))]

    def _translated_body(self) -> LoopBody:
        translator, graph = self.translator, self.graph
        starts = [translator.value(variable.start) for variable in self.states]
        first, counter = len(graph.nodes), graph.fresh("position", INT64, ())
        steps = translator.steps.setdefault(counter, {})
        steps_from_end = translator.steps.setdefault(self.from_end, {})
        stand_ins = [graph.fresh("state", start.dtype, start.dims) for start in starts]
        translator.items |= {variable.current: counter for variable in self.counters}
        translator.items |= {variable.current: self.from_end for variable in self.countdowns}
        translator.items |= zip((v.current for v in self.states), stand_ins, strict=True)
        states = []
        for variable, state, start in zip(self.states, stand_ins, starts, strict=True):
            new = translator.value(variable.next)
            sizes = zip(state.shape, new.shape, strict=False)
            if new.rank != state.rank or any(a and b and a != b for a, b in sizes):
                raise Unsupported("a state of its loop changes its shape")
            edges = variable.start, list(map(Edge, variable.exits))
            is_wanted = not translator.needed.isdisjoint(variable.exits)
            states.append(LoopState(state, start, new, edges, is_wanted))
        outputs = [translator.value(write.inputs[2]) for write in self.writes.values()]
        limit = translator.as_value(sizes_item(self.count))
        sequences = {step: self._first_steps(x) for x, step in steps.items()}
        sequences[counter] = graph.op("Range", 0, limit, 1, dims=[self.count])
        if self.countdowns:
            sequences[self.from_end] = views.reverse(sequences[counter], 0)
            for x, step in steps_from_end.items():
                sequences[step] = views.reverse(self._first_steps(x), 0)
        varying = {*sequences, *stand_ins}
        nodes = []
        for node in graph.nodes[first:]:
            if not varying.isdisjoint(node.used_values()):
                nodes.append(node)
                varying.update(node.outputs)
        if not varying.isdisjoint(sequences.values()):
            raise Unsupported("its loop reads an array that it also changes")
        return LoopBody(counter, sequences, states, outputs, nodes, varying)

    def _first_steps(self, x: Value) -> Value:
        if x.dims[0] == self.count:
            return x
        stop = self.graph.size_vector([self.count])
        return x.op("Slice", [0], stop, [0], [1], dims=[self.count, *x.dims[1:]])

    def _require_idle_past_lengths(self, body: LoopBody) -> None:
        """We run all steps, so the further ones must keep the states and write zeros."""
        kept_states = [(state.next, state.current) for state in body.states]
        for value, kept in [*kept_states, *((y, None) for y in body.outputs)]:
            node = self.graph.made_by(value, "Where")
            column, past, _ = node.used_values() if node else (None, value, None)
            is_idle = past is kept if kept else self.graph.fill_of(past) == 0
            if not (column and is_idle and body.lengths(column, False) is self.longest):
                raise Unsupported(
                    "its loop stops at the longest length, but does not mask its steps"
                )

    def _written(
        self, variable: LoopVariable, write: Op, sequence: Value, body: LoopBody
    ) -> TensorArray:
        array, index = self.translator.item(variable.start), self.translator.item(write.inputs[1])
        if not isinstance(array, TensorArray):  # TensorFlow 0.12's flow starts as a constant
            array = self.translator.item(write.inputs[0])
        if isinstance(array, TensorArray):
            grows = array.size is None and not self.longest
            if index is body.counter and (array.size == self.count or grows):
                return TensorArray(self.count, sequence)
            if index is self.from_end and array.size == self.count and not self.longest:
                return TensorArray(self.count, views.reverse(sequence, 0))
            # Keras keeps only the last output like this.
            if is_known(index) and (index, array.size) == (0, 1) and not self.longest:
                return TensorArray(1, views.unsqueeze(views.select(sequence, 0, -1), 0))
        raise Unsupported("its loop does not write one element of an array at each step")

    def _scanned(self, body: LoopBody) -> tuple[dict[Value, Value], list[Value]]:
        graph = self.graph
        ends = [*(state.next for state in body.states), *body.outputs]
        results = [graph.fresh("result", y.dtype, y.dims) for y in ends]
        copies = [
            Primitive([y], [end], graph.current, "Identity")
            for y, end in zip(ends, results, strict=True)
        ]
        nodes = live_nodes([*body.nodes, *copies], results)
        used = {value for node in nodes for value in node.used_values()}
        steps = [step for step in body.sequences if step in used] or [body.counter]
        carried = [state.edges for state in body.states]
        stateful = bool(carried) and self.translator.stacks.claim_states(carried)
        starts = [_zeros_like(state.start) if stateful else state.start for state in body.states]
        inputs = [*starts, *(body.sequences[step] for step in steps)]
        outside = {size for x in (*inputs, *(used - body.varying)) for size in x.dims}
        finals = {s.current: graph.fresh("final", s.start.dtype, s.start.dims) for s in body.states}
        sequences = []
        for y in body.outputs:
            dims = [size if isinstance(size, int) or size in outside else None for size in y.dims]
            sequences.append(graph.fresh("Scan", y.dtype, graph.named([self.count, *dims])))
        loop = Loop(
            inputs,
            [*finals.values(), *sequences],
            graph.current,
            name=graph.unique("step"),
            body=nodes,
            body_inputs=[*finals, *steps],
            body_outputs=results,
            state_count=len(finals),
            backwards=False,
            stateful=stateful,
        )
        graph.nodes.append(loop)
        return finals, sequences


def _zeros_like(x: Value) -> Value:
    return shaping.expand(x.like(0), [views.tracer_of(x).free(size) for size in x.dims])


def _write_of(variable: LoopVariable) -> Op | None:
    """The op that sets one element, if the variable is an array and that is all that changes it."""
    op = origin(variable.next).op
    if not op.kind.startswith(("TensorListSetItem", "TensorArrayWrite")):
        return None
    array = op.source(0 if op.kind == "TensorListSetItem" else 3)
    return op if array == variable.current else None
