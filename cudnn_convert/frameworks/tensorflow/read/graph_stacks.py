"""Stacks of the cells that a graph computes. Names only say which cells belong together."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.cells import GraphCell
from cudnn_convert.frameworks.tensorflow.dataflow.ops import CONCATS, Op, without_calls
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import SequenceFlow, sequence_read
from cudnn_convert.frameworks.tensorflow.dataflow.sources import before_dropout_mask, is_loop_state
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    CellGroup,
    Kind,
    NamedCell,
    find_cells,
    group_cells,
)
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext, StackSites
from cudnn_convert.frameworks.tensorflow.read.keras_stacks import (
    CELL_SCOPE,
    DIRECTION,
    is_recurrent_kernel,
)
from cudnn_convert.frameworks.tensorflow.read.named_stacks import read_named_cells
from cudnn_convert.frameworks.tensorflow.read.stack_plans import (
    BYPASSED,
    CellFit,
    Cells,
    Runs,
    StackPlan,
)
from cudnn_convert.rnn.stack import Stack

_OTHER_EQUATIONS = "equations in the graph that are not those of a standard cell"
_ANY_ROLE = "weights"
"""Of the variables of a cell that only the graph shows."""


class GraphStacks:
    """Finds every cell but those of Keras's named layers, by the graph or else by its names."""

    def __init__(self, context: ReadContext) -> None:
        self.context = context
        self.of: dict[NamedCell, GraphCell] = {}
        """The cells that the graph computes as an LSTM, a GRU or a plain cell."""
        self.departures: dict[NamedCell, str] = {}
        """For the other cells that the graph uses: why they are not those."""
        named = self._named_cells()
        custom = self._custom_cells()
        taken = {name for cell in custom for name in cell.names}
        self.groups = group_cells([c for c in named if taken.isdisjoint(c.names)] + custom)
        self.keys = {key for cell in self.of.values() for key in cell.keys}
        runs = (run for cell in self.of.values() for run in cell.runs)
        self.flow = SequenceFlow(runs, context.document.weights)
        self.below = self.flow.orient()
        """The runs that each run depends on."""

    def read(self, group: CellGroup) -> list[Stack]:
        cells = group.cells.values()
        is_canonical = group.numbered and all(cell.is_canonical for cell in cells)
        name = (is_canonical and group.owner) or group.name
        if all(cell in self.of for cell in cells):
            return [self._stack(plan) for plan in _GraphPlanner(self, group).plans(name)]
        departures = dict.fromkeys(filter(None, map(self.departures.get, cells)))
        return read_named_cells(self.context, group, name, departures=list(departures))

    def refuse_other_recurrences(self) -> None:
        """A recurrent matrix that is in no stack must not be exported as an ordinary weight."""
        context = self.context
        for key, products in context.cells.products.items():
            rows, *columns = context.document.weights.tensors[key].shape
            # Other loops multiply their state too: a decoder's attention, an iterative solver.
            is_cell_like = key in context.cells.readings or columns in ([3 * rows], [4 * rows])
            if key in context.document.claimed:
                continue
            if any(_multiplies_state(op, is_cell_like) for op in products):
                with context.claiming([key]):
                    raise Refused(f"{key} is a recurrent matrix in a loop that is no standard cell")

    def _named_cells(self) -> list[NamedCell]:
        context, found = self.context, self.context.cells
        in_keras = {posixpath.dirname(name) for name in context.named if is_recurrent_kernel(name)}
        tensors = {n: t for n, t in context.named.items() if posixpath.dirname(n) not in in_keras}
        is_lstm = {
            context.names[key]: any(c.equations.cell == "lstm" for c in found.readings.get(key, ()))
            for key in found.products.keys() & context.names.keys()
        }
        cells = find_cells(tensors, is_lstm)
        for cell in cells:
            kernel = context.keys_of(cell.roles.get("kernel") or cell.roles.get("gates_kernel", []))
            if not kernel or kernel[0] not in found.products:
                continue
            keys = context.keys_of(cell.names)
            computed = found.named(kernel[0], keys)
            if not computed or cell.kind == "other" or not _fits_names(computed, keys):
                self.departures[cell] = _OTHER_EQUATIONS
            elif computed.alters_state:
                self.departures[cell] = "a wrapper or a clipped projection that changes its state"
            else:
                self.of[cell] = computed
        return cells

    def _custom_cells(self) -> list[NamedCell]:
        """Those that were written by hand, or lost their names when TensorFlow 2 froze them."""
        found, names, cells = self.context.cells, self.context.names, []
        recurring = {key: cell for key in found.readings if (cell := found.recurring(key))}
        for computed in dict.fromkeys(recurring.values()):
            first, *others = (key for key in computed.keys if recurring.get(key) is computed)
            is_of_keras = not others and is_recurrent_kernel(names.get(first, ""))
            if is_of_keras or computed in self.of.values():
                continue
            own = [names[key] for key in computed.keys if key in names]
            kinds: dict[str, Kind] = {"lstm": "lstm", "gru": "gru"}
            kind = kinds.get(computed.equations.cell, "rnn")
            cells.append(NamedCell(_scope_of(computed, own), kind, {_ANY_ROLE: own}))
            self.of[cells[-1]] = computed
            # Keras takes a step outside its loop for the output's shape. That has no direction.
            computed.runs = [run for run in computed.runs if not run.is_single_step]
        return cells

    def _stack(self, plan: StackPlan) -> Stack:
        context, cells = self.context, plan.cells
        about = context.facts.about(context.free_name(plan.name))
        equations, options = self.of[cells[0]].equations, cells[0].options
        layers = [[self.of[cell].weights for cell in row] for row in plan.layers]
        stack = replace(Stack.build(about.name, equations.cell, layers), variant=equations.variant)
        if "forget_bias" in options:
            context.record(about, "forget_bias", equations.forget_bias)
        if "activation" in options:
            context.record(about, "activation", stack.activation)
        if "cell_clip" in options:
            about.stated("cell_clip", equations.variant.cell_clip or 0.0)
        if len(set(cells)) < len(cells):
            context.record(about, "num_layers", len(layers))
        if plan.backwards:
            context.record(about, "go_backwards", True)
        # A reversal can be written in ways that the graph's reader does not know.
        backwards = plan.backwards or (len(layers[0]) == 1 and about.given("go_backwards"))
        runs = [run for use in plan.uses for row in use for run in row]
        sequence = sequence_read(runs[0]) if _ANY_ROLE in cells[0].roles else None
        keys = tuple(dict.fromkeys(key for cell in cells for key in self.of[cell].keys))
        context.document.claimed.update(keys)
        return replace(
            stack,
            go_backwards=bool(backwards),
            batch_first=sequence and sequence.time_axis == 1,
            origins=about.origins,
            sites=StackSites(keys, tuple(op for run in runs for op in run.ops), uses=plan.uses),
        )


