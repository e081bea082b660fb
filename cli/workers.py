"""Runs jobs in child processes.

A damaged file can crash a native library. The parent outlives that, cleans up and reports it,
and it answers Ctrl-C at once even while the library does not.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.containers.publish import STOP_SIGNALS, remove_leftovers
from cudnn_convert.core.record import record
from cudnn_convert.errors import ConvertError, EnvironmentFault, UnreadableSource
from cudnn_convert.frameworks.locating import unpacking_prefix

from .jobs import Stopped, attempt, failure, stop_on_signals

_CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")  # on macOS it is unsafe
_TICK_SECONDS = 0.25
_GRACE_SECONDS = 2.0


@record
class Job:
    source: str
    run: Callable[[Callable[[str], None]], Report]
    """Takes a function to call with the name of each stage."""
    destination: Path | None = None


def run_one(job: Job, watch: Callable[[dict[int, str]], None] = lambda _: None) -> Report:
    if not _CAN_FORK:  # a fresh interpreter would double the time of a small job
        return attempt(job.source, lambda: job.run(lambda stage: watch({0: stage})))
    ((_, report),) = run_all([job], 1, watch)
    return report


def run_all(
    jobs: Sequence[Job], at_once: int, watch: Callable[[dict[int, str]], None]
) -> Generator[tuple[int, Report]]:
    """Yields each job's index and report as it ends. `watch` often gets the running stages."""
    waiting = deque(range(len(jobs)))
    workers: list[_Worker] = []
    try:
        while waiting or any(worker.busy for worker in workers):
            workers = [worker for worker in workers if not worker.pipe.closed]
            while len(workers) < min(at_once, len(waiting)):
                workers.append(_Worker(jobs, workers))
            for worker in workers:
                if waiting and not worker.busy:
                    worker.start(waiting.popleft())
            busy = [worker for worker in workers if worker.busy]
            ready = wait([worker.pipe for worker in busy], _TICK_SECONDS)
            for worker in busy:
                if worker.pipe in ready and (report := worker.receive()):
                    yield worker.index, report
            watch({worker.index: worker.stage for worker in busy if worker.busy})
    finally:
        for worker in workers:
            worker.interrupt()
        for worker in workers:
            worker.finish()


class _Worker:
    """One process, which takes job after job so that a heavy library is imported once."""

    def __init__(self, jobs: Sequence[Job], siblings: Sequence[_Worker]) -> None:
        context: Any = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")
        self._jobs = jobs
        self._old_data: Path | None = None
        self.index, self.stage, self.busy = 0, "", False
        self.pipe, far_end = context.Pipe()
        inherited = [worker.pipe for worker in (self, *siblings)] if _CAN_FORK else []
        self._process = context.Process(target=_serve, args=(jobs, far_end, inherited))
        self._process.start()
        far_end.close()

    def start(self, index: int) -> None:
        self.index, self.stage, self.busy = index, "starting", True
        with suppress(OSError):  # if it has died, `receive` will say so
            self.pipe.send(index)

    def receive(self) -> Report | None:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.finish()
            message = failure(self._jobs[self.index].source, self._cause_of_death())
        if isinstance(message, Report):
            self.busy = False
            return message
        self.stage = message
        return None

    def interrupt(self) -> None:
        if self.busy:
            self._process.terminate()
        self.pipe.close()

    def finish(self) -> None:
        self.pipe.close()
        # Renames must never be cut short, but a library that ignores us may be.
        self._process.join(None if self.stage == "publishing" else _GRACE_SECONDS)
        self._process.kill()
        self._process.join()
        if self.busy:
            for folder in Path(tempfile.gettempdir()).glob(
                unpacking_prefix(self._process.pid) + "*"
            ):
                shutil.rmtree(folder, ignore_errors=True)
        if self.busy and (destination := self._jobs[self.index].destination):
            self._old_data = remove_leftovers(destination, self._process.pid)

    def _cause_of_death(self) -> ConvertError:
        code, source = self._process.exitcode, self._jobs[self.index].source
        if self._old_data:
            return EnvironmentFault(
                f"killed while replacing files; the old are in {self._old_data}"
            )
        if code - 128 in STOP_SIGNALS:
            raise Stopped(code - 128)
        if code < 0 and signal.Signals(-code).name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE"):
            cause = signal.strsignal(-code)
            return UnreadableSource(f"{source} is probably damaged: a library crashed ({cause})")
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return EnvironmentFault(f"the work on {source} was ended ({how}): is memory short?")


def _serve(jobs: Sequence[Job], pipe: Connection, inherited: Sequence[Connection]) -> None:
    # With these closed, the parent's death fails our next message, and nothing is published.
    for end in inherited:
        end.close()
    try:
        stop_on_signals()
        with suppress(EOFError, OSError):
            while True:
                job = jobs[pipe.recv()]
                pipe.send(attempt(job.source, lambda: job.run(pipe.send)))  # noqa: B023
    except Stopped as stop:
        sys.exit(128 + stop.signal)
