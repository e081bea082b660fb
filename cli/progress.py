"""Shows long work on standard error: bars at a terminal, plain lines otherwise."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from .render import plain

if TYPE_CHECKING:
    import rich.progress

_STAGES = ("starting", "reading", "writing", "checking", "running", "publishing")
_SECONDS_BEFORE_BARS = 1.0
_SECONDS_BETWEEN_LINES = 15.0


class Progress:
    def __init__(self, sources: Sequence[str], quiet: bool) -> None:
        self._names = [plain(source) for source in sources]
        self._quiet = quiet
        self._at_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started = self._last_line = time.monotonic()
        self._finished = 0
        self._bars: rich.progress.Progress | None = None

    def watch(self, stages: dict[int, str]) -> None:
        """Takes the stage of each running job, by the index of its source."""
        now = time.monotonic()
        if self._quiet or not stages:
            return
        if self._at_terminal and now - self._started > _SECONDS_BEFORE_BARS:
            self._draw(stages, now - self._started)
        elif not self._at_terminal and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            for index, stage in stages.items():
                click.echo(f"{stage} {self._names[index]} ({now - self._started:.0f} s)", err=True)

    def count(self, index: int, status: str) -> None:
        """One of several sources is done."""
        self._finished += 1
        if not self._quiet and not self._at_terminal:
            verdict = "converted" if status == "done" else status
            place = f"[{self._finished}/{len(self._names)}]"
            click.echo(f"{place} {verdict} {self._names[index]}", err=True)

    def clear(self) -> None:
        """Takes the bars off the screen, so that something else can be printed."""
        if self._bars:
            self._bars.stop()
            self._bars = None

    def _draw(self, stages: dict[int, str], seconds: float) -> None:
        bars = self._bars = self._bars or _new_bars()
        for task in bars.task_ids:
            bars.remove_task(task)
        total = len(self._names)
        rows = [(self._names[i], _STAGES.index(s), len(_STAGES), s) for i, s in stages.items()]
        if total > 1:
            rows.append(("all sources", self._finished, total, f"{self._finished}/{total}"))
        for name, done, of, status in rows:
            bars.add_task(name[-40:], completed=done, total=of, status=f"{status} {seconds:.0f} s")
        bars.refresh()


def _new_bars() -> rich.progress.Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,  # a thread would not survive the forking of further workers
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    return bars
