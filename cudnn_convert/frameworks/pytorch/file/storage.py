"""The memory behind a file's tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cudnn_convert.containers.archive import Archive
from cudnn_convert.core.arrays import Array
from cudnn_convert.errors import Refused

_STORAGE_TYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
"""The others, such as BFloat16Storage, are named after their type."""


@dataclass(frozen=True, eq=False)
class TorchStorage:
    type_name: str
    data: Callable[[], Array]
    """The bytes. In a legacy file they follow the pickle, so they cannot be taken at once."""
    check: Callable[[], None] = lambda: None
    """Compares them with their checksum."""

    @staticmethod
    def in_archive(archive: Archive, member: str, type_name: str) -> TorchStorage:
        data = np.frombuffer(archive.view(member), np.uint8)
        return TorchStorage(type_name, lambda: data, lambda: check_member(archive, member))


def storage_type(class_name: str) -> str:
    kind = class_name.removesuffix("Storage")
    return _STORAGE_TYPES.get(kind, kind.lower())


def check_member(archive: Archive, member: str) -> None:
    """torch ignores a zip's checksums, and may have been told not to write them."""
    if archive.members[member].CRC:
        archive.check(member)


def zip_root(archive: Archive) -> str:
    """The folder, of any name, in which torch puts all members."""
    return next(iter(archive.members)).partition("/")[0]


def require_little_endian(archive: Archive) -> None:
    member = f"{zip_root(archive)}/byteorder"
    if member in archive.members and archive.read(member) != b"little":
        raise Refused("the archive is big-endian: save its state dict with torch.save instead")
