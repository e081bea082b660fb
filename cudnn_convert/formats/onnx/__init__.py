"""ONNX models."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    return "onnx" if probe.head.startswith(b"\x08") and probe.path.suffix == ".onnx" else None
