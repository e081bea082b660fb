"""Keras's recurrent layers among a checkpoint's variables or a graph's constants."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import natural_order
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.read import cells
from cudnn_convert.frameworks.tensorflow.dataflow.cells import GraphCell
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import sequence_read
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import PLAIN_CLASSES
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext, StackSites
from cudnn_convert.frameworks.tensorflow.read.keras_activations import (
    LATE_BUILT_INS,
    applies_built_in,
)
from cudnn_convert.rnn.stack import Stack

EQUATIONS_KEY = "_CUDNN_CONVERT_CUDNN_EQUATIONS"
"""A rewritten checkpoint lists here the recurrent kernels that came from CuDNN layers."""

_NUMBERED = re.compile(r"_[0-9]+\Z")
"""Variables that were created outside any scope are numbered: kernel_1, bias_1."""
_STATES = re.compile(r"(\A|/)(_?states/[0-9/]+|[Vv]ariable(_[0-9]+)?)\Z")
CELL_SCOPE = re.compile(r"(\A|/)(cell|(lstm|gru|simple_rnn)_cell(_[0-9]+)*)\Z")
DIRECTION = re.compile(r"(?:(.*)/)?(forward|backward)_[^/]*")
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


def is_recurrent_kernel(name: str) -> bool:
    return _NUMBERED.sub("", name.rpartition("/")[2]) == "recurrent_kernel"


@dataclass
class _CellVariables:
    """One direction of a layer."""

    scope: str
    keys: tuple[str, ...]
    config: dict[str, Any]
    """What the file states of it."""
    computed: GraphCell | None = None
    """Set where the graph shows its equations. They decide, and not the weights' names."""
    is_custom: bool = False


