"""The cells that a graph computes: their equations, their weights, and where it runs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import StepFinder, transposes_weight
from cudnn_convert.frameworks.tensorflow.dataflow.constants import static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    SUMS,
    Edge,
    Op,
    origin,
    producers,
    reach,
)
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run, runs_of
from cudnn_convert.frameworks.tensorflow.dataflow.sources import sources
from cudnn_convert.frameworks.tensorflow.dataflow.weights import GraphWeights
from cudnn_convert.rnn.cells.equations import Equations
from cudnn_convert.rnn.cells.recogniser import CellStep

_TAKES_OUTPUT = (
    *("Identity", "NextIteration", "LoopVariable", "Exit", "Select", "Tensor", "Stack"),
    *("Pack", "Concat", "Reshape", "ExpandDims", "Shape", "MatMul"),
)
_MOST_OPS = 200


class GraphCell:
    """One reading of all the steps that share a recurrent matrix."""

    def __init__(self, steps: list[CellStep], keys: Sequence[str]) -> None:
        """Raises `Refused` if the weights do not have a cell's shapes."""
        self.steps, self.keys, self.equations = steps, tuple(keys), steps[0].equations
        self.weights = self.equations.build()

    @property
    def form(self) -> object:
        """Equal for cells that compute alike."""
        variant, weights = self.equations.variant, self.weights
        sizes = weights.r.shape, weights.projection is None, weights.peepholes is None
        return self.equations.cell, variant, variant.hard_sigmoid_slope, sizes

    @property
    def multiplies_x_first(self) -> bool:
        """As TensorFlow's own cells do, where one matrix takes x and h joined."""
        return all(gate.r.half != 0 for gate in self.equations.gates)

    @cached_property
    def runs(self) -> list[Run]:
        return runs_of(self.steps)

    @cached_property
    def alters_state(self) -> bool:
        """Whether something (zoneout, a clipped projection) changes what the next step gets."""
        first = self.steps[0]
        clips = any(op.kind in ("Minimum", "ClipByValue") for op in first.states[0].op.consumers)
        if (self.equations.projection and clips) or not all(run.keeps_state for run in self.runs):
            return True
        if not all(run.is_single_step for run in self.runs):
            return False
        # No step gets another's state as it is. It may still get something made from it.
        earlier = reach((old.op for step in self.steps for old in step.previous), producers)
        return any(step.states[0].op in earlier for step in self.steps)

    @property
    def recurs(self) -> bool:
        """Whether one step gets the states of another. That shows which operand is the state."""
        return not (all(run.is_single_step for run in self.runs) or self.alters_state)

    @cached_property
    def is_bypassed(self) -> bool:
        """Whether a residual or highway connection mixes a step's input into its output."""
        return any(map(_is_bypassed, self.steps))


class GraphCells:
    def __init__(self, ops: Sequence[Op], weights: GraphWeights, served: Collection[Op]) -> None:
        """`served` are the ops that a SavedModel's signatures need. Its other functions train."""
        self._tensors, self._steps = weights.tensors, StepFinder(ops, weights)
        products = self._steps.products
        in_service = {key for op, keys in products.items() if op in served for key in keys}
        relevant = [op for op, k in products.items() if op in served or in_service.isdisjoint(k)]
        self.products: dict[str, list[Op]] = {}
        """The multiplications by each weight, where it is stored as (inputs, outputs)."""
        for op in relevant:
            for key in () if transposes_weight(op) else products[op]:
                self.products.setdefault(key, []).append(op)
        self.readings: dict[str, list[GraphCell]] = {}
        """By the key of a recurrent matrix, the likeliest first."""
        for equations, steps in self._find_steps(relevant).items():
            with suppress(Refused):  # its weights fit no cell
                self._add(equations, steps)
        for cells in self.readings.values():
            cells.sort(key=lambda c: (c.weights.projection is not None, not c.multiplies_x_first))

    def recurring(self, key: str) -> GraphCell | None:
        """The cell with this recurrent matrix, if the graph alone proves that it is one."""
        return next((cell for cell in self.readings.get(key, ()) if cell.recurs), None)

    def named(self, key: str, keys: Collection[str]) -> GraphCell | None:
        """Likewise, but where the names of these weights may show what a single step cannot."""
        likely = (cell for cell in self.readings.get(key, ()) if cell.multiplies_x_first)
        fitting = (cell for cell in likely if set(cell.keys) == set(keys))
        complete = (c for c in fitting if len(c.equations.gates) > 1 or _is_output(c.steps[0]))
        return self.recurring(key) or next(complete, None)

    def _find_steps(self, products: Sequence[Op]) -> dict[Equations, list[CellStep]]:
        found: dict[Equations, dict[Edge, CellStep]] = {}
        seen: set[Op] = set()
        for product in products:
            for step in [] if product in seen else self._steps.readings(product):
                seen.update(step.products)
                # With no known activation after it, a plain cell's sum must be the output itself.
                is_bare_sum = step.equations.variant.activation == "linear"
                if not is_bare_sum or len(step.equations.gates) > 1 or _is_output(step):
                    found.setdefault(step.equations, {})[step.states[0]] = step
        return {
            equations: sorted(steps.values(), key=lambda step: step.states[0].op.rank)
            for equations, steps in found.items()
        }

    def _add(self, equations: Equations, steps: list[CellStep]) -> None:
        """Unless the reading leaves out a use of the recurrent matrix, or a part of a matrix."""
        keys_of = self._steps.keys
        keys = dict.fromkeys(key for weight in equations.weights for key in keys_of[weight])
        recurrent = dict.fromkeys(key for gate in equations.gates for key in keys_of[gate.r.weight])
        own = {product for step in steps for product in step.products}
        if not all(own.issuperset(self.products.get(key, ())) for key in recurrent):
            return
        cell = GraphCell(steps, list(keys))
        matrices = {k for g in equations.gates for part in (g.w, g.r) for k in keys_of[part.weight]}
        w, r = cell.weights.w, cell.weights.r
        is_whole = w.size + r.size >= sum(self._tensors[key].size for key in matrices)
        state_size = (static_shape(steps[0].previous[0]) or [None])[-1]
        if is_whole and state_size in (None, r.shape[1]):
            for key in recurrent:
                self.readings.setdefault(key, []).append(cell)


def _is_output(step: CellStep) -> bool:
    """Whether a plain cell's activation ends here, and does not go on in further ops."""
    return all(op.kind.startswith(_TAKES_OUTPUT) for op in step.states[0].op.consumers)


def _is_bypassed(step: CellStep) -> bool:
    inputs, output = set(sources(step.x)), step.states[0]
    layer = [output.op]
    for _ in range(4):
        users = (user for op in layer for user in op.consumers)
        layer = [op for op in users if op.kind in (*SUMS, "Mul", "RealDiv", "Identity")][:_MOST_OPS]
        for total in (op for op in layer if op.kind in SUMS):
            terms = {source for value in total.inputs for source in sources(value)}
            terms |= {origin(v) for term in terms if term.op.kind == "Mul" for v in term.op.inputs}
            if output in terms and not inputs.isdisjoint(terms):
                return True
    return False
