"""Detects and reads a source."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.folders import refuse_other_checkpoints


def load_checkpoint(path: Path, format_name: str | None, facts: Facts) -> Checkpoint:
    """Reads what the user named, and checks the user's settings against it."""
    checkpoint = source_format(path, format_name).read(path, facts)
    if path.is_dir():
        refuse_other_checkpoints(checkpoint)
    checkpoint.notes[:0] = fact_notes(checkpoint)
    return checkpoint


def fact_notes(checkpoint: Checkpoint, *, final: bool = False) -> list[Note]:
    """What was assumed or inferred, and the settings that had no effect."""
    facts, buffers = checkpoint.facts, [buffer.name for buffer in checkpoint.buffers]
    return [*facts.notes, *facts.review(checkpoint.stacks, buffers, final=final)]
