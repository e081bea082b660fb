"""Stacks of TensorFlow 1's ordinary cells. The graph gives their settings, or else the user."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from cudnn_convert.checkpoint.facts import ACTIVATIONS, StackFacts
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import CellSettings
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    NAMELESS_LSTM,
    CellGroup,
    NamedCell,
    read_cell,
)
from cudnn_convert.frameworks.tensorflow.read.context import Finder, StackSites
from cudnn_convert.frameworks.tensorflow.read.stack_plans import (
    GraphPlanner,
    NamePlanner,
    StackPlan,
)
from cudnn_convert.rnn.stack import Cell, Stack, Variant

T = TypeVar("T")


def read_group(
    finder: Finder, group: CellGroup, name: str, *, of_cudnn: bool = False, cell: Cell | None = None
) -> list[Stack]:
    """`of_cudnn` says that it is a cuDNN layer's canonical copy, and `cell` what its op says."""
    uses = [finder.cell_uses.of[cell] for cell in group.cells.values()]
    opaque = tuple(dict.fromkeys(phrase for use in uses for phrase in use.opaque))
    if all(use.runs for use in uses) and not (of_cudnn or opaque):
        return [_from_graph(finder, plan) for plan in GraphPlanner(finder, group).plans(name)]
    of_cudnn = of_cudnn or _has_cudnn_names(finder, group, name)
    # No answer could make a cell of other equations convertible, so nothing is asked about it.
    plans = NamePlanner(finder, group, of_cudnn or bool(opaque)).plans(name)
    return [_from_names(finder, plan, of_cudnn, cell, opaque) for plan in plans]


def _has_cudnn_names(finder: Finder, group: CellGroup, name: str) -> bool:
    """Whether the variables are named exactly as a cuDNN layer's Saver names them."""
    if all(cell.class_scope == NAMELESS_LSTM for cell in group.cells.values()):
        return True
    if not group.numbered or group.towers or group.owner in ("", group.name):
        return False
    # Its plain cell has an ordinary cell's name. There the user must describe a cuDNN stack.
    described = all(finder.facts.find(name, key) for key in ("cell", "num_layers"))
    return all(c.is_canonical or (described and c.kind == "rnn") for c in group.cells.values())


def _from_graph(finder: Finder, plan: StackPlan) -> Stack:
    about = finder.facts.about(finder.free_name(plan.name))
    cells = [cell for row in plan.layers for cell in row]
    shown = {cell: finder.cell_uses.of[cell].equations or CellSettings(cell.kind) for cell in cells}
    first, equations = cells[0], shown[cells[0]]
    if "forget_bias" in first.options:
        finder.record(about, "forget_bias", equations.forget_bias)
    if "activation" in first.options:
        finder.record(about, "activation", equations.activation)
    if "cell_clip" in first.options:
        about.stated("cell_clip", equations.cell_clip or 0.0)
    if len(set(cells)) < len(cells):
        finder.record(about, "num_layers", len(plan.layers))
    if plan.backwards:
        finder.record(about, "go_backwards", True)
    # A reversal can be written in ways that the graph's reader does not know.
    backwards = plan.backwards or (len(plan.layers[0]) == 1 and about.given("go_backwards"))
    return _stack(finder, about, replace(plan, backwards=bool(backwards)), shown, ())


def _from_names(
    finder: Finder, plan: StackPlan, of_cudnn: bool, stated: Cell | None, opaque: tuple[str, ...]
) -> Stack:
    about = finder.facts.about(finder.free_name(plan.name))
    cells = [cell for row in plan.layers for cell in row]
    first = cells[0]
    if opaque or stated:
        equations = CellSettings(first.kind, "relu" if stated == "rnn_relu" else "tanh")
    elif of_cudnn and first.kind == "rnn":
        is_relu = about.plain_cell("rnn_tanh", "the layer's class or activation") == "rnn_relu"
        equations = CellSettings(first.kind, "relu" if is_relu else "tanh")
    else:
        equations, opaque = _asked(about, first)
    backwards = plan.backwards
    if backwards is None and (of_cudnn or opaque):
        backwards = about.given("go_backwards")
    elif backwards is None:
        found_in = "a reversal of its input along time, or TimeReversedFusedRNN"
        backwards = about.ask("go_backwards", (False, True), found_in)
    plan = replace(plan, backwards=bool(backwards))
    return _stack(finder, about, plan, dict.fromkeys(cells, equations), opaque)


