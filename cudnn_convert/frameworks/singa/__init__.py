"""Apache SINGA: the save_states zip, snapshots and pickles."""

from __future__ import annotations

import re
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN
from cudnn_convert.containers.probe import Probe

FACT_KEYS = {"one_stack": BOOLEAN}

TENSORS_MEMBER = "tensor_dict.npz"
SNAPSHOT_MAGIC = b"sg\x01\x00"

_LISTING = (b"SINGA VERSION:", b"parameter name:")
_PICKLED_DICT = re.compile(
    rb"(\x80[\x02-\x05](\x95.{8})?)?(\}|\(d|(c|\x8c\x0b)collections)", re.DOTALL
)
# Files from before 1.1.1 have no version: only their parameters' names are left to go by.
_PICKLE_MARK = re.compile(rb"SINGA_VERSION|num_stacks|[-/]weight")


def _recognise(probe: Probe) -> bool:
    if TENSORS_MEMBER in probe.zip_names or probe.head.startswith(SNAPSHOT_MAGIC):
        return True
    if probe.head.startswith(_LISTING) or _is_pickle(probe):
        return True
    return bool(not probe.path.exists() and weights_of(probe.path))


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


def _companions(path: Path) -> list[Path]:
    weights = path if path.exists() else weights_of(path)
    return [weights, weights.with_suffix(".desc")] if weights else []


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    """SINGA has no GRU for the CPU."""
    return None if any(stack.cell == "gru" for stack in checkpoint.stacks) else ".zip"


SINGA = Format(
    "singa",
    "Apache SINGA zip, snapshot or pickle",
    (),
    _recognise,
    Parts(__name__, read="read.reader", write="write", rewrite="rewrite"),
    fact_keys=FACT_KEYS,
    carries=True,
    other_extensions=(".zip", ".pkl", ".pickle"),
    usual_extension=".zip",
    companions=_companions,
    rewritten_ending=_rewritten_ending,
)
