"""What a rewrite changes, and the copy of a file's objects in which it is changed."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import concatenate
from cudnn_convert.frameworks.torch7.file.objects import (
    TENSOR_CLASSES,
    Element,
    LuaInstance,
    LuaNode,
    Storage,
    Table,
    TensorView,
)

_TYPE_FIELDS = ("_type", "typeStr", "tensortype")


@dataclass
class Edits:
    """An overlay on the source's objects, which stay as they are."""

    retype: Callable[[Element, LuaNode], Element]
    """The new type of a tensor or storage, or of the module whose fields are this table."""
    replaced: dict[LuaInstance, LuaInstance] = field(default_factory=dict)
    """By identity, so along every path. A replacement may contain objects of the source."""
    fields: dict[Table, dict[Any, Any]] = field(default_factory=lambda: defaultdict(dict))
    """New values; None removes the field."""
    notes: list[Note] = field(default_factory=list)

    def resolve(self, value: Any) -> Any:
        for _ in range(len(self.replaced) + 1):
            if not isinstance(value, LuaInstance) or value not in self.replaced:
                return value
            value = self.replaced[value]
        raise value.damaged("it contains itself")

    def entries(self, table: Table) -> list[tuple[Any, Any]]:
        changes = dict(self.fields.get(table, {}))
        for key in _TYPE_FIELDS:
            if isinstance(table.get(key), str) and table[key] in TENSOR_CLASSES:
                changes[key] = self.retype(TENSOR_CLASSES[table[key]], table).class_name("Tensor")
        entries = {**table, **changes}.items()
        return [(key, value) for key, value in entries if value is not None or key not in changes]


class EditedCopy:
    """The edited objects. Storages are still loaded from the source, when they are written."""

    def __init__(self, root: Any, edits: Edits) -> None:
        self._edits = edits
        self.copies: dict[LuaNode, Any] = {}
        self._unfilled: list[LuaNode] = []
        self.root = self._copy(root)
        while self._unfilled:
            self._fill(self._unfilled.pop())

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, LuaNode):
            return value
        node = self._edits.resolve(value)
        if node not in self.copies:
            self.copies[node] = Table() if isinstance(node, Table) else replace(node)
            self._unfilled.append(node)
        return self.copies[node]

    def _fill(self, node: LuaNode) -> None:
        copy = self.copies[node]
        if isinstance(node, Table):
            copy.update((self._copy(k), self._copy(v)) for k, v in self._edits.entries(node))
        elif isinstance(node, TensorView):
            copy.element = self._edits.retype(node.element, node.storage or node)
            copy.storage = self._copy(node.storage)
        elif isinstance(node, Storage):
            copy.element = self._edits.retype(node.element, node)
            if copy.element.dtype != node.element.dtype:
                copy.data, copy.text = node.data.astype(copy.element.dtype), None
        else:
            copy.body = [self._copy(value) for value in node.body]

    def trim(self, abandoned: Iterable[Storage]) -> None:
        """Cuts from these storages what no tensor covers any more: the remapped weights."""
        views: dict[Storage, list[TensorView]] = {
            self.copies[storage]: [] for storage in abandoned if storage in self.copies
        }
        for copy in self.copies.values():
            if isinstance(copy, TensorView) and copy.storage in views:
                views[copy.storage].append(copy)
            elif isinstance(copy, Table):
                for value in copy.values():
                    if isinstance(value, Storage):
                        views.pop(value, None)
        for storage, users in views.items():
            _trim(storage, users)


def _trim(storage: Storage, views: list[TensorView]) -> None:
    spans = [span for view in views if (span := view.span())]
    if not spans or len(spans) < len(views):
        return
    runs: list[list[int]] = []
    for start, stop in sorted(spans):
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    starts = [start for start, _ in runs]
    new_starts = [0, *itertools.accumulate(stop - start for start, stop in runs)]
    for view in views:
        run = bisect.bisect_right(starts, view.offset - 1) - 1
        view.offset += new_starts[run] - starts[run]
    whole = storage.data.once()
    storage.data, storage.text = concatenate([whole.slice(*run) for run in runs]), None
