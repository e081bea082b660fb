"""Unpacks a zip, a tar or one compressed file, as releases are shipped."""

from __future__ import annotations

import importlib
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cudnn_convert.containers.limits import check_expansion, check_limit
from cudnn_convert.errors import EnvironmentFault, UnreadableSource

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_ENDING = re.compile(r"(?<=.)((\.tar)?\.(gz|bz2|xz)|\.(zip|tar|tgz|tbz2?|txz))$", re.IGNORECASE)
_TAR_MARK = slice(257, 262)
_MOST_MEMBERS = 100_000
_BLOCK_BYTES = 1 << 20


def is_archive(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", *_COMPRESSIONS)) or head[_TAR_MARK] == b"ustar"


def without_ending(name: str) -> str:
    """An archive's name without .tar.gz or the like."""
    return _ENDING.sub("", name)


class Unpacker:
    """Unpacks an archive, and archives from within it, under one limit on growth."""

    def __init__(self, outermost: Path) -> None:
        self._name, self._stored = str(outermost), outermost.stat().st_size
        self._files = self._bytes = 0

    def unpack(self, archive: Path, folder: Path) -> None:
        """Writes the regular files into an empty folder, without symbolic links and devices."""
        for name, member in _members(archive, folder):
            self._files += 1
            check_limit(self._files, _MOST_MEMBERS, f"the number of files in {self._name}")
            path = folder / safe_path(name)
            if path.name.startswith("._"):
                continue  # macOS's attributes of the file with the rest of that name
            _write(path, b"", "wb")
            while block := member.read(_BLOCK_BYTES):
                self._bytes += len(block)
                check_expansion(self._bytes, self._stored, self._name)
                _write(path, block, "ab")


def safe_path(name: str) -> Path:
    """A path that resembles a member's name, and stays inside its folder on any system."""
    steps = [step for step in re.split(r"[/\\]", name) if step not in ("", ".")]
    return Path(*[re.sub(r"^\.\.$|[:\x00-\x1f]", "_", step)[-200:] for step in steps] or ["_"])


def _write(path: Path, block: bytes, mode: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(block)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise UnreadableSource(f"the archive has {path.name} as a file and as a folder") from None
    except OSError as error:
        raise EnvironmentFault(f"cannot unpack into TMPDIR: {error.strerror}") from error


def _members(archive: Path, folder: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with archive.open("rb") as file:
        head = file.read(8)
    if head.startswith(b"PK"):
        yield from _zip_members(archive)
        return
    codec = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
    with (importlib.import_module(codec).open if codec else open)(archive, "rb") as stream:
        is_tar = stream.read(_TAR_MARK.stop)[_TAR_MARK] == b"ustar"
        stream.seek(0)
        if is_tar:
            yield from _tar_members(stream, folder)
            while stream.read(_BLOCK_BYTES):  # the checksum comes after the tar's end
                check_expansion(stream.tell(), archive.stat().st_size, str(archive))
        else:
            yield without_ending(archive.name), stream


def _zip_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    import zipfile

    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            if info.flag_bits & 1:
                raise UnreadableSource(f"{archive} is encrypted: unpack it first")
            if not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16):
                with zipped.open(info) as member:
                    yield info.filename, member


def _tar_members(stream: IO[bytes], folder: Path) -> Iterator[tuple[str, IO[bytes]]]:
    import tarfile

    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for info in tar:
            if info.isfile() and (member := tar.extractfile(info)):
                yield info.name, member
            elif info.islnk():
                # tar stores a file with several names once. Only what was unpacked can be meant.
                first = folder / safe_path(info.linkname)
                if first.is_file() and first != folder / safe_path(info.name):
                    with first.open("rb") as member:
                        yield info.name, member
