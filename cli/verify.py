"""The `verify` command."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.checks.verify.report import Comparison, VerifyReport
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks import parse_setting

from . import flags
from .pipes import DASH, with_source
from .render import file_label, remark_lines, table
from .terminal import Terminal
from .workers import Job, run_one

_EXAMPLES = """\b
Examples:
  cudnn-convert verify original.h5 port.pt
  cudnn-convert verify port.pt --inputs x.npy --expect y.npy --batch-first --stack encoder
  cudnn-convert verify weights.npy --inputs x.npy --expect y.npy    finds a bare buffer's shape
  cudnn-convert verify model.onnx --runtime --inputs x.npy --expect y.npy
"""
_CHECKS = {
    "outputs": "outputs",
    "weights": "weights (outside the stacks)",
    "runtime": "runtime (ran in its real library)",
}
_SECONDS_BEFORE_VERDICT = 1.0
"""A quick search prints the verdict and the cause together."""


@click.command(epilog=_EXAMPLES, short_help="Compare checkpoints, and name what is wrong.")
@click.argument("a", type=flags.PATH)
@click.argument("b", type=flags.PATH, required=False)
@flags.recording_flags
@click.option("--stack", "stacks", multiple=True, metavar="NAME", help="Only this stack of A.")
@click.option("--tolerance", type=float, help="Default: by dtype, 5e-5 for float32.")
@click.option(
    "--runtime", is_flag=True, help="Run in the real library; with --inputs, the whole model."
)
@flags.set_flag
@click.option(
    "--set-b",
    "settings_b",
    multiple=True,
    metavar="[STACK:]KEY=VALUE",
    callback=flags.each(parse_setting),
    help="Like --set, for B.",
)
@flags.assume_defaults_flag
@flags.from_flag
@flags.member_flag
@click.option("--from-b", type=flags.FORMAT, metavar="FORMAT", help="Like --from, for B.")
@flags.architecture_flag
@click.option("--architecture-b", type=flags.PATH, help="Like --architecture, for B.")
@flags.json_flag
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
def verify(a: Path, b: Path | None, as_json: bool, quiet: bool, **options: Any) -> int:
    """Does A have the stacks and the other weights of B, or compute what was recorded?

    On a mismatch the exit code is 1, and the error is named if undoing it makes the outputs agree.
    """
    from cudnn_convert.checks.verify.request import Request, Side
    from cudnn_convert.jobs import verify as job

    about_a = [options.pop(key) for key in ("source_format", "settings", "architecture")]
    about_b = [options.pop(key) for key in ("from_b", "settings_b", "architecture_b")]
    if b is None and any(about_b):
        raise click.UsageError("--set-b, --from-b and --architecture-b need a second checkpoint")
    assume_defaults = options.pop("assume_defaults")
    about_a += [assume_defaults, options.pop("member")]
    about_b.append(assume_defaults)
    if DASH in (*options["inputs"], *options["expect"]) or a == b == DASH:
        raise click.UsageError("only one of A and B can be standard input")

    terminal = Terminal(as_json, quiet)

    def run(piped: Path) -> Report:
        path_a, path_b = (a, piped) if b == DASH else (piped, b)
        side_b = Side(path_b, *about_b) if path_b else None
        request = Request(Side(path_a, *about_a), side_b, **options)
        work = Job(str(path_a), lambda tell: job.verify(replace(request, announce=tell)))
        verdict = _EarlyVerdict(terminal)
        return verdict.kept_in(run_one(work, verdict.watch))

    report = with_source(DASH if b == DASH else a, run)
    if b == DASH and report.target:
        report.source.path, report.target.path = str(a), "-"
    terminal.show(report, _lines)
    return report.exit_code


@dataclass
class _EarlyVerdict:
    """A mismatch, which the worker tells before it searches for the cause."""

    terminal: Terminal
    text: str = ""
    show_at: float = math.inf

    def watch(self, stages: dict[int, str]) -> None:
        if not self.text and stages.get(0, "starting") != "starting":
            self.text, self.show_at = stages[0], time.monotonic() + _SECONDS_BEFORE_VERDICT
        if time.monotonic() > self.show_at and not self.terminal.quiet:
            self.show_at = math.inf
            self.terminal.message("mismatch", f"{self.text}\nsearching for the cause", "red")

    def kept_in(self, report: Report) -> Report:
        """The search may end the worker, as when the system kills it for its memory."""
        if not self.text or not report.error or report.exit_code == CheckFailed.exit_code:
            return report
        kept = VerifyReport(report.source)
        ending = f"the search for a cause was given up: {report.error.message}"
        kept.fail(CheckFailed(f"{self.text}\n{ending}"))
        return kept


def _lines(report: Report) -> Iterator[str]:
    if not isinstance(report, VerifyReport) or not (report.checked or report.unpaired):
        return
    yield f"A: {file_label(report.source)}"
    if report.target:
        yield f"B: {file_label(report.target)}"
    if report.exit_code == Refused.exit_code:
        return  # an "ok" would rest on what the error says is missing
    if report.comparisons or report.unpaired:
        header = ["A", "B" if report.target else "against", "difference", "tolerance", ""]
        yield ""
        yield from table([header, *map(_row, report.comparisons)] if report.comparisons else [])
        yield from (f"  no partner for {what}" for what in report.unpaired)
        yield ""
    if report.weights:
        equal = sum(weight.ok for weight in report.weights)
        verdict = "ok" if equal == len(report.weights) else "DIFFER"
        yield f"other weights: {verdict}, {equal:,} of {counted(len(report.weights), 'pair')} equal"
    if report.unpaired_weights:
        yield f"not compared, for lack of a partner: {listed(report.unpaired_weights, 20)}"
    for found in report.identified:
        yield f"{found.name} is {found.description}:"
        yield f"  {found.flags}"
    yield from remark_lines(report)
    yield "checked: " + (", ".join(_CHECKS[check] for check in report.checked) or "nothing")


def _row(result: Comparison) -> list[str]:
    difference = "-" if result.difference is None else f"{result.difference:.2g}"
    verdict = "ok" if result.ok else "DIFFERS"
    return [
        result.label,
        " + ".join(result.partners),
        difference,
        f"{result.tolerance:.2g}",
        verdict,
    ]
