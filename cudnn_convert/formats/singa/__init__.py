"""Apache SINGA: the save_states zip, snapshots and pickles."""

from __future__ import annotations

import re
from pathlib import Path

from cudnn_convert.containers.probe import Probe
from cudnn_convert.settings import BOOLEAN

FACT_KEYS = {"one_stack": BOOLEAN}

TENSORS_MEMBER = "tensor_dict.npz"
SNAPSHOT_MAGIC = b"sg\x01\x00"

_LISTING = (b"SINGA VERSION:", b"parameter name:")
_PICKLED_DICT = re.compile(
    rb"(\x80[\x02-\x05](\x95.{8})?)?(\}|\(d|(c|\x8c\x0b)collections)", re.DOTALL
)
# Files from before 1.1.1 have no version: only their parameters' names are left to go by.
_PICKLE_MARK = re.compile(rb"SINGA_VERSION|num_stacks|[-/]weight")


def recognise(probe: Probe) -> str | None:
    if TENSORS_MEMBER in probe.zip_names or probe.head.startswith(SNAPSHOT_MAGIC):
        return "singa"
    if probe.head.startswith(_LISTING) or _is_pickle(probe):
        return "singa"
    return "singa" if not probe.path.exists() and weights_of(probe.path) else None


def is_listing(data: memoryview) -> bool:
    """A snapshot's .desc file."""
    return bytes(data[:32]).startswith(_LISTING)


def weights_of(prefix: Path) -> Path | None:
    """The file that SINGA 1 or 2 wrote when it was given this name."""
    for ending in (".bin", ".model", ".pickle"):
        probe = Probe(prefix.parent / (prefix.name + ending))
        if probe.head.startswith(SNAPSHOT_MAGIC) or _is_pickle(probe):
            return probe.path
    return None


def _is_pickle(probe: Probe) -> bool:
    if not _PICKLED_DICT.match(probe.head):
        return False
    return bool(re.search(b"numpy", probe.data) and _PICKLE_MARK.search(probe.data))
