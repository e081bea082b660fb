"""Keras: HDF5 files and .keras archives."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    if probe.head.startswith(b"\x89HDF\r\n\x1a\n"):
        return "keras-h5"
    return "keras" if {"config.json", "model.weights.h5"} <= set(probe.zip_names) else None
