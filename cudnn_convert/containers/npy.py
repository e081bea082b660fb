"""NumPy's .npy and .npz, with the data mapped and nothing unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from cudnn_convert.arrays import Array, DType, contiguous
from cudnn_convert.containers.archive import Archive, ViewFile, new_member
from cudnn_convert.containers.binary import Cursor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.tensor import Tensor

MAGIC = b"\x93NUMPY"


def read_npy(data: memoryview, what: str) -> Array:
    file = ViewFile(data)
    shape, fortran, dtype = _header(file, what)
    return Cursor(data, what, file.tell()).array(dtype, shape, fortran=fortran)


def read_npz(archive: Archive) -> dict[str, Tensor]:
    """Every array, by its name without `.npy`."""

    def describe(member: str) -> Tensor:
        def load() -> Array:
            data = archive.view(member)
            archive.check(member)
            return read_npy(data, member)

        with archive.open(member) as file:
            shape, _, dtype = _header(file, member)
        tensor = Tensor(dtype.newbyteorder("="), shape, load)
        if min(shape, default=0) < 0 or tensor.nbytes > archive.members[member].file_size:
            raise UnreadableSource(f"{member} is damaged: it is too short for its shape {shape}")
        return tensor

    return {name[:-4]: describe(name) for name in archive.members if name.endswith(".npy")}


def write_npy(file: IO[bytes], tensor: Tensor) -> None:
    npy_format.write_array(file, contiguous(tensor.load()), allow_pickle=False)


def write_npz(file: Path | IO[bytes], tensors: Mapping[str, Tensor], comment: bytes = b"") -> None:
    """Loads one tensor at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, tensor in tensors.items():
            with new_member(archive, f"{name}.npy") as member:
                write_npy(member, tensor)


def _header(file: IO[bytes] | ViewFile, what: str) -> tuple[tuple[int, ...], bool, DType]:
    major, _ = npy_format.read_magic(file)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise UnreadableSource(f"{what} holds pickled Python objects, not an array of numbers")
    return shape, fortran, np.dtype(dtype)
