"""The shapes that a packed buffer of a given length can have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from cudnn_convert.rnn.packed import input_size_for, packed_size
from cudnn_convert.rnn.stack import GATES, Shape

FIELDS = tuple(field.name for field in fields(Shape))
MAX_LAYERS = 8
"""Deeper stacks and projections would fit nearly any length, so they are only solved for last."""


def shapes_that_fit(length: int, known: Mapping[str, Any]) -> list[Shape]:
    """Every shape that agrees with the known fields of `Shape` and packs to `length`."""
    return list(_search(length, known)) or list(_solve_for_last(length, known))


def search_bounds(known: Mapping[str, Any]) -> str:
    """What `shapes_that_fit` tries for the open fields, for a message."""
    ranges = {
        "cell": "every cell",
        "input_size": "any input size",
        "hidden_size": "any hidden size",
        "num_layers": f"1 to {MAX_LAYERS} layers",
        "bidirectional": "one or two directions",
        "proj_size": "no projection",
    }
    last = _last_open(known)
    if last == "num_layers":
        ranges[last] = "any number of layers"
    elif last == "proj_size":
        ranges[last] = "every projection size"
    return ", ".join(text for key, text in ranges.items() if key not in known)


def nearest_fits(length: int, known: Mapping[str, Any], movable: list[str]) -> list[Shape]:
    """The shapes that fit if one of the `movable` facts is wrong or, failing that, two."""
    for count in (1, 2):
        found: dict[Shape, None] = {}
        for wrong in itertools.combinations(movable, count):
            rest = {key: value for key, value in known.items() if key not in wrong}
            found |= dict.fromkeys(shapes_that_fit(length, rest))
        if found:
            return list(found)
    return []


def complete(known: Mapping[str, Any]) -> Shape | None:
    """The shape that the facts describe, if nothing but a projection is left open."""
    return Shape(**known) if set(FIELDS) - {"proj_size"} <= known.keys() else None


def _search(length: int, known: Mapping[str, Any]) -> Iterator[Shape]:
    projection = known.get("proj_size", 0)
    # Every piece of the buffer has the hidden size as a factor.
    widths = [known["hidden_size"]] if "hidden_size" in known else _divisors(length)
    for cell, layers, both in itertools.product(
        [known["cell"]] if "cell" in known else GATES,
        [known["num_layers"]] if "num_layers" in known else range(1, MAX_LAYERS + 1),
        [known["bidirectional"]] if "bidirectional" in known else (False, True),
    ):
        if projection and cell != "lstm":
            continue
        for hidden in widths:
            shape = Shape(cell, 1, hidden, layers, both, projection)
            if packed_size(shape) > length:
                break
            inputs = input_size_for(length, shape)
            narrows = projection < hidden or "hidden_size" in known
            if inputs and narrows and inputs == known.get("input_size", inputs):
                yield replace(shape, input_size=inputs)


def _last_open(known: Mapping[str, Any]) -> str | None:
    """The depth or the projection, if all else is known."""
    open_ = [key for key in FIELDS if key not in known]
    if open_ in (["num_layers"], ["num_layers", "proj_size"]):
        return "num_layers"
    return "proj_size" if open_ == ["proj_size"] and known["cell"] == "lstm" else None


def _solve_for_last(length: int, known: Mapping[str, Any]) -> Iterator[Shape]:
    key = _last_open(known)
    if key is None:
        return
    # From 1 upwards, the length is linear in either.
    one, two = (packed_size(Shape(**{**known, key: value})) for value in (1, 2))
    steps, remainder = divmod(length - one, max(two - one, 1))
    shape = Shape(**{**known, key: 1 + steps})
    possible = not shape.proj_size or (shape.cell == "lstm" and shape.proj_size < shape.hidden_size)
    if steps >= 0 and not remainder and possible:
        yield shape


def _divisors(number: int) -> list[int]:
    trials = np.arange(1, math.isqrt(number) + 1)
    small = trials[number % trials == 0].tolist()
    return sorted({*small, *(number // divisor for divisor in small)})
