"""Detects and reads a source."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.limits import check_expansion
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import reading
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.folders import files_of


def load_checkpoint(path: Path, format_name: str | None, facts: Facts) -> Checkpoint:
    """Reads what the user named, and checks the user's settings against it."""
    format = source_format(path, format_name)
    checkpoint = format.read(path, facts)
    with reading(path):
        checkpoint.files |= files_of(path, format)
        _check_growth(checkpoint)
    checkpoint.notes[:0] = fact_notes(checkpoint)
    return checkpoint


def fact_notes(checkpoint: Checkpoint, *, final: bool = False) -> list[Note]:
    """What was assumed or inferred, and the settings that had no effect."""
    facts, buffers = checkpoint.facts, [buffer.name for buffer in checkpoint.buffers]
    return [*facts.notes, *facts.review(checkpoint.stacks, buffers, final=final)]


def all_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    cells = (weights for stack in checkpoint.stacks for _, _, weights in stack.cells())
    return [
        *(tensor for weights in cells for tensor in weights.tensors().values()),
        *(buffer.tensor for buffer in checkpoint.buffers),
        *checkpoint.tensors.values(),
    ]


def _check_growth(checkpoint: Checkpoint) -> None:
    """Over the whole file: a tensor that is expanded, sparse or shared is written in full."""
    tensors = all_tensors(checkpoint)
    stored = sum(file.stat().st_size for file in checkpoint.files)
    check_expansion(sum(tensor.nbytes for tensor in tensors), stored, f"all of {checkpoint.path}")
