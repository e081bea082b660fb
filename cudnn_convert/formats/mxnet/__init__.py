"""Apache MXNet: .params files and their symbols."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    return "mxnet" if probe.head.startswith(b"\x12\x01" + bytes(14)) else None
