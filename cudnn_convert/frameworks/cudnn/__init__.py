"""One packed cuDNN buffer in a .npy file."""

from __future__ import annotations

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.containers.probe import Probe


def _recognise(probe: Probe) -> bool:
    return probe.head.startswith(b"\x93NUMPY")


RAW = Format(
    "raw",
    "one packed cuDNN buffer as .npy",
    (".npy",),
    _recognise,
    Parts(__name__, read="read", write="write"),
    layouts=("cudnn",),
    can_stay_open=WEIGHT_NEUTRAL,
    holds_any_array=True,
)
