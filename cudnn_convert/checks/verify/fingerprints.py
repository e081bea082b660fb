"""Tells cheaply whether two arrays hold the same values, in whatever arrangement."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, chunks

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
