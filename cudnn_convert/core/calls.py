"""A call of a constructor, as text for a report."""

from __future__ import annotations


class Verbatim(str):
    """An argument that is code, not a string."""

    def __repr__(self) -> str:
        return str(self)


DOTS = Verbatim("...")
"""For a setting that the source does not state."""


def call_text(function: str, *arguments: object, **keywords: object) -> Verbatim:
    """Keywords that are None are left out."""
    texts = [repr(argument) for argument in arguments]
    texts += [f"{key}={value!r}" for key, value in keywords.items() if value is not None]
    return Verbatim(f"{function}({', '.join(texts)})")
