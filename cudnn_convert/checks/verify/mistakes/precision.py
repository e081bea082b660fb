"""Weights that were rounded on the way."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.mistakes.mistake import Mistake, by_gate, on_parts
from cudnn_convert.checks.verify.network import LoadedCell
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, chunks, dtype_named, epsilon

_NARROW = ("bfloat16", "float16", "float32")


def rounding_mistakes() -> Iterator[Mistake]:
    def int8(array: Array) -> Array:
        step = float(np.abs(array).max()) / 127 or 1.0
        rounded: Array = np.round(_wide(array) / step) * step
        return rounded

    ways: dict[str, Callable[[Array], Array]] = {
        **{dtype: functools.partial(_rounded, dtype) for dtype in _NARROW},
        "8-bit integers": int8,
        **{f"{n} decimals": functools.partial(_decimals, n) for n in (2, 3, 4)},
    }
    for (name, way), parts in itertools.product(ways.items(), (("w", "r", "bw", "br"), ("w", "r"))):
        text = f"precision loss: the weights of {{bad}} were rounded to {name}"
        yield Mistake("precision", text, on_parts(parts, way, "projection"), rare=True)


def roundings_to(other: LoadedCell) -> Iterator[Mistake]:
    for dtype in _NARROW:
        text = f"precision loss: the weights of {{bad}} were rounded to {dtype}"
        yield Mistake("precision", text, functools.partial(_as_rounded, other, dtype))


def _wide(array: Array) -> Array:
    return array if array.itemsize >= 4 else array.astype(FLOAT32)


def _rounded(dtype: str, array: Array) -> Array:
    return _wide(array.astype(dtype_named(dtype)))


def _decimals(count: int, array: Array) -> Array:
    return _wide(array).round(count)


def _as_rounded(other: LoadedCell, dtype: str, cell: LoadedCell) -> LoadedCell | None:
    """The other's weights, if they are these in a narrower type, however its biases were split."""

    def near(exact: Array, coarse: Array, size: Array) -> bool:
        return bool((np.abs(exact - coarse) <= epsilon(dtype_named(dtype)) * (size + 1e-3)).all())

    matrices = [part for part in cell.arrays if part not in ("bw", "br")]
    coarse, exact = (
        all(np.array_equal(_rounded(dtype, c), c) for p in matrices for c in chunks(side.arrays[p]))
        for side in (other, cell)
    )
    if exact or not coarse:
        return None
    pairs = (
        (mine.astype(FLOAT64), theirs.astype(FLOAT64))
        for part in matrices
        for mine, theirs in zip(chunks(cell.arrays[part]), chunks(other.arrays[part]), strict=True)
    )
    size = np.abs([side.arrays[part] for side in (cell, other) for part in ("bw", "br")]).sum(0)
    if not all(near(mine, theirs, np.abs(mine)) for mine, theirs in pairs):
        return None
    same = near(cell.total_bias, other.total_bias, size)
    if cell.keeps_biases_apart:
        candidate = by_gate(size, (0, 0, 1))
        same &= near(cell.arrays["br"] * candidate, other.arrays["br"] * candidate, size)
    return replace(cell, arrays=other.arrays) if same else None
