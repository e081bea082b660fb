"""One packed cuDNN buffer in a .npy file."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    return "raw" if probe.head.startswith(b"\x93NUMPY") else None
