"""A model that already runs on a CPU, among many that are converted: it is copied."""

from __future__ import annotations

import filecmp
import shutil
from contextlib import suppress
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import followed
from cudnn_convert.containers.publish import staged
from cudnn_convert.errors import CheckFailed, Refused, UnreadableSource, reading
from cudnn_convert.frameworks.folders import files_below
from cudnn_convert.frameworks.loading import all_tensors, load_checkpoint


def needs_nothing(source: Checkpoint, options: Options) -> bool:
    """Whether the user asked for no more than the same format, for a CPU, and has that."""
    asks_for_more = (
        options.layout == "cudnn"
        or options.dtype is not None
        or options.stacks_only
        or options.renames
        or options.architecture
        or options.target_forget_bias is not None
        or options.streaming
        or options.model_key
        or options.signature
        or options.input_shapes
        or options.input_nodes
        or options.output_nodes
        or options.constants
        or options.runtime
    )
    return options.copies_unchanged and not asks_for_more and not source.needs_cudnn


def copy_checkpoint(source: Checkpoint, destination: Path, options: Options) -> list[Path]:
    """Publishes its files, or all of its folder, and gives what was written.

    That is nothing if the source only points to its weights, so that a copy would lack them.
    """
    if options.verify:
        _check_checksums(source)
    is_folder = source.path.is_dir()
    if is_folder and destination.exists() and destination.samefile(source.path):
        return [destination]  # a copy over itself would lose the hidden files of inner folders
    home = source.path if is_folder else source.path.parent
    with reading(home):
        own = set(files_below(home, [destination.parent.resolve()])) if is_folder else source.files
    with staged(destination) as staging:
        for file in sorted(own):
            copy = (staging.path if is_folder else staging.path.parent) / file.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file if file == source.path else followed(home, file), copy)
            if not filecmp.cmp(file, copy, shallow=False):
                raise CheckFailed(f"the copy of {file} differs from it")
        if not _is_complete(staging.path, source, options):
            return []
        files = staging.files()
        staging.publish((), options.force)
    return files


def _check_checksums(source: Checkpoint) -> None:
    """Readers compare them as a tensor is loaded. One of a type that they refuse is no damage."""
    with reading(source.path):
        for tensor in all_tensors(source):
            with suppress(Refused):
                tensor.load()


def _is_complete(copy: Path, source: Checkpoint, options: Options) -> bool:
    facts = Facts(options.settings, None, options.assume_defaults, source.facts.evidence)
    try:
        found = load_checkpoint(copy, source.format, facts)
    except UnreadableSource:
        return False
    return len(all_tensors(found)) == len(all_tensors(source))


def is_copy(source: Checkpoint, output: Path) -> bool:
    """Whether an output of one file came out as the source is."""
    both = source.files == {source.path} and output.is_file()
    return both and filecmp.cmp(source.path, output, shallow=False)
