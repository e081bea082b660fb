"""Apache MXNet: .params files and their symbols."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe
from cudnn_convert.formats.mxnet.files import MAGIC, is_symbol, params_of


def recognise(probe: Probe) -> str | None:
    prefix = not probe.path.exists() and params_of(probe.path)
    return "mxnet" if probe.head.startswith(MAGIC) or is_symbol(probe.head) or prefix else None
