"""The `verify` command."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from cudnn_convert.formats import parse_setting
from cudnn_convert.report import Report
from cudnn_convert.verification.report import Comparison, VerifyReport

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
_CHECKS = {"outputs": "outputs", "runtime": "runtime (ran in its real library)"}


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
@click.option("--from-b", type=flags.FORMAT, metavar="FORMAT", help="Like --from, for B.")
@flags.architecture_flag
@click.option("--architecture-b", type=flags.PATH, help="Like --architecture, for B.")
@flags.json_flag
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
def verify(a: Path, b: Path | None, as_json: bool, quiet: bool, **options: Any) -> int:
    """Do the recurrent stacks of A compute what those of B do, or what was recorded?

    On a mismatch the exit code is 1, and the fault is named if undoing it makes the outputs agree.
    """
    from cudnn_convert.verification import job
    from cudnn_convert.verification.request import Request, Side

    about_a = [options.pop(key) for key in ("source_format", "settings", "architecture")]
    about_b = [options.pop(key) for key in ("from_b", "settings_b", "architecture_b")]
    if b is None and any(about_b):
        raise click.UsageError("--set-b, --from-b and --architecture-b need a second checkpoint")
    assume_defaults = options.pop("assume_defaults")
    about_a.append(assume_defaults)
    about_b.append(assume_defaults)
    if DASH in (*options["inputs"], *options["expect"]) or a == b == DASH:
        raise click.UsageError("only one of A and B can be standard input")

    def run(piped: Path) -> Report:
        path_a, path_b = (a, piped) if b == DASH else (piped, b)
        side_b = Side(path_b, *about_b) if path_b else None
        request = Request(Side(path_a, *about_a), side_b, **options)
        return run_one(Job(str(path_a), lambda _: job.verify(request)))

    report = with_source(DASH if b == DASH else a, run)
    if b == DASH and report.target:
        report.source.path, report.target.path = str(a), "-"
    Terminal(as_json, quiet).show(report, _lines)
    return report.exit_code


def _lines(report: Report) -> Iterator[str]:
    if not isinstance(report, VerifyReport) or not (report.checked or report.unpaired):
        return
    yield f"A: {file_label(report.source)}"
    if report.target:
        yield f"B: {file_label(report.target)}"
    if report.comparisons or report.unpaired:
        header = ["A", "B" if report.target else "against", "difference", "tolerance", ""]
        yield ""
        yield from table([header, *map(_row, report.comparisons)] if report.comparisons else [])
        yield from (f"  no partner for {what}" for what in report.unpaired)
        yield ""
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
