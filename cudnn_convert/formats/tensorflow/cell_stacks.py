"""Stacks of TensorFlow 1's ordinary cells: found by name, and held to the graph if there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnn_convert.dialects.tf_cells import Group, NamedCell, read_cell
from cudnn_convert.errors import Refused
from cudnn_convert.facts import StackFacts
from cudnn_convert.formats.tensorflow import wiring
from cudnn_convert.formats.tensorflow.finding import Finder, Sites
from cudnn_convert.formats.tensorflow.graph import Value
from cudnn_convert.formats.tensorflow.steps import Equations, Step
from cudnn_convert.notes import Note
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack, Variant
from cudnn_convert.settings import Setting

_ORDERS = {"lstm": "igfo", "gru": "rz", "rnn": ""}
_UNKNOWN = "equations in the graph that are not those of a standard cell"


@dataclass(frozen=True)
class _Use:
    """What the graph does with one cell."""

    steps: Sequence[Step]
    outputs: Sequence[Value]
    equations: Equations | None
    """None where there is no graph, or it does not use the cell."""
    opaque: tuple[str, ...]
    bypassed: bool


_Layers = list[list[NamedCell]]


def read_group(finder: Finder, group: Group, name: str, cell: Cell | None = None) -> list[Stack]:
    """`cell` is what a cuDNN op says of its canonical copy."""
    reader = _GroupReader(finder, group, cell)
    return [reader.stack(*part) for part in reader.parts(name)]


class _GroupReader:
    def __init__(self, finder: Finder, group: Group, stated_cell: Cell | None) -> None:
        self.finder, self.group, self.stated_cell = finder, group, stated_cell
        self.uses = {cell: self._use(cell) for cell in group.cells.values()}
        self.in_graph = any(use.equations for use in self.uses.values())

    def parts(self, name: str) -> list[tuple[str, _Layers, bool]]:
        """Name, cells and whether it runs backwards, for each stack that the group makes."""
        cells = self._with_shared_direction(name)
        numbers = sorted({layer for layer, _ in cells})
        ways = sorted({way for _, way in cells})
        if self.group.towers and len(cells) > len(ways):
            return [
                part
                for way in ways
                for part in self._runs(
                    f"{name}/{'bw' if way else 'fw'}",
                    {n: [cells[n, way]] for n in numbers if (n, way) in cells},
                    bool(way),
                )
            ]
        if len(cells) != len(numbers) * len(ways):
            raise Refused(f"{name} is incomplete: a layer lacks one of its directions")
        return self._runs(name, {n: [cells[n, way] for way in ways] for n in numbers}, ways == [1])

    def _with_shared_direction(self, name: str) -> dict[tuple[int, int], NamedCell]:
        """One cell object that runs both ways is saved once, under `fw`."""
        cells = self.group.cells
        ways = {way for _, way in cells}
        if not self.group.two_way or len(ways) == 2:
            return cells
        # The cell's own ops keep the scope of its first call, but its state is made in the other.
        states = (step.operands[1].op for use in self.uses.values() for step in use.steps)
        both = any("/bw/" in f"/{op.name}" for op in states) and ways == {0}
        if not self.in_graph:
            both = self.finder.facts.about(name).given("bidirectional")
        if both is None or (both and ways != {0}):
            shared, alone = (Setting(name, "bidirectional", value) for value in (True, False))
            raise Refused(
                f"{name} has the variables of one direction only. If one cell ran both ways, pass "
                f"{shared}; to take that direction alone, pass {alone}"
            )
        return cells | {(layer, 1): cell for (layer, _), cell in cells.items() if both}

    def _runs(
        self, name: str, layers: dict[int, list[NamedCell]], backwards: bool
    ) -> list[tuple[str, _Layers, bool]]:
        rows = list(layers.values())
        gapless = list(layers) == list(range(len(layers)))
        if not gapless and not self.in_graph:
            missing = min(set(range(max(layers))) - set(layers))
            raise Refused(f"{name} is incomplete: it lacks layer {missing}")
        if any(self.uses[cell].bypassed for row in rows for cell in row):
            self.finder.surround(name, "a residual or highway connection bypasses its cells")
        if len(rows) == 1 and self.group.numbered and len(rows[0]) == 1:
            rows *= self._repeats(name, rows[0][0])
        elif not (gapless and all(map(self._feeds, rows, rows[1:]))):
            runs = [(f"{name}/cell_{number}", row) for number, row in layers.items()]
            return [part for run in runs for part in self._by_direction(*run, backwards)]
        if len(rows) == 1:
            return self._by_direction(name, rows[0], backwards)
        return [(name, rows, backwards)]

    def _by_direction(
        self, name: str, row: list[NamedCell], backwards: bool
    ) -> list[tuple[str, _Layers, bool]]:
        if len({(self._form(cell), self._weights(cell).w.shape) for cell in row}) == 1:
            return [(name, [row], backwards)]
        return [(f"{name}/fw", [row[:1]], False), (f"{name}/bw", [row[1:]], True)]

    def _weights(self, cell: NamedCell, forget_bias: float = 0.0) -> CellWeights:
        return read_cell(cell, self.finder.named, forget_bias)

    def _form(self, cell: NamedCell) -> object:
        """What the cells of one stack have in common."""
        use, weights = self.uses[cell], self._weights(cell)
        equations = use.equations and replace(use.equations, forget_bias=0.0)
        return cell.kind, weights.r.shape, weights.peepholes is None, equations, use.opaque

    def _feeds(self, lower: list[NamedCell], upper: list[NamedCell]) -> bool:
        width = len(lower) * self._weights(lower[0]).r.shape[1]
        if len({self._form(cell) for cell in (*lower, *upper)}) > 1:
            return False
        if any(self._weights(cell).w.shape[1] != width for cell in upper):
            return False
        if any(self.uses[cell].bypassed for cell in (*lower, *upper)):
            return False
        below, above = self.uses[lower[0]], self.uses[upper[0]]
        if not (below.steps and above.steps):
            return True
        if len(lower) > 1:
            return wiring.reads_both_directions(above.steps[0])
        return any(wiring.sources(step.operands[0]) & {*below.outputs} for step in above.steps)

    def _repeats(self, name: str, cell: NamedCell) -> int:
        """`MultiRNNCell([cell] * n)` saves one cell and applies it n times."""
        use, weights = self.uses[cell], self._weights(cell)
        if cell.is_canonical or self.stated_cell or weights.w.shape != weights.r.shape:
            return 1
        if not use.equations:
            found_in = "`MultiRNNCell([cell] * n)`, which saves its one cell once"
            return min(self.finder.facts.about(name).ask("num_layers", (1, 2, 3), found_in), 10_000)
        depths: dict[Value, int] = {}
        for step, output in zip(use.steps, use.outputs, strict=True):
            inputs, states = map(wiring.sources, step.operands)
            depths[output] = 1 + max((depths.get(v, 0) for v in inputs - states), default=0)
        return max(depths.values(), default=1)

    def _use(self, cell: NamedCell) -> _Use:
        finder = self.finder
        keys = {role: finder.document.keys[names[0]] for role, names in cell.roles.items()}
        key = keys.get("kernel") or keys.get("gates_kernel") or ""
        kind = cell.kind.removeprefix("cudnn_")
        own = {finder.document.keys[name] for name in cell.names}
        steps = [
            step
            for step in finder.steps.of(key)
            if (step.equations.cell, step.equations.order) == (kind, _ORDERS.get(kind))
            and step.equations.reset_before == (cell.kind == "gru")
            and step.keys <= own
        ]
        if not steps:
            used = key in finder.steps.uses
            return _Use((), (), Equations(kind) if used else None, (_UNKNOWN,) * used, False)
        projections = finder.steps.uses.get(keys.get("projection", ""), [])
        outputs = [wiring.projected(step, projections) for step in steps]
        opaque = []
        if len({step.equations for step in steps}) > 1:
            opaque.append("settings that differ from one use to the next")
        if wiring.alters_state(steps, outputs):
            opaque.append("a wrapper or a clipped projection that changes its state")
        bypassed = any(map(wiring.is_bypassed, steps, outputs))
        return _Use(steps, outputs, steps[0].equations, tuple(opaque), bypassed)

    def stack(self, name: str, layers: _Layers, backwards: bool) -> Stack:
        name = self.finder.free_name(name)
        about = self.finder.facts.about(name)
        cells = list(dict.fromkeys(cell for row in layers for cell in row))
        first, use = cells[0], self.uses[cells[0]]
        weights = {cell: self._weights(cell, self._forget_bias(cell, about)) for cell in cells}
        if not first.by_name and not use.equations:
            why = f"{first.scope} has the shapes of an LSTMCell, under a name of the user's"
            if about.given("cell") is None:
                about.solved({"cell": "lstm"}, f"inferred cell=lstm: {why}")
            elif about.values["cell"] != "lstm":
                raise Refused(f"{first.scope} has the shapes of an LSTMCell, and of no other cell")
        cell, variant = self._equations(first, about)
        stack = Stack.build(name, cell, [[weights[cell] for cell in row] for row in layers])
        if not self.group.two_way:
            lowest = self.uses[self.group.cells[min(self.group.cells)]].steps
            given = about.given("go_backwards")
            backwards = any(map(wiring.reads_backwards, lowest[:1])) if given is None else given
        if not use.equations and first.clips_by_default:
            message = "assumed no clipping; a block LSTM of TensorFlow 0.12 or 1.1 clips at 3"
            self.finder.checkpoint.notes.append(Note("assumed", name, message))
        steps = [step for cell in cells for step in self.uses[cell].steps]
        keys = tuple(self.finder.document.keys[name] for cell in cells for name in cell.names)
        return replace(
            stack,
            go_backwards=backwards,
            variant=variant,
            origins=about.origins,
            sites=Sites(keys, tuple(step.product for step in steps)),
        )

    def _forget_bias(self, cell: NamedCell, about: StackFacts) -> float:
        equations = self.uses[cell].equations
        if cell.kind != "lstm":
            return 0.0
        if equations or cell.is_canonical or self.stated_cell:
            return about.stated("forget_bias", equations.forget_bias if equations else 0.0)
        return about.ask("forget_bias", (1.0, 0.0), "the cell's forget_bias argument")

    def _equations(self, cell: NamedCell, about: StackFacts) -> tuple[Cell, Variant]:
        use = self.uses[cell]
        equations = use.equations or Equations(cell.kind)
        activation = equations.activation
        if self.stated_cell:
            activation = "relu" if self.stated_cell == "rnn_relu" else "tanh"
        elif not use.equations and cell.kind == "rnn":
            activation = about.plain_activation("tanh", "the cell's activation argument")
        elif not use.equations and not cell.is_canonical:
            activation = about.given("activation") or activation
        kind: Cell = "lstm" if cell.kind == "lstm" else "gru"
        if cell.kind == "rnn":
            kind = "rnn_relu" if activation == "relu" else "rnn_tanh"
        return kind, Variant(
            activation=None if activation == "tanh" or kind == "rnn_relu" else activation,
            recurrent_activation=equations.gates,
            hard_sigmoid_slope=equations.slope,
            reset_before=cell.kind == "gru",
            cell_clip=equations.cell_clip,
            opaque=use.opaque,
        )
