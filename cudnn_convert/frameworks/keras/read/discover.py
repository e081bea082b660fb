"""Finds layers where there is no config: by the names and shapes of an opaque layer's weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import (
    CELL_OF,
    CHILD_KEYS,
    CLASS_BY_SNAKE_CASE,
    CONV_LSTM,
    PLAIN_CLASS,
    roles_of,
)
from cudnn_convert.frameworks.keras.file.legacy import split_name
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, KerasWeight
from cudnn_convert.frameworks.keras.read.cells import CUDNN_LAYOUT, ROLES, stored_form
from cudnn_convert.frameworks.keras.read.layers import class_by_roles

_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_[0-9]+)?")
_CUSTOM_CELL = re.compile(
    rf"/(?!{_CELL.pattern}$)[^/]*_cell(_[0-9]+)?$|(^|/)rnn(_[0-9]+)?/[^/]*_cell(_[0-9]+)?/"
)
"""The scope of a cell of another class, or of one of Keras's cells inside such a cell."""
_DIRECTION = re.compile(r"(forward|backward)(_.*)?", re.DOTALL)
_NOT_A_LAYER = ("layers", "layer", "cell", "cells", "forward_layer", "backward_layer")


@record
class _FoundWeights:
    """Weights that belong to one layer, or to one direction of it."""

    kind: str
    weights: dict[str, KerasWeight]
    unit: str
    """The layer's path below the opaque layer."""
    key: str
    """The same for the two directions of one layer, and for nothing else."""
    direction: str = ""
    class_stated: bool = False
    half: str = ""
    """The name that shows its direction, where only a name does."""


def discover(document: KerasFile) -> None:
    """Moves what can be recognised from each opaque layer's `weights` to its `found`."""
    cells = {
        child
        for layer in document.model.walk()
        if layer.kind in ("RNN", "StackedRNNCells", "Bidirectional")
        for child in layer.layers
    }
    for owner in [layer for layer in document.model.walk() if not layer.builtin]:
        if not owner.weights or owner in cells:
            continue
        custom = bool(owner.class_name) and owner is not document.model
        legacy = document.container == "legacy"
        parts = _legacy_parts(owner, custom) if legacy else _store_parts(owner, custom)
        parts = [part for part in parts if part.kind in CELL_OF or not custom]
        taken = {weight for part in parts for weight in part.weights.values()}
        owner.weights = [weight for weight in owner.weights if weight not in taken]
        alone = legacy and not custom and not owner.weights and len({p.key for p in parts}) == 1
        _adopt(owner, parts, alone)


def _adopt(owner: KerasLayer, parts: list[_FoundWeights], alone: bool) -> None:
    by_key: dict[str, list[_FoundWeights]] = defaultdict(list)
    for part in parts:
        by_key[part.key].append(part)
    for members in by_key.values():
        unit = "" if alone else members[0].unit
        path = "/".join(filter(None, (owner.path, unit))) or "model"
        members.sort(key=lambda part: part.direction == "backward")
        layers = [
            KerasLayer(
                part.kind,
                path.rpartition("/")[2],
                origin="group" if part.class_stated else "weights",
                weights=[
                    KerasWeight(role, w.tensor, w.name, w.position)
                    for role, w in part.weights.items()
                ],
                path=path,
            )
            for part in members
        ]
        directions = [part.direction for part in members]
        # A Bidirectional has two halves. More such names are the user's, and prove nothing.
        if {"forward", "backward"} == set(directions) and len({p.half for p in members}) <= 2:
            for layer, direction in zip(layers, directions, strict=True):
                layer.config["go_backwards"] = direction == "backward"
                layer.is_half = True
        if directions == ["forward", "backward"]:
            layers = [KerasLayer("Bidirectional", layers[0].name, layers=layers, path=path)]
        owner.found += layers


def _recurrent_class(weights: list[KerasWeight]) -> str | None:
    try:
        cell, layout = stored_form("", [weight.tensor for weight in weights])
    except Refused:
        return None
    return f"CuDNN{PLAIN_CLASS[cell]}" if layout is CUDNN_LAYOUT else PLAIN_CLASS[cell]


def _legacy_parts(owner: KerasLayer, custom: bool) -> list[_FoundWeights]:
    scopes: dict[str, list[tuple[str, KerasWeight]]] = defaultdict(list)
    for weight in owner.weights:
        scope, role = split_name(weight.name)
        scopes[scope].append((role, weight))
    parents = {scope[: slash.start()] for scope in scopes for slash in re.finditer("/", scope)}
    own = re.compile(rf"{re.escape(owner.name)}(_[0-9]+)?(/|$)")
    parts = []
    for scope, members in scopes.items():
        if scope in parents:
            continue  # a layer with weights of its own and layers inside is none of Keras's
        below = scope[match.end() :] if (match := own.match(scope)) else scope
        roles = [role for role, _ in members]
        if "recurrent_kernel" not in roles:
            tensors = {role: weight.tensor for role, weight in members}
            kind = class_by_roles(tensors, scope.rpartition("/")[2] or owner.name)
            if kind and len(tensors) == len(members) and _all_floats(tensors.values()):
                parts.append(_FoundWeights(kind, dict(members), below, scope))
        elif not _has_further_parts(scope, scopes):
            parts += _legacy_cells(scope, below, members, custom)
    return parts


