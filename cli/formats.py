"""The `formats` command."""

from __future__ import annotations

import click

from cudnn_convert.checkpoint.report import SCHEMA
from cudnn_convert.frameworks import FORMATS

from . import flags
from .render import table
from .terminal import Terminal

_KEYS = ("name", "summary", "extensions", "layouts", "carries", "rewrites", "extra")


@click.command(epilog="Example: cudnn-convert formats --json | jq -r '.formats[].name'")
@flags.json_flag
def formats(as_json: bool) -> int:
    """List the formats."""
    if as_json:
        entries = [{key: getattr(entry, key) for key in _KEYS} for entry in FORMATS.values()]
        Terminal().print_json({"schema": SCHEMA, "ok": True, "formats": entries, "error": None})
        return 0
    rows = [
        [f.name, " ".join(f.extensions) or "-", " ".join(f.layouts), f.extra or "-", f.summary]
        for _, f in sorted(FORMATS.items())
    ]
    Terminal().print_lines(table([["format", "extensions", "layouts", "needs", "files"], *rows]))
    return 0
