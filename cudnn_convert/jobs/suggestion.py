"""The `convert` command that `inspect` offers as the next step."""

from __future__ import annotations

import os
import re
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL, needed_facts
from cudnn_convert.containers.unpacking import without_ending
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.jobs.command_line import shell_word
from cudnn_convert.rnn.forward import can_run


def next_command(checkpoint: Checkpoint, source: Path, flags: list[str]) -> str | None:
    """With a destination that is still free in the current folder."""
    choice = None if checkpoint.buffers else _best_target(checkpoint)
    if choice is None:
        return None
    ending, *extra = choice
    stem = (
        re.sub(r"(\.weights)?\.[^.]*$", "", without_ending(source.absolute().name)).lstrip("-.")
        or "model"
    )
    stem = re.sub(r"-([0-9]{4}|symbol)$", "", stem) or stem  # an epoch, or a companion file
    taken = os.listdir() if os.access(os.curdir, os.R_OK) else []
    stem, count = stem[:100], 1
    while any(name.startswith(f"{stem}-cpu{count if count > 1 else ''}") for name in taken):
        count += 1
    destination = Path(f"{stem}-cpu{count if count > 1 else ''}{ending}")
    return " ".join(
        ["cudnn-convert convert", shell_word(source), shell_word(destination), *extra, *flags]
    )


def _best_target(checkpoint: Checkpoint) -> tuple[str, ...] | None:
    """The ending of a destination and its flags: the same model if that helps, else its weights."""
    stacks, format = checkpoint.stacks, FORMATS[checkpoint.format]
    suggest = format.rewritten_ending if checkpoint.needs_cudnn else None
    if suggest and (ending := suggest(checkpoint)) is not None:
        return (ending,)
    if checkpoint.refusals or not stacks:
        return None
    if needed_facts(checkpoint, WEIGHT_NEUTRAL):
        return None
    if ".safetensors" not in format.extensions and not any(stack.departures() for stack in stacks):
        return (".safetensors",)
    exact = all(can_run(s.variant) and s.variant.cell_clip is None for s in stacks)
    if not exact or needed_facts(checkpoint):
        return None
    return (".py" if ".onnx" in format.extensions else ".onnx", "--stacks-only")
