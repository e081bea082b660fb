"""The `inspect` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from cudnn_convert import inspection

from . import flags
from .pipes import with_source
from .render import file_label, stack_table
from .terminal import Terminal


@click.command()
@click.argument("sources", nargs=-1, required=True, type=flags.PATH, metavar="SRC...")
@flags.from_flag
@flags.set_flag
@flags.architecture_flag
@click.option("--fail-on-cudnn", is_flag=True, help="Exit 1 if a source needs a GPU.")
@flags.json_flag
def inspect(sources: tuple[Path, ...], as_json: bool, **options: Any) -> int:
    """Say what a checkpoint holds, and what keeps it off a CPU."""
    code = 0
    for source in sources:
        report = with_source(source, lambda path: inspection.inspect(path, **options))
        Terminal(as_json).show(report, lambda r: [file_label(r.source), *stack_table(r.stacks)])
        code = max(code, report.exit_code)
    return code
