"""Bounded reading of a mapped file: no length is trusted before it is compared with the data."""

from __future__ import annotations

import math
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from cudnn_convert.containers.limits import MAX_RANK, check_expansion, check_limit
from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.errors import UnreadableSource


def map_file(path: Path) -> memoryview:
    """The file's bytes, read-only and paged in on demand, so they cost no private memory."""
    with path.open("rb") as file:
        return map_open_file(file)


def map_open_file(file: IO[bytes]) -> memoryview:
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def inside(folder: Path, name: str) -> Path:
    """The file that another file names, which must lie in its folder."""
    path = folder / name
    if "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise UnreadableSource(f"the file names {name!r}, which lies outside its folder")
    if not path.is_file():
        raise UnreadableSource(f"{path} is missing: it belongs to this checkpoint")
    return followed(folder, path)


def followed(folder: Path, path: Path) -> Path:
    """Refuses a link that leads out of the folder, except to a download cache's own store."""
    roots = [folder.resolve()]
    # Hugging Face's cache makes every file of snapshots/REVISION a link into blobs.
    roots += [p.parent / "blobs" for p in roots[0].parents if p.name == "snapshots"]
    if not any(path.resolve().is_relative_to(root) for root in roots):
        raise UnreadableSource(f"{path} is a link that leads outside its folder")
    return path


class Cursor:
    """Reads little-endian values in order."""

    def __init__(self, data: memoryview, what: str, position: int = 0) -> None:
        self.data, self.what, self.position = data, what, position

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= self.remaining or self.position < 0:
            raise UnreadableSource(
                f"{self.what} is cut off or damaged: {count:,} bytes are expected at "
                f"offset {self.position:,}, but it ends at {len(self.data):,}"
            )
        self.position += count
        return self.data[self.position - count : self.position]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        """Values by `struct` codes."""
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def integer(self, code: str) -> int:
        return int(self.unpack(code)[0])

    def varint(self) -> int:
        """Protobuf's unsigned number: seven bits a byte, lowest first."""
        value = 0
        for shift in range(0, 64, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise UnreadableSource(
            f"{self.what} is damaged: the number before offset {self.position:,} has no end"
        )

    def array(self, dtype: DType, shape: Sequence[int], *, fortran: bool = False) -> Array:
        """A view of the next elements."""
        check_limit(len(shape), MAX_RANK, "a tensor's rank")
        if any(size < 0 for size in shape):
            raise UnreadableSource(f"{self.what} is damaged: a tensor has the shape {list(shape)}")
        flat = np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype)
        return flat.reshape(shape, order="F" if fortran else "C")


def strided_view(
    storage: Array, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Array:
    """A tensor's view of a flat storage; offset and strides count elements."""
    check_limit(len(shape), MAX_RANK, "a tensor's rank")
    error = f"a tensor of shape {list(shape)}, strides {list(strides)} and offset {offset}"
    if len(shape) != len(strides) or min((offset, *shape, *strides)) < 0:
        raise UnreadableSource(f"{error} is impossible")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if last >= storage.size:
        raise UnreadableSource(f"{error} reaches past its storage of {storage.size:,} elements")
    check_expansion(math.prod(shape) * storage.itemsize, storage.nbytes, "a strided tensor")
    steps = [
        step * storage.itemsize * (size > 1) for size, step in zip(shape, strides, strict=True)
    ]
    raw = storage.view(np.uint8)
    view: Array = np.ndarray(shape, storage.dtype, raw, offset * storage.itemsize, steps)
    return view
