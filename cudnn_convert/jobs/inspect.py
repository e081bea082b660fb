"""What a checkpoint holds, what keeps it off a CPU, and what to run next."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Buffer, Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.report import FileReport, Report
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.arrays import chunks, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import CheckFailed
from cudnn_convert.frameworks.loading import load_checkpoint
from cudnn_convert.jobs.command_line import shell_word
from cudnn_convert.jobs.sources import source_of
from cudnn_convert.jobs.suggestion import next_command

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
    member: str | None = None,
    settings: Sequence[Setting] = (),
    architecture: Path | None = None,
    assume_defaults: bool = False,
    check_values: bool = False,
    fail_on_cudnn: bool = False,
    shown_as: Path | None = None,
) -> InspectReport:
    """`shown_as` is the source in the next command, where `path` is only a copy of it."""
    report = InspectReport(FileReport(str(path)))
    with source_of(report, path, source_format, member) as found:
        checkpoint = load_checkpoint(
            found.path, source_format, Facts(settings, architecture, assume_defaults)
        )
        report.buffers = [_buffer(buffer) for buffer in checkpoint.buffers]
        report.refusals = list(checkpoint.refusals)
        report.other_tensors = _summary(checkpoint)
        report.needs_cudnn = checkpoint.needs_cudnn
        flags = [
            *(["--from", source_format] if source_format else []),
            *(["--member", shlex.quote(member)] if member else []),
            *(["--architecture", shell_word(architecture)] if architecture else []),
            *(["--assume-defaults"] if assume_defaults else []),
            *map(str, settings),
        ]
        report.next_command = next_command(checkpoint, shown_as or path, flags)
        report.describe(checkpoint)
        if check_values:
            _check_values(checkpoint, report)
        if fail_on_cudnn and checkpoint.needs_cudnn:
            raise CheckFailed(f"{path} needs cuDNN: {listed(cudnn_parts(report))}")
    return report


def cudnn_parts(report: InspectReport) -> list[str]:
    """All that keeps the source off a CPU."""
    packed = [stack.name for stack in report.stacks if stack.layout == "cudnn"]
    return list(dict.fromkeys([*report.gpu_only, *packed, *(b.name for b in report.buffers)]))


def _buffer(buffer: Buffer) -> BufferReport:
    tensor, fits, flags = buffer.tensor, len(buffer.candidates), list(buffer.flags)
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
