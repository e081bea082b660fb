"""Detects and reads a source."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import reading
from cudnn_convert.facts import Facts, Setting
from cudnn_convert.formats import Format
from cudnn_convert.formats.detect import source_format


def load_checkpoint(
    path: Path,
    format_name: str | None = None,
    settings: Iterable[Setting] = (),
    architecture: Path | None = None,
) -> Checkpoint:
    """Reads what the user named, and holds the user's settings against it."""
    facts = Facts(settings, architecture)
    checkpoint = read_as(source_format(path, format_name), path, facts)
    idle = facts.review(checkpoint.stacks, [buffer.name for buffer in checkpoint.buffers])
    checkpoint.notes = [*facts.notes, *idle, *checkpoint.notes]
    return checkpoint


def read_as(format: Format, path: Path, facts: Facts) -> Checkpoint:
    reader = format.reader()
    with reading(path):
        checkpoint = reader.read(path, facts)
    checkpoint.format = format.name
    return checkpoint
