"""Whole models to ONNX: one builder, and one table of layers per source format.

Each table's module offers `lower(source, options) -> Builder`, and is imported on demand.
"""

from __future__ import annotations

import importlib
from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import reading
from cudnn_convert.export import Written
from cudnn_convert.lowering.builder import Builder
from cudnn_convert.options import Options


def write_model(source: Checkpoint, destination: Path, options: Options) -> Written:
    table = importlib.import_module(f"{__name__}.{source.format.partition('-')[0]}")
    with reading(source.path):
        builder: Builder = table.lower(source, options)
    return builder.save(destination)
