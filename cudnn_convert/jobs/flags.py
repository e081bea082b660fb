"""Refuses the flags of `convert` that do not apply to its source and target."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import FORMATS

_WHOLE_MODEL_FLAGS = (
    "--signature",
    "--input-node",
    "--output-node",
    "--constant",
    "--input-shape",
    "--model",
    "--streaming",
)


def checked_options(options: Options, origin: Format, target: Format) -> Options:
    """With their defaults filled in."""
    if not options.inputs and (options.batch_first or options.lengths is not None):
        raise UsageError("--batch-first and --lengths describe --inputs and --expect")
    layout = options.layout or target.layouts[0]
    if layout not in target.layouts:
        raise UsageError(f"{target.name} has no {layout} layout, only {target.layouts[0]}")
    given = {
        "--architecture": options.architecture is not None,
        "--model": options.model_key is not None,
        "--input-shape": bool(options.input_shapes),
        "--signature": options.signature is not None,
        "--input-node": bool(options.input_nodes),
        "--output-node": bool(options.output_nodes),
        "--constant": bool(options.constants),
        "--placeholders": options.placeholders,
        "--streaming": options.streaming,
        "--target-forget-bias": options.target_forget_bias is not None,
    }
    for flag in filter(given.get, given):
        _check_flag(flag, origin, target, is_default_layout=layout == target.layouts[0])
    stacks_only = options.stacks_only or bool(options.stacks)
    return replace(options, to=target.name, layout=layout, stacks_only=stacks_only)


def _check_flag(flag: str, origin: Format, target: Format, is_default_layout: bool) -> None:
    every = FORMATS.values()
    sources = [entry.name for entry in every if flag in entry.source_flags]
    if sources and origin.name not in sources:
        raise UsageError(f"{flag} applies only to {' and '.join(sources)} sources")
    targets = [entry.name for entry in every if flag in entry.target_flags]
    if flag in _WHOLE_MODEL_FLAGS:
        targets = [entry.name for entry in every if entry.parts.write_model]
    if targets and not (target.name in targets and is_default_layout):
        raise UsageError(
            f"{flag} applies only to {' and '.join(targets)} targets in the gemm layout"
        )
