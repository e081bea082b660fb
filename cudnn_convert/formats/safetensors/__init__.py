"""safetensors files with torch.nn's names, whole or sharded."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    head = probe.head
    single = head[8:9] == b"{" and head[4:8] == bytes(4) and head[:4] != bytes(4)
    # An index is JSON, which has no magic number; its own name is part of the format.
    named = probe.path.name.lower().endswith(".safetensors.index.json") and probe.path.is_file()
    is_map = b'"weight_map"' in head and b'.weights.h5"' not in head  # Keras's shards have one too
    index = (named or is_map) and not probe.mistake()
    return "safetensors" if single or index or entry_in(probe.path) else None


def entry_in(folder: Path) -> Path | None:
    """The one checkpoint in a downloaded model's folder."""
    if not folder.is_dir():
        return None
    found = list(folder.glob("*.safetensors.index.json")) or list(folder.glob("*.safetensors"))
    return found[0] if len(found) == 1 else None
