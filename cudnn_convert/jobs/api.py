"""The command's jobs as functions. Each keyword is the flag of the same name."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL, describe_open, needed_facts
from cudnn_convert.checkpoint.report import Report
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.arrays import FLOAT_NAMES, Array, dtype_named
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks import parse_setting
from cudnn_convert.frameworks.loading import load_checkpoint
from cudnn_convert.frameworks.locating import located
from cudnn_convert.rnn.stack import LayoutName

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.options import Recorded
    from cudnn_convert.checks.verify.report import VerifyReport
    from cudnn_convert.jobs.inspect import InspectReport

PathLike: TypeAlias = str | os.PathLike[str]
FactsLike: TypeAlias = Mapping[str, object] | Iterable[str]
"""What --set gives: `{"cell": "gru", "encoder:hidden_size": 7}` or `["cell=gru"]`."""
RecordedLike: TypeAlias = PathLike | Array | list[Array]
"""A file, an array, or a list with one (time, features) array for each sequence."""

_UNPACKED = ExitStack()
"""The archives that `load` has unpacked. Their tensors may be read until Python exits."""
atexit.register(_UNPACKED.close)


def load(
    source: PathLike,
    *,
    source_format: str | None = None,
    member: str | None = None,
    facts: FactsLike = (),
    assume_defaults: bool = False,
    architecture: PathLike | None = None,
) -> Checkpoint:
    """Describes a checkpoint. Weights are read only when a tensor's `load` is called.

    Raises `Refused` if the weights or equations depend on a fact that the file does not show.
    """
    given = Facts(_settings(facts), _path(architecture), assume_defaults)
    found = _UNPACKED.enter_context(located(Path(source), source_format, member))
    checkpoint = load_checkpoint(found.path, source_format, given)
    if needed := needed_facts(checkpoint, WEIGHT_NEUTRAL):
        head = f"{source} does not show these facts; pass them as `facts`:"
        raise Refused("\n".join([head, *describe_open(needed)]))
    return checkpoint


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: str | None = None,
    source_format: str | None = None,
    member: str | None = None,
    layout: LayoutName | None = None,
    facts: FactsLike = (),
    assume_defaults: bool = False,
    inputs: RecordedLike | tuple[RecordedLike, ...] = (),
    expect: RecordedLike | tuple[RecordedLike, ...] = (),
    batch_first: bool = False,
    lengths: PathLike | Sequence[int] | Array | None = None,
    stacks_only: bool = False,
    stacks: Sequence[str] = (),
    dtype: str | None = None,
    rename: Mapping[str, str] | None = None,
    architecture: PathLike | None = None,
    target_forget_bias: float | None = None,
    input_shapes: Sequence[tuple[int | None, ...]] = (),
    model: str | None = None,
    signature: str | None = None,
    input_nodes: Sequence[str] = (),
    output_nodes: Sequence[str] = (),
    constants: Mapping[str, float | bool] | None = None,
    placeholders: bool = False,
    streaming: bool = False,
    strict: bool = False,
    verify: bool = True,
    runtime: bool = False,
    force: bool = False,
) -> Report:
    """Converts and checks a checkpoint. On a `ConvertError` the destination is as it was."""
    from cudnn_convert.checkpoint.options import Options
    from cudnn_convert.jobs import convert as pipeline

    if dtype is not None and dtype not in FLOAT_NAMES:
        raise UsageError(f"dtype must be one of {', '.join(FLOAT_NAMES)}, not {dtype!r}")
    options = Options(
        to=to,
        source_format=source_format,
        member=member,
        layout=layout,
        settings=_settings(facts),
        assume_defaults=assume_defaults,
        inputs=_recorded(inputs),
        expect=_recorded(expect),
        batch_first=batch_first,
        lengths=_lengths(lengths),
        stacks_only=stacks_only,
        stacks=stacks,
        dtype=dtype_named(dtype) if dtype else None,
        renames=list((rename or {}).items()),
        architecture=_path(architecture),
        target_forget_bias=target_forget_bias,
        input_shapes=input_shapes,
        model_key=model,
        signature=signature,
        input_nodes=input_nodes,
        output_nodes=output_nodes,
        constants=[(name, str(value)) for name, value in (constants or {}).items()],
        placeholders=placeholders,
        streaming=streaming,
        strict=strict,
        verify=verify,
        runtime=runtime,
        force=force,
    )
    return pipeline.convert(Path(source), Path(destination), options)


def inspect(
    source: PathLike,
    *,
    source_format: str | None = None,
    member: str | None = None,
    facts: FactsLike = (),
    assume_defaults: bool = False,
    architecture: PathLike | None = None,
    check_values: bool = False,
    fail_on_cudnn: bool = False,
) -> InspectReport:
    """Says what a checkpoint holds. Only `check_values` loads weights."""
    from cudnn_convert.jobs import inspect as job

    return job.inspect(
        Path(source),
        source_format=source_format,
        member=member,
        settings=_settings(facts),
        architecture=_path(architecture),
        assume_defaults=assume_defaults,
        check_values=check_values,
        fail_on_cudnn=fail_on_cudnn,
    )


def verify(
    a: PathLike,
    b: PathLike | None = None,
    *,
    inputs: RecordedLike | tuple[RecordedLike, ...] = (),
    expect: RecordedLike | tuple[RecordedLike, ...] = (),
    stacks: Sequence[str] = (),
    batch_first: bool = False,
    lengths: PathLike | Sequence[int] | Array | None = None,
    tolerance: float | None = None,
    runtime: bool = False,
    facts: FactsLike = (),
    assume_defaults: bool = False,
    facts_b: FactsLike = (),
    source_format: str | None = None,
    member: str | None = None,
    source_format_b: str | None = None,
    architecture: PathLike | None = None,
    architecture_b: PathLike | None = None,
) -> VerifyReport:
    """Compares `a` with `b`, or with recorded outputs. A tuple gives a whole model several arrays.

    A mismatch raises `CheckFailed`, whose `report` is a `VerifyReport` with the diagnoses.
    """
    from cudnn_convert.checks.verify.request import Request, Side
    from cudnn_convert.jobs import verify as job

    side_b = Side(
        Path(b or ""), source_format_b, _settings(facts_b), _path(architecture_b), assume_defaults
    )
    request = Request(
        Side(
            Path(a), source_format, _settings(facts), _path(architecture), assume_defaults, member
        ),
        None if b is None else side_b,
        inputs=_recorded(inputs),
        expect=_recorded(expect),
        stacks=stacks,
        batch_first=batch_first,
        lengths=_lengths(lengths),
        tolerance=tolerance,
        runtime=runtime,
    )
    return job.verify(request)


def _recorded(given: RecordedLike | tuple[RecordedLike, ...]) -> list[Recorded]:
    each = given if isinstance(given, tuple) else (given,)
    return [Path(one) if isinstance(one, str | os.PathLike) else one for one in each]


def _lengths(given: PathLike | Sequence[int] | Array | None) -> Path | Sequence[int] | None:
    lengths = given.tolist() if isinstance(given, np.ndarray) else given
    return Path(lengths) if isinstance(lengths, str | os.PathLike) else lengths


def _settings(facts: FactsLike) -> list[Setting]:
    texts = [f"{k}={v}" for k, v in facts.items()] if isinstance(facts, Mapping) else facts
    return [parse_setting(text) for text in texts]


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
