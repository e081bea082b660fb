"""PyTorch: its own files, and safetensors and npz files with torch.nn's names."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.containers.probe import Probe

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_INDEX = re.compile(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pt|pth)"')


def _is_pickled(probe: Probe) -> bool:
    zipped = any(name.partition("/")[2] == "data.pkl" for name in probe.zip_names)
    return bool(is_legacy(probe.head) or zipped or is_index(probe))


def is_legacy(head: bytes) -> bool:
    # The magic number is itself a pickle, in whichever protocol the user chose.
    spellings = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    return any(spelling in head[:32] for spelling in spellings)


def is_index(probe: Probe) -> bool:
    """The JSON file that lists the shards of a checkpoint."""
    named = probe.path.name.lower().endswith(".bin.index.json")
    return b"{" in probe.head[:8] and (named or bool(_INDEX.search(probe.head)))


def _has_no_storages(probe: Probe) -> bool:
    names = probe.zip_names
    return bool(names) and not any("/data/" in name for name in names)


def _is_npz(probe: Probe) -> bool:
    names = probe.zip_names
    return bool(names and all(name.endswith(".npy") for name in names))


def _is_safetensors(probe: Probe) -> bool:
    head = probe.head
    single = head[8:9] == b"{" and head[4:8] == bytes(4) and head[:4] != bytes(4)
    # An index is JSON, which has no magic number; its own name is part of the format.
    named = probe.path.name.lower().endswith(".safetensors.index.json") and probe.path.is_file()
    is_map = b'"weight_map"' in head and b'.weights.h5"' not in head  # Keras's shards have one too
    index = (named or is_map) and not probe.mistake()
    return bool(single or index or entry_in(probe.path))


def entry_in(folder: Path) -> Path | None:
    """The one checkpoint in a downloaded model's folder."""
    if not folder.is_dir():
        return None
    found = list(folder.glob("*.safetensors.index.json")) or list(folder.glob("*.safetensors"))
    return found[0] if len(found) == 1 else None


NPZ = Format(
    "npz",
    "NumPy archive with torch.nn's names",
    (".npz",),
    _is_npz,
    Parts(__name__, read="read.npz", write="write.npz", run="run"),
    layouts=("gemm",),
    family="torch.nn",
    can_stay_open=WEIGHT_NEUTRAL,
    carries=True,
    takes_layers=True,
    is_state_dict=True,
    holds_any_array=True,
)
PYTORCH = replace(
    NPZ,
    name="pytorch",
    summary="PyTorch state dicts, checkpoints and whole modules",
    extensions=(".pt", ".pth"),
    recognise=_is_pickled,
    parts=replace(NPZ.parts, read="read.pickled", write="write.pickled"),
    extra="torch",
    holds_any_array=False,
    lacks_tensors=_has_no_storages,
    other_extensions=(".ckpt", ".th", ".tar", ".pkl", ".pickle"),
)
SAFETENSORS = replace(
    NPZ,
    name="safetensors",
    summary="safetensors with torch.nn's names, also sharded",
    extensions=(".safetensors",),
    recognise=_is_safetensors,
    parts=replace(NPZ.parts, read="read.safetensors", write="write.safetensors"),
    holds_any_array=False,
    needs_extension=True,
)
MODULE = Format(
    "torch-module",
    "PyTorch source of the whole model, with its weights beside it",
    (".py",),
    None,
    Parts(__name__, read="read.module", write_model="write.module.writer"),
    layouts=("gemm",),
    target_flags=frozenset({"--placeholders"}),
    runnable=True,
)
