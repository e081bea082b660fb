"""Bounded reading and repeatable writing of zip files. No member is extracted by its name."""

from __future__ import annotations

import io
import shutil
import tempfile
import zipfile
import zlib
from typing import IO

from cudnn_convert.containers.binary import Cursor, map_open_file
from cudnn_convert.containers.limits import MAX_TEXT_BYTES, check_expansion, check_limit
from cudnn_convert.errors import UnreadableSource

_IN_MEMORY_BYTES = 16 << 20


class ViewFile(io.RawIOBase):
    """Mapped bytes as a file object, for libraries that want one."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Never allocates more than the file holds, whatever is asked for."""
        stop = None if size is None or size < 0 else self._position + size
        piece = bytes(self._data[self._position : stop])
        self._position += len(piece)
        return piece

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        piece = self._data[self._position : self._position + len(buffer)]
        memoryview(buffer).cast("B")[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


class Archive:
    """A zip in mapped bytes."""

    def __init__(self, data: memoryview, what: str) -> None:
        self._data, self._what = data, what
        try:
            self._zip = zipfile.ZipFile(ViewFile(data))
        except zipfile.BadZipFile as error:
            raise UnreadableSource(
                f"{what} is a zip that is cut off or damaged ({error})"
            ) from None
        self.members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        self.comment = self._zip.comment
        self._checked: set[str] = set()
        check_expansion(sum(info.file_size for info in self._zip.infolist()), len(data), what)

    def open(self, name: str) -> IO[bytes]:
        if name not in self.members:
            raise UnreadableSource(f"{self._what} has no member {name}")
        return self._zip.open(name)

    def read(self, name: str) -> bytes:
        """A small member, such as a JSON document."""
        with self.open(name) as member:
            check_limit(self.members[name].file_size, MAX_TEXT_BYTES, f"the size of {name}")
            return member.read()

    def view(self, name: str) -> memoryview:
        """A member of any size. A stored one is not read: call `check` before using its values."""
        with self.open(name) as member:
            info = self.members[name]
            if info.compress_type == zipfile.ZIP_STORED:
                cursor = Cursor(self._data, self._what, info.header_offset + 26)
                cursor.take(sum(cursor.unpack("HH")))
                return cursor.take(info.file_size)
            self._checked.add(name)  # by zipfile, as it inflates
            if info.file_size <= _IN_MEMORY_BYTES:
                return memoryview(member.read())
            with tempfile.TemporaryFile() as spill:
                shutil.copyfileobj(member, spill)
                spill.flush()
                return map_open_file(spill)

    def check(self, name: str) -> None:
        """Compares a member with its checksum, once."""
        if name not in self._checked and zlib.crc32(self.view(name)) != self.members[name].CRC:
            raise UnreadableSource(f"{self._what} is damaged: {name} fails its checksum")
        self._checked.add(name)


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Opens a stored member whose header is the same on every run and system."""
    info = zipfile.ZipInfo(name)
    info.create_system, info.external_attr = 3, 0o644 << 16
    return archive.open(info, "w", force_zip64=True)
