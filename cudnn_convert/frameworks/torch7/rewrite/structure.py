"""Compares a written file, object by object, with its source as seen through the edits."""

from __future__ import annotations

from typing import Any

from cudnn_convert.core.arrays import identical
from cudnn_convert.errors import CheckFailed
from cudnn_convert.frameworks.torch7.file.objects import (
    LuaFunction,
    LuaInstance,
    LuaNode,
    Storage,
    Table,
    TensorView,
)
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits


class StructureCheck:
    def __init__(self, source: ObjectMap, output: ObjectMap, edits: Edits) -> None:
        self.source, self.output, self.edits = source, output, edits
        self.partners: dict[LuaNode, LuaNode] = {}
        self.taken: set[LuaNode] = set()
        self.pending: list[tuple[LuaNode, LuaNode]] = []
        self.spans: set[object] = set()
        self.where: LuaNode | None = None
        """The latest node of the output that has a path; a module's table of fields has none."""

    def run(self, source_root: Any, output_root: Any) -> None:
        if not self._pair(source_root, output_root):
            raise CheckFailed("the output's root differs from the source's")
        while self.pending:
            expected, found = self.pending.pop()
            self.where = found if found in self.output.places else self.where
            if not self._same(expected, found):
                where = (self.where is not None and self.output.name(self.where)) or "its root"
                raise CheckFailed(f"the output differs from the source at {where}")

    def _pair(self, expected: Any, found: Any) -> bool:
        """Compares scalars at once. What was one object must be one, and what were two, two."""
        expected = self.edits.resolve(expected)
        if not isinstance(expected, LuaNode):
            same_kind = isinstance(expected, bool) == isinstance(found, bool)
            both_nan = expected != expected and found != found
            return same_kind and bool(expected == found or both_nan)
        are_new = expected not in self.partners and found not in self.taken
        if are_new and type(expected) is type(found):
            self.partners[expected] = found
            self.taken.add(found)
            self.pending.append((expected, found))
        return expected in self.partners and self.partners[expected] is found

    def _pair_all(self, expected: list[Any], found: list[Any]) -> bool:
        return len(expected) == len(found) and all(map(self._pair, expected, found))

    def _same(self, expected: LuaNode, found: Any) -> bool:
        if isinstance(expected, Table):
            entries = self.edits.entries(expected)
            keys, values = [key for key, _ in entries], [value for _, value in entries]
            return self._pair_all([*keys, *values], [*found, *found.values()])
        if isinstance(expected, LuaInstance):
            same_class = (expected.name, expected.version) == (found.name, found.version)
            return same_class and self._pair_all(expected.body, found.body)
        if isinstance(expected, LuaFunction):
            return expected.code == found.code and self._pair_all(expected.body, found.body)
        if isinstance(expected, TensorView):
            return self._same_view(expected, found)
        return self._same_values(expected, found, (0, expected.data.size), (0, found.data.size))

    def _same_view(self, expected: TensorView, found: TensorView) -> bool:
        element = self.edits.retype(expected.element, expected.storage or expected)
        if (element, expected.size, expected.stride) != (found.element, found.size, found.stride):
            return False
        before, after = expected.storage, found.storage
        if not before or not after or before.data.size == after.data.size:
            return expected.offset == found.offset and self._pair(before, after)
        old, new = expected.span(), found.span()  # the storage was trimmed
        if not old or not new:
            return False
        key = before, after, old, new
        known = key in self.spans
        self.spans.add(key)
        return known or self._same_values(before, after, old, new)

    def _same_values(
        self, expected: Storage, found: Storage, old: tuple[int, int], new: tuple[int, int]
    ) -> bool:
        if self.edits.retype(expected.element, expected) != found.element:
            return False
        if expected not in self.source.places:
            return True  # remapped weights, which are compared as parameters
        values = expected.data.slice(*old).astype(found.element.dtype)
        return identical(values.load(), found.data.slice(*new).load())
