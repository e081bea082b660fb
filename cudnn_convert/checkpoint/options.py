"""The options of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.arrays import FLOAT32, Array, DType
from cudnn_convert.core.record import record
from cudnn_convert.rnn.stack import LayoutName

Recorded: TypeAlias = Path | Array | Sequence[Array]
"""A file, an array, or one (time, features) array per sequence."""


def _silent(stage: str) -> None:
    """The library reports progress to nobody unless asked."""


@record
class Options:
    """Each field is the command's flag of the same name."""

    to: str | None = None
    source_format: str | None = None
    member: str | None = None
    layout: LayoutName | None = None
    """None is the target's default; writers always get a layout that their format has."""
    settings: Sequence[Setting] = ()
    assume_defaults: bool = False
    inputs: Sequence[Recorded] = ()
    expect: Sequence[Recorded] = ()
    """The output that was recorded for each of `inputs`."""
    batch_first: bool = False
    lengths: Path | Sequence[int] | None = None
    stacks_only: bool = False
    stacks: Sequence[str] = ()
    """Export only the stacks of these names; implies `stacks_only`."""
    dtype: DType | None = None
    renames: Sequence[tuple[str, str]] = ()
    architecture: Path | None = None
    target_forget_bias: float | None = None
    input_shapes: Sequence[tuple[int | None, ...]] = ()
    """For a whole ONNX model, one per input; None is a free axis."""
    model_key: str | None = None
    """Which entry of a Torch7 table is the model."""
    signature: str | None = None
    """Which signature of a SavedModel is the model."""
    input_nodes: Sequence[str] = ()
    output_nodes: Sequence[str] = ()
    constants: Sequence[tuple[str, str]] = ()
    """The name of a tensor in a TensorFlow graph, and the value to fix it at."""
    placeholders: bool = False
    streaming: bool = False
    strict: bool = False
    verify: bool = True
    runtime: bool = False
    force: bool = False
    graph_dtype: DType = FLOAT32
    """In which the target holds the weights of a whole model."""
    destination: Path = Path()
    """Where the output will be in the end, for messages. Writers write to a staging folder."""
    makes_folder: bool = False
    """Whether --out-dir named the destination, whose folder may then not exist afterwards."""
    copies_unchanged: bool = False
    """Whether a model that needs nothing is copied, as it is for --out-dir without --to."""
    progress: Callable[[str], None] = _silent
    """Called with the name of each stage as it starts."""
