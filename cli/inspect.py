"""The `inspect` command."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from cudnn_convert.checkpoint.open_facts import describe_open
from cudnn_convert.checkpoint.report import Report, StackReport
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.jobs import inspect as inspection
from cudnn_convert.jobs.inspect import InspectReport, TensorSummary

from . import flags
from .many import finish, skipping_data, sources_among
from .pipes import DASH, with_source
from .render import file_label, remark_lines, stack_table
from .terminal import Terminal
from .workers import Job, run_all, run_one

_EXAMPLES = """\b
Examples:
  cudnn-convert inspect model.h5
  cudnn-convert inspect weights.npy --set input_size=40
  cudnn-convert inspect release --fail-on-cudnn --quiet
  cudnn-convert inspect model.t7 --check-values --json | jq .non_finite
"""


@click.command(epilog=_EXAMPLES, short_help="Say what a checkpoint holds, and what to run next.")
@click.argument("sources", nargs=-1, required=True, type=flags.PATH, metavar="SRC...")
@flags.from_flag
@flags.member_flag
@flags.set_flag
@flags.assume_defaults_flag
@flags.architecture_flag
@click.option("--check-values", is_flag=True, help="Load the weights; warn of NaN and infinity.")
@click.option("--fail-on-cudnn", is_flag=True, help="Exit 1 if a source needs a GPU.")
@flags.json_flag
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
def inspect(sources: tuple[Path, ...], as_json: bool, quiet: bool, **options: Any) -> int:
    """Say what each checkpoint holds, what keeps it off a CPU, and how to convert it."""
    terminal, skipped, reports = Terminal(as_json, quiet), [], []
    if DASH not in sources and (sources[1:] or sources[0].is_dir()):
        listing = sources_among(sources, options["source_format"])
        sources, skipped = tuple(each.path for each in listing.checkpoints), listing.skipped
    for report in _reports(sources, options):
        terminal.show(report, _lines, among_several=len(sources) + len(skipped) > 1)
        reports.append(report)
    return finish(terminal, reports, skipped, "inspected")


def _reports(sources: tuple[Path, ...], options: dict[str, Any]) -> Iterator[Report]:
    def job(source: Path, path: Path) -> Job:
        return Job(str(path), functools.partial(_inspect, path, options | {"shown_as": source}))

    if len(sources) > 1 and DASH not in sources:
        jobs = [Job(str(s), functools.partial(skipping_data, s, job(s, s).run)) for s in sources]
        yield from (report for _, report in run_all(jobs, 1, lambda _: None))
        return
    for source in sources:
        yield with_source(source, lambda path: run_one(job(source, path)))  # noqa: B023


def _inspect(path: Path, options: dict[str, Any], _: Callable[[str], None]) -> Report:
    return inspection.inspect(path, **options)


def _lines(report: Report) -> Iterator[str]:
    if not isinstance(report, InspectReport) or report.other_tensors is None:
        return
    yield file_label(report.source)
    yield ""
    if report.stacks or not report.buffers:
        yield from stack_table(report.stacks)
        yield ""
    for stack in report.stacks:
        yield f"{stack.name}: {_origins(stack)}"
        if stack.departures:
            yield f"{stack.name}: unlike cuDNN's cell, it has {' and '.join(stack.departures)}"
        if stack.shares_weights_with:
            yield f"{stack.name}: has the weights of {stack.shares_weights_with}"
    for buffer in report.buffers:
        first, *choices = buffer.problem.split("\n")
        yield f"undescribed buffer: {first}"
        yield from (f"  {choice.strip()}" for choice in choices)
    if report.open_facts:
        yield "open facts, which --set gives:"
        yield from describe_open(report.open_facts)
    yield from (f"no stack: {refusal}" for refusal in report.refusals)
    yield f"other tensors: {_summary(report.other_tensors)}"
    yield from remark_lines(report)
    if report.non_finite is not None:
        count = counted(len(report.non_finite), "tensor")
        yield f"values: NaN or infinite in {count}" if report.non_finite else "values: all finite"
    blockers = listed(inspection.cudnn_parts(report), 20)
    yield f"keeps it off a CPU: {blockers or 'nothing'}"
    if report.next_command:
        yield f"next: {report.next_command}"
    elif report.buffers:
        yield "next: cudnn-convert convert SRC DST, with the flags of the right shape"
    elif report.open_facts and not report.refusals:
        yield "next: cudnn-convert convert SRC DST, with --set for each open fact"


def _origins(stack: StackReport) -> str:
    facts: dict[str, list[str]] = {}
    for key, origin in stack.origins.items():
        facts.setdefault(origin, []).append(key)
    words = {"stated": "stated by the file", "given": "given by --set"}
    return "; ".join(f"{words.get(o, o)}: {', '.join(keys)}" for o, keys in facts.items())


def _summary(tensors: TensorSummary) -> str:
    if not tensors.count:
        return "none"
    names = ", ".join(f"{name} {shape}" for name, shape in tensors.largest.items())
    rest = ", ..." * (tensors.count > len(tensors.largest))
    kinds = ", ".join(tensors.dtypes)
    return f"{tensors.count:,} with {counted(tensors.values, 'value')} ({kinds}): {names}{rest}"
