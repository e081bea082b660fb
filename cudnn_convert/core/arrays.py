"""Floating-point types, and the array operations that must stay exact or small in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np

from cudnn_convert.errors import Refused

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
FLOAT_NAMES = tuple(_EPSILONS)

_CHUNK_ELEMENTS = 1 << 18
_TILE_ROWS, _TILE_COLUMNS = 128, 512
_BAND_ROWS = 256


def dtype_named(name: str) -> DType:
    """One of NumPy's types, or bfloat16 or a float8. Raises TypeError for any other."""
    if name.startswith(("bfloat", "float8")):
        # Importing this takes longer than a whole small conversion, so only those types do.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return dtype.type.__name__ in _EPSILONS and dtype.isnative


def is_bfloat16(dtype: DType) -> bool:
    return dtype.name == "bfloat16"


def epsilon(dtype: DType) -> float:
    return _EPSILONS[dtype.name]


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one float type is a value of the other."""
    return wide == narrow or wide.itemsize > narrow.itemsize


def common_dtype(dtypes: Collection[DType]) -> DType:
    """The narrowest float type that holds all of these."""
    return next(wide for wide in (*dtypes, FLOAT32) if all(holds(wide, other) for other in dtypes))


def nearest_dtype(dtype: DType, supported: Collection[DType]) -> DType:
    """The narrowest supported float type that loses nothing, or else the widest one."""
    by_width = sorted(supported, key=lambda candidate: candidate.itemsize)
    return next((candidate for candidate in by_width if holds(candidate, dtype)), by_width[-1])


def cast(array: Array, dtype: DType) -> Array:
    """Rounds to another float type; a finite value must stay finite."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if not holds(dtype, array.dtype) and not np.isfinite(result).all():
            lost = array[np.isfinite(array) & ~np.isfinite(result)]
            if lost.size:
                raise Refused(
                    f"the value {float(lost.flat[0]):.6g} is too large for {dtype.name}; "
                    "choose a wider type with --dtype"
                )
    return result


def copy_into(target: Array, source: Array) -> None:
    """Copies, by tiles where one side is a transposed view: NumPy's own loop misses the cache."""
    if source.ndim != 2 or (source.strides[0] < source.strides[1]) == (
        target.strides[0] < target.strides[1]
    ):
        target[...] = source
        return
    if source.strides[0] < source.strides[1]:
        source, target = source.T, target.T
    # Rows whose length is a power of two would all fall into the same few lines of the cache.
    padded = np.empty((_TILE_ROWS, _TILE_COLUMNS + 16), source.dtype)
    for row in range(0, source.shape[0], _TILE_ROWS):
        for column in range(0, source.shape[1], _TILE_COLUMNS):
            place = np.s_[row : row + _TILE_ROWS, column : column + _TILE_COLUMNS]
            tile = source[place]
            held = padded[: tile.shape[0], : tile.shape[1]]
            held[...] = tile
            target[place] = held


def contiguous(array: Array) -> Array:
    """The same values in C order, which is what every writer must be handed."""
    if array.flags.c_contiguous:
        return array
    result = np.empty(array.shape, array.dtype)
    copy_into(result, array)
    return result


def as_bytes(array: Array) -> memoryview:
    """The array's elements in C order, with no copy where they already lie so."""
    return contiguous(array).reshape(-1).view(np.uint8).data


def chunks(array: Array) -> Iterator[Array]:
    """The elements in C order, in flat pieces that are small enough to compute on."""
    flat = contiguous(array).reshape(-1)
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        yield flat[start : start + _CHUNK_ELEMENTS]


def identical(first: Array, second: Array) -> bool:
    """Equal shapes and values, where a NaN equals a NaN and one float type may be wider."""
    if first.shape != second.shape:
        return False
    if first.flags.f_contiguous and second.flags.f_contiguous:
        first, second = first.T, second.T
    if first.ndim != 2 or not first.size:
        return _identical_chunks(first, second)
    # A transposed side is then copied a band at a time, which stays in the cache.
    rows = max(_BAND_ROWS, _CHUNK_ELEMENTS // first.shape[1])
    return all(
        _identical_chunks(first[start : start + rows], second[start : start + rows])
        for start in range(0, len(first), rows)
    )


def _identical_chunks(first: Array, second: Array) -> bool:
    floats = is_float(first.dtype) and is_float(second.dtype)
    for left, right in zip(chunks(first), chunks(second), strict=True):
        if floats and left.dtype != right.dtype:
            left, right = left.astype(np.float64), right.astype(np.float64)
        with np.errstate(invalid="ignore"):
            same = left == right
            if not same.all() and not (same | ((left != left) & (right != right))).all():
                return False
    return True