def _asked(about: StackFacts, cell: NamedCell) -> tuple[CellSettings, tuple[str, ...]]:
    """The options of the cell's class, and the departures among them that no target has."""

    def option(key: str, choices: tuple[T, ...], without: T, hint: str = "") -> T:
        if key not in cell.options:
            return about.stated(key, without)
        return about.ask(key, choices, f"the cell's {key} argument{hint}")

    if cell.kind == "rnn":
        return CellSettings(
            "rnn", about.plain_activation("tanh", "the cell's activation argument")
        ), ()
    opaque = [] if cell.by_name or _is_vouched_for(about, cell) else ["equations of its own"]
    equations = CellSettings(cell.kind, option("activation", ACTIVATIONS, "tanh"))
    if cell.kind != "lstm":
        return equations, tuple(opaque)
    forget_bias = option("forget_bias", (1.0, 0.0), 0.0)
    clips = (3.0, 0.0) if cell.clips_by_default else (0.0, 3.0)
    hint = " (0 is none; the block LSTMs of TensorFlow 0.12 and 1.1 clip at 3)"
    clip = option("cell_clip", clips, 0.0, hint)
    if option("proj_clip", (0.0,), 0.0, " (0 is none)") > 0:
        opaque.append("a clipped projection")
    cell_clip = clip if clip > 0 else None
    return replace(equations, forget_bias=forget_bias, cell_clip=cell_clip), tuple(opaque)


def _is_vouched_for(about: StackFacts, cell: NamedCell) -> bool:
    """For an LSTMCell's shapes under another name, which may be that of the user's own class."""
    if about.source.find(about.name, "standard_cell") is None and (given := about.given("cell")):
        if given != "lstm":
            raise Refused(f"{cell.scope} has the shapes of an LSTMCell, and of no other cell")
        return True
    found_in = f"the class of {cell.scope}: true if it computes TensorFlow's LSTMCell"
    if cell.is_canonical:
        found_in = f"the class that saved {about.name}: true if it is tf.contrib's CudnnLSTM"
    return about.ask("standard_cell", (True,), found_in, has_default=not cell.is_named_as_class)


def _stack(
    finder: Finder,
    about: StackFacts,
    plan: StackPlan,
    settings: dict[NamedCell, CellSettings],
    opaque: tuple[str, ...],
) -> Stack:
    weights = {c: read_cell(c, finder.named, e.forget_bias) for c, e in settings.items()}
    first, equations = next(iter(settings.items()))
    activation = equations.activation
    kind: Cell = "lstm" if first.kind == "lstm" else "gru"
    if first.kind == "rnn":
        kind = "rnn_relu" if activation == "relu" else "rnn_tanh"
    variant = Variant(
        activation=None if activation == "tanh" or kind == "rnn_relu" else activation,
        recurrent_activation=equations.gates,
        hard_sigmoid_slope=equations.slope,
        reset_before=first.kind == "gru",
        cell_clip=equations.cell_clip,
        opaque=opaque,
    )
    keys = tuple(finder.document.keys[name] for cell in settings for name in cell.names)
    ops = tuple(op for layers in plan.uses for row in layers for run in row for op in run.ops)
    return replace(
        Stack.build(about.name, kind, [[weights[cell] for cell in row] for row in plan.layers]),
        go_backwards=bool(plan.backwards),
        variant=variant,
        origins=about.origins,
        sites=StackSites(keys, ops, uses=plan.uses),
    )
