"""Keras's recurrent layers among a checkpoint's variables or a graph's constants."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.read import cells
from cudnn_convert.frameworks.tensorflow.dataflow import sources
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import StepOps
from cudnn_convert.frameworks.tensorflow.dataflow.ops import without_calls
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run, StepEnds, runs_of
from cudnn_convert.frameworks.tensorflow.file.cell_variables import natural_order
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import PLAIN_CLASSES
from cudnn_convert.frameworks.tensorflow.read.context import Finder, StackSites
from cudnn_convert.frameworks.tensorflow.read.keras_activations import (
    LATE_BUILT_INS,
    applies_built_in,
)
from cudnn_convert.rnn.stack import Stack

EQUATIONS_KEY = "_CUDNN_CONVERT_CUDNN_EQUATIONS"
"""A rewritten checkpoint lists here the recurrent kernels that came from CuDNN layers."""

_STATES = re.compile(r"(\A|/)(_?states/[0-9/]+|[Vv]ariable(_[0-9]+)?)\Z")
_CELL = re.compile(r"(\A|/)(cell|(lstm|gru|simple_rnn)_cell(_[0-9]+)*)\Z")
_DIRECTION = re.compile(r"(?:(.*)/)?(forward|backward)_[^/]*")
_ORDERS = {"lstm": "ifgo", "gru": "zr", "rnn": ""}
_CLASSES = {f"{kind}{cell}" for kind in ("LSTM", "GRU", "SimpleRNN") for cell in ("", "Cell")}
_SETTINGS = ("activation", "recurrent_activation", "reset_after", "go_backwards", "time_major")
_CHECKED_PRODUCTS = 4
"""Those of one step: a cell may multiply for each gate apart."""
_UNKNOWN = "equations that are not those of Keras's own cell"


def listed_kernels(document: TensorFlowFile) -> list[str]:
    """The keys under `EQUATIONS_KEY`."""
    if not document.bundle or EQUATIONS_KEY not in document.bundle.strings():
        return []
    return [key.decode() for key in document.bundle.load(EQUATIONS_KEY).ravel()]


class KerasStacks:
    def __init__(self, finder: Finder, configs: dict[str, dict[str, Any]]) -> None:
        self.finder, self.configs = finder, configs
        self.tensors = finder.document.weights.tensors
        self._from_cudnn = listed_kernels(finder.document)
        objects = finder.document.objects
        self.defaults = cells.KERAS_2_2
        if objects:
            self.defaults = cells.KERAS_3 if objects.is_keras_3 else cells.TF_2

    def read_named(self) -> None:
        finder, keys = self.finder, self.finder.document.keys
        members: dict[str, dict[str, str]] = {}
        for name in sorted(finder.document.unclaimed(), key=natural_order):
            scope, _, leaf = name.rpartition("/")
            # Variables that were created outside any scope are numbered: kernel_1, bias_1.
            role, number = re.fullmatch(r"(.*?)(_[0-9]+)?", leaf, re.DOTALL).groups("")  # type: ignore[union-attr]
            members.setdefault(scope + number, {})[role] = keys[name]
        self._read_layers({s: roles for s, roles in members.items() if "recurrent_kernel" in roles})

    def _read_layers(self, members: dict[str, dict[str, str]]) -> None:
        """Takes the key of each role by scope, and pairs the halves of a Bidirectional."""
        layers: dict[str, dict[str, str]] = {}
        for scope in members:
            way = _DIRECTION.fullmatch(_CELL.sub("", scope))
            owner = (way[1] or "bidirectional") if way else scope
            if way and way[2] in layers.get(owner, ()):
                owner, way = scope, None
            layers.setdefault(owner, {})[way[2] if way else ""] = scope
        for owner, ways in layers.items():
            scopes = [ways[way] for way in sorted(ways, reverse=True)]
            with self.finder.claiming(key for s in scopes for key in members[s].values()):
                halves = [(scope, _roles(scope, members[scope])) for scope in scopes]
                for scope, keys in halves:
                    self._refuse_extra_parts(scope, keys)
                self._read_layer(owner, halves)

    def _refuse_extra_parts(self, scope: str, keys: tuple[str, ...]) -> None:
        """A subclass's own layers, such as layer normalisation, lie deeper in the cell's scope."""
        if self._steps(keys[1]) or not (scope or self.finder.document.objects):
            return
        finder, document = self.finder, self.finder.document
        inside = [
            name
            for name in finder.names_under(f"{scope}/".lstrip("/"))
            if document.keys[name] not in document.claimed and is_float(finder.named[name].dtype)
        ]
        if extra := [name for name in inside if not _STATES.search(name)]:
            raise Refused(f"{scope} is no standard Keras cell: it also has {listed(extra, 3)}")

    def _read_layer(self, owner: str, halves: list[tuple[str, tuple[str, ...]]]) -> None:
        stacks = self.finder.checkpoint.stacks
        known = [self._settings(scope, keys) for scope, keys in halves]
        if len(halves) == 1 and re.search(r"ward_layer(/cell)?\Z", halves[0][0]):
            raise Refused(f"{owner} is incomplete: it has the variables of one direction only")
        if len(halves) == 2:
            (first, *rest), (second, *other) = known
            sizes = [[self.tensors[key].shape for key in keys] for _, keys in halves]
            undirected = [{**config, "go_backwards": None} for config in (first, second)]
            opposed = not first.get("go_backwards") and second.get("go_backwards", True)
            if opposed and (undirected[0], sizes[0], rest) == (undirected[1], sizes[1], other):
                stacks.append(self._stack(owner, [keys for _, keys in halves], *known[0]))
                return
            second.setdefault("go_backwards", True)
        for (scope, keys), settings in zip(halves, known, strict=True):
            if "backward_layer/" in scope:
                settings[0].setdefault("go_backwards", True)
            stacks.append(self._stack(_CELL.sub("", scope), [keys], *settings))

    def read_unnamed(self) -> None:
        """Freezing in TensorFlow 2 loses the names, but a loop still shows what each weight is."""
        finder = self.finder
        members: dict[str, dict[str, str]] = {}
        for key, uses in finder.steps.uses.items():
            shape = self.tensors[key].shape
            steps = [] if key in finder.document.claimed else self._steps(key)
            outputs = [step.output for step in steps if len(step.products) > 1]
            # Other loops multiply their state too: a decoder's attention, an iterative solver.
            gated = len(shape) == 2 and shape[1] in (3 * shape[0], 4 * shape[0])
            cell_like = outputs or gated or any(op.source(0).op.kind == "ConcatV2" for op in uses)
            recurs = cell_like and any(sources.reads_state(op, outputs) for op in uses)
            if key in finder.document.claimed or not recurs:
                continue
            others = sorted(steps[0].keys - {key}, key=self._bias_last) if steps else []
            scope = without_calls(re.sub(r"(/while.*|/[^/]*)\Z", "", uses[0].name))
            with finder.claiming([key, *others]):
                if not 1 <= len(others) <= 2 or steps[0].is_fused:
                    raise Refused(f"{key} is a recurrent matrix in a loop that is no standard cell")
                keys = zip(cells.ROLES, (others[0], key, *others[1:]), strict=False)
                members[unique_name(scope, members)] = dict(keys)
        self._read_layers(members)

    def _bias_last(self, key: str) -> bool:
        return key not in self.finder.steps.uses

    def _steps(self, key: str) -> list[StepOps]:
        steps = self.finder.steps.of(key)
        return [step for step in steps if step.equations.order == _ORDERS[step.equations.cell]]

    def _settings(self, scope: str, keys: tuple[str, ...]) -> tuple[dict[str, Any], float, bool]:
        """What the file states of a layer, its hard sigmoid's slope, and whether it is custom."""
        layer = _CELL.sub("", re.sub(r"/cells/[0-9]+\Z", "", scope))  # StackedRNNCells has a list
        described = [self.configs.get(path) for path in dict.fromkeys((layer, scope))]
        settings: dict[str, Any] = {}
        for entry in filter(None, described):
            config = entry.get("config") or {}
            settings |= {key: config[key] for key in _SETTINGS if key in config}
        if keys[1] in self._from_cudnn:
            settings |= cells.CUDNN_SETTINGS
        if reading := next(filter(None, map(sources.reading_order, self._steps(keys[1]))), None):
            backwards, time_axis = reading
            settings = {"go_backwards": backwards, "time_major": time_axis == 0, **settings}
        slope = self.defaults.hard_sigmoid_slope
        kind = (described[-1] or {}).get("class_name")
        if kind in PLAIN_CLASSES:
            return settings, slope, False
        if (
            kind in _CLASSES
            and "activation" in settings
            and self._has_named_activations(layer, keys, settings)
        ):
            return settings, slope, False
        cell, _ = cells.stored_form(scope or keys[1], [self.tensors[key] for key in keys])
        steps = [s for s in self._steps(keys[1]) if cell.startswith(s.equations.cell)]
        if not steps:
            return settings, slope, bool(described[-1]) or keys[1] in self.finder.steps.uses
        equations = steps[0].equations
        settings |= {
            "activation": equations.activation,
            "recurrent_activation": equations.gates,
            "reset_after": not equations.reset_before,
        }
        custom = equations.forget_bias or equations.cell_clip or steps[0].keys != set(keys)
        altered = sources.alters_state(steps, [step.output for step in steps])
        return settings, equations.slope, bool(custom or altered)

    def _has_named_activations(
        self, layer: str, keys: tuple[str, ...], settings: dict[str, Any]
    ) -> bool:
        """Whether the activations are Keras's own, and not the user's under the same names."""
        given = (settings[key] for key in ("activation", "recurrent_activation") if key in settings)
        names = [name for name in map(cells.activation_name, given) if name]
        if products := self.finder.steps.uses.get(keys[1], [])[-_CHECKED_PRODUCTS:]:
            return all(any(applies_built_in(op, name) for op in products) for name in names)
        if doubtful := sorted(LATE_BUILT_INS.intersection(names)):
            found_in = f"the {doubtful[0]} that {layer} was built with: true if it is Keras's own"
            return self.finder.facts.about(layer).ask(
                "standard_cell", (True, False), found_in, has_default=False
            )
        return True

    def _stack(
        self,
        name: str,
        directions: list[tuple[str, ...]],
        settings: dict[str, Any],
        slope: float,
        custom: bool,
    ) -> Stack:
        name = self.finder.free_name(name)
        tensors = [[self.tensors[key] for key in keys] for keys in directions]
        defaults = replace(self.defaults, hard_sigmoid_slope=slope)
        about = self.finder.facts.about(name)
        if len(directions) == 2 and "go_backwards" not in settings and not custom:
            found_in = "the go_backwards argument of the layer inside the Bidirectional"
            backwards = about.ask("go_backwards", (False, True), found_in)
            settings = settings | {"go_backwards": backwards}
        stack = cells.read_layer(name, tensors, about, defaults, settings)
        if custom:
            about.dismiss()  # no answer would make it a standard cell
            stack = replace(stack, variant=replace(stack.variant, opaque=(_UNKNOWN,)))
        ops = tuple(op for keys in directions for op in self.finder.steps.uses.get(keys[1], ()))
        runs = [self._runs(keys, stack.runs_backwards(way)) for way, keys in enumerate(directions)]
        uses = [[list(filter(None, row))] for row in zip_longest(*runs)] if all(runs) else []
        return replace(stack, sites=StackSites(sum(directions, ()), ops, tuple(directions), uses))

    def _runs(self, keys: tuple[str, ...], backwards: bool) -> list[Run]:
        # A step's first product takes the state itself; a GRU's last may take it after the reset.
        steps = {step.output: step for step in reversed(self._steps(keys[1]))}
        of_inputs = set(self.finder.steps.uses.get(keys[0], ()))
        ends = [
            StepEnds(step, x.source(0), sources.before_ones(step.product.source(0), [*steps]), y)
            for y, step in steps.items()
            for x in [op for op in step.products if op in of_inputs][:1]
        ]
        return [replace(run, backwards=backwards) for run in runs_of(ends)]


def _roles(scope: str, members: dict[str, str]) -> tuple[str, ...]:
    if "kernel" not in members:
        raise Refused(f"{scope} is incomplete: it has a recurrent kernel and no kernel")
    # A stateful layer's states are variables too.
    if odd := [leaf for leaf in members if leaf not in (*cells.ROLES, "Variable", "variable")]:
        raise Refused(f"{scope} is no standard Keras cell: it also has {listed(odd, 3)}")
    return tuple(members[role] for role in cells.ROLES if role in members)
