"""`verify` from its request to its report."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from cudnn_convert.checkpoint.report import FileReport
from cudnn_convert.checks.verify.against_checkpoint import against_checkpoint
from cudnn_convert.checks.verify.against_recording import against_recording
from cudnn_convert.checks.verify.report import VerifyReport
from cudnn_convert.checks.verify.request import Request, Side, check_usage
from cudnn_convert.checks.verify.verdict import check_in_library
from cudnn_convert.jobs.sources import source_of


@np.errstate(all="ignore")  # damaged weights and wrong guesses overflow; the verdict says so
def verify(request: Request) -> VerifyReport:
    """Raises a `ConvertError` that carries the report; on a mismatch, `CheckFailed`."""
    report = VerifyReport(FileReport(str(request.a.path)))
    with ExitStack() as sources:

        def located(side: Side) -> Side:
            found = sources.enter_context(source_of(report, side.path, side.format, side.member))
            return replace(side, path=found.path)

        b, request = request.b, replace(request, a=located(request.a))
        check_usage(request)
        a = request.a.load()
        report.describe(a)
        if b:
            against_checkpoint(request, a, located(b), report)
        elif request.inputs:
            against_recording(request, a, report)
        else:
            report.notes += check_in_library(a)
            report.checked.append("runtime")
    return report
