"""PyTorch's legacy and zip files."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def recognise(probe: Probe) -> str | None:
    # The magic number is itself a pickle, in whichever protocol the user chose.
    spellings = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    legacy = any(spelling in probe.head[:32] for spelling in spellings)
    zipped = any(name.partition("/")[2] == "data.pkl" for name in probe.zip_names)
    return "pytorch" if legacy or zipped else None
