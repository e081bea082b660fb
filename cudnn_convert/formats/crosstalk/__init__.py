"""CNTK crosstalk: one bidirectional LSTM layer as a pickled RnnArgs."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    return "crosstalk" if b"cntk.contrib.crosstalk" in probe.head[:64] else None
