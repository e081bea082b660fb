"""Named tensors that belong together because their paths start alike."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import listed
from cudnn_convert.rnn.stack import Stack, Variant


class Scopes:
    """The names in a file, by the paths that they lie under. The empty path is the whole file."""

    def __init__(self, names: Iterable[str], separator: str) -> None:
        self._names, self._separator = sorted(names), separator

    def join(self, *parts: object) -> str:
        return self._separator.join(filter(None, map(str, parts)))

    def under(self, path: str) -> list[str]:
        if not path:
            return self._names
        start = path + self._separator
        first, last = (bisect_left(self._names, key) for key in (start, start + "\U0010ffff"))
        return self._names[first:last]


def stack_name(path: str, paths: Iterable[str]) -> str:
    """A stack that is the whole file has no path, but needs a name."""
    return path or unique_name("rnn", set(paths))


def unless_custom(stack: Stack, facts: StackFacts, signs: Sequence[str]) -> Stack:
    """People write cells with a framework's names and their own equations.

    `signs` are what suggests that here, such as further tensors in the cell's scope.
    """
    if signs:
        found_in = f"the class with {listed(signs, 3)}: true only if it has the usual equations"
        if not facts.ask("standard_cell", (True,), found_in, has_default=False):
            stack = replace(stack, variant=Variant(opaque=("equations of its own",)))
    return replace(stack, origins=facts.origins)
