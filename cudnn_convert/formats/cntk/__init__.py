"""CNTK: v2 models, and the stacks of v1 models."""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe

SPLIT_MAGIC = b"ktnc"
"""Starts a v2 model of 2 GB or more, whose tensors follow the message."""
LEGACY_MAGIC = "BCN\0".encode("utf-16le")

# ONNX and SavedModel files start with the same three bytes, so look as far as the first key.
_FIRST_KEY = re.compile(rb"\x08[\x01\x02]\x12[\x80-\xff]{0,5}[\x00-\x7f]\x0a(.)(\w+)\x12", re.S)


def recognise(probe: Probe) -> str | None:
    key = _FIRST_KEY.match(probe.head)
    is_dictionary = key and key[1][0] == len(key[2])
    return "cntk" if is_dictionary or probe.head.startswith((SPLIT_MAGIC, LEGACY_MAGIC)) else None
