"""PyTorch's legacy and zip files."""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_INDEX = re.compile(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pt|pth)"')


def recognise(probe: Probe) -> str | None:
    zipped = any(name.partition("/")[2] == "data.pkl" for name in probe.zip_names)
    return "pytorch" if is_legacy(probe.head) or zipped or is_index(probe) else None


def is_legacy(head: bytes) -> bool:
    # The magic number is itself a pickle, in whichever protocol the user chose.
    spellings = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    return any(spelling in head[:32] for spelling in spellings)


def is_index(probe: Probe) -> bool:
    """The JSON file that lists the shards of a checkpoint."""
    named = probe.path.name.lower().endswith(".bin.index.json")
    return b"{" in probe.head[:8] and (named or bool(_INDEX.search(probe.head)))
