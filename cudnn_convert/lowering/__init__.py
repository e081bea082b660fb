"""Whole models to ONNX: one builder, and one table of layers per source format.

Each table's module offers `lower(source, options) -> Builder`, and is imported on demand.
"""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path

from cudnn_convert.arrays import FLOAT16, FLOAT32
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import reading
from cudnn_convert.export import Written
from cudnn_convert.lowering.builder import Builder
from cudnn_convert.notes import Note
from cudnn_convert.options import Options


def write_model(source: Checkpoint, destination: Path, options: Options) -> Written:
    table = importlib.import_module(f"{__name__}.{source.format.partition('-')[0]}")
    with reading(source.path):
        builder: Builder = table.lower(source, options)
        if builder.dtype == FLOAT16 and any(node.op_type == "Scan" for node in builder.nodes):
            builder = table.lower(source, replace(options, dtype=FLOAT32))
            message = "a Scan in float16 would round its state at every step: widened to float32"
            builder.notes.append(Note("changed", "", message))
    return builder.save(destination)
