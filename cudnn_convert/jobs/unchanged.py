"""A model that already runs on a CPU, among many that are converted: it is copied."""

from __future__ import annotations

import filecmp
import shutil
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import followed
from cudnn_convert.containers.publish import staged
from cudnn_convert.errors import CheckFailed


def needs_nothing(source: Checkpoint, options: Options) -> bool:
    """Whether the user asked for no more than the same format, for a CPU, and has that."""
    asks_for_more = (
        options.layout == "cudnn"
        or options.dtype is not None
        or options.stacks_only
        or options.renames
        or options.architecture
        or options.runtime
    )
    return options.copies_unchanged and not asks_for_more and not source.needs_cudnn


def copy_checkpoint(source: Checkpoint, folder: Path, force: bool) -> list[Path]:
    """Publishes all of its files in the folder, under their own names, and gives those."""
    home = source.path.parent
    own = source.path if source.path.is_dir() else home
    with staged(folder / source.path.name) as staging:
        for file in sorted(source.files):
            copy = staging.path.parent / file.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file if file == source.path else followed(own, file), copy)
            if not filecmp.cmp(file, copy, shallow=False):
                raise CheckFailed(f"the copy of {file} differs from it")
        files = staging.files()
        staging.publish((), force)
    return files


def is_copy(source: Checkpoint, output: Path) -> bool:
    """Whether an output of one file came out as the source is."""
    both = source.files == {source.path} and output.is_file()
    return both and filecmp.cmp(source.path, output, shallow=False)
