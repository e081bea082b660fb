"""Flags and argument types that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cudnn_convert.errors import UsageError
from cudnn_convert.facts import KEYS, Setting
from cudnn_convert.formats import FORMATS

PATH = click.Path(readable=False, allow_dash=True, path_type=Path)
"""Completes as a path. Whether it exists is the library's business: a prefix does not."""
FORMAT = click.Choice(list(FORMATS), case_sensitive=False)


def each(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that parses every value of a repeatable flag."""

    def callback(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[object]:
        try:
            return [parse(text) for text in texts]
        except UsageError as fault:
            raise click.UsageError(str(fault)) from None

    return callback


set_flag = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[STACK:]KEY=VALUE",
    callback=each(Setting.parse),
    help=f"A fact that the source does not state. Keys: {', '.join(KEYS)}.",
)
from_flag = click.option(
    "--from", "source_format", type=FORMAT, metavar="FORMAT", help="Skip detection of the source."
)
architecture_flag = click.option(
    "--architecture", type=PATH, help="Keras: the to_json() file of a weights-only source."
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
