"""The shapes that a packed buffer of a given length can have.

`known` holds fields of `BufferShape`. Its `cell` may be "rnn": tanh or ReLU.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from cudnn_convert.rnn.packed import input_size_for, packed_size
from cudnn_convert.rnn.stack import BIAS_MODES, GATES, PLAIN_CELL, BufferShape, Cell, Shape

SIZES = ("cell", "input_size", "hidden_size", "num_layers", "bidirectional")
"""What describes a stack, as in torch.nn's constructor."""
DEFAULTS: dict[str, Any] = {"proj_size": 0, "biases": "both", "skip_input": False}
"""cuDNN's own, for the remaining fields."""
FIELDS = (*SIZES, *DEFAULTS)
MAX_LAYERS = 8
"""Deeper stacks would fit nearly any length, so they are searched only if all else is known."""


def shapes_that_fit(length: int, known: Mapping[str, Any]) -> list[BufferShape]:
    """Every shape that agrees with `known` and packs to `length`.

    If the sizes are all known and have this very length with cuDNN's defaults, that is the answer.
    """
    if set(SIZES) <= known.keys() and (described := list(_search(length, DEFAULTS | dict(known)))):
        return described
    return list(_search(length, known))


def search_bounds(known: Mapping[str, Any]) -> str:
    """What `shapes_that_fit` tries for the open fields, for a message."""
    ranges = {
        "cell": "every cell",
        "input_size": "any input size",
        "hidden_size": "any hidden size",
        "num_layers": "any depth" if _only_depth_is_open(known) else f"1 to {MAX_LAYERS} layers",
        "bidirectional": "one or two directions",
        "proj_size": "any projection" if _searches_projections(known) else "no projection",
        "biases": "every bias mode",
        "skip_input": "with and without skip input",
    }
    return ", ".join(text for key, text in ranges.items() if key not in known)


def nearest_fits(length: int, known: Mapping[str, Any], movable: list[str]) -> list[BufferShape]:
    """The shapes that fit if one of the `movable` facts is wrong or, failing that, two."""
    for count in (1, 2):
        found: dict[BufferShape, None] = {}
        for wrong in itertools.combinations(movable, count):
            rest = {key: value for key, value in known.items() if key not in wrong}
            found |= dict.fromkeys(shapes_that_fit(length, rest))
        if found:
            return list(found)
    return []


def complete(known: Mapping[str, Any]) -> Shape | None:
    """The stack's shape, if the facts give its cell and sizes."""
    if not set(SIZES) <= known.keys() or known["cell"] not in GATES:
        return None
    return Shape(
        **{field.name: known[field.name] for field in fields(Shape) if field.name in known}
    )


def _search(length: int, known: Mapping[str, Any]) -> Iterator[BufferShape]:
    # Every piece of the buffer has the hidden size as a factor.
    widths = [known["hidden_size"]] if "hidden_size" in known else _divisors(length)
    for form in _forms(known):
        for hidden in widths:
            unit = replace(form, hidden_size=hidden, input_size=hidden if form.skip_input else 1)
            if packed_size(replace(unit, proj_size=_narrowest_projection(unit, known))) > length:
                break
            for shape in _with_projections(length, unit, known):
                yield from _with_depth_and_inputs(length, shape, known)


def _forms(known: Mapping[str, Any]) -> Iterator[BufferShape]:
    """Every combination of the fields that have only a few values."""

    def values(key: str, every: Iterable[Any]) -> Iterable[Any]:
        return [known[key]] if key in known else every

    cells: Iterable[Cell] = values("cell", GATES)
    if known.get("cell") == PLAIN_CELL:
        cells = ("rnn_tanh", "rnn_relu")
    depths = [1] if _only_depth_is_open(known) else values("num_layers", range(1, MAX_LAYERS + 1))
    for cell, layers, both, biases, skip in itertools.product(
        cells,
        depths,
        values("bidirectional", (False, True)),
        values("biases", BIAS_MODES),
        values("skip_input", (False, True)),
    ):
        # Outside a GRU, it makes no difference which side a lone bias is on.
        same_as_input_bias = biases == "recurrent" and cell != "gru" and "biases" not in known
        if same_as_input_bias or (known.get("proj_size") and cell != "lstm"):
            continue
        form = BufferShape(cell, 1, 1, layers, both, known.get("proj_size", 0), biases, skip)
        yield form
        # cuDNN 5's buffer has the ordinary length, so only the user can say that it skips.
        if known.get("skip_input") and biases == "both" and not form.proj_size:
            yield replace(form, keeps_unused_matrices=True)


def _narrowest_projection(shape: BufferShape, known: Mapping[str, Any]) -> int:
    can_vary = shape.cell == "lstm" and "proj_size" not in known and _searches_projections(known)
    return 1 if can_vary and shape.hidden_size > 1 else shape.proj_size


def _with_projections(
    length: int, shape: BufferShape, known: Mapping[str, Any]
) -> Iterator[BufferShape]:
    if shape.proj_size < shape.hidden_size or "hidden_size" in known:
        yield shape
    if _narrowest_projection(shape, known) == shape.proj_size or shape.keeps_unused_matrices:
        return
    sizes: Iterable[int] = range(1, shape.hidden_size)
    if "input_size" in known and not _only_depth_is_open(known):
        sizes = _solve(length, replace(shape, input_size=known["input_size"]), "proj_size")
    for size in sizes:
        projected = replace(shape, proj_size=size)
        if size >= shape.hidden_size or packed_size(projected) > length:
            break
        yield projected


def _with_depth_and_inputs(
    length: int, shape: BufferShape, known: Mapping[str, Any]
) -> Iterator[BufferShape]:
    depths = [shape.num_layers]
    if _only_depth_is_open(known):
        depths = _solve(length, replace(shape, input_size=known["input_size"]), "num_layers")
    for layers in depths:
        deep = replace(shape, num_layers=layers)
        inputs = input_size_for(length, deep)
        if inputs and inputs == known.get("input_size", inputs):
            yield replace(deep, input_size=inputs)


def _solve(length: int, shape: BufferShape, key: str) -> list[int]:
    """The depth or projection size that gives this length: from 1 up, it is linear in either."""
    changes: list[dict[str, Any]] = [{key: 1}, {key: 2}]
    one, two = (packed_size(replace(shape, **change)) for change in changes)
    steps, remainder = divmod(length - one, max(two - one, 1))
    return [1 + steps] if steps >= 0 and not remainder else []


def _only_depth_is_open(known: Mapping[str, Any]) -> bool:
    return set(SIZES) - known.keys() == {"num_layers"}


def _searches_projections(known: Mapping[str, Any]) -> bool:
    """With neither width known, a length fits too many shapes without them already."""
    return "input_size" in known or "hidden_size" in known


def _divisors(number: int) -> list[int]:
    trials = np.arange(1, math.isqrt(number) + 1)
    small = trials[number % trials == 0].tolist()
    return sorted({*small, *(number // divisor for divisor in small)})
