"""CNTK: v2 models, and the stacks of v1 models."""

from __future__ import annotations

import re

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.containers.probe import Probe
from cudnn_convert.frameworks.cntk.file.crosstalk import is_crosstalk

SPLIT_MAGIC = b"ktnc"
"""Starts a v2 model of 2 GB or more, whose tensors follow the message."""
LEGACY_MAGIC = "BCN\0".encode("utf-16le")

# ONNX and SavedModel files start with the same three bytes, so look as far as the first key.
_FIRST_KEY = re.compile(rb"\x08[\x01\x02]\x12[\x80-\xff]{0,5}[\x00-\x7f]\x0a(.)(\w+)\x12", re.S)


def _is_model(probe: Probe) -> bool:
    key = _FIRST_KEY.match(probe.head)
    is_dictionary = key and key[1][0] == len(key[2])
    return bool(is_dictionary or probe.head.startswith((SPLIT_MAGIC, LEGACY_MAGIC)))


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    is_v1 = checkpoint.stacks and not checkpoint.has_graph
    return None if checkpoint.refusals or is_v1 else ".cntk"


CNTK = Format(
    "cntk",
    "CNTK v2 models, and the stacks of v1 models",
    (".cntk",),
    _is_model,
    Parts(
        __name__,
        read="read.reader",
        write="write.writer",
        rewrite="rewrite.rewriter",
        read_model="model.build",
    ),
    runnable=True,
    rewritten_ending=_rewritten_ending,
)
CROSSTALK = Format(
    "crosstalk",
    "CNTK crosstalk RnnArgs pickle",
    (),
    is_crosstalk,
    Parts(__name__, read="read.crosstalk", write="write.crosstalk"),
    layouts=("gemm",),
    other_extensions=(".pkl", ".pickle"),
    usual_extension=".pkl",
)
