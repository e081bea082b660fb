"""Apache SINGA: the save_states zip, snapshots and pickles."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    found = probe.head.startswith(b"sg") or "tensor_dict.npz" in probe.zip_names
    return "singa" if found else None
