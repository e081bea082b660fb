"""Flags and argument types that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cudnn_convert.checkpoint.settings import KEYS
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import FORMATS, parse_setting

PATH = click.Path(readable=False, allow_dash=True, path_type=Path)
"""Completes as a path. Whether it exists is the library's business: a prefix does not."""
FORMAT = click.Choice(list(FORMATS), case_sensitive=False)


def each(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A callback that parses every value of a repeatable flag."""

    def callback(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[object]:
        try:
            return [parse(text) for text in texts]
        except UsageError as error:
            raise click.UsageError(str(error)) from None

    return callback


def _lengths(_: click.Context, __: click.Parameter, text: str | None) -> Path | list[int] | None:
    if text and re.fullmatch(r"[0-9]{1,18}(, ?[0-9]{1,18})*", text):
        return [int(length) for length in text.split(",")]
    return None if text is None else Path(text)


def recording_flags(command: Callable[..., int]) -> Callable[..., int]:
    """--inputs and --expect, and the flags that describe their arrays."""
    input_help = (
        "A recorded input: (time, batch, features) as .npy, or a pickled list of sequences."
    )
    options = [
        click.option("--inputs", multiple=True, type=PATH, help=input_help),
        click.option("--expect", multiple=True, type=PATH, help="The output recorded for it."),
        click.option("--batch-first", is_flag=True, help="The arrays are (batch, time, features)."),
        click.option(
            "--lengths",
            metavar="FILE|N,N...",
            callback=_lengths,
            help="Each padded sequence's length.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


set_flag = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[STACK:]KEY=VALUE",
    callback=each(parse_setting),
    help=f"A fact that the source does not state, such as {', '.join(KEYS)}.",
)
assume_defaults_flag = click.option(
    "--assume-defaults", is_flag=True, help="Take the framework's default for every open fact."
)
from_flag = click.option(
    "--from", "source_format", type=FORMAT, metavar="FORMAT", help="Skip detection of the source."
)
member_flag = click.option(
    "--member", metavar="PATH", help="The checkpoint in an archive that holds several."
)
architecture_flag = click.option(
    "--architecture", type=PATH, help="Keras: the to_json() file of a weights-only source."
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
