"""NumPy archives with torch.nn's names."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    names = probe.zip_names
    return "npz" if names and all(name.endswith(".npy") for name in names) else None
