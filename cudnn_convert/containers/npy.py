"""NumPy's .npy and .npz, with the data mapped and nothing unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from cudnn_convert.containers.archive import Archive, ViewFile, new_member
from cudnn_convert.containers.binary import Cursor
from cudnn_convert.core.arrays import Array, DType, as_bytes, contiguous
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource

MAGIC = b"\x93NUMPY"
_ALIGNMENT = 64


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


def read_remark(archive: Archive, name: str) -> str:
    """The comment in an array's header, which `write_npz` put there."""
    with archive.open(f"{name}.npy") as file:
        _header(file, name)
        length = file.tell()
        file.seek(0)
        return file.read(length).partition(b"} # ")[2].decode(errors="replace").strip()


def write_npy(file: IO[bytes], tensor: Tensor) -> None:
    """Not through `np.save`, whose error on a full disk does not name the cause."""
    array = contiguous(tensor.load())
    npy_format.write_array_header_1_0(file, npy_format.header_data_from_array_1_0(array))
    file.write(as_bytes(array))


def write_npz(
    file: Path | IO[bytes],
    tensors: Mapping[str, Tensor],
    comment: bytes = b"",
    remarks: Mapping[str, str] | None = None,
) -> None:
    """Loads one tensor at a time. `remarks` are a line of ASCII each, by the tensor's name."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, tensor in tensors.items():
            with new_member(archive, f"{name}.npy") as member:
                if remarks and name in remarks:
                    _write_with_remark(member, contiguous(tensor.load()), remarks[name])
                else:
                    write_npy(member, tensor)


def _write_with_remark(file: IO[bytes], array: Array, remark: str) -> None:
    """The header is a Python literal, so NumPy passes over a comment after it."""
    start = npy_format.magic(1, 0)
    header = f"{npy_format.header_data_from_array_1_0(array)!r} # {remark}".encode("ascii")
    used = len(start) + 2 + len(header) + 1  # with the header's length and its newline
    header += b" " * (-used % _ALIGNMENT) + b"\n"
    file.write(start + len(header).to_bytes(2, "little") + header)
    file.write(as_bytes(array))


def _header(file: IO[bytes] | ViewFile, what: str) -> tuple[tuple[int, ...], bool, DType]:
    major, _ = npy_format.read_magic(file)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise UnreadableSource(f"{what} holds pickled Python objects, not an array of numbers")
    return shape, fortran, np.dtype(dtype)
