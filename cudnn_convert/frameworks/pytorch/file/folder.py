"""The files of the checkpoint in a downloaded model's folder."""

from __future__ import annotations

import json
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.frameworks.pytorch import entry_in


def own_files(checkpoint: Checkpoint) -> tuple[Path, set[Path]]:
    folder = checkpoint.path
    entry = entry_in(folder)
    assert entry, "the folder was read"
    shards = json.loads(entry.read_bytes())["weight_map"] if entry.suffix == ".json" else {}
    return entry, {entry, *(folder / name for name in shards.values())}
