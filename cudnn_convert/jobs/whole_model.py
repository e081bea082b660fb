"""Whole models to ONNX: one builder, and one table of layers per source format.

Each table's module offers `lower(source, options) -> Builder`, and is imported on demand.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import reading
from cudnn_convert.frameworks import FORMATS


def write_model(source: Checkpoint, target: Format, destination: Path, options: Options) -> Written:
    table = FORMATS[source.format].model_reader()
    with reading(source.path):
        builder: Builder = table.build(source, options)
        if builder.dtype == FLOAT16 and any(node.op_type == "Scan" for node in builder.nodes):
            builder = table.build(source, replace(options, dtype=FLOAT32))
            message = "a Scan in float16 would round its state at every step: widened to float32"
            builder.notes.append(Note("changed", "", message))
    return builder.save(destination)
