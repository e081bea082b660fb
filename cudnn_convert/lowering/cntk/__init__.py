"""Whole CNTK v2 models: batch-major, with sequences that are equally long within one batch."""

from __future__ import annotations

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.lowering.builder import Builder
from cudnn_convert.lowering.cntk.walk import Walk
from cudnn_convert.options import Options


def lower(source: Checkpoint, options: Options) -> Builder:
    builder = Builder(source, options)
    Walk(builder).run()
    return builder
