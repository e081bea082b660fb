"""The `convert` command that `inspect` offers as the next step."""

from __future__ import annotations

import os
import re
from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.command_line import shell_word
from cudnn_convert.errors import ConvertError, reading
from cudnn_convert.formats import FORMATS
from cudnn_convert.notes import Note
from cudnn_convert.open_facts import WEIGHT_NEUTRAL, needed_facts
from cudnn_convert.rnn.forward import can_run


def next_command(checkpoint: Checkpoint, source: Path, flags: list[str]) -> str | None:
    """With a destination that is still free in the current folder."""
    choice = None if checkpoint.buffers else _best_target(checkpoint)
    if choice is None:
        return None
    ending, *extra = choice
    stem = re.sub(r"(\.weights)?\.[^.]*$", "", source.absolute().name).lstrip("-.") or "model"
    if checkpoint.format == "mxnet":
        stem = re.sub(r"-([0-9]{4,}|symbol)$", "", stem)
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
    if (
        checkpoint.needs_cudnn
        and format.rewrites
        and (ending := _rewritten(checkpoint)) is not None
    ):
        return (ending,)
    if checkpoint.refusals or not stacks:
        return None
    if needed_facts(checkpoint, WEIGHT_NEUTRAL):
        return None
    if format.name != "safetensors" and not any(stack.departures() for stack in stacks):
        return (".safetensors",)
    exact = all(can_run(s.variant) and s.variant.cell_clip is None for s in stacks)
    exact = exact and not needed_facts(checkpoint)
    return (".onnx", "--stacks-only") if exact and format.name != "onnx" else None


def _rewritten(checkpoint: Checkpoint) -> str | None:
    """The ending of the source's own form for a CPU; None if it has none."""
    form = checkpoint.form
    if checkpoint.refusals and checkpoint.format not in ("keras", "keras-h5", "singa"):
        return None
    match checkpoint.format:
        case "keras" | "keras-h5":
            return ".keras" if checkpoint.has_graph else ".weights.h5" if "3" in form else ".h5"
        case "tensorflow":
            return {"frozen graph": ".pb", "SavedModel": ""}.get(form, ".ckpt")
        case "cntk" | "torch7" if not checkpoint.has_graph and checkpoint.stacks:
            return None
        case "torch7" if not _has_cpu_classes(checkpoint):
            return None
        case "mxnet" if any(stack.departures() for stack in checkpoint.stacks):
            return None
        case "singa" if any(stack.cell == "gru" for stack in checkpoint.stacks):
            return None
        case "mxnet":
            return "-0000.params"
    return FORMATS[checkpoint.format].extension


def _has_cpu_classes(checkpoint: Checkpoint) -> bool:
    """Torch7 has cudnn classes that nothing replaces. Planning the rewrite finds them."""
    from cudnn_convert.formats.torch7 import to_cpu
    from cudnn_convert.formats.torch7.document import document_of

    try:
        with reading(checkpoint.path):
            to_cpu.plan(document_of(checkpoint), None)
    except ConvertError as fault:
        checkpoint.notes.append(Note("caution", "", f"it cannot be rewritten for a CPU: {fault}"))
        return False
    return True
