"""Which of TensorFlow 1's cells make a stack: as the graph runs them, or else by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import is_output_of
from cudnn_convert.frameworks.tensorflow.file.cell_variables import CellGroup, NamedCell, read_cell
from cudnn_convert.frameworks.tensorflow.read.context import Finder

_Cells = tuple[NamedCell, ...]
_Runs = tuple[Run, ...]
"""One layer: a cell or a run for each direction."""

_BYPASS = "a residual or highway connection bypasses its cells"
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class StackPlan:
    name: str
    layers: Sequence[_Cells]
    backwards: bool | None
    """None where nothing shows it."""
    uses: Sequence[Sequence[_Runs]] = ()
    """The layers of each place where the graph runs this stack."""


class _StackPlanner:
    def __init__(self, finder: Finder, group: CellGroup) -> None:
        self.finder, self.group = finder, group
        self.uses = finder.cell_uses.of
        self.weights = {cell: read_cell(cell, finder.named, 0.0) for cell in group.cells.values()}

    def alike(self, cells: _Cells) -> bool:
        """Whether they can be in one stack."""

        def form(cell: NamedCell) -> object:
            use, weights = self.uses[cell], self.weights[cell]
            equations = use.equations and replace(use.equations, forget_bias=0.0)
            options = use.opaque if equations else cell.options
            return cell.kind, weights.r.shape, weights.peepholes is None, equations, options

        return len(set(map(form, cells))) == 1

    def is_layer(self, row: _Cells) -> bool:
        return self.alike(row) and len({self.weights[cell].w.shape for cell in row}) == 1

    def can_feed(self, lower: _Cells, upper: _Cells) -> bool:
        width = len(lower) * self.weights[lower[0]].r.shape[1]
        fits = all(self.weights[cell].w.shape[1] == width for cell in upper)
        return fits and len(lower) == len(upper) and self.alike((*lower, *upper))


class GraphPlanner(_StackPlanner):
    """Names say nothing of a cell that is used twice, or of what lies between two layers."""

    def __init__(self, finder: Finder, group: CellGroup) -> None:
        super().__init__(finder, group)
        self.flow = finder.cell_uses.flow
        self.places = {cell: place for place, cell in sorted(group.cells.items())}
        self.cell_of = {run: cell for cell in self.places for run in self.uses[cell].runs}
        below = finder.cell_uses.below
        self.depth = {run: len(below[run] & self.cell_of.keys()) for run in self.cell_of}
        self.inputs = {run: self.flow.inputs_of(run) for run in self.cell_of}

    def plans(self, name: str) -> list[StackPlan]:
        runs = sorted(self.cell_of, key=self.depth.__getitem__)
        if any(self.uses[cell].bypassed for cell in self.places):
            self.finder.surround(name, _BYPASS)
        deep = any(self.depth.values()) or any(layer for layer, _ in self.group.cells)
        if self.group.towers and deep:
            return [
                plan
                for way in ("fw", "bw")
                for plan in self._plans(
                    f"{name}/{way}", [(r,) for r in runs if self._way(r) == way]
                )
            ]
        return self._plans(name, self._paired(runs), mark_halves=self.group.two_way)

    def _way(self, run: Run) -> str:
        return "bw" if run.backwards or self.places[self.cell_of[run]][1] else "fw"

    def _cells(self, row: _Runs) -> _Cells:
        return tuple(self.cell_of[run] for run in row)

    def _paired(self, runs: list[Run]) -> list[_Runs]:
        """Two runs are one layer if they read one sequence from its two ends."""
        rows: list[_Runs] = []
        waiting: dict[object, int] = {}
        for run in runs:
            read = tuple(
                (view.values, view.time_axis, view.reversed != run.backwards)
                for view in self.inputs[run]
            )
            place = waiting.pop((read, not run.backwards), None) if self.group.two_way else None
            if place is not None and self.is_layer(self._cells((run, *rows[place]))):
                rows[place] = (*rows[place], run) if run.backwards else (run, *rows[place])
            else:
                waiting[read, run.backwards] = len(rows)
                rows.append((run,))
        return rows

    def _feeds(self, lower: _Runs, upper: _Runs) -> bool:
        return (
            self.can_feed(self._cells(lower), self._cells(upper))
            and lower[0].backwards == upper[0].backwards
            and not any(self.uses[cell].bypassed for cell in self._cells((*lower, *upper)))
            and all(is_output_of(self.flow, self.inputs[r], lower, r.backwards) for r in upper)
        )

    def _chains(self, rows: list[_Runs]) -> list[list[_Runs]]:
        """Each path through layers that feed each other."""
        chains: dict[Run | None, list[_Runs]] = {}
        continued = set()
        for row in rows:
            lower = chains.get(self.flow.run_at(self.inputs[row[0]][0]), [])
            feeds = lower and self._feeds(lower[-1], row)
            chains[row[0]] = [*lower, row] if feeds else [row]
            if feeds:
                continued.add(lower[-1])
        return [chain for chain in chains.values() if chain[-1] not in continued]

    def _plans(self, name: str, rows: list[_Runs], mark_halves: bool = False) -> list[StackPlan]:
        chains = self._chains(rows)
        numbers = {self.places[cell][0] for row in rows for cell in self._cells(row)}
        apart = any(self.depth[chain[0][0]] for chain in chains) or (
            len(numbers) > 1 and all(len(chain) == 1 for chain in chains)
        )
        # The copies of a model for training and for evaluation are one stack.
        copies: dict[object, list[list[_Runs]]] = {}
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


class NamePlanner(_StackPlanner):
    """Asks for what wrappers and repeated cells leave no trace of."""

    def __init__(self, finder: Finder, group: CellGroup, is_cudnn_copy: bool) -> None:
        super().__init__(finder, group)
        self.is_cudnn_copy = is_cudnn_copy

    def plans(self, name: str) -> list[StackPlan]:
        cells = self._with_shared_direction(name)
        numbers = sorted({layer for layer, _ in cells})
        ways = sorted({way for _, way in cells})
        if numbers != list(range(len(numbers))):
            missing = min(set(range(len(numbers))) - set(numbers))
            raise Refused(
                f"{name} is incomplete: it lacks layer {missing}. If an earlier cell was used "
                "again there, only the checkpoint's .meta shows which"
            )
        if not self.group.towers:
            if len(cells) != len(numbers) * len(ways):
                raise Refused(f"{name} is incomplete: a layer lacks one of its directions")
            rows = [tuple(cells[number, way] for way in ways) for number in numbers]
            backwards = ways == [1] if self.group.two_way else None
            return self._plans(name, self._with_repeats(name, rows), backwards)
        towers: dict[str, list[_Cells]] = {}
        for way in ways:
            own = f"{name}/{'bw' if way else 'fw'}"
            tower: list[_Cells] = [(cells[n, way],) for n in numbers if (n, way) in cells]
            towers[own] = self._with_repeats(own if len(numbers) > 1 else name, tower)
        if all(len(tower) == 1 for tower in towers.values()):
            return self._plans(name, [tuple(t[0][0] for t in towers.values())], ways == [1])
        return [p for n, rows in towers.items() for p in self._plans(n, rows, n.endswith("bw"))]

    def _with_shared_direction(self, name: str) -> dict[tuple[int, int], NamedCell]:
        """One cell object that runs both ways is saved once, under `fw`."""
        cells = self.group.cells
        ways = {way for _, way in cells}
        is_opaque = any(self.uses[cell].opaque for cell in cells.values())
        if not self.group.two_way or len(ways) == 2 or is_opaque:
            return cells
        found_in = "whether one cell was given for both directions; if not, this one is taken alone"
        choices = (True, False) if ways == {0} else (False,)
        both = self.finder.facts.about(name).ask(
            "bidirectional", choices, found_in, has_default=False
        )
        if both and ways != {0}:
            raise Refused(f"{name} is incomplete: it has the variables of `bw` only")
        return cells | {(layer, 1): cell for (layer, _), cell in cells.items() if both}

    def _with_repeats(self, name: str, rows: list[_Cells]) -> list[_Cells]:
        """`MultiRNNCell([cell] * n)` saves one cell and applies it n times."""
        last, saved = rows[-1], len(rows)
        can_repeat = self.group.numbered and last[0].can_be_reused and self.can_feed(last, last)
        if self.is_cudnn_copy or not can_repeat:
            return rows
        found_in = "the list of cells: if its last cell is repeated, as in [cell] * n, its length"
        count = self.finder.facts.about(name).ask("num_layers", range(saved, saved + 3), found_in)
        if not saved <= count <= _MOST_LAYERS:
            raise Refused(f"{name} has the variables of {saved} layers, and not of {count}")
        return rows + [last] * (count - saved)

    def _plans(self, name: str, rows: list[_Cells], backwards: bool | None) -> list[StackPlan]:
        cells = [cell for row in rows for cell in row]
        if self._is_residual(self.finder.facts.about(name), cells):
            self.finder.surround(name, _BYPASS)
            self.finder.checkpoint.other_computation.append(f"the residual connections of {name}")
        elif all(self.can_feed(*pair) for pair in pairwise(rows)) and not self._wrapped(cells):
            return (
                [StackPlan(name, rows, backwards)]
                if rows[1:]
                else self._halves(name, rows, backwards)
            )
        names = [f"{name}/cell_{number}" for number in range(len(rows))] if rows[1:] else [name]
        return [
            p for n, r in zip(names, rows, strict=True) for p in self._halves(n, [r], backwards)
        ]

    def _halves(self, name: str, rows: list[_Cells], backwards: bool | None) -> list[StackPlan]:
        (row,) = rows
        if self.is_layer(row):
            return [StackPlan(name, rows, backwards)]
        return [StackPlan(f"{name}/fw", [row[:1]], False), StackPlan(f"{name}/bw", [row[1:]], True)]

    def _is_residual(self, about: StackFacts, cells: list[NamedCell]) -> bool:
        sizes_allow = any(self.weights[c].w.shape == self.weights[c].r.shape for c in cells)
        if self.is_cudnn_copy or not sizes_allow:
            return False
        return about.ask("residual", (False, True), "a ResidualWrapper around any of its cells")

    def _wrapped(self, cells: list[NamedCell]) -> bool:
        """Highway and projection wrappers keep their variables in a layer's numbered scope."""
        scopes = (re.match(r".*[Cc]ell_?(?=[0-9]+/)", cell.scope) for cell in cells)
        prefixes, own = {found[0] for found in scopes if found}, set(self.group.names)
        return any(not own.issuperset(self.finder.names_under(prefix)) for prefix in prefixes)
