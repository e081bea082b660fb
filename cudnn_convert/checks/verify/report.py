"""The result of `verify`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from cudnn_convert.checkpoint.report import Report, StackReport

Direction = Literal["forward", "backward"]


@dataclass(frozen=True)
class Location:
    """One direction of one layer, counted from 0."""

    layer: int
    direction: Direction

    def __str__(self) -> str:
        return f"layer {self.layer}, {self.direction}"


@dataclass
class Diagnosis:
    """A mistake whose correction made the outputs agree."""

    kind: str
    message: str
    """The mistake, and then its fix."""
    layer: int
    direction: Direction
    """With `layer`, where it starts."""
    places: list[Location]
    """Everywhere that it was corrected."""


@dataclass
class Comparison:
    """One run of the same input through both sides."""

    stacks: list[str]
    """Of A; empty for a whole model."""
    partners: list[str]
    """The stacks of B, or the recorded output's name."""
    difference: float | None
    """The largest, relative to the largest expected value where that is above 1.
    None if the shapes differ or a value is not finite."""
    tolerance: float
    ok: bool
    starts: Location | None = None
    """The first cell that differs, where that can be told."""
    diagnoses: list[Diagnosis] = field(default_factory=list)
    remark: str | None = None
    """What else is known about a mismatch whose cause is not."""

    @staticmethod
    def of(stacks: list[str], partners: list[str], error: float, tolerance: float) -> Comparison:
        difference = error if error < float("inf") else None
        return Comparison(stacks, partners, difference, tolerance, error <= tolerance)

    @property
    def label(self) -> str:
        return " + ".join(self.stacks) or "the model"

    def findings(self) -> list[str]:
        """Why the sides differ, a line for each mistake."""
        if self.diagnoses:
            return [f"{_where(found.places)}: {found.message}" for found in self.diagnoses]
        if not self.stacks:
            return list(filter(None, [self.remark]))
        start = f"; it starts in {self.starts}" if self.starts else ""
        return [f"the cause is unknown{start}", *filter(None, [self.remark])]


@dataclass(frozen=True)
class WeightComparison:
    """A weight outside the stacks, or a stack in the wrong place, and its partner in B."""

    name: str
    partner: str
    ok: bool
    remark: str | None = None
    """How they differ."""


@dataclass(frozen=True)
class Identified:
    """An undescribed buffer, and the shape under which it agreed with the other side."""

    name: str
    description: str
    flags: str


@dataclass
class VerifyReport(Report):
    """`source` and `stacks` are A's; `target` is B."""

    stacks_b: list[StackReport] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    """Stacks, or their layers, that have no partner."""
    identified: list[Identified] = field(default_factory=list)
    weights: list[WeightComparison] = field(default_factory=list)
    unpaired_weights: list[str] = field(default_factory=list)
    """Weights outside the stacks that only one side holds. They are no mismatch."""

    @property
    def agrees(self) -> bool:
        same_weights = all(weight.ok for weight in self.weights)
        return same_weights and not self.unpaired and all(c.ok for c in self.comparisons)


def _where(places: list[Location]) -> str:
    first, *others = places
    if not others:
        return str(first)
    if len(others) == 1 and others[0].layer == first.layer:
        return f"{first} and {others[0].direction}"
    return f"from {first} ({len(places)} cells in all)"
