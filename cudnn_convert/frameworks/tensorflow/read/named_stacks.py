"""Stacks of TensorFlow 1's cells that no graph explains. The user gives their settings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from cudnn_convert.checkpoint.facts import ACTIVATIONS, StackFacts
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    NAMELESS_LSTM,
    CellGroup,
    NamedCell,
    read_cell,
)
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext, StackSites
from cudnn_convert.frameworks.tensorflow.read.stack_plans import BYPASSED, CellFit, Cells, StackPlan
from cudnn_convert.rnn.stack import Cell, Stack, Variant

T = TypeVar("T")

_MOST_LAYERS = 10_000


def read_named_cells(
    context: ReadContext,
    group: CellGroup,
    name: str,
    *,
    of_cudnn: bool = False,
    cell: Cell | None = None,
    departures: Sequence[str] = (),
) -> list[Stack]:
    """`of_cudnn` marks a cuDNN layer's canonical copy, and `cell` is what its op says.

    With `departures`, the graph shows other equations. No answer changes that, so none is asked.
    """
    is_shown = of_cudnn or bool(departures)
    is_plain = is_shown or _has_cudnn_names(context, group, name)
    stacks = []
    for plan in _NamePlanner(context, group, is_shown, is_plain).plans(name):
        about, first = context.facts.about(context.free_name(plan.name)), plan.cells[0]
        activation, forget_bias, variant = "tanh", 0.0, Variant(opaque=tuple(departures))
        if cell or departures:
            activation = "relu" if cell == "rnn_relu" else "tanh"
        elif is_plain and first.kind == "rnn":
            plain = about.plain_cell("rnn_tanh", "the layer's class or activation")
            activation = plain.removeprefix("rnn_")
        elif first.kind == "rnn":
            activation = about.plain_activation("tanh", "the cell's activation argument")
        else:
            activation, forget_bias, variant = _gated_options(about, first)
        backwards = plan.backwards
        if backwards is None and (is_plain or variant.opaque):
            backwards = about.given("go_backwards")
        elif backwards is None:
            found_in = "a reversal of its input along time, or TimeReversedFusedRNN"
            backwards = about.ask("go_backwards", (False, True), found_in)
        stack = _stack(context, about, plan, forget_bias, replace(variant, activation=activation))
        stacks.append(replace(stack, go_backwards=bool(backwards)))
    return stacks


def _stack(
    context: ReadContext, about: StackFacts, plan: StackPlan, forget_bias: float, variant: Variant
) -> Stack:
    kind = plan.cells[0].kind
    cell: Cell = "lstm" if kind == "lstm" else "gru"
    if kind == "rnn":
        cell = "rnn_relu" if variant.activation == "relu" else "rnn_tanh"
    if variant.activation == "tanh" or cell == "rnn_relu":
        variant = replace(variant, activation=None)
    weights = {each: read_cell(each, context.named, forget_bias) for each in plan.cells}
    return replace(
        Stack.build(about.name, cell, [[weights[each] for each in row] for row in plan.layers]),
        variant=replace(variant, reset_before=kind == "gru"),
        origins=about.origins,
        sites=StackSites(tuple(key for each in weights for key in context.keys_of(each.names))),
    )


def _has_cudnn_names(context: ReadContext, group: CellGroup, name: str) -> bool:
    """Whether the scope holds exactly what a cuDNN layer's Saver writes, and nothing else."""
    cells = group.cells.values()
    if all(cell.class_scope == NAMELESS_LSTM for cell in cells):
        return True
    if not group.numbered or group.towers or group.owner in ("", group.name):
        return False
    has_others = not set(group.names).issuperset(context.scopes.under(f"{group.name}/"))
    if has_others or len({read_cell(cell, context.named, 0.0).r.shape for cell in cells}) > 1:
        return False
    # Its plain cell has an ordinary cell's name. There the user must describe a cuDNN stack.
    described = all(context.facts.find(name, key) for key in ("cell", "num_layers"))
    return all(cell.is_canonical or (described and cell.kind == "rnn") for cell in cells)


def _gated_options(about: StackFacts, cell: NamedCell) -> tuple[str, float, Variant]:
    """The activation, the forget bias and the other options of the cell's class."""

    def option(key: str, choices: tuple[T, ...], without: T, hint: str = "") -> T:
        if key not in cell.options:
            return about.stated(key, without)
        return about.ask(key, choices, f"the cell's {key} argument{hint}")

    opaque = [] if cell.by_name or _is_standard(about, cell) else ["equations of its own"]
    activation = option("activation", ACTIVATIONS, "tanh")
    if cell.kind != "lstm":
        return activation, 0.0, Variant(opaque=tuple(opaque))
    forget_bias = option("forget_bias", (1.0, 0.0), 0.0)
    clips = (3.0, 0.0) if cell.clips_by_default else (0.0, 3.0)
    hint = " (0 is none; the block LSTMs of TensorFlow 0.12 and 1.1 clip at 3)"
    clip = option("cell_clip", clips, 0.0, hint)
    if option("proj_clip", (0.0,), 0.0, " (0 is none)") > 0:
        opaque.append("a clipped projection")
    variant = Variant(cell_clip=clip if clip > 0 else None, opaque=tuple(opaque))
    return activation, forget_bias, variant


