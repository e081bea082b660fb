"""What a checkpoint holds, what keeps it off a CPU, and what to run next."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cudnn_convert.arrays import chunks, is_float
from cudnn_convert.checkpoint import Buffer, Checkpoint
from cudnn_convert.dialects.flat import LIKELIEST, shape_flags
from cudnn_convert.errors import CheckFailed, ConvertError, reading
from cudnn_convert.facts import Setting
from cudnn_convert.formats import FORMATS
from cudnn_convert.loading import load_checkpoint
from cudnn_convert.notes import Note, listed
from cudnn_convert.report import FileReport, Report
from cudnn_convert.rnn.forward import can_run
from cudnn_convert.tensor import Tensor

_LARGEST = 5
_PARTS = {
    "w": "input matrix",
    "r": "recurrent matrix",
    "bw": "input bias",
    "br": "recurrent bias",
}


@dataclass
class BufferReport:
    """A packed buffer whose shape is open."""

    name: str
    dtype: str
    length: int
    fits: int
    """How many shapes do."""
    candidates: list[str]
    """The likeliest, each as flags."""
    problem: str


@dataclass
class TensorSummary:
    """The weights outside the stacks."""

    count: int = 0
    values: int = 0
    bytes: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)
    """How many tensors have each."""
    largest: dict[str, list[int]] = field(default_factory=dict)
    """The shapes of a few, by name."""


@dataclass
class NonFinite:
    where: str
    nan: int
    infinite: int


@dataclass
class InspectReport(Report):
    buffers: list[BufferReport] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """What looks recurrent but makes no stack."""
    other_tensors: TensorSummary | None = None
    """None if the source could not be read."""
    needs_cudnn: bool | None = None
    non_finite: list[NonFinite] | None = None
    """None unless the values were checked."""
    next_command: str | None = None
    """Quoted for a shell. None if there is nothing to convert, or a fact has to be given first."""


def inspect(
    path: Path,
    *,
    source_format: str | None = None,
    settings: Sequence[Setting] = (),
    architecture: Path | None = None,
    check_values: bool = False,
    fail_on_cudnn: bool = False,
    shown_as: Path | None = None,
) -> InspectReport:
    """`shown_as` is the source in the next command, where `path` is only a copy of it."""
    report = InspectReport(FileReport(str(path)))
    try:
        checkpoint = load_checkpoint(path, source_format, settings, architecture)
        report.buffers = [_buffer(checkpoint, buffer) for buffer in checkpoint.buffers]
        report.refusals = list(checkpoint.refusals)
        report.other_tensors = _summary(checkpoint)
        report.needs_cudnn = checkpoint.needs_cudnn
        flags = [
            *(["--from", source_format] if source_format else []),
            *(["--architecture", _word(architecture)] if architecture else []),
            *map(str, settings),
        ]
        report.next_command = _next_command(checkpoint, shown_as or path, flags)
        report.describe(checkpoint)
        if check_values:
            _check_values(checkpoint, report)
        if fail_on_cudnn and checkpoint.needs_cudnn:
            raise CheckFailed(f"{path} needs cuDNN: {listed(cudnn_parts(report))}")
    except ConvertError as fault:
        report.fail(fault)
        raise
    return report


def cudnn_parts(report: InspectReport) -> list[str]:
    """All that keeps the source off a CPU."""
    packed = [stack.name for stack in report.stacks if stack.layout == "cudnn"]
    return list(dict.fromkeys([*report.gpu_only, *packed, *(b.name for b in report.buffers)]))


def _buffer(checkpoint: Checkpoint, buffer: Buffer) -> BufferReport:
    flags = [shape_flags(checkpoint, buffer.name, s) for s in buffer.candidates[:LIKELIEST]]
    tensor, fits = buffer.tensor, len(buffer.candidates)
    return BufferReport(buffer.name, tensor.dtype.name, tensor.size, fits, flags, buffer.problem)


def _summary(checkpoint: Checkpoint) -> TensorSummary:
    tensors = checkpoint.tensors
    largest = sorted(tensors, key=lambda name: -tensors[name].size)[:_LARGEST]
    return TensorSummary(
        count=len(tensors),
        values=sum(tensor.size for tensor in tensors.values()),
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        dtypes=dict(Counter(tensor.dtype.name for tensor in tensors.values())),
        largest={name: list(map(int, tensors[name].shape)) for name in largest},
    )


def _check_values(checkpoint: Checkpoint, report: InspectReport) -> None:
    report.non_finite = []
    for where, tensor in _weights(checkpoint):
        nan = infinite = 0
        array = tensor.load() if is_float(tensor.dtype) else np.empty(0)
        for chunk in chunks(array.T if array.flags.f_contiguous else array):
            if not np.isfinite(chunk).all():
                nan += int(np.isnan(chunk).sum())
                infinite += int(np.isinf(chunk).sum())
        if nan or infinite:
            report.non_finite.append(NonFinite(where, nan, infinite))
            message = f"{nan:,} NaN and {infinite:,} infinite values among {tensor.size:,}"
            report.notes.append(Note("caution", where, message))
    report.checked.append("values")


def _weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    for stack in checkpoint.stacks:
        for layer, direction, weights in stack.cells():
            way = "backward" if stack.runs_backwards(direction) else "forward"
            for part, tensor in weights.tensors().items():
                yield f"{stack.name}, layer {layer}, {way}, {_PARTS.get(part, part)}", tensor
    yield from ((buffer.name, buffer.tensor) for buffer in checkpoint.buffers)
    yield from checkpoint.tensors.items()


def _next_command(checkpoint: Checkpoint, source: Path, flags: list[str]) -> str | None:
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
    return " ".join(["cudnn-convert convert", _word(source), _word(destination), *extra, *flags])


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
    if format.name != "safetensors" and not any(stack.departures() for stack in stacks):
        return (".safetensors",)
    exact = all(can_run(s.variant) and s.variant.cell_clip is None for s in stacks)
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


def _word(path: Path) -> str:
    """A path as one word of a shell command, which stays text in a terminal too."""
    text = f"./{path}" if re.match("-.", str(path)) else str(path)
    if text.isprintable():
        return shlex.quote(text)
    plain = re.compile(rb"[^A-Za-z0-9./_ -]")
    return "$'" + plain.sub(lambda m: b"\\x%02x" % m[0][0], os.fsencode(text)).decode() + "'"
