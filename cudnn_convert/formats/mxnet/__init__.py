"""Apache MXNet: .params files and their symbols."""

from __future__ import annotations

from itertools import permutations

from cudnn_convert.containers.probe import Probe
from cudnn_convert.formats.mxnet.files import MAGIC, is_symbol, params_of
from cudnn_convert.settings import BOOLEAN, Key, at_least, one_of

FACT_KEYS = {
    "epoch": at_least(0),
    "one_stack": BOOLEAN,
    "gate_order": Key(
        one_of(map("".join, permutations("ifgo"))).parse,
        "the letters i, f, g (the candidate) and o in any order",
    ),
}


def recognise(probe: Probe) -> str | None:
    prefix = not probe.path.exists() and params_of(probe.path)
    return "mxnet" if probe.head.startswith(MAGIC) or is_symbol(probe.head) or prefix else None
