"""Compares a written file, object by object, with its source as seen through the edits."""

from __future__ import annotations

from typing import Any

from cudnn_convert.core.arrays import identical
from cudnn_convert.errors import CheckFailed
from cudnn_convert.frameworks.torch7.file.objects import (
    NODES,
    Function,
    Instance,
    Node,
    Storage,
    Table,
    View,
)
from cudnn_convert.frameworks.torch7.read.paths import Survey
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits


class Comparison:
    def __init__(self, source: Survey, output: Survey, edits: Edits) -> None:
        self.source, self.output, self.edits = source, output, edits
        self.partners: dict[Node, Node] = {}
        self.taken: set[Node] = set()
        self.pending: list[tuple[Node, Node]] = []
        self.spans: set[object] = set()
        self.where: Node | None = None
        """The latest node of the output that has a path; a module's table of fields has none."""

    def run(self, source_root: Any, output_root: Any) -> None:
        if not self._pair(source_root, output_root):
            raise CheckFailed("the output's root differs from the source's")
        while self.pending:
            due, found = self.pending.pop()
            self.where = found if found in self.output.places else self.where
            if not self._same(due, found):
                where = (self.where is not None and self.output.name(self.where)) or "its root"
                raise CheckFailed(f"the output differs from the source at {where}")

    def _pair(self, due: Any, found: Any) -> bool:
        """Compares scalars at once. What was one object must be one, and what were two, two."""
        due = self.edits.resolve(due)
        if not isinstance(due, NODES):
            same_kind = isinstance(due, bool) == isinstance(found, bool)
            return same_kind and bool(due == found or (due != due and found != found))
        if due not in self.partners and type(due) is type(found) and found not in self.taken:
            self.partners[due] = found
            self.taken.add(found)
            self.pending.append((due, found))
        return due in self.partners and self.partners[due] is found

    def _pair_all(self, due: list[Any], found: list[Any]) -> bool:
        return len(due) == len(found) and all(map(self._pair, due, found))

    def _same(self, due: Node, found: Any) -> bool:
        if isinstance(due, Table):
            entries = self.edits.entries(due)
            keys, values = [key for key, _ in entries], [value for _, value in entries]
            return self._pair_all([*keys, *values], [*found, *found.values()])
        if isinstance(due, Instance):
            same_class = (due.name, due.version) == (found.name, found.version)
            return same_class and self._pair_all(due.body, found.body)
        if isinstance(due, Function):
            return due.code == found.code and self._pair_all(due.body, found.body)
        if isinstance(due, View):
            return self._same_view(due, found)
        return self._same_values(due, found, (0, due.data.size), (0, found.data.size))

    def _same_view(self, due: View, found: View) -> bool:
        element = self.edits.retype(due.element, due.storage or due)
        if (element, due.size, due.stride) != (found.element, found.size, found.stride):
            return False
        if not due.storage or not found.storage or due.storage.data.size == found.storage.data.size:
            return due.offset == found.offset and self._pair(due.storage, found.storage)
        old, new = due.span(), found.span()  # the storage was trimmed
        if not old or not new:
            return False
        key = due.storage, found.storage, old, new
        known = key in self.spans
        self.spans.add(key)
        return known or self._same_values(due.storage, found.storage, old, new)

    def _same_values(
        self, due: Storage, found: Storage, old: tuple[int, int], new: tuple[int, int]
    ) -> bool:
        if self.edits.retype(due.element, due) != found.element:
            return False
        if due not in self.source.places:
            return True  # remapped weights, which are compared as parameters
        expected = due.data.slice(*old).astype(found.element.dtype)
        return identical(expected.load(), found.data.slice(*new).load())