def _fits_names(cell: GraphCell, keys: list[str]) -> bool:
    """A single step does not show which operand is the state, so it must be TensorFlow's own."""
    gates = cell.equations.gates
    order = [cut.start for gate in gates for cut in gate.r.cuts]
    is_own = gates[0].r.half == 1 and (cell.equations.cell != "lstm" or order == [0, 2, 1, 3])
    return set(cell.keys) == set(keys) and (cell.recurs or is_own)


def _scope_of(cell: GraphCell, names: list[str]) -> str:
    """That of its variables or else of its ops, with a direction in TensorFlow 1's words."""
    scope = posixpath.commonpath([posixpath.dirname(name).lstrip("/") for name in names or [""]])
    if not scope or any(name.endswith("/resource") for name in names):
        scope = without_calls(re.sub(r"(/while.*|/[^/]*)\Z", "", cell.steps[0].products[0].name))
    layer = CELL_SCOPE.sub("", scope)
    if way := DIRECTION.fullmatch(scope) or DIRECTION.fullmatch(posixpath.dirname(scope)):
        return f"{way[1] or 'bidirectional'}/{'fw' if way[2] == 'forward' else 'bw'}/cell"
    return scope if re.search(r"/(fw|bw|cell_[0-9]+)\Z", layer) else layer


def _multiplies_state(product: Op, is_cell_like: bool) -> bool:
    """Whether it takes a loop's state: joined to an input, or alone if it `is_cell_like`."""
    operand = before_dropout_mask(product.inputs[0])
    if operand.op.kind in CONCATS:
        return any(map(is_loop_state, operand.op.inputs))
    return is_cell_like and is_loop_state(operand)


