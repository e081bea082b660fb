"""Torch7 passes tensors by reference, so a layer can change what another has yet to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.graph.nodes import Unsupported, Value


class Memory:
    def __init__(self) -> None:
        self.states: set[Value] = set()
        """Outputs that a cell reads again at its next step."""
        self.repeated: set[Value] = set()
        """Values in which several elements lie at one address."""
        self._later: dict[Value, Value | None] = {}
        """What has taken a value's place; None where that is no value of ours."""
        self._wholes: dict[Value, list[Value]] = defaultdict(list)
        self._parts: dict[Value, list[Value]] = defaultdict(list)
        self._outputs: dict[LuaInstance, list[Value]] = {}

    def part(self, part: Value, whole: Value) -> Value:
        """Parts of one whole do not overlap."""
        self._wholes[part].append(whole)
        self._parts[whole].append(part)
        return part

    def view(self, view: Value, base: Value) -> Value:
        self.part(base, view)
        return self.part(view, base)

    def overwrite(self, old: Value, new: Value | None) -> None:
        pending = [(old, True)]
        while pending:
            value, entirely = pending.pop()
            if value in self.states:
                raise Unsupported("it overwrites the state of a recurrent layer")
            if value not in self._later:
                self._later[value] = None
                pending += [(whole, False) for whole in self._wholes[value]]
                pending += [(part, True) for part in self._parts[value] if entirely]
        self._later[old] = new

    def called(self, module: LuaInstance, outputs: list[Value]) -> None:
        """A module has one output, which each call fills anew."""
        for old in self._outputs.get(module, ()):
            self.overwrite(old, None)
        self._outputs[module] = outputs

    def cloned(self, modules: Iterable[LuaInstance]) -> None:
        """The next call goes to copies of these, with outputs of their own."""
        for module in modules:
            self._outputs.pop(module, None)

    def latest(self, value: Value) -> Value:
        while value in self._later:
            if (later := self._later[value]) is None:
                raise Unsupported(
                    "its input was overwritten, by a layer that works in place or is used twice"
                )
            value = later
        return value
