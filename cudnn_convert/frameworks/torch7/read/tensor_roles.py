"""Sorts the tensors outside the stacks: weights, scratch, optimizer state and flat copies."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, field

from cudnn_convert.core.names import unique_name
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, LuaNode, Table, TensorView
from cudnn_convert.frameworks.torch7.read.classes import GRAPH_CLASSES, is_module
from cudnn_convert.frameworks.torch7.read.field_roles import (
    TRAINED_FIELDS,
    added_fields,
    is_scratch,
)
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap, ObjectPlace, entries_in_order

_OPTIMIZER_KEY = re.compile(r"(?i)optim(izer)?(_?(state|config)s?)?|(sgd|adam|rmsprop)_?state")
_OPTIMIZER_FIELDS = ("evalCounter", "denom", "dfdx", "paramVariance")


@dataclass(frozen=True)
class TensorField:
    """A field that holds a tensor."""

    name: str
    table: Table
    key: object
    view: TensorView


@dataclass
class SortedTensors:
    kept: dict[str, TensorView] = field(default_factory=dict)
    optimizer: list[TensorField] = field(default_factory=list)
    flat: list[TensorField] = field(default_factory=list)
    """Vectors beside the model that follow the order of `getParameters()`."""


def sort_tensors(object_map: ObjectMap, in_stacks: Container[LuaNode]) -> SortedTensors:
    found, roles = SortedTensors(), dict[LuaNode, str]()
    flat_sizes = _flat_sizes(object_map)
    has_model = any(map(is_module, object_map.instances))
    for node, place in object_map.places.items():
        role = roles[node] = _role(place, roles[place.parent.node] if place.parent else "data")
        table = node.fields if isinstance(node, LuaInstance) else node
        if isinstance(node, TensorView) and node.count and not place.parent:
            found.kept["tensor"] = node
        if place.hidden or role == "scratch" or not isinstance(table, Table):
            continue
        for key, view in entries_in_order(table):
            if not isinstance(view, TensorView) or not view.count:
                continue
            if node in in_stacks and key not in added_fields(node):
                continue
            if role == "module" and is_scratch(node, key):
                continue
            entry = TensorField(place.below(key), table, key, view)
            if role != "module" and len(view.size) == 1 and view.count in flat_sizes:
                found.flat.append(entry)
            elif role == "optimizer" and has_model:
                found.optimizer.append(entry)
            else:
                found.kept[unique_name(entry.name, found.kept)] = view
    return found


def _role(place: ObjectPlace, outer: str) -> str:
    """Whether a node is module, scratch, optimizer or data. `outer` is the role of its holder."""
    node = place.node
    if isinstance(node, LuaInstance) and node.name.startswith(GRAPH_CLASSES):
        return "scratch"
    if is_module(node):
        return "module"
    if outer == "module":
        return "scratch" if place.parent and is_scratch(place.parent.node, place.key) else outer
    named_so = isinstance(place.key, str) and _OPTIMIZER_KEY.fullmatch(place.key)
    looks_so = isinstance(node, Table) and any(key in node for key in _OPTIMIZER_FIELDS)
    return "optimizer" if outer == "data" and (named_so or looks_so) else outer


def _flat_sizes(object_map: ObjectMap) -> set[int]:
    """The lengths that a vector of all parameters can have, for each model and for all."""
    sizes: set[int] = set()
    models: dict[LuaNode, LuaNode | None] = {}
    windows: dict[LuaNode | None, dict[object, int]] = {}
    for node, place in object_map.places.items():
        model = models[place.parent.node] if place.parent else None
        model = models[node] = node if model is None and is_module(node) else model
        if isinstance(node, LuaInstance) and not place.hidden:
            for view in filter(None, map(node.view, TRAINED_FIELDS)):
                for scope in (model, None):
                    windows.setdefault(scope, {})[view.window] = view.count
                if view.storage and view.storage.data.size > view.count:
                    sizes.add(view.storage.data.size)
    return sizes | {sum(counts.values()) for counts in windows.values()}
