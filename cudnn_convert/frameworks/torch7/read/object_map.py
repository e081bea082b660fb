"""Visits every object of a file once, and gives each the path that a user would take to it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cudnn_convert.containers.limits import MAX_DEPTH, check_limit
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, LuaNode, Table, references
from cudnn_convert.frameworks.torch7.read.classes import GRAPH_CLASSES

_FIRST_KEYS = {"modules": 0, "forwardnodes": 1, "model": 1, "net": 2}
_ALIASES = {"module", "recurrentModule", "forwardModule", "backwardModule", "fwdSeq", "bwdSeq"}
"""Fields in which a container repeats what it holds under `modules`."""
_REPLICATING = ("nn.DataParallelTable", "nn.MapTable")


@dataclass(eq=False, slots=True)
class ObjectPlace:
    """Where a node was met first."""

    node: LuaNode
    parent: ObjectPlace | None
    key: object
    hidden: bool
    """In a per-step or per-GPU copy of a module, or inside a function."""
    depth: int = 0

    @property
    def path(self) -> str:
        check_limit(self.depth, 5 * MAX_DEPTH, "the nesting of a module or tensor")
        keys = [key_text(place.key) for place in (self, *self.ancestors()) if place.parent]
        return ".".join(reversed(keys))

    @property
    def holder(self) -> LuaNode | None:
        """The node that refers to this one."""
        return self.parent.node if self.parent else None

    def ancestors(self) -> Iterator[ObjectPlace]:
        place = self.parent
        while place:
            yield place
            place = place.parent

    def below(self, key: object) -> str:
        return f"{self.path}.{key_text(key)}" if self.parent else key_text(key)


def key_text(key: object) -> str:
    if isinstance(key, str):
        return key[:200].encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    if isinstance(key, int | float):
        return f"{key:.17g}"
    return str(key[0]).lower() if isinstance(key, tuple) else "?"


def entries_in_order(table: Table) -> list[tuple[Any, Any]]:
    """The entries that hold nodes. A file's own order differs from one save to the next."""

    def rank(entry: tuple[Any, Any]) -> tuple[int, Any]:
        key = entry[0]
        if isinstance(key, str):
            return _FIRST_KEYS.get(key, 4), key
        return (3, key) if isinstance(key, int | float) else (5, 0)

    return sorted((entry for entry in table.items() if isinstance(entry[1], LuaNode)), key=rank)


class ObjectMap:
    def __init__(self, root: Any) -> None:
        self.places: dict[LuaNode, ObjectPlace] = {}
        """Containers before what they contain, and layers in the order of the data flow."""
        self.uses: Counter[LuaInstance] = Counter()
        """In how many places each module is used."""
        # Graph nodes and copies wait, so that a module is named by its place under `modules`.
        self._graph: deque[ObjectPlace] = deque()
        self._copies: deque[ObjectPlace] = deque()
        if isinstance(root, LuaNode):
            self._graph.append(ObjectPlace(root, None, None, False))
        while self._graph or self._copies:
            self._descend((self._graph or self._copies).popleft())
        self.instances = [node for node in self.places if isinstance(node, LuaInstance)]

    def name(self, node: LuaNode) -> str:
        return self.places[node].path

    def label(self, module: LuaInstance) -> str:
        """The path and the class, for messages."""
        path = self.name(module) if module in self.places else ""
        return f"{path} ({key_text(module.name)})" if path else key_text(module.name)

    def owner(self, node: LuaNode) -> LuaInstance | None:
        """The module that holds a node in a field, or in a list in a field."""
        place = self.places[node].parent
        if place and isinstance(place.node, Table):
            place = place.parent
        return place.node if place and isinstance(place.node, LuaInstance) else None

    def _descend(self, start: ObjectPlace) -> None:
        pending = [start]
        while pending:
            place = pending.pop()
            if place.node in self.places:
                continue
            self.places[place.node] = place
            near = []
            for key, value, hidden in self._neighbours(place):
                found = ObjectPlace(value, place, key, hidden or place.hidden, place.depth + 1)
                is_alias = key in _ALIASES or place.key == "sharedClones"
                if isinstance(value, LuaInstance) and not is_alias:
                    self.uses[value] += 1
                if hidden:
                    self._copies.append(found)
                elif isinstance(value, LuaInstance) and value.name.startswith(GRAPH_CLASSES):
                    (self._copies if place.hidden else self._graph).append(found)
                else:
                    near.append(found)
            pending += reversed(near)

    def _neighbours(self, place: ObjectPlace) -> Iterator[tuple[object, LuaNode, bool]]:
        """The key of each node that this one refers to, the node, and whether it is hidden."""
        node = place.node
        table = node.fields if isinstance(node, LuaInstance) else node
        if isinstance(table, Table):
            is_replicating = (
                isinstance(place.holder, LuaInstance) and place.holder.name in _REPLICATING
            )
            replicas = is_replicating and place.key == "modules"
            for key, value in entries_in_order(table):
                yield key, value, key == "sharedClones" or (replicas and key != 1)
            yield from ((None, key, True) for key in table if isinstance(key, LuaNode))
        if not isinstance(node, Table):
            rest = (value for value in references(node) if value is not table)
            yield from ((None, value, True) for value in rest if isinstance(value, LuaNode))
