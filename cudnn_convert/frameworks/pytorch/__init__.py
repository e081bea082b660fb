"""PyTorch: its own files, and safetensors and npz files with torch.nn's names."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.checkpoint.settings import Key, one_of
from cudnn_convert.containers.probe import Probe, is_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_INDEX = re.compile(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pt|pth)"')
_PICKLED_WEIGHTS = re.compile(rb"_load_from_bytes|_rebuild_tensor|weight_hh")
_TRAINER_FILES = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth")
FLAT_PROGRAM = "serialized_exported_program.json"
"""The graph in a .pt2 archive of PyTorch 2.7 and before."""


def _is_pickled(probe: Probe) -> bool:
    if probe.path.is_dir():
        return pickled_entry_in(probe.path) is not None
    if names := probe.zip_names:
        return _has_member(names, "data.pkl") or is_exported(names)
    return is_legacy(probe.head) or is_index(probe) or _is_plain_pickle(probe)


def _is_plain_pickle(probe: Probe) -> bool:
    """Of tensors, or of arrays with torch.nn's names. Other frameworks pickle arrays too."""
    found = is_pickle(probe.head) and _PICKLED_WEIGHTS.search(probe.data)
    return bool(found and not probe.mistake())


def is_torchscript(members: Collection[str]) -> bool:
    return _has_member(members, "constants.pkl")


def is_exported(members: Collection[str]) -> bool:
    return FLAT_PROGRAM in members or _has_member(members, "archive_format")


def _has_member(members: Collection[str], name: str) -> bool:
    """torch puts all members into one folder of any name."""
    return any(member.partition("/")[2] == name for member in members)


def is_legacy(head: bytes) -> bool:
    # The magic number is itself a pickle, in whichever protocol the user chose.
    spellings = (_LEGACY_MAGIC.to_bytes(10, "little"), b"L%d" % _LEGACY_MAGIC)
    return any(spelling in head[:32] for spelling in spellings)


def is_index(probe: Probe) -> bool:
    """The JSON file that lists the shards of a checkpoint."""
    named = probe.path.name.lower().endswith(".bin.index.json") and probe.path.is_file()
    if named:
        return not probe.mistake()
    is_json = probe.head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return is_json and bool(_INDEX.search(probe.head))


def _lacks_tensors(probe: Probe) -> bool:
    """Such as training_args.bin. Arrays lie in the pickle itself."""
    names = probe.zip_names
    if not names or is_torchscript(names) or is_exported(names):
        return False
    return not any("/data/" in name for name in names) and not _PICKLED_WEIGHTS.search(probe.data)


def _trainer_files(model: Path) -> list[Path]:
    """What Hugging Face's Trainer writes beside a model is no further checkpoint."""
    if not model.name.startswith(("pytorch_model.bin", "model.safetensors")):
        return []
    return [path for pattern in _TRAINER_FILES for path in model.parent.glob(pattern)]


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
    return bool(single or index or safetensors_entry_in(probe.path))


def safetensors_entry_in(folder: Path) -> Path | None:
    return _entry_in(folder, "*.safetensors.index.json", "*.safetensors")


def pickled_entry_in(folder: Path) -> Path | None:
    return _entry_in(folder, "*.bin.index*.json", "*pytorch_model*.bin")


def _entry_in(folder: Path, index: str, single: str) -> Path | None:
    """The one checkpoint in a downloaded model's folder."""
    if not folder.is_dir():
        return None
    found = list(folder.glob(index)) or list(folder.glob(single))
    return found[0] if len(found) == 1 else None


NPZ = Format(
    "npz",
    "NumPy archive with torch.nn's names",
    (".npz",),
    _is_npz,
    Parts(__name__, read="read.npz", write="write.npz", run="run"),
    layouts=("gemm",),
    family="torch.nn",
    fact_keys={
        "spectral_dim": Key({"0": 0, "1": 1}.__getitem__, "0 or 1"),
        "saved_by": one_of(["pytorch", "paddle"]),
    },
    can_stay_open=WEIGHT_NEUTRAL,
    carries=True,
    takes_layers=True,
    is_state_dict=True,
    holds_any_array=True,
)
PYTORCH = replace(
    NPZ,
    name="pytorch",
    summary="PyTorch state dicts, checkpoints, whole modules, TorchScript and .pt2",
    extensions=(".pt", ".pth"),
    recognise=_is_pickled,
    parts=NPZ.parts._replace(read="read.pickled", write="write.pickled"),
    extra="torch",
    holds_any_array=False,
    lacks_tensors=_lacks_tensors,
    companions=_trainer_files,
    other_extensions=(".ckpt", ".th", ".tar", ".pkl", ".pickle"),
)
SAFETENSORS = replace(
    NPZ,
    name="safetensors",
    summary="safetensors with torch.nn's names, also sharded",
    extensions=(".safetensors",),
    recognise=_is_safetensors,
    parts=NPZ.parts._replace(read="read.safetensors", write="write.safetensors"),
    holds_any_array=False,
    needs_extension=True,
    companions=_trainer_files,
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
