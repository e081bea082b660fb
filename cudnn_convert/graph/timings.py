"""How a value depends on time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from cudnn_convert.graph.nodes import Dims


class LooksAcrossTime(Exception):
    """What a layer does that a chunk alone is not enough for, as a phrase."""


class Product(NamedTuple):
    """A product of sizes."""

    fixed: int = 1
    free: int = 0
    """How many free axes are among them."""

    def times(self, dims: Dims) -> Product:
        known = [size for size in dims if isinstance(size, int)]
        return Product(self.fixed * math.prod(known), self.free + len(dims) - len(known))

    def over(self, other: Product) -> Product | None:
        if not other.fixed or self.fixed % other.fixed or other.free > self.free:
            return None
        return Product(self.fixed // other.fixed, self.free - other.free)


@dataclass(frozen=True)
class Steps:
    """A value with a part for each step, which depends on no later step."""

    axis: int
    length: int | str | None
    """The model's time axis."""
    inner: Product = Product()  # noqa: RUF009
    """The positions that one step takes, where a reshape has merged time with later axes."""
    holds: Literal["data", "packed", "positions"] = "data"
    """Packed steps and their positions count from the start of the chunk."""


@dataclass(frozen=True)
class Latest:
    """A value that comes from the last step, so the last chunk gives what one call would."""


@dataclass(frozen=True)
class StepCount:
    """Integers that come from the length of the chunk. They may only shape other values."""

    places: frozenset[int] = frozenset({0})
    """Which elements do."""
    is_exact: bool = True
    """Whether they are that length itself."""


Timing: TypeAlias = Steps | Latest | StepCount
"""A value without one is the same for every chunk."""
