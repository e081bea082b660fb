"""What a job assumed, inferred, merged, dropped or left alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

NoteKind: TypeAlias = Literal[
    "assumed",  # a fact that nothing states, and --assume-defaults took the default for
    "inferred",  # a fact that was worked out from evidence
    "left_out",  # weights that the output lacks, although nobody asked for that
    "unadapted",  # a tensor carried as it is into another framework
    "unused",  # an option that had no effect, and may be a mistake
    "placeholder",  # a layer that the user has to write
    "caution",  # worth a warning, but harmless to the numbers, or a reported rounding
    "merged",  # biases summed, copies united, constants folded in
    "carried",  # passed through unopened
    "dropped",  # optimizer state, scratch and stale copies
    "changed",  # a name, a dtype or a layer's form differs from the source's
    "surroundings",  # what is around a stack and not in the output
    "hint",  # what to do next
]

MOST_NUMBERS = 128
"""Of a dropped value that a note spells out: enough for the means of a mel spectrum."""
_STRICT_KINDS = frozenset({"assumed", "inferred", "left_out", "unadapted", "unused", "placeholder"})


@dataclass(frozen=True)
class Note:
    kind: NoteKind
    where: str
    """The stack, layer or tensor; empty for the whole file."""
    message: str
    certain: bool = False
    """An inference that a graph or a recording proves. It is no warning."""

    @property
    def fails_strict(self) -> bool:
        return self.kind in _STRICT_KINDS and not self.certain

    @property
    def is_warning(self) -> bool:
        return self.fails_strict or self.kind == "caution"

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
