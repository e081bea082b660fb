"""Whether two arrays hold the same values: in the same order, or in any arrangement."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, DType, chunks, epsilon, is_float

IDENTICAL, ROUNDED, SCALED = 1e-9, 0.05, 0.6
"""Distances between fingerprints: of values that are equal, rounded, or scaled to a new slope."""


def fingerprint(matrices: Iterable[Array]) -> Array:
    """Numbers that no rearrangement of the values changes, and that rounding barely does."""
    sums = np.zeros(4)
    for matrix in matrices:
        for chunk in chunks(matrix.T if matrix.flags.f_contiguous else matrix):
            values = np.clip(np.nan_to_num(chunk.astype(FLOAT64)), -1e30, 1e30)
            square = values * values
            cube = square * values
            sums += values.sum(), square.sum(), cube.sum(), cube @ cube
    total, squares, cubes, sixths = sums + 1e-300
    return np.array([total / squares**0.5, cubes / sixths**0.5, np.log(squares)])


def related(first: Array, second: Array, distance: float = ROUNDED) -> bool:
    return bool(np.abs(first - second).max() <= distance)


def is_number(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def equal_values(first: Array, second: Array, tolerance: float | None = None) -> bool:
    """Element by element in C order, within the rounding of the coarser type."""
    steps = [epsilon(array.dtype) for array in (first, second) if is_float(array.dtype)]
    if not steps or not (is_number(first.dtype) and is_number(second.dtype)):
        return bool(np.array_equal(first.ravel(), second.ravel()))
    # Wide types get room for a little arithmetic. The floor covers subnormal numbers.
    step = max(steps) if max(steps) > 1e-6 else 4 * max(steps)
    for one, other in wide_chunks(first, second):
        limit = np.maximum(step * (np.abs(one) + 1e-4), tolerance or 0.0)
        close = (np.abs(one - other) <= limit) & np.isfinite(one)
        if not (close | (one == other) | (np.isnan(one) & np.isnan(other))).all():
            return False
    return True


def wide_chunks(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    for one, other in zip(chunks(first), chunks(second), strict=True):
        yield one.astype(FLOAT64), other.astype(FLOAT64)
