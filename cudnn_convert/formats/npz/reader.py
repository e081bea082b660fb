"""Reads a NumPy archive."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.npy import read_npz
from cudnn_convert.dialects import torch_metadata
from cudnn_convert.dialects.torch_read import read_state
from cudnn_convert.facts import Facts

COMMENT_PREFIX = f"{torch_metadata.KEY}:".encode()
"""Our metadata is the zip's comment: as a member it would get in `load_state_dict`'s way."""


def read(path: Path, facts: Facts) -> Checkpoint:
    archive = Archive(map_file(path), str(path))
    ours = archive.comment.startswith(COMMENT_PREFIX)
    text = archive.comment.removeprefix(COMMENT_PREFIX).decode() if ours else None
    checkpoint = Checkpoint(path)
    read_state(checkpoint, read_npz(archive), facts, torch_metadata.decode(text))
    return checkpoint