def _is_standard(about: StackFacts, cell: NamedCell) -> bool:
    """For an LSTMCell's shapes under another name, which may be that of the user's own class."""
    if about.source.find(about.name, "standard_cell") is None and (given := about.given("cell")):
        if given != "lstm":
            raise Refused(f"{cell.scope} has the shapes of an LSTMCell, and of no other cell")
        return True
    found_in = f"the class of {cell.scope}: true if it computes TensorFlow's LSTMCell"
    if cell.is_canonical:
        found_in = f"the class that saved {about.name}: true if it is tf.contrib's CudnnLSTM"
    return about.ask("standard_cell", (True,), found_in, has_default=not cell.is_named_as_class)


class _NamePlanner:
    """Asks for what wrappers and repeated cells leave no trace of."""

    def __init__(
        self, context: ReadContext, group: CellGroup, is_shown: bool, is_plain: bool
    ) -> None:
        """If `is_plain`, no cell is repeated or wrapped. If `is_shown`, more than names say so."""
        self.context, self.group = context, group
        self.is_shown, self.is_plain = is_shown, is_plain
        weights = {cell: read_cell(cell, context.named, 0.0) for cell in group.cells.values()}
        forms = {c: (c.kind, c.options, w.r.shape, w.peepholes is None) for c, w in weights.items()}
        self.fit = CellFit(weights, forms)

    def plans(self, name: str) -> list[StackPlan]:
        cells = self.group.cells if self.is_shown else self._with_shared_direction(name)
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
        towers: dict[str, list[Cells]] = {}
        for way in ways:
            own = f"{name}/{'bw' if way else 'fw'}"
            tower: list[Cells] = [(cells[n, way],) for n in numbers if (n, way) in cells]
            towers[own] = self._with_repeats(own if len(numbers) > 1 else name, tower)
        if all(len(tower) == 1 for tower in towers.values()):
            return self._plans(name, [tuple(t[0][0] for t in towers.values())], ways == [1])
        return [p for n, rows in towers.items() for p in self._plans(n, rows, n.endswith("bw"))]

    def _with_shared_direction(self, name: str) -> dict[tuple[int, int], NamedCell]:
        """One cell object that runs both ways is saved once, under `fw`."""
        cells = self.group.cells
        ways = {way for _, way in cells}
        if not self.group.two_way or len(ways) == 2:
            return cells
        found_in = "whether one cell was given for both directions; if not, this one is taken alone"
        choices = (True, False) if ways == {0} else (False,)
        about = self.context.facts.about(name)
        both = about.ask("bidirectional", choices, found_in, has_default=False)
        if both and ways != {0}:
            raise Refused(f"{name} is incomplete: it has the variables of `bw` only")
        return cells | {(layer, 1): cell for (layer, _), cell in cells.items() if both}

    def _with_repeats(self, name: str, rows: list[Cells]) -> list[Cells]:
        """`MultiRNNCell([cell] * n)` saves one cell and applies it n times."""
        last, saved = rows[-1], len(rows)
        can_repeat = self.group.numbered and last[0].can_be_reused and self.fit.can_feed(last, last)
        if self.is_plain or not can_repeat:
            return rows
        found_in = "the list of cells: if its last cell is repeated, as in [cell] * n, its length"
        count = self.context.facts.about(name).ask("num_layers", range(saved, saved + 3), found_in)
        if not saved <= count <= _MOST_LAYERS:
            raise Refused(f"{name} has the variables of {saved} layers, and not of {count}")
        return rows + [last] * (count - saved)

    def _plans(self, name: str, rows: list[Cells], backwards: bool | None) -> list[StackPlan]:
        cells = [cell for row in rows for cell in row]
        feed_each_other = all(self.fit.can_feed(*pair) for pair in pairwise(rows))
        if self._is_residual(self.context.facts.about(name), cells):
            self.context.note_surroundings(name, BYPASSED)
            self.context.checkpoint.other_computation.append(f"the residual connections of {name}")
        elif rows[1:] and feed_each_other and not self._wrapped(cells):
            return [StackPlan(name, rows, backwards)]
        plans = []
        for number, row in enumerate(rows):
            own = f"{name}/cell_{number}" if rows[1:] else name
            if self.fit.is_layer(row):
                plans.append(StackPlan(own, [row], backwards))
            else:
                plans.append(StackPlan(f"{own}/fw", [row[:1]], backwards=False))
                plans.append(StackPlan(f"{own}/bw", [row[1:]], backwards=True))
        return plans

    def _is_residual(self, about: StackFacts, cells: list[NamedCell]) -> bool:
        sizes_allow = any(self.fit.weights[c].w.shape == self.fit.weights[c].r.shape for c in cells)
        if self.is_shown or not sizes_allow:
            return False
        if self.is_plain:  # cells in a wrapper without variables can have a cuDNN layer's names
            return bool(about.given("residual"))
        return about.ask("residual", (False, True), "a ResidualWrapper around any of its cells")

    def _wrapped(self, cells: list[NamedCell]) -> bool:
        """Highway and projection wrappers keep their variables in a layer's numbered scope."""
        scopes = (re.match(r".*[Cc]ell_?(?=[0-9]+/)", cell.scope) for cell in cells)
        prefixes, own = {found[0] for found in scopes if found}, set(self.group.names)
        return any(not own.issuperset(self.context.scopes.under(prefix)) for prefix in prefixes)
