"""What a checkpoint holds, and what keeps it off a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from cudnn_convert.errors import CheckFailed, ConvertError
from cudnn_convert.facts import Setting
from cudnn_convert.loading import load_checkpoint
from cudnn_convert.report import FileReport, Report


def inspect(
    path: Path,
    *,
    source_format: str | None = None,
    settings: Sequence[Setting] = (),
    architecture: Path | None = None,
    fail_on_cudnn: bool = False,
) -> Report:
    report = Report(FileReport(str(path)))
    try:
        checkpoint = load_checkpoint(path, source_format, settings, architecture)
        report.describe(checkpoint)
        if fail_on_cudnn and checkpoint.needs_cudnn:
            raise CheckFailed(f"{path} needs cuDNN")
    except ConvertError as fault:
        report.fail(fault)
        raise
    return report
