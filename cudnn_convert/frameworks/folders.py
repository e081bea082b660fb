"""A folder stands for one checkpoint only if it holds no other."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import ConvertError, UnreadableSource, UsageError, reading
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.detect import source_format


def refuse_other_checkpoints(checkpoint: Checkpoint) -> None:
    """Raises unless the folder holds nothing but its one checkpoint and files that are none."""
    folder, format = checkpoint.path, FORMATS[checkpoint.format]
    with reading(folder):
        entry, own = format.folder().own_files(checkpoint)
        others = [str(path) for path in _files(folder, own) if _is_checkpoint(path)]
    if others:
        raise UsageError(
            f"{folder} holds more than one checkpoint, so name the files that you mean: {entry} "
            f"({format.name}), {listed(others, 20)}"
        )


def _files(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Without hidden folders, such as git's and download caches."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(n for n in folders if n[0] != "." and Path(parent, n) not in skipped)
        yield from (Path(parent, n) for n in sorted(files) if Path(parent, n) not in skipped)


def _is_checkpoint(path: Path) -> bool:
    try:
        format = source_format(path)
    except UnreadableSource:
        return False
    try:
        found = format.read(path, Facts())
    except ConvertError:
        return not format.holds_any_array
    if found.stacks or found.buffers or found.gpu_only:
        return True
    return bool(found.tensors or found.refusals) and not format.holds_any_array
