"""Runs conversions, one or many, with their progress on display."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.report import Report
from cudnn_convert.errors import EnvironmentFault, UsageError
from cudnn_convert.jobs import convert as pipeline
from cudnn_convert.jobs.destinations import plan_destinations

from .many import finish, skipping_data, sources_among
from .pipes import DASH
from .progress import Progress
from .terminal import Terminal
from .workers import Job, run_all, run_one


def convert_one(source: Path, destination: Path, options: Options, progress: Progress) -> Report:
    try:
        return run_one(_job(source, destination, options), progress.watch)
    finally:
        progress.clear()


def convert_all(
    sources: Sequence[Path], folder: Path, at_once: int, options: Options, terminal: Terminal
) -> int:
    """Reports in the order of the sources, and returns the highest exit code."""
    if DASH in (*sources, folder):
        raise UsageError("- cannot be combined with --out-dir")
    listing = sources_among(sources, options.source_format, [folder.resolve()])
    planned = plan_destinations(sources, listing.checkpoints, folder, options.to)
    options = replace(options, makes_folder=True, copies_unchanged=options.to is None)
    jobs = [_job(p.source, p.destination, replace(options, to=p.format)) for p in planned]
    if jobs[1:]:
        jobs = [replace(job, run=partial(skipping_data, Path(job.source), job.run)) for job in jobs]
    progress = Progress([job.source for job in jobs], terminal.quiet)
    reports: dict[int, Report] = {}
    shown, made = 0, list[Path]()
    try:
        for plan in planned:
            _make_folder(plan.destination.parent, made)
        with closing(run_all(jobs, at_once, progress.watch)) as results:
            for index, report in results:
                reports[index] = report
                progress.clear()
                progress.count(index, report.status)
                while shown in reports:
                    terminal.show(reports[shown], among_several=True)
                    shown += 1
    finally:
        progress.clear()
        for path in reversed(made):
            with suppress(OSError):  # all but those that failures left empty
                path.rmdir()
    return finish(terminal, list(reports.values()), listing.skipped, "converted")


def _job(source: Path, destination: Path, options: Options) -> Job:
    return Job(str(source), partial(_convert, source, destination, options), destination)


def _convert(
    source: Path, destination: Path, options: Options, progress: Callable[[str], None]
) -> Report:
    return pipeline.convert(source, destination, replace(options, progress=progress))


def _make_folder(folder: Path, made: list[Path]) -> None:
    made += [path for path in (*reversed(folder.parents), folder) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EnvironmentFault(f"cannot make the folder {folder}: {error.strerror}") from error
