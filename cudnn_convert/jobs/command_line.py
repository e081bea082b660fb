"""A `convert` command as text that can be pasted into a shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cudnn_convert.checkpoint.settings import Setting

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.options import Options


def convert_command(
    source: Path, destination: Path, options: Options, settings: Iterable[Setting] = ()
) -> str:
    """With the flags that `options` stands for, and further settings."""
    flags = [*_flags(options), *map(str, (*options.settings, *settings))]
    place = shell_word(destination)
    if options.makes_folder:
        place = f"--out-dir {shell_word(destination.parent)}"
    return " ".join(["cudnn-convert convert", shell_word(source), place, *flags])


def shell_word(path: Path) -> str:
    """A path as one word of a shell command, which stays text in a terminal too."""
    text = f"./{path}" if re.match("-.", str(path)) else str(path)
    if text.isprintable():
        return shlex.quote(text)
    plain = re.compile(rb"[^A-Za-z0-9./_ -]")
    return "$'" + plain.sub(lambda m: b"\\x%02x" % m[0][0], os.fsencode(text)).decode() + "'"


def _flags(options: Options) -> Iterator[str]:
    shapes = [",".join(str(size or "?") for size in shape) for shape in options.input_shapes]
    values: list[tuple[str, object]] = [
        ("--to", options.to),
        ("--from", options.source_format),
        ("--member", options.member),
        ("--layout", options.layout),
        ("--dtype", None if options.dtype is None else options.dtype.name),
        ("--architecture", options.architecture),
        ("--target-forget-bias", options.target_forget_bias),
        ("--model", options.model_key),
        ("--signature", options.signature),
        *(("--input-node", name) for name in options.input_nodes),
        *(("--output-node", name) for name in options.output_nodes),
        *(("--constant", f"{name}={value}") for name, value in options.constants),
        *(("--stack", name) for name in options.stacks),
        *(("--rename", f"{old}={new}") for old, new in options.renames),
        *(("--input-shape", shape) for shape in shapes),
        *(("--inputs", path) for path in options.inputs if isinstance(path, Path)),
        *(("--expect", path) for path in options.expect if isinstance(path, Path)),
        ("--lengths", _lengths(options)),
    ]
    for flag, value in values:
        if value is not None:
            word = shell_word(value) if isinstance(value, Path) else shlex.quote(str(value))
            yield f"{flag} {word}"
    switches = {
        "--stacks-only": options.stacks_only,
        "--batch-first": options.batch_first,
        "--assume-defaults": options.assume_defaults,
        "--placeholders": options.placeholders,
        "--streaming": options.streaming,
        "--strict": options.strict,
        "--no-verify": not options.verify,
        "--runtime": options.runtime,
        "--force": options.force,
    }
    yield from (flag for flag, given in switches.items() if given)


def _lengths(options: Options) -> Path | str | None:
    lengths = options.lengths
    return lengths if lengths is None or isinstance(lengths, Path) else ",".join(map(str, lengths))
