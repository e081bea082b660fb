"""Runs a job so that it always ends in a report."""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable

from cudnn_convert.checkpoint.report import ErrorReport, FileReport, Report
from cudnn_convert.containers.publish import STOP_SIGNALS
from cudnn_convert.errors import ConvertError, EnvironmentFault

BUG_EXIT_CODE = 70


class Stopped(BaseException):
    """A signal asked us to stop. It is no `Exception`, so that only cleaning up sees it."""

    def __init__(self, number: int) -> None:
        self.signal = number


def stop_on_signals() -> None:
    """Turns Ctrl-C and SIGTERM into `Stopped`."""

    def stop(number: int, _: object) -> None:
        # A second signal must not interrupt the cleaning up. One may be pending already, and
        # under SIG_IGN Python would print a traceback for that.
        for other in STOP_SIGNALS:
            signal.signal(other, lambda *_: None)
        raise Stopped(number)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)


def attempt(source: str, job: Callable[[], Report]) -> Report:
    try:
        return job()
    except Exception as error:
        return failure(source, error)


def failure(source: str, error: Exception) -> Report:
    if os.environ.get("CUDNN_CONVERT_DEBUG"):
        traceback.print_exception(error)
    if isinstance(error, MemoryError):
        error = EnvironmentFault("out of memory")
    if isinstance(error, OSError) and error.strerror:
        error = EnvironmentFault(f"cannot use {error.filename or source}: {error.strerror}")
    if isinstance(error, ConvertError):
        report = error.report or Report(FileReport(source))
        report.fail(error)
        return report
    message = (
        f"a bug in cudnn-convert ({type(error).__name__}: {error}). "
        "Please report it; CUDNN_CONVERT_DEBUG=1 prints the traceback"
    )
    return Report(
        FileReport(source), status="failed", error=ErrorReport("bug", BUG_EXIT_CODE, message)
    )
