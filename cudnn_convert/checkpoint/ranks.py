"""Finds how many axes a model's inputs have, for any format whose files do not say."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.graph.nodes import ShapeError

Ranks: TypeAlias = tuple[int, ...]

_MOST_INPUTS_TRIED_FULLY = 2


def search_ranks(
    count: int, build: Callable[[Ranks], Builder], choices: Sequence[int] = range(1, 6)
) -> dict[Ranks, Builder]:
    """Builds the model with different ranks for `count` inputs. Gives every attempt, best first.

    The best has no failure, or else converted the most layers. With more than two inputs, the
    search changes one input of the best attempt at a time. The caller decides what to do if
    several attempts work.
    """

    def neighbours(ranks: Ranks) -> list[Ranks]:
        return [(*ranks[:i], rank, *ranks[i + 1 :]) for i in range(count) for rank in choices]

    def score(ranks: Ranks) -> tuple[bool, int, bool]:
        builder = attempts[ranks]
        return not builder.failures, builder.converted_layers, shapes_fit(builder)

    attempts: dict[Ranks, Builder] = {}
    # Vectors and sequences are the usual inputs, so they come first and win a tie.
    usual = [(rank,) * count for rank in (2, 3) if rank in choices]
    pending = [*usual, *((rank,) * count for rank in choices)]
    if count <= _MOST_INPUTS_TRIED_FULLY:
        pending += itertools.product(choices, repeat=count)
    else:
        pending += [near for ranks in usual for near in neighbours(ranks)]
    while pending:
        attempts |= {ranks: build(ranks) for ranks in dict.fromkeys(pending)}
        pending = [ranks for ranks in neighbours(max(attempts, key=score)) if ranks not in attempts]
    return {ranks: attempts[ranks] for ranks in sorted(attempts, key=score, reverse=True)}


def shapes_fit(builder: Builder) -> bool:
    """Whether it has no failure that inputs of another shape might fix."""
    return not any(isinstance(cause, ShapeError) for cause in builder.failures.values())
