"""The files of a SavedModel, or of one training run."""

from __future__ import annotations

import re
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.frameworks.tensorflow import SAVED_MODEL_NAMES, STATE_NAME, prefix_of
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile

_SAVED_MODEL_PARTS = (*SAVED_MODEL_NAMES, "variables", "assets", "assets.extra")


def own_files(checkpoint: Checkpoint) -> tuple[Path, set[Path]]:
    folder, files = checkpoint.path, checkpoint.parsed(TensorFlowFile).files
    if files.graph and files.form == "SavedModel":
        return files.graph, {folder / name for name in _SAVED_MODEL_PARTS}
    assert files.prefix, "a training folder holds variables"
    # The other steps of the run are older states of the same model, and graph.pbtxt is its graph.
    run, home = _without_numbers(files.prefix), files.prefix.parent
    steps = {path for path in home.iterdir() if _without_numbers(prefix_of(path)) == run}
    return files.prefix, {*steps, folder / STATE_NAME, folder / "graph.pbtxt"}


def _without_numbers(prefix: Path) -> str:
    return re.sub(r"[0-9._-]", "", prefix.name)
