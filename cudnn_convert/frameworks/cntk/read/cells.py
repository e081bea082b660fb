"""Translates a loop for the cell recogniser, which goes by arithmetic and never by names."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk.file.ops import ACTIVATIONS, DELAYS, IDENTITIES, SUM_OVER_TIME
from cudnn_convert.frameworks.cntk.read.constants import Constants, numpy_axis
from cudnn_convert.frameworks.cntk.read.graph import Block, CntkGraph, CntkNode
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.equations import Equations
from cudnn_convert.rnn.cells.recogniser import Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import CellWeights, Stack

_KINDS = {"Plus": "add", "Minus": "subtract", "ElementTimes": "multiply"}


@dataclass(frozen=True, eq=False)
class CellLoop:
    """One direction of one layer."""

    stack: Stack
    """The cell alone, as a stack of one layer."""
    x: str
    states: tuple[str, ...]
    """The values h and, in an LSTM, c."""
    initial: tuple[str, ...]
    """What each state starts from."""
    nodes: frozenset[CntkNode]
    block: Block | None
    """The Block that holds the step and not the loop, as those of `cntk.layers` do."""
    folded: bool
    """Whether a constant factor went into a weight."""

    @property
    def weights(self) -> CellWeights:
        return self.stack.layers[0][0]


def match_loop(graph: CntkGraph, constants: Constants, loop: list[CntkNode]) -> CellLoop | None:
    delays = [node for node in loop if node.op in DELAYS]
    kinds = {(node.op, len(node.inputs), node.attributes.get("offset")) for node in delays}
    if len(delays) > 2 or kinds not in [{(op, 2, 1)} for op in DELAYS]:
        return None
    translator = _LoopTerms(graph, constants, set(loop))
    recogniser = Recogniser(translator.term)
    for ordered in itertools.permutations(delays):
        previous = tuple(delay.output for delay in ordered)
        states = tuple(translator.bare(delay.inputs[0]) for delay in ordered)
        for step in recogniser.steps(states[0]):
            if (step.previous, step.states) != (previous, states):
                continue
            nodes = translator.nodes_after(step.x, ordered)
            if translator.in_loop(step.x) or constants.get(step.x) or not nodes.issuperset(loop):
                continue
            equations = step.equations
            try:
                weights = constants.apply(Equations.build, equations)
            except Refused:
                continue
            stack = Stack.build("", equations.cell, [[weights]])
            top = graph.producer(states[0])
            blocks = [block for block in top.scope if block not in ordered[0].scope] if top else []
            backwards = delays[0].op == "FutureValue"
            return CellLoop(
                replace(stack, variant=equations.variant, go_backwards=backwards),
                step.x,
                states,
                tuple(delay.inputs[1] for delay in ordered),
                nodes,
                blocks[0] if blocks else None,
                any(abs(part.scale) != 1 for part in equations.parts),
            )
    return None


@dataclass
class _LoopTerms:
    graph: CntkGraph
    constants: Constants
    loop: set[CntkNode]

    def in_loop(self, value: str) -> bool:
        return self.graph.producer(value) in self.loop

    def bare(self, value: str) -> str:
        """Without what changes no number inside the loop: dropout, and CNTK's marks of axes."""
        while (node := self.graph.producer(value)) and self._passes_on(node):
            value = node.inputs[0]
        return value

    def nodes_after(self, x: str, delays: tuple[CntkNode, ...]) -> frozenset[CntkNode]:
        """Those that compute what the delays take, from x, the delayed states and the weights."""
        found, pending = set(delays), [delay.inputs[0] for delay in delays]
        while pending:
            value = pending.pop()
            if value != x and (node := self.graph.producer(value)) and node not in found:
                found.add(node)
                pending += node.inputs[:1] if self._passes_on(node) else node.inputs
        return frozenset(found)

    def term(self, value: str) -> Term:
        if tensor := self.constants.get(value):
            return terms.vector(tensor, self._number(value)) if tensor.ndim < 2 else Term()
        node = self.graph.producer(value)
        if node is None or not node.inputs:
            return Term()
        op, attributes, inputs = node.op, node.attributes, tuple(map(self.bare, node.inputs))
        on_features = "axis" in attributes and numpy_axis(attributes["axis"], 1) == 0
        if kind := _KINDS.get(op) or ACTIVATIONS.get(op):
            return Term(kind, inputs)
        if op in ("Times", "TransposeTimes") and len(inputs) == 2:
            return self._product(node, *inputs)
        if op == "Clip" and len(inputs) == 3:
            return terms.clip(*inputs)
        if op == "LogPlus" and (split := self._number_and_other(node)) and split[0] == 0:
            return Term("softplus", split[1:])
        if op == "Splice" and on_features and attributes["axis"].number == 0:
            return Term("join", inputs)
        if op == "Slice" and on_features and attributes.get("sliceStrides", 1) == 1:
            cut = Cut(attributes["beginIndex"], attributes["endIndex"] or None)
            return Term("slice", inputs, cut=cut)
        return Term()

    def _product(self, node: CntkNode, left: str, operand: str) -> Term:
        matrix, scale = self.constants.get(left), 1.0
        sums_over_time = node.attributes.get("inferInputRankToMap") == SUM_OVER_TIME
        if not matrix or node.attributes.get("outputRank") != 1 or sums_over_time:
            return Term()
        # A stabiliser is a learned scalar factor.
        while (factor := self.graph.producer(operand)) in self.loop and factor:
            if factor.op != "ElementTimes" or not (split := self._number_and_other(factor)):
                break
            scale, operand = scale * split[0], split[1]
        return terms.linear(operand, Part(matrix, scale, transposed=node.op == "Times"))

    def _passes_on(self, node: CntkNode) -> bool:
        marks_axes = node.op == "ReconcileDynamicAxis" and self.in_loop(node.inputs[0])
        return node in self.loop and (node.op in IDENTITIES or marks_axes)

    def _number(self, value: str) -> float | None:
        tensor = self.constants.get(value)
        return self.constants.number(value) if tensor and tensor.ndim < 2 else None

    def _number_and_other(self, node: CntkNode) -> tuple[float, str] | None:
        if len(node.inputs) != 2:
            return None
        for constant, other in itertools.permutations(node.inputs):
            if (number := self._number(constant)) is not None:
                return number, self.bare(other)
        return None
