"""From the file, folder or archive that the user names to the one checkpoint in it."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnn_convert.containers.probe import Probe, refuse_mistake
from cudnn_convert.containers.unpacking import is_archive, safe_path, unpack, without_ending
from cudnn_convert.core.notes import listed
from cudnn_convert.core.record import record
from cudnn_convert.errors import NoCheckpoint, UnreadableSource, UsageError, reading
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.folders import Found, list_sources


@record
class Located:
    named: Path
    """As the user gave it."""
    path: Path
    """What a reader takes."""
    unpacked: Path | None = None
    """The temporary folder of an archive's files."""

    @property
    def name(self) -> str:
        """The checkpoint's own, also where the path is `.` or the temporary folder."""
        if self.path == self.unpacked:
            return without_ending(self.named.name)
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
        yield Located(path, _only_one_in_folder(path, format_name, ignored) if is_folder else path)
        return
    with tempfile.TemporaryDirectory(prefix=unpacking_prefix(os.getpid())) as name:
        folder = Path(name)
        with reading(path):
            unpack(path, folder)
        yield Located(path, _chosen_member(path, folder, format_name, member), folder)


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


def _candidates(
    folder: Path, format_name: str | None, ignored: Collection[Path] = ()
) -> list[Found]:
    found = [
        each
        for each in list_sources([folder], ignored).checkpoints
        if each.format or not _is_nested(each)
    ]
    named = [each for each in found if each.format and each.format.name == format_name]
    return named or found


def _refuse_failed_download(paths: Sequence[Path]) -> None:
    """After one, the parts of a model no longer show that they belong together."""
    for path in paths:
        with reading(path):
            refuse_mistake(path)


def _is_nested(found: Found) -> bool:
    """An archive beside a checkpoint is more often data, or the same model packed."""
    return found.path.is_file() and is_archive(Probe(found.path).head)


def _only_one_in_folder(folder: Path, format_name: str | None, ignored: Collection[Path]) -> Path:
    found = _candidates(folder, format_name, ignored)
    if len(found) > 1:
        _refuse_failed_download([each.path for each in found])
        names = listed([str(each.path) for each in found], 20)
        raise UsageError(
            f"{folder} holds more than one checkpoint: {names}. Name one, or convert them all "
            "with --out-dir"
        )
    return found[0].path if found else folder


def _chosen_member(
    archive: Path, folder: Path, format_name: str | None, member: str | None
) -> Path:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    found = [each.path for each in _candidates(folder, format_name)]
    if member is not None:
        chosen = folder / safe_path(member)
        if not any(str(file).startswith(str(chosen)) for file in files):
            raise UsageError(
                f"{archive} has no member {member}; try {_flags(found or files, folder)}"
            )
        return chosen
    if len(found) > 1:
        _refuse_failed_download(found)
        raise UsageError(
            f"{archive} holds more than one checkpoint; choose: {_flags(found, folder)}"
        )
    if found:
        return found[0]
    names = listed([str(file.relative_to(folder)) for file in files]) or "no regular file"
    if len(files) == 1 and _is_weights_alone(files[0], format_name):
        return files[0]
    raise NoCheckpoint(f"{archive} holds no checkpoint (it holds {names})")


def _is_weights_alone(file: Path, format_name: str | None) -> bool:
    """An array file that shows no stack by itself may do so with --set."""
    with suppress(UnreadableSource):
        return bool(source_format(file, format_name))
    return False


def _flags(paths: Sequence[Path], folder: Path) -> str:
    return listed(
        [f"--member {shlex.quote(path.relative_to(folder).as_posix())}" for path in paths], 20
    )
