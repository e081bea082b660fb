"""A mask as a formula over a model's tensors, so that two releases' masks can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_convert.core.record import record
from cudnn_convert.frameworks.keras.file.call_order import NumberedCall
from cudnn_convert.frameworks.keras.file.model import KerasPort

Scope = tuple[NumberedCall, ...]
"""The calls of nested models and of TimeDistributed that lead to a place, from the outside in."""


class TensorPlace(NamedTuple):
    """A tensor, in the outermost model that has it."""

    scope: Scope
    port: KerasPort


@record
class Mask:
    """Equal formulas are one object."""

    operation: str
    """A class of `keras.ops`; `Given` for a tensor itself; `Unknown` where no formula gives it."""
    operands: tuple[Any, ...]
    """Masks, places and numbers."""
    rank: int | None
    age: int


class Formulas:
    """Makes each mask once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Mask] = {}

    def make(self, operation: str, *operands: Any, rank: int | None = None) -> Mask:
        new = Mask(operation, operands, rank, len(self._made))
        return self._made.setdefault((operation, *operands), new)

    def any_feature(self, mask: Mask) -> Mask:
        """True where any element along the last axis is."""
        return self.make("Any", mask, rank=mask.rank and mask.rank - 1)

    def combine(self, operation: str, masks: Sequence[Mask]) -> Mask:
        """LogicalAnd or LogicalOr, in which neither order nor repetition counts."""
        parts = {p for m in masks for p in (m.operands if m.operation == operation else [m])}
        first, *others = sorted(parts, key=lambda mask: mask.age)
        return self.make(operation, first, *others, rank=first.rank) if others else first
