"""From the file, folder or archive that the user names to the one checkpoint in it."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnn_convert.containers.probe import Probe, refuse_mistake
from cudnn_convert.containers.unpacking import Unpacker, is_archive, safe_path, without_ending
from cudnn_convert.core.notes import listed
from cudnn_convert.core.record import record
from cudnn_convert.errors import ConvertError, NoCheckpoint, UnreadableSource, UsageError, reading
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.folders import list_sources


@record
class Located:
    named: Path
    """As the user gave it."""
    path: Path
    """What a reader takes."""
    unpacked: Path | None = None
    """The temporary folder of an archive's files."""
    unopened: Sequence[Path] = ()
    """Archives beside the checkpoint."""

    @property
    def name(self) -> str:
        """The checkpoint's own, also where the path is `.` or stands for an archive."""
        if self.unpacked and self.path.is_dir():
            return without_ending((self.named if self.path == self.unpacked else self.path).name)
        return Path(os.path.normpath(self.path.absolute())).name

    def for_user(self, text: str) -> str:
        """With the temporary folder called by the archive's name."""
        return text.replace(str(self.unpacked), str(self.named)) if self.unpacked else text


@contextmanager
def located(
    path: Path,
    format_name: str | None = None,
    member: str | None = None,
    ignored: Collection[Path] = (),
) -> Iterator[Located]:
    """An archive stays unpacked until the block ends. `ignored` are folders of outputs."""
    if not is_packed(path):
        if member is not None:
            raise UsageError(f"--member picks a file in an archive, and {path} is none")
        with reading(path):
            is_folder = path.is_dir()
        yield _in_folder(path, format_name, ignored) if is_folder else Located(path, path)
        return
    with tempfile.TemporaryDirectory(prefix=unpacking_prefix(os.getpid())) as name:
        folder = Path(name)
        try:
            found = _in_archive(path, folder, format_name, member)
        except ConvertError as error:
            error.args = (Located(path, folder, folder).for_user(str(error)),)
            raise
        yield found


def unpacking_prefix(process: int) -> str:
    return f"cudnn-convert-unpacked-{process}-"


def is_packed(path: Path) -> bool:
    """Whether it is an archive around other files, and not one of the formats that are zips."""
    with reading(path):
        probe = Probe(path)
        if not is_archive(probe.head) or probe.mistake():
            return False
        if not probe.zip_names:
            return True
    with suppress(UnreadableSource):
        source_format(path)
        return False
    return True


def _search(
    folder: Path, format_name: str | None, ignored: Collection[Path] = ()
) -> tuple[list[Path], list[Path]]:
    """The checkpoints in a folder, and the archives that belong to none of them."""
    found = list_sources([folder], ignored).checkpoints
    archives = [each.path for each in found if not each.format and _is_archive(each.path)]
    checkpoints = [each.path for each in found if each.path not in archives]
    named = [each.path for each in found if each.format and each.format.name == format_name]
    return named or checkpoints, archives


def _is_archive(path: Path) -> bool:
    return path.is_file() and is_archive(Probe(path).head)


def _refuse_failed_download(paths: Sequence[Path]) -> None:
    """After one, the parts of a model no longer show that they belong together."""
    for path in paths:
        with reading(path):
            refuse_mistake(path)


def _in_folder(folder: Path, format_name: str | None, ignored: Collection[Path]) -> Located:
    """An archive here stays closed: it is usually a dataset, or the download that was unpacked."""
    found, archives = _search(folder, format_name, ignored)
    if len(found) > 1:
        _refuse_failed_download(found)
        raise UsageError(
            f"{folder} holds more than one checkpoint: {listed(list(map(str, found)), 20)}. "
            "Name one, or convert them all with --out-dir"
        )
    return Located(folder, found[0] if found else folder, unopened=archives)


def _in_archive(
    archive: Path, folder: Path, format_name: str | None, member: str | None
) -> Located:
    with reading(archive):
        unpacker = Unpacker(archive)
        unpacker.unpack(archive, folder)
    chosen = None if member is None else folder / safe_path(member)
    if chosen and _has_member(folder, chosen) and not is_packed(chosen):
        return _at_member(archive, chosen, folder, format_name)

    # A CI artifact, for one, is a zip around the tar that was uploaded.
    found, inner = _search(folder, format_name)
    wanted = [path for path in inner if not chosen or chosen.is_relative_to(path)]
    opened = [path for path in wanted if _open_in_place(path, unpacker)]
    if chosen and not _has_member(folder, chosen):
        choices = _flags([*found, *inner] or _files(folder), folder)
        raise UsageError(f"{archive} has no member {member}; try {choices}")
    if chosen and chosen not in opened:
        return _at_member(archive, chosen, folder, format_name)
    unopened = []
    if opened:
        found, archives = _search(chosen or folder, format_name)
        unopened = [path for path in archives if path not in inner]
    return Located(archive, _only_one(found, archive, folder, format_name), folder, unopened)


def _at_member(archive: Path, member: Path, folder: Path, format_name: str | None) -> Located:
    """A folder is searched, as it would be outside an archive."""
    found, unopened = _search(member, format_name) if member.is_dir() else ([], [])
    path = _only_one(found, archive, folder, format_name) if found else member
    return Located(archive, path, folder, unopened)


def _open_in_place(archive: Path, unpacker: Unpacker) -> bool:
    """If it holds a checkpoint, replaces the archive by a folder of the same name."""
    folder = Path(tempfile.mkdtemp(dir=archive.parent))
    try:
        with reading(archive):
            unpacker.unpack(archive, folder)
    except UnreadableSource as error:
        raise UnreadableSource(
            f"{error}. If the checkpoint is another file, pass --member"
        ) from None
    if not list_sources([folder]).checkpoints:
        shutil.rmtree(folder)
        return False
    archive.unlink()
    folder.rename(archive)
    return True


def _only_one(found: Sequence[Path], archive: Path, folder: Path, format_name: str | None) -> Path:
    if len(found) > 1:
        _refuse_failed_download(found)
        raise UsageError(
            f"{archive} holds more than one checkpoint; choose: {_flags(found, folder)}"
        )
    if found:
        return found[0]
    files = _files(folder)
    if len(files) == 1 and _is_weights_alone(files[0], format_name):
        return files[0]
    names = listed([str(file.relative_to(folder)) for file in files]) or "no regular file"
    raise NoCheckpoint(f"{archive} holds no checkpoint (it holds {names})")


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _has_member(folder: Path, member: Path) -> bool:
    """A file, a folder, or the prefix of a checkpoint's files."""
    return any(str(file).startswith(str(member)) for file in _files(folder))


def _is_weights_alone(file: Path, format_name: str | None) -> bool:
    """An array file that shows no stack by itself may do so with --set."""
    with suppress(UnreadableSource):
        return bool(source_format(file, format_name))
    return False


def _flags(paths: Sequence[Path], folder: Path) -> str:
    return listed(
        [f"--member {shlex.quote(path.relative_to(folder).as_posix())}" for path in paths], 20
    )
