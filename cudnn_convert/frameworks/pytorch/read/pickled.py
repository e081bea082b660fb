"""Reads PyTorch's own files: torch.save's, plain pickles, TorchScript and .pt2 archives."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import followed
from cudnn_convert.containers.probe import Probe, refuse_mistake
from cudnn_convert.containers.unpickle import load_pickles
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch import (
    is_exported,
    is_index,
    is_legacy,
    is_torchscript,
    pickled_entry_in,
)
from cudnn_convert.frameworks.pytorch.file.loader import load_saved
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.exported import read_exported
from cudnn_convert.frameworks.pytorch.read.pickle_contents import PickleContents
from cudnn_convert.frameworks.pytorch.read.shards import read_shards, refuse_lone_shard
from cudnn_convert.frameworks.pytorch.read.state_dict import read_state
from cudnn_convert.frameworks.pytorch.read.torchscript import read_torchscript


def read(path: Path, facts: Facts) -> Checkpoint:
    found = pickled_entry_in(path)
    entry = followed(path, found) if found else path
    checkpoint, evidence = Checkpoint(path), Evidence()
    if is_index(Probe(entry)):
        tensors = read_shards(entry, lambda shard: _read_file(shard, checkpoint, evidence))
        checkpoint.form = "sharded"
    else:
        tensors = _read_file(entry, checkpoint, evidence)
    read_state(checkpoint, tensors, facts, evidence)
    refuse_lone_shard(checkpoint, entry)
    return checkpoint


def _read_file(path: Path, checkpoint: Checkpoint, evidence: Evidence) -> dict[str, Tensor]:
    refuse_mistake(path)
    if path.suffix == ".distcp":
        raise Refused(
            f"{path} is part of a distributed checkpoint, which is not read. Join it with "
            "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`"
        )
    probe = Probe(path)
    if is_exported(probe.zip_names):
        checkpoint.form = "exported program"
        return read_exported(Archive(probe.data, str(path)), checkpoint, evidence)
    if is_torchscript(probe.zip_names):
        checkpoint.form = "TorchScript"
        return read_torchscript(Archive(probe.data, str(path)), checkpoint, evidence)
    if probe.zip_names or is_legacy(probe.head):
        checkpoint.form = "zip" if probe.zip_names else "legacy"
        root = load_saved(probe.data, str(path), path)
    else:
        checkpoint.form = "plain pickle"
        objects = load_pickles(probe.data, str(path))
        root = objects[0] if len(objects) == 1 else objects
    return PickleContents(checkpoint, evidence).weights(root)
