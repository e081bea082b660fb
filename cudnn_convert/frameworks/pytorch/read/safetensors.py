"""Reads safetensors."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import followed, map_file
from cudnn_convert.containers.safetensors import read_tensors
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch import safetensors_entry_in
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.shards import read_shards, refuse_lone_shard
from cudnn_convert.frameworks.pytorch.read.state_dict import read_state
from cudnn_convert.frameworks.pytorch.read.strays import ask_if_saved_by_paddle


def read(path: Path, facts: Facts) -> Checkpoint:
    found = safetensors_entry_in(path)
    entry = followed(path, found) if found else path
    sharded = any(map_file(entry)[4:8])  # the top of a header's length is zero; an index is text
    checkpoint = Checkpoint(path, form="sharded" if sharded else "")
    read_file = partial(read_tensors, metadata=checkpoint.metadata)
    tensors = read_shards(entry, read_file) if sharded else read_file(entry)
    tensors |= _tied_weights(tensors, checkpoint.metadata)
    described = metadata.decode(checkpoint.metadata.pop(metadata.KEY, None))
    read_state(checkpoint, tensors, facts, Evidence(described))
    if not (sharded or described or checkpoint.refusals) and "format" not in checkpoint.metadata:
        ask_if_saved_by_paddle(checkpoint, tensors, facts)
    refuse_lone_shard(checkpoint, entry)
    return checkpoint


def _tied_weights(tensors: dict[str, Tensor], entries: dict[str, str]) -> dict[str, Tensor]:
    """Takes them out of the metadata, where `save_model` maps each further name to the stored one.

    Without a dot, an entry is more likely the user's own, such as task=embedding.
    """
    names = [
        name
        for name, stored in sorted(entries.items())
        if stored in tensors and name not in tensors and "." in name + stored
    ]
    return {name: tensors[entries.pop(name)] for name in names}
