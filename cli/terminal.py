"""Where output goes: results to standard output, all else to standard error."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.core.record import record
from cudnn_convert.errors import EnvironmentFault

from .render import note_lines, plain, report_lines


class _Messages(io.FileIO):
    """Standard error. If nobody reads it any more, the work goes on without the messages."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def tolerate_closed_standard_error() -> None:
    if sys.stderr is None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    elif sys.stderr is not sys.__stderr__:
        return
    encoding = getattr(sys.stderr, "encoding", None)
    stream = io.BufferedWriter(_Messages(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True)


def reserve_standard_output() -> None:
    """Sends whatever a native library prints to standard error, where it cannot spoil a pipe."""
    if sys.stdout is sys.__stdout__ and sys.stdout and sys.stderr:
        sys.stdout.flush()
        encoding = sys.stdout.encoding
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=encoding, errors="backslashreplace")
        os.dup2(2, 1)


@record
class Terminal:
    as_json: bool = False
    quiet: bool = False
    data_on_stdout: bool = False
    """The converted file goes to standard output, so the report may not."""

    def show(
        self,
        report: Report,
        render: Callable[[Any], Iterable[str]] = report_lines,
        *,
        among_several: bool = False,
    ) -> None:
        """Prints a job's result, then its warnings and its error."""
        if self.as_json:
            self.print_json(report.to_json())
        elif report.status == "skipped" and not self.quiet:
            self.print_lines([f"skipped {report.source.path}: {report.notes[0].message}"])
        elif not self.quiet and (lines := list(render(report))):
            self.print_lines(lines + [""] * among_several)
        source = f"{plain(report.source.path)}: " * among_several
        for line in note_lines(report.warnings):
            self.message("warning", source + plain(line), "yellow")
        if report.error:
            message = report.error.message
            self.message("error", source * (report.source.path not in message) + message, "red")

    def summary(self, line: str) -> None:
        """With --json it goes to standard error, so that each line of the output is one source."""
        if self.as_json and not self.quiet:
            click.echo(line, err=True)
        elif not self.quiet:
            self.print_lines([line])

    def print_lines(self, lines: Iterable[str]) -> None:
        self._print("".join(f"{plain(line)}\n" for line in lines))

    def print_json(self, document: dict[str, Any]) -> None:
        self._print(json.dumps(document, allow_nan=False) + "\n")

    def message(self, label: str, text: str, colour: str) -> None:
        if not os.environ.get("NO_COLOR"):
            label = click.style(label, fg=colour, bold=True)
        # Indenting further lines keeps a name that holds a newline from posing as a message.
        body = "\n  ".join(plain(line) for line in text.split("\n"))
        click.echo(f"{label}: {body}", err=True)

    def _print(self, text: str) -> None:
        try:
            click.echo(text, nl=False, err=self.data_on_stdout)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):  # as under `| head`, which has seen enough
                raise EnvironmentFault(f"cannot print the report: {error.strerror}") from error
