"""Names that must differ from each other: a taken NAME becomes NAME_1, then NAME_2, and so on."""

from __future__ import annotations

from collections.abc import Container, Iterable


def unique_name(name: str, taken: Container[str]) -> str:
    """For a few names. `UniqueNames` stays fast for many."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


class UniqueNames:
    """Hands out each name once, in constant time however often one is asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name
