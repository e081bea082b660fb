"""Dataclasses that are quick to define, for the modules that every command loads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """A dataclass that is equal only to itself, and that mypy keeps from being changed.

    Python compiles each generated method at import, so a frozen dataclass takes four times as long.
    """
    return dataclass(cls, eq=False, repr=False)