class _GraphPlanner:
    """Names say nothing of a cell that is used twice, or of what lies between two layers."""

    def __init__(self, stacks: GraphStacks, group: CellGroup) -> None:
        self.context, self.group, self.flow = stacks.context, group, stacks.flow
        self.places = {cell: place for place, cell in sorted(group.cells.items())}
        self.computed = {cell: stacks.of[cell] for cell in self.places}
        self.fit = CellFit(
            {cell: computed.weights for cell, computed in self.computed.items()},
            {cell: computed.form for cell, computed in self.computed.items()},
        )
        self.cell_of = {run: cell for cell in self.places for run in self.computed[cell].runs}
        self.depth = {run: len(stacks.below[run] & self.cell_of.keys()) for run in self.cell_of}
        self.inputs = {run: self.flow.inputs_of(run) for run in self.cell_of}

    def plans(self, name: str) -> list[StackPlan]:
        runs = sorted(self.cell_of, key=self.depth.__getitem__)
        if any(self.computed[cell].is_bypassed for cell in self.places):
            self.context.note_surroundings(name, BYPASSED)
        deep = any(self.depth.values()) or any(layer for layer, _ in self.group.cells)
        if not (self.group.towers and deep):
            return self._plans(name, self._paired(runs), mark_halves=self.group.two_way)
        plans = []
        for way in ("fw", "bw"):
            plans += self._plans(f"{name}/{way}", [(run,) for run in runs if self._way(run) == way])
        return plans

    def _way(self, run: Run) -> str:
        return "bw" if run.backwards or self.places[self.cell_of[run]][1] else "fw"

    def _cells(self, row: Runs) -> Cells:
        return tuple(self.cell_of[run] for run in row)

    def _paired(self, runs: list[Run]) -> list[Runs]:
        """Two runs are one layer if they read one sequence from its two ends."""
        rows: list[Runs] = []
        waiting: dict[object, int] = {}
        for run in runs:
            read = tuple(
                (view.values, view.time_axis, view.reversed != run.backwards)
                for view in self.inputs[run]
            )
            place = waiting.pop((read, not run.backwards), None) if self.group.two_way else None
            if place is not None and self.fit.is_layer(self._cells((run, *rows[place]))):
                rows[place] = (*rows[place], run) if run.backwards else (run, *rows[place])
            else:
                waiting[read, run.backwards] = len(rows)
                rows.append((run,))
        return rows

    def _feeds(self, lower: Runs, upper: Runs) -> bool:
        return (
            self.fit.can_feed(self._cells(lower), self._cells(upper))
            and lower[0].backwards == upper[0].backwards
            and not any(self.computed[cell].is_bypassed for cell in self._cells((*lower, *upper)))
            and all(self.flow.is_output_of(self.inputs[r], lower, r.backwards) for r in upper)
        )

    def _chains(self, rows: list[Runs]) -> list[list[Runs]]:
        """Each path through layers that feed each other."""
        chains: dict[Run | None, list[Runs]] = {}
        continued = set()
        for row in rows:
            lower = chains.get(self.flow.run_at(self.inputs[row[0]][0]), [])
            feeds = lower and self._feeds(lower[-1], row)
            chains[row[0]] = [*lower, row] if feeds else [row]
            if feeds:
                continued.add(lower[-1])
        return [chain for chain in chains.values() if chain[-1] not in continued]

    def _plans(self, name: str, rows: list[Runs], mark_halves: bool = False) -> list[StackPlan]:
        chains = self._chains(rows)
        numbers = {self.places[cell][0] for row in rows for cell in self._cells(row)}
        # If the layers are not all one chain, each is a stack of its own.
        is_broken = any(self.depth[chain[0][0]] for chain in chains)
        apart = is_broken or (len(numbers) > 1 and all(len(chain) == 1 for chain in chains))
        # The copies of a model for training and for evaluation are one stack.
        copies: dict[object, list[list[Runs]]] = {}
        for chain in [[row] for row in rows] if apart else chains:
            first = chain[0][0]
            key = tuple(map(self._cells, chain)), first.backwards, self.depth[first]
            copies.setdefault(key, []).append(chain)
        plans = []
        for uses in copies.values():
            first, layers = uses[0][0][0], list(map(self._cells, uses[0]))
            own = name
            if apart and self.group.numbered:
                own += f"/cell_{self.places[layers[0][0]][0]}"
            if mark_halves and len(layers[0]) == 1 and len(copies) > 1:
                own += f"/{self._way(first)}"
            plans.append(StackPlan(own, layers, first.backwards, uses))
        return plans
