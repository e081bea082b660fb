"""Reads a NumPy archive."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.npy import read_npz, read_remark
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.state_dict import read_state

MARK = f"{metadata.KEY}:"
"""Our metadata is the zip's comment: as a member it would get in `load_state_dict`'s way."""
FIRST_MATRIX = "weight_ih_l0"
"""Its header describes the stack too, wherever the comment cannot be relied on."""


def read(path: Path, facts: Facts) -> Checkpoint:
    archive = Archive(map_file(path), str(path))
    comment = archive.comment.decode(errors="replace")
    text = comment.removeprefix(MARK) if comment.startswith(MARK) else None
    described = metadata.decode(text)
    tensors = read_npz(archive)
    for name in tensors:
        prefix, _, leaf = name.rpartition(".")
        if leaf == FIRST_MATRIX and (remark := read_remark(archive, name)).startswith(MARK):
            described[prefix] = metadata.decode(remark.removeprefix(MARK))[""]
    checkpoint = Checkpoint(path)
    read_state(checkpoint, tensors, facts, Evidence(described))
    return checkpoint
