"""The files of an unzipped .keras archive."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.frameworks.keras import WEIGHTS


def own_files(checkpoint: Checkpoint) -> tuple[Path, set[Path]]:
    folder = checkpoint.path
    return folder / WEIGHTS, {folder / WEIGHTS, folder / "assets"}
