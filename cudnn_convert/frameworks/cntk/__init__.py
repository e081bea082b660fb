"""CNTK: v2 models, and the stacks of v1 models."""

from __future__ import annotations

import re

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.containers.probe import Probe

SPLIT_MAGIC = b"ktnc"
"""Starts a v2 model of 2 GB or more, whose tensors follow the message."""
V1_MAGIC = "BCN\0".encode("utf-16le")
TO_V2 = "python -c \"import cntk; cntk.load_model('OLD').save('NEW')\" turns it into a v2 model"

# ONNX and SavedModel files start with the same three bytes, so look as far as the first key.
_FIRST_KEY = re.compile(rb"\x08[\x01\x02]\x12[\x80-\xff]{0,5}[\x00-\x7f]\x0a(.)(\w+)\x12", re.S)
# How each protocol opens a pickle with a global; 0 and 1 wrap it in a call of copy_reg.
_CROSSTALK_OPENING = re.compile(
    rb"(\x80[\x02-\x05]|ccopy_reg\n).{0,60}crosstalk.{1,4}RnnArgs", re.S
)


def _is_model(probe: Probe) -> bool:
    key = _FIRST_KEY.match(probe.head)
    is_dictionary = key and key[1][0] == len(key[2])
    return bool(is_dictionary or probe.head.startswith((SPLIT_MAGIC, V1_MAGIC)))


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    from cudnn_convert.frameworks.cntk.read.reader import CntkModel, without_cpu_kernel

    model = checkpoint.document
    if not isinstance(model, CntkModel) or model.broken_stacks:
        return None
    return ".onnx" if without_cpu_kernel(model.graph) else ".cntk"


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
    lambda probe: bool(_CROSSTALK_OPENING.match(probe.head)),
    Parts(__name__, read="read.crosstalk", write="write.crosstalk"),
    layouts=("gemm",),
    other_extensions=(".pkl", ".pickle"),
    usual_extension=".pkl",
)
