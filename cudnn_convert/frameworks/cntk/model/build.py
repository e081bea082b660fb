"""Whole CNTK v2 models: batch-major, with sequences that are equally long within one batch."""

from __future__ import annotations

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.frameworks.cntk.model.walk import Walk


def build(source: Checkpoint, options: Options) -> Builder:
    builder = Builder(source, options)
    Walk(builder).run()
    return builder
