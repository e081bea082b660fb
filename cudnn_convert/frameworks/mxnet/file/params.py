"""The .params file: a list of arrays, then their names."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from cudnn_convert.containers.binary import Cursor
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_expansion, check_limit
from cudnn_convert.core.arrays import Array, DType, as_bytes, dtype_named
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.mxnet.file.paths import MAGIC

OLDEST, V1, V2, NUMPY_SHAPES = 0, 0xF993FAC8, 0xF993FAC9, 0xF993FACA
"""The forms of an array. The oldest has no magic number: it starts with its rank."""

TYPE_NAMES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64"),
    *("bool", "int16", "uint16", "uint32", "uint64", "bfloat16"),
)
"""By type flag."""

_INDEX_ARRAYS = {-1: 0, 0: 0, 1: 1, 2: 2}
"""How many there are, by storage type: undefined, dense, row_sparse, csr."""
_CPU = 1


@dataclass(frozen=True)
class Entry:
    key: str
    """With its `arg:` or `aux:`; empty in a saved list."""
    tensor: Tensor | None
    """None for an array that was never allocated."""
    form: int = V2
    record: memoryview | None = None
    """The bytes of an array that is not dense, so that a rewrite keeps it as it is."""

    @property
    def mark(self) -> str:
        return self.key[:4] if self.key.startswith(("arg:", "aux:")) else ""

    @property
    def name(self) -> str:
        return self.key[len(self.mark) :]


def type_flag(dtype: DType) -> int:
    return TYPE_NAMES.index(dtype.name)


def read_params(data: memoryview, what: str) -> tuple[list[Entry], memoryview]:
    """The arrays, and whatever an application appended to the file, which MXNet does not read."""
    cursor = Cursor(data, what)
    if data[: len(MAGIC)] != MAGIC:
        raise UnreadableSource(f"{what} is no MXNet .params file: it does not start with 0x112")
    cursor.take(len(MAGIC))
    arrays = [_read_array(cursor) for _ in range(_count(cursor))]
    keys = [str(cursor.take(cursor.integer("Q")), "utf-8") for _ in range(_count(cursor))]
    if keys and len(keys) != len(arrays):
        raise UnreadableSource(f"{what} is damaged: {len(keys)} names for {len(arrays)} arrays")
    if len(set(keys)) < len(keys):
        raise UnreadableSource(f"{what} is damaged: two arrays have the same name")
    named = zip(keys or [""] * len(arrays), arrays, strict=True)
    return [Entry(key, *array) for key, array in named], data[cursor.position :]


def write_params(path: Path, entries: Sequence[Entry], appended: memoryview | bytes = b"") -> None:
    """Loads one array at a time, and marks each as lying on the CPU."""
    keys = [entry.key.encode() for entry in entries] if any(e.key for e in entries) else []
    with path.open("wb") as file:
        file.write(MAGIC + struct.pack("<Q", len(entries)))
        for entry in entries:
            if entry.record is not None:
                file.write(entry.record)
            elif entry.tensor:
                _write_array(file, entry.tensor, entry.form)
        file.write(struct.pack("<Q", len(keys)))
        file.writelines(struct.pack("<Q", len(key)) + key for key in keys)
        file.write(appended)


def _count(cursor: Cursor) -> int:
    count = cursor.integer("Q")
    check_limit(count, MAX_OBJECTS, f"the number of arrays in {cursor.what}")
    return count


def _read_array(cursor: Cursor) -> tuple[Tensor | None, int, memoryview | None]:
    start = cursor.position
    form = cursor.integer("I")
    storage = cursor.integer("i") if form in (V2, NUMPY_SHAPES) else 0
    if form not in (V1, V2, NUMPY_SHAPES):
        form, cursor.position = OLDEST, start
    if storage not in _INDEX_ARRAYS:
        raise UnreadableSource(f"{cursor.what} is damaged: an array has the storage type {storage}")
    index_count = _INDEX_ARRAYS[storage]
    stored_shape = _read_shape(cursor, form) if index_count else None
    shape = _read_shape(cursor, form)
    if shape is None:
        return None, form, cursor.data[start : cursor.position]
    cursor.take(8)  # the device
    dtype = _read_dtype(cursor)
    if not index_count:
        return Tensor.of(cursor.array(dtype, shape)), form, None
    described = [(_read_dtype(cursor), _read_shape(cursor, form)) for _ in range(index_count)]
    values = cursor.array(dtype, stored_shape or (0,))
    indices = [cursor.array(kind, size or (0,)) for kind, size in described]
    if min(shape) < 0:
        raise UnreadableSource(f"{cursor.what} is damaged: an array has the shape {list(shape)}")
    check_expansion(math.prod(shape) * dtype.itemsize, len(cursor.data), "a sparse array")
    tensor = Tensor(dtype, shape, lambda: _densify(shape, values, indices))
    return tensor, form, cursor.data[start : cursor.position]


def _read_shape(cursor: Cursor, form: int) -> tuple[int, ...] | None:
    rank = cursor.integer("I" if form == OLDEST else "i")
    if rank == (-1 if form == NUMPY_SHAPES else 0):
        return None
    if not 0 <= rank <= MAX_RANK:
        raise UnreadableSource(f"{cursor.what} is damaged: an array has {rank:,} axes")
    return cursor.unpack(f"{rank}{'I' if form == OLDEST else 'q'}")


def _read_dtype(cursor: Cursor) -> DType:
    flag = cursor.integer("I")
    if flag >= len(TYPE_NAMES):
        raise UnreadableSource(f"{cursor.what} is damaged: an array has the type flag {flag}")
    return dtype_named(TYPE_NAMES[flag])


def _densify(shape: tuple[int, ...], values: Array, indices: Sequence[Array]) -> Array:
    dense = np.zeros(shape, values.dtype)
    if any((index < 0).any() for index in indices):
        raise UnreadableSource("a sparse array has a negative index")
    if values.size and len(indices) == 1:
        dense[indices[0]] = values
    elif values.size:
        row_starts, columns = indices
        dense[np.searchsorted(row_starts, np.arange(values.size), "right") - 1, columns] = values
    return dense


def _write_array(file: IO[bytes], tensor: Tensor, form: int) -> None:
    magic = b"" if form == OLDEST else struct.pack("<I", form)
    dense = bytes(4) if form in (V2, NUMPY_SHAPES) else b""
    codes = f"<i{tensor.ndim}{'I' if form == OLDEST else 'q'}3i"
    flag = type_flag(tensor.dtype)
    file.write(magic + dense + struct.pack(codes, tensor.ndim, *tensor.shape, _CPU, 0, flag))
    file.write(as_bytes(tensor.load()))