class KerasStacks:
    def __init__(self, context: ReadContext, configs: dict[str, dict[str, Any]]) -> None:
        self.context, self.configs = context, configs
        self.tensors = context.document.weights.tensors
        self._from_cudnn = listed_kernels(context.document)
        objects = context.document.objects
        self.defaults = cells.KERAS_2_2
        if objects:
            self.defaults = cells.KERAS_3 if objects.is_keras_3 else cells.TF_2

    def read(self, leaving: Container[str]) -> None:
        """`leaving` holds the keys of other cells."""
        members: dict[str, dict[str, str]] = {}
        unclaimed = self.context.document.unclaimed()
        scopes = {posixpath.dirname(name) for name in unclaimed if is_recurrent_kernel(name)}
        names = (name for name in unclaimed if posixpath.dirname(name) in scopes)
        for name in sorted(names, key=natural_order):
            scope, _, leaf = name.rpartition("/")
            role = _NUMBERED.sub("", leaf)
            if (key := self.context.document.keys[name]) not in leaving:
                members.setdefault(scope + leaf.removeprefix(role), {})[role] = key
        layers: dict[str, dict[str, str]] = {}
        for scope in (scope for scope, roles in members.items() if "recurrent_kernel" in roles):
            way = DIRECTION.fullmatch(CELL_SCOPE.sub("", scope))
            owner = (way[1] or "bidirectional") if way else scope
            if way and way[2] in layers.get(owner, ()):
                owner, way = scope, None
            layers.setdefault(owner, {})[way[2] if way else ""] = scope
        for owner, ways in layers.items():
            with self.context.claiming():
                own = [ways[way] for way in sorted(ways, reverse=True)]
                self._read_layer(owner, [self._direction(scope, members[scope]) for scope in own])

    def _direction(self, scope: str, members: dict[str, str]) -> _CellVariables:
        """`members` has the key of each variable in the cell's scope, by its role."""
        context, recurrent = self.context, members["recurrent_kernel"]
        keys = tuple(members[role] for role in cells.ROLES if role in members)
        layer = CELL_SCOPE.sub("", re.sub(r"/cells/[0-9]+\Z", "", scope))  # of StackedRNNCells
        described = [self.configs.get(path, {}) for path in (layer, scope)]
        config = {
            key: value
            for entry in described
            for key, value in (entry.get("config") or {}).items()
            if key in _SETTINGS
        }
        if recurrent in self._from_cudnn:
            config |= cells.CUDNN_SETTINGS
        computed = context.cells.named(recurrent, keys)
        sequences = map(sequence_read, computed.runs if computed else ())
        if sequence := next(filter(None, sequences), None):
            config.setdefault("go_backwards", sequence.reversed)
            config.setdefault("time_major", sequence.time_axis == 0)
        if "backward_layer/" in scope:
            config.setdefault("go_backwards", True)
        if computed and not computed.alters_state:
            states = (key for role, key in members.items() if _STATES.search(role))
            context.document.claimed.update(computed.keys, states)
            return _CellVariables(scope, computed.keys, config, computed)
        context.document.claimed.update(members.values())
        self._refuse_other_weights(scope, members)
        kind = described[-1].get("class_name")
        if computed:  # something changes its state between the steps
            is_custom = True
        elif kind in _CLASSES and "activation" in config:
            is_custom = not self._has_named_activations(layer, keys, config)
        else:
            # Without a config or a graph, the names are all that there is to go by.
            has_more_than_names = bool(described[-1]) or recurrent in context.cells.products
            is_custom = has_more_than_names and kind not in PLAIN_CLASSES
        return _CellVariables(scope, keys, config, is_custom=is_custom)

    def _refuse_other_weights(self, scope: str, members: dict[str, str]) -> None:
        """A subclass's own layers, such as layer normalisation, lie deeper in the cell's scope."""
        context, document = self.context, self.context.document
        if "kernel" not in members:
            raise Refused(f"{scope} is incomplete: it has a recurrent kernel and no kernel")
        others = [role for role in members if role not in cells.ROLES]
        if scope or document.objects:
            inside = context.scopes.under(f"{scope}/".lstrip("/"))
            unclaimed = (name for name in inside if document.keys[name] not in document.claimed)
            others += [name for name in unclaimed if is_float(context.named[name].dtype)]
        # A stateful layer's states are variables too.
        if others := [name for name in others if not _STATES.search(name)]:
            raise Refused(f"{scope} is no standard Keras cell: it also has {listed(others, 3)}")

    def _read_layer(self, owner: str, directions: list[_CellVariables]) -> None:
        stacks = self.context.checkpoint.stacks
        first, *others = directions
        if not others and re.search(r"ward_layer(/cell)?\Z", first.scope):
            raise Refused(f"{owner} is incomplete: it has the variables of one direction only")
        for second in others:
            second.config.setdefault("go_backwards", True)
            opposed = second.config["go_backwards"] and not first.config.get("go_backwards")
            if opposed and self._form(first) == self._form(second):
                stacks.append(self._stack(owner, directions))
                return
        stacks += [self._stack(CELL_SCOPE.sub("", each.scope), [each]) for each in directions]

    def _form(self, direction: _CellVariables) -> object:
        """Equal for two directions that can be one stack."""
        shapes = [self.tensors[key].shape for key in direction.keys]
        equations = direction.computed and direction.computed.form
        return direction.config | {"go_backwards": None}, shapes, equations, direction.is_custom

    def _has_named_activations(
        self, layer: str, keys: tuple[str, ...], settings: dict[str, Any]
    ) -> bool:
        """Whether the activations are Keras's own, and not the user's under the same names."""
        given = (settings[key] for key in ("activation", "recurrent_activation") if key in settings)
        names = [name for name in map(cells.activation_name, given) if name]
        if products := self.context.cells.products.get(keys[1], [])[-_CHECKED_PRODUCTS:]:
            return all(any(applies_built_in(op, name) for op in products) for name in names)
        if doubtful := sorted(LATE_BUILT_INS.intersection(names)):
            found_in = f"the {doubtful[0]} that {layer} was built with: true if it is Keras's own"
            about = self.context.facts.about(layer)
            return about.ask("standard_cell", (True, False), found_in, has_default=False)
        return True

    def _stack(self, name: str, directions: list[_CellVariables]) -> Stack:
        context, first = self.context, directions[0]
        about, config = context.facts.about(context.free_name(name)), dict(first.config)
        # `read_layer` asks the same about a one-way layer.
        is_asked_here = first.computed or (directions[1:] and not first.is_custom)
        if is_asked_here and "go_backwards" not in config:
            found_in = "the go_backwards argument of the layer, also inside a Bidirectional"
            config["go_backwards"] = about.ask("go_backwards", (False, True), found_in)
        keys = tuple(direction.keys for direction in directions)
        if computed := [each.computed for each in directions if each.computed]:
            return _from_graph(about, computed, config)
        tensors = [[self.tensors[key] for key in own] for own in keys]
        stack = cells.read_layer(about.name, tensors, about, self.defaults, config)
        if first.is_custom:
            about.dismiss()  # no answer would make it a standard cell
            stack = replace(stack, variant=replace(stack.variant, opaque=(_UNKNOWN,)))
        ops = tuple(op for own in keys for op in context.cells.products.get(own[1], ()))
        return replace(stack, sites=StackSites(sum(keys, ()), ops, keys))


def _from_graph(about: StackFacts, computed: list[GraphCell], config: dict[str, Any]) -> Stack:
    equations = computed[0].equations
    stack = replace(
        Stack.build(about.name, equations.cell, [[cell.weights for cell in computed]]),
        variant=equations.variant,
        go_backwards=bool(config["go_backwards"]),
        batch_first=not config["time_major"] if "time_major" in config else None,
        origins=about.origins,
    )
    runs = [
        [replace(run, backwards=stack.runs_backwards(direction)) for run in cell.runs]
        for direction, cell in enumerate(computed)
    ]
    uses = [[list(filter(None, row))] for row in zip_longest(*runs)]
    keys = tuple(key for cell in computed for key in cell.keys)
    ops = tuple(op for own in runs for run in own for op in run.ops)
    return replace(stack, sites=StackSites(keys, ops, uses=uses))
