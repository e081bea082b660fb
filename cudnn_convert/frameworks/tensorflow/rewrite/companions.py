"""The other files in a model's folder, which a rewrite copies as they are."""

from __future__ import annotations

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import followed
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, reading
from cudnn_convert.frameworks.tensorflow import (
    SAVED_MODEL_NAMES,
    STATE_NAME,
    is_part,
    is_table,
    prefix_of,
)
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import METADATA_NAME

FINGERPRINT = "fingerprint.pb"
MODEL_FILES = (*SAVED_MODEL_NAMES, METADATA_NAME, FINGERPRINT)
MODEL_FOLDERS = ("variables", "assets", "assets.extra")
"""What a SavedModel consists of."""


def copy_companions(source: Checkpoint, folder: Path, options: Options) -> list[Note]:
    root, files, other_steps = _companions(source, folder, options)
    for relative in files:
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / relative, folder / relative)
    message = f"the folder's other checkpoints, {listed(other_steps, 3)}: convert each by its name"
    return [Note("dropped", "", message)] if other_steps else []


def compare_companions(source: Checkpoint, folder: Path, options: Options) -> None:
    root, files, _ = _companions(source, folder, options)
    _, changed, missing = filecmp.cmpfiles(root, folder, files, shallow=False)
    if changed or missing:
        raise CheckFailed(f"the output lacks the source's {listed([*map(str, changed + missing)])}")


def files_in(folder: Path, entries: Iterable[str]) -> list[Path]:
    """Relative to the folder, which no link may lead out of."""
    with reading(folder):
        return [
            path.relative_to(folder)
            for entry in (followed(folder, folder / name) for name in entries)
            for path in (entry, *sorted(entry.rglob("*") if entry.is_dir() else ()))
            if followed(folder, path).is_file()
        ]


def _companions(
    source: Checkpoint, output: Path, options: Options
) -> tuple[Path, list[Path], list[str]]:
    """The source's folder, the files in it to copy, and the names of its other checkpoints.

    If the user named a file and not its folder, the folder's other contents are not the model's.
    """
    files = source.parsed(TensorFlowFile).files
    root = source.path if source.path.is_dir() else source.path.parent
    entries = sorted(path.name for path in root.iterdir()) if source.path.is_dir() else []
    steps = set()
    if files.form == "SavedModel":
        others = [name for name in entries if name not in MODEL_FILES]
        found = files_in(root, others or MODEL_FOLDERS)
        bundle = source.parsed(TensorFlowFile).bundle
        own = set(bundle.files.values()) if bundle else set()
        found = [path for path in found if root / path not in own]
    else:
        assert files.prefix
        found = files_in(root, [name for name in entries if name != STATE_NAME])
        beside = (path for path in found if (root / path).parent == files.prefix.parent)
        parts = {p for p in beside if is_part(root / p) or is_table(root / p)}
        steps = {prefix_of(path).name for path in parts} - {files.prefix.name}
        found = [path for path in found if path not in parts]
    # The output may be written inside the source's folder.
    places = (place.resolve() for place in (output, options.destination))
    inner = [p for p in places if p.is_relative_to(root.resolve()) and p != root.resolve()]
    found = [p for p in found if not any(map((root / p).resolve().is_relative_to, inner))]
    return root, found, sorted(steps)
