"""CNTK: v2 models, and the stacks of v1 models."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    starts = (b"\x08\x02\x12", b"ktnc", "BCN".encode("utf-16le"))
    return "cntk" if probe.head.startswith(starts) else None
