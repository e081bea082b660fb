"""Finds the checkpoints among files and folders. The files of one checkpoint count once."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.containers.probe import Probe
from cudnn_convert.containers.unpacking import is_archive
from cudnn_convert.errors import ConvertError, UnreadableSource, reading
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.detect import source_format

_LFS_POINTER = b"version https://git-lfs"
GLOBAL_STEP = re.compile(r"-[0-9]+$")
"""What TensorFlow's savers add to a name. Other numbers may tell models apart: lstm128, fold2."""
_ANY_NUMBER = re.compile(r"[0-9._-]")


@dataclass
class Found:
    """A checkpoint, an archive that may hold one, or a file that is named like one."""

    path: Path
    """What names it on the command line."""
    format: Format | None
    files: set[Path]


@dataclass
class Listing:
    checkpoints: list[Found] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """The files that are no checkpoint, and belong to none."""


def list_sources(
    paths: Iterable[Path], ignored: Collection[Path] = (), step: re.Pattern[str] = _ANY_NUMBER
) -> Listing:
    """The checkpoints that these paths name or hold, without the `ignored` folders.

    Names that differ only in what `step` matches are states of one model, which their folder names.
    """
    found, others = dict[Path, Found](), list[Path]()
    for path in paths:
        if path.is_dir():
            inner = _list_folder(path, ignored, step)
            found |= {each.path: each for each in inner.checkpoints}
            others += inner.skipped
        elif candidate := _checkpoint_at(path):
            found.setdefault(candidate.path, candidate)
        else:
            others.append(path)
    owners: dict[Path, list[Found]] = {}
    for each in found.values():
        for file in each.files:
            owners.setdefault(file, []).append(each)
    # A shard or a symbol is recognised by itself too, but its whole checkpoint has more files.
    whole = [
        each
        for each in found.values()
        if not any(each.files < other.files for file in each.files for other in owners[file])
    ]
    return Listing(whole, [path for path in dict.fromkeys(others) if path not in owners])


def files_of(path: Path, format: Format) -> set[Path]:
    """All files of the checkpoint that a file, a prefix or a folder names."""
    if path.is_dir():
        return {file for each in list_sources([path]).checkpoints for file in each.files}
    return {file for file in (path, *format.companions(path), *_shards(path)) if file.is_file()}


def files_below(folder: Path, ignored: Collection[Path]) -> Iterator[Path]:
    for path in _entries(folder, ignored):
        if path.is_dir():
            yield from files_below(path, ignored)
        elif path.is_file():
            yield path


def _entries(folder: Path, ignored: Collection[Path]) -> list[Path]:
    """Without what is hidden, such as git's folder, and without following links to folders."""
    entries = [folder / name for name in sorted(os.listdir(folder)) if name[0] != "."]
    return [
        path
        for path in entries
        if not path.is_dir() or not (path.is_symlink() or path.resolve() in ignored)
    ]


def _list_folder(folder: Path, ignored: Collection[Path], step: re.Pattern[str]) -> Listing:
    with reading(folder):
        listing = list_sources(_entries(folder, ignored), ignored, step)
    found = listing.checkpoints
    models = {(each.format, each.path.parent, step.sub("", each.path.name)) for each in found}
    format = _recognised(folder) if len(models) == 1 else None
    if format and format.parts.package == (found[0].format or format).parts.package:
        files = {file for each in found for file in each.files}
        return Listing([Found(folder, format, files)], listing.skipped)
    return listing


def _checkpoint_at(path: Path) -> Found | None:
    format = _recognised(path)
    if format is None:
        return Found(path, None, {path}) if _may_be_a_checkpoint(path) else None
    if format.lacks_tensors and format.lacks_tensors(Probe(path)):
        return None
    if format.holds_any_array and not _holds_weights(path, format):
        return None
    named = path.with_name(format.checkpoint_name(path.name))
    return Found(named, format, files_of(named, format) | {path})


def _recognised(path: Path) -> Format | None:
    with suppress(UnreadableSource):
        return source_format(path)
    return None


def _may_be_a_checkpoint(path: Path) -> bool:
    """Whether a file that no format recognises must get an answer of its own."""
    endings = {e for each in FORMATS.values() if each.recognise for e in each.extensions}
    with suppress(OSError):
        if path.is_file() and path.suffix.lower() not in endings:
            head = Probe(path).head
            return is_archive(head) or head.startswith(_LFS_POINTER)
    return True


def _holds_weights(path: Path, format: Format) -> bool:
    """Not merely samples or statistics. A damaged file may have held weights."""
    try:
        found = format.read(path, Facts())
    except ConvertError:
        return True
    return bool(found.stacks or found.buffers or (found.refusals and len(found.tensors) > 1))


def _shards(index: Path) -> list[Path]:
    """Those that an index lists. The convention is the same in PyTorch and Keras."""
    with suppress(ConvertError, OSError, ValueError, AttributeError, KeyError, TypeError):
        if index.suffix.lower() == ".json":
            places = parse_json(index.read_bytes(), str(index))["weight_map"].values()
            names = {name for at in places for name in ([at] if isinstance(at, str) else at)}
            return [index.parent / name for name in names if name == Path(name).name]
    return []
