"""The command's jobs as functions. Each keyword is the flag of the same name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from cudnn_convert import pipeline
from cudnn_convert.arrays import FLOATS
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import UsageError
from cudnn_convert.facts import Setting
from cudnn_convert.loading import load_checkpoint
from cudnn_convert.options import Options
from cudnn_convert.report import Report
from cudnn_convert.rnn.stack import LayoutName

PathLike: TypeAlias = str | os.PathLike[str]
FactsLike: TypeAlias = Mapping[str, object] | Iterable[str]
"""What --set gives: `{"cell": "gru", "encoder:hidden_size": 7}` or `["cell=gru"]`."""


def load(
    source: PathLike,
    *,
    source_format: str | None = None,
    facts: FactsLike = (),
    architecture: PathLike | None = None,
) -> Checkpoint:
    """Describes a checkpoint. Weights are read only when a tensor's `load` is called."""
    return load_checkpoint(Path(source), source_format, _settings(facts), _path(architecture))


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: str | None = None,
    source_format: str | None = None,
    layout: LayoutName | None = None,
    facts: FactsLike = (),
    stacks_only: bool = False,
    stacks: Sequence[str] = (),
    dtype: str | None = None,
    rename: Mapping[str, str] | None = None,
    architecture: PathLike | None = None,
    target_forget_bias: float | None = None,
    input_shapes: Sequence[tuple[int | None, ...]] = (),
    model: str | None = None,
    strict: bool = False,
    verify: bool = True,
    runtime: bool = False,
    force: bool = False,
) -> Report:
    """Converts and checks a checkpoint. On a `ConvertError` the destination is as it was."""
    if dtype is not None and dtype not in FLOATS:
        raise UsageError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    options = Options(
        to=to,
        source_format=source_format,
        layout=layout,
        settings=_settings(facts),
        stacks_only=stacks_only,
        stacks=stacks,
        dtype=FLOATS[dtype] if dtype else None,
        renames=list((rename or {}).items()),
        architecture=_path(architecture),
        target_forget_bias=target_forget_bias,
        input_shapes=input_shapes,
        model_key=model,
        strict=strict,
        verify=verify,
        runtime=runtime,
        force=force,
    )
    return pipeline.convert(Path(source), Path(destination), options)


def _settings(facts: FactsLike) -> list[Setting]:
    texts = [f"{k}={v}" for k, v in facts.items()] if isinstance(facts, Mapping) else facts
    return [Setting.parse(text) for text in texts]


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