def _all_floats(tensors: Iterable[Tensor]) -> bool:
    """A quantized layer has integers, and scales where a plain one has its bias."""
    return all(is_float(tensor.dtype) for tensor in tensors)


def _has_further_parts(scope: str, scopes: Iterable[str]) -> bool:
    """Whether the layer around a cell holds anything but cells, as a subclass of LSTM may."""
    layer, _, last = scope.rpartition("/")
    if not layer or not _CELL.fullmatch(last):
        return False
    inside = (other for other in scopes if f"{other}/".startswith(f"{layer}/"))
    return not all(_CELL.fullmatch(other.rpartition("/")[2]) for other in inside)


def _legacy_cells(
    scope: str, below: str, members: list[tuple[str, KerasWeight]], custom: bool
) -> list[_FoundWeights]:
    """A scope's cells; none if it holds anything else, as a cell with other equations does."""
    size = 3 if members[-1][0] == "bias" else 2
    runs = [dict(members[start : start + size]) for start in range(0, len(members), size)]
    kinds = [_recurrent_class(list(run.values())) for run in runs]
    if any(tuple(run) != ROLES[:size] for run in runs) or None in kinds:
        return []
    steps = scope.split("/")
    if _CUSTOM_CELL.search(scope):
        return []
    # A subclass of LSTM has its cell directly below its name; a layer that uses an LSTM does not.
    inner = [step for step in below.split("/") if step and not _CELL.fullmatch(step)]
    if custom and not inner:
        return []
    turn = next((i for i in range(1, len(steps)) if _DIRECTION.fullmatch(steps[i])), None)
    if turn is not None:
        unit = "/".join(inner[: next((i for i, s in enumerate(inner) if s == steps[turn]), 0)])
        key, directions = "/".join(steps[:turn]), [steps[turn].partition("_")[0]] * len(runs)
    else:
        unit, key = "/".join(inner), scope
        # The first releases of Keras 2 gave both directions one scope.
        both = len(runs) == 2 and "bidirectional" in scope
        directions = ["forward", "backward"] if both else [""] * len(runs)
    return [
        _FoundWeights(str(kind), run, unit, key, direction, half=steps[turn] if turn else "")
        for kind, run, direction in zip(kinds, runs, directions, strict=True)
    ]


def _store_parts(owner: KerasLayer, custom: bool) -> list[_FoundWeights]:
    groups: dict[str, list[KerasWeight]] = defaultdict(list)
    for weight in owner.weights:
        groups[weight.name.rpartition("/")[0]].append(weight)
    places = [group.split("/")[:-1] for group in groups]
    parents = {tuple(steps[:end]) for steps in places for end in range(len(steps))}
    parts = []
    for steps, (group, weights) in zip(places, groups.items(), strict=True):
        levels = [i for i, step in enumerate(steps) if _names_a_layer(steps, i)]
        if not levels or not group.endswith("/vars") or tuple(steps) in parents:
            continue
        labels = [owner.labels.get("/".join([*steps[: i + 1], "vars"]), steps[i]) for i in levels]
        listed = steps[levels[-1] - 1 : levels[-1]] == ["layers"]
        stated = _class_of(steps[levels[-1]]) if listed else None
        label = owner.labels.get(group)
        kind = _recurrent_class(weights)
        rest = steps[levels[-1] + 1 :]
        roles: list[str] = list(ROLES)
        if "cell" in rest or (kind and kind.startswith("CuDNN")):
            own_class = stated in (*CELL_OF, *CHILD_KEYS) or not listed
            own_cell = "cell" not in rest or _CELL.fullmatch(label or "lstm_cell")
            # Keras's recurrent layers and wrappers keep every weight in their cells.
            around = ("/".join([*steps[:end], "vars"]) for end in range(levels[-1] + 1, len(steps)))
            bare = rest.count("cell") < 2 and not any(place in groups for place in around)
            kind = kind if bare and own_class and (own_cell or stated in CELL_OF) else None
        else:
            kind = stated if listed and not rest else _class_of(label or "")
            roles = _roles_by_count(kind, len(weights))
            if kind != "Normalization" and not _all_floats(weight.tensor for weight in weights):
                continue
        if kind and roles:
            direction = next((s.partition("_")[0] for s in rest if s.endswith("ward_layer")), "")
            key = "/".join(steps[: levels[-1] + 1])
            named = dict(zip(roles, weights, strict=False))
            parts.append(
                _FoundWeights(kind, named, "/".join(labels), key, direction, kind == stated)
            )
    halves = {(part.key, part.direction) for part in parts}
    return [
        part
        for part in parts
        if _class_of(part.key.rpartition("/")[2]) != "Bidirectional"
        or {(part.key, "forward"), (part.key, "backward")} <= halves
    ]


def _names_a_layer(steps: list[str], index: int) -> bool:
    before = steps[index - 1] if index else ""
    return before == "layers" or (steps[index] not in _NOT_A_LAYER and before != "cells")


def _class_of(name: str) -> str | None:
    return CLASS_BY_SNAKE_CASE.get(re.sub(r"_[0-9]+$", "", name))


def _roles_by_count(kind: str | None, count: int) -> list[str]:
    """Empty unless the number of weights determines what each one is."""
    if kind is None or kind in (*CELL_OF, *CONV_LSTM):
        return []
    choices = (roles_of(kind, {"use_bias": use_bias}) for use_bias in (True, False))
    return next((roles for roles in choices if len(roles) == count), [])
