"""CNTK crosstalk: one bidirectional LSTM layer as a pickled RnnArgs."""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe

MODULE, CLASS = "cntk.contrib.crosstalk", "RnnArgs"
FIELDS = ("fw_W", "fw_H", "fw_b", "bw_W", "bw_H", "bw_b")

# How each protocol opens a pickle with a global; 0 and 1 wrap it in a call of copy_reg.
_OPENING = re.compile(rb"(\x80[\x02-\x05]|ccopy_reg\n).{0,60}crosstalk.{1,4}RnnArgs", re.S)


def is_crosstalk(probe: Probe) -> bool:
    return bool(_OPENING.match(probe.head))
