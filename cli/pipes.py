"""`-` as standard input and output. Formats need to seek, so the data passes through a file."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.errors import EnvironmentFault, UsageError
from cudnn_convert.jobs.command_line import shell_word

from .jobs import attempt

DASH = Path("-")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="cudnn-convert-") as folder:
            yield Path(folder)
    except OSError as error:
        raise EnvironmentFault(f"cannot pass the data through a pipe: {error}") from error


def with_source(source: Path, job: Callable[[Path], Report]) -> Report:
    """Runs a job on a path, or for `-` on a copy of standard input."""

    def piped() -> Report:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("- reads the source from standard input, which is no pipe or file")
        with scratch_folder() as folder:
            copy = folder / "stdin"
            with copy.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            report = attempt("-", lambda: job(copy))
        report.source.path, report.source.files = "-", ["-"]
        if report.error:
            message = report.error.message.replace(f"convert {shell_word(copy)}", "convert -")
            report.error.message = message.replace(str(copy), "standard input")
        return report

    return attempt(str(source), piped if source == DASH else lambda: job(source))


def to_standard_output(name: str, job: Callable[[Path], Report]) -> Report:
    """Runs a conversion to a file of this name, and then sends that file."""
    if sys.stdout.isatty():
        raise UsageError("- writes the output to standard output, which is a terminal: redirect it")
    with scratch_folder() as folder:
        path = folder / name
        report = job(path)
        if report.error:
            report.error.message = report.error.message.replace(f" {shell_word(path)} ", " - ")
        if not report.ok or not report.target:
            return report
        if report.target.files != [str(path)] or not path.is_file():
            raise UsageError("this output is several files, so it cannot go to standard output")
        report.target.path, report.target.files = "-", ["-"]
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    return report
