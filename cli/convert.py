"""The `convert` command."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.report import Report
from cudnn_convert.core.arrays import FLOAT_NAMES, dtype_named
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.locating import is_packed

from . import flags
from .batch import convert_all, convert_one
from .pipes import DASH, to_standard_output, with_source
from .progress import Progress
from .terminal import Terminal

_EXAMPLES = f"""\b
Examples:
  cudnn-convert convert gpu.h5 cpu.keras
  cudnn-convert convert model.cntk model.safetensors --json
  cudnn-convert convert weights.npy lstm.pt --inputs x.npy --expect y.npy
  cudnn-convert convert release --out-dir cpu --jobs 4 --strict
  curl -sL "$URL" | cudnn-convert convert - - --to onnx > model.onnx

Formats: {", ".join(FORMATS)}.
"""


def _rename(text: str) -> tuple[str, str]:
    old, equals, new = text.rpartition("=")
    if not equals:
        raise UsageError(f"--rename takes OLD=NEW, where NEW may be empty, not {text!r}")
    return old, new


def _input_shape(text: str) -> tuple[int | None, ...]:
    axes = [axis.strip() for axis in text.strip("()[] ").split(",")]
    free = [axis in ("?", "-1", "*") or axis.isidentifier() for axis in axes]
    if not all(f or (a.isdecimal() and int(a)) for a, f in zip(axes, free, strict=True)):
        raise UsageError(f"--input-shape takes sizes and names such as batch,time,40, not {text!r}")
    return tuple(None if f else int(axis) for axis, f in zip(axes, free, strict=True))


def _constant(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and value):
        raise UsageError(f"--constant takes NAME=VALUE, such as keep_prob=1, not {text!r}")
    return name, value


@click.command(epilog=_EXAMPLES, short_help="Convert a checkpoint, and check the result.")
@click.argument("paths", nargs=-1, required=True, type=flags.PATH, metavar="SRC DST | SRC...")
@click.option(
    "--to", type=flags.FORMAT, metavar="FORMAT", help="Default: by DST's extension, else SRC's."
)
@flags.from_flag
@flags.member_flag
@click.option(
    "--layout",
    type=click.Choice(["gemm", "cudnn"], case_sensitive=False),
    help="Default: gemm, for a CPU.",
)
@flags.set_flag
@flags.assume_defaults_flag
@flags.recording_flags
@click.option("--stacks-only", is_flag=True, help="Write the recurrent stacks and nothing else.")
@click.option("--stack", "stacks", multiple=True, metavar="NAME", help="Write only this stack.")
@click.option("--dtype", type=click.Choice(FLOAT_NAMES), help="Convert all floating-point tensors.")
@click.option(
    "--rename",
    "renames",
    multiple=True,
    metavar="OLD=NEW",
    callback=flags.each(_rename),
    help="Replace a prefix of the exported names.",
)
@flags.architecture_flag
@click.option(
    "--target-forget-bias",
    type=float,
    help="TensorFlow: the forget_bias of the cells that will restore the output.",
)
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="SIZES",
    callback=flags.each(_input_shape),
    help="ONNX: an input's shape where the source does not state it, such as batch,time,40.",
)
@click.option("--model", "model_key", metavar="KEY", help="Torch7: the model's key in a table.")
@click.option("--signature", metavar="NAME", help="TensorFlow: which signature is the model.")
@click.option(
    "--input-node", "input_nodes", multiple=True, metavar="NAME", help="TensorFlow: an input."
)
@click.option(
    "--output-node", "output_nodes", multiple=True, metavar="NAME", help="TensorFlow: an output."
)
@click.option(
    "--constant",
    "constants",
    multiple=True,
    metavar="NAME=VALUE",
    callback=flags.each(_constant),
    help="TensorFlow: fix a scalar, such as keep_prob=1.",
)
@click.option(
    "--placeholders", is_flag=True, help="PyTorch source: leave custom layers for you to write."
)
@click.option(
    "--streaming", is_flag=True, help="ONNX, PyTorch source: take and return recurrent states."
)
@click.option("--strict", is_flag=True, help="Exit 4 on any assumption or doubtful inference.")
@click.option("--no-verify", is_flag=True, help="Do not read the output back and compare it.")
@click.option("--runtime", is_flag=True, help="Also run the output in its real library.")
@click.option("--force", "-f", is_flag=True, help="Replace existing files.")
@click.option("--out-dir", type=flags.PATH, metavar="DIR", help="Convert every SRC into DIR.")
@click.option(
    "--jobs", "-j", type=click.IntRange(1), default=1, metavar="N", help="Sources at once."
)
@flags.json_flag
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
def convert(
    paths: tuple[Path, ...],
    out_dir: Path | None,
    jobs: int,
    as_json: bool,
    quiet: bool,
    dtype: str | None,
    no_verify: bool,
    **rest: Any,
) -> int:
    """Convert SRC to DST, or many sources into a folder.

    To the source's own format the whole model is rewritten for a CPU; to another, its weights are
    exported. DST appears only after it was read back and compared. - is standard input or output.
    """
    options = Options(dtype=dtype_named(dtype) if dtype else None, verify=not no_verify, **rest)
    if not math.isfinite(options.target_forget_bias or 0):
        raise click.UsageError("--target-forget-bias must be a finite number")
    if out_dir is not None:
        return convert_all(paths, out_dir, jobs, options, Terminal(as_json, quiet))
    if len(paths) != 2:
        raise click.UsageError("give SRC and DST, or any number of sources with --out-dir DIR")
    source, destination = paths
    if as_json and destination == DASH:
        raise click.UsageError("--json and - cannot both have standard output")
    progress = Progress(["standard input" if source == DASH else str(source)], quiet)
    report = with_source(source, lambda path: _convert(path, destination, options, progress))
    Terminal(as_json, quiet, data_on_stdout=destination == DASH).show(report)
    return report.exit_code


def _convert(source: Path, destination: Path, options: Options, progress: Progress) -> Report:
    if destination != DASH:
        return convert_one(source, destination, options, progress)
    if not options.to and is_packed(source):
        raise UsageError("for standard output from an archive, name the format with --to")
    target = FORMATS[options.to] if options.to else source_format(source, options.source_format)
    # A longer ending such as .weights.h5 chooses a form of the format, so the source's is kept.
    kept = [
        end
        for end in target.other_extensions
        if end.count(".") > 1 and source.name.lower().endswith(end)
    ]
    name = "model" + (kept[0] if kept else target.single_file_extension or target.extension)
    return to_standard_output(name, lambda path: convert_one(source, path, options, progress))
