"""What `convert --out-dir` and `inspect` share: finding many sources, and summing them up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.errors import NoCheckpoint, UnreadableSource
from cudnn_convert.frameworks import format_named
from cudnn_convert.frameworks.folders import GLOBAL_STEP, Found, Listing, list_sources

from .terminal import Terminal


def sources_among(
    paths: Sequence[Path], format_name: str | None, ignored: Collection[Path] = ()
) -> Listing:
    """A lone file is a source whatever it is, and so is each file that --from speaks of."""
    listing = list_sources(paths, ignored, GLOBAL_STEP)
    insisted = [
        path for path in listing.skipped if path in paths and (format_name or not paths[1:])
    ]
    format = format_named(format_name) if format_name else None
    listing.checkpoints += [Found(path, format, {path}) for path in insisted]
    if not listing.checkpoints:
        raise UnreadableSource(f"no checkpoint is in {', '.join(map(str, paths[:5]))}")
    # A folder that is one checkpoint has one report.
    is_one = [each.path for each in listing.checkpoints] == list(paths)
    listing.skipped = [] if is_one else [path for path in listing.skipped if path not in insisted]
    return listing


def skipping_data(
    path: Path, job: Callable[[Callable[[str], None]], Report], progress: Callable[[str], None]
) -> Report:
    """Runs the job of one source among many, where an archive of other files is no error."""
    try:
        return job(progress)
    except NoCheckpoint:
        return Report.skipped(path, "it is an archive without a checkpoint")


def finish(
    terminal: Terminal, reports: Sequence[Report], skipped: Sequence[Path], done: str
) -> int:
    """Lists what was skipped, prints the summary, and gives the highest exit code."""
    # Only reading a checkpoint shows some of its files, such as ONNX's external data.
    read = {Path(file) for report in reports for file in report.source.files}
    every = [*reports, *(Report.skipped(path) for path in skipped if path not in read)]
    for report in every[len(reports) :]:
        terminal.show(report, among_several=True)
    if every[1:]:
        counts = Counter[str](report.status for report in every)
        words = {"done": done, "unchanged": "unchanged", "skipped": "skipped", "failed": "failed"}
        terminal.summary(
            ", ".join(f"{counts[s]} {word}" for s, word in words.items() if s in counts)
        )
    if all(report.status == "skipped" for report in every):
        raise UnreadableSource("none of the sources is a checkpoint")
    return max(report.exit_code for report in every)
