"""Reads safetensors. The library validates the file; the data is then mapped, not copied."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import Cursor, followed, map_file
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.core.arrays import dtype_named
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.pytorch import entry_in
from cudnn_convert.frameworks.pytorch.file import metadata as torch_metadata
from cudnn_convert.frameworks.pytorch.read.shards import read_shards, refuse_lone_shard
from cudnn_convert.frameworks.pytorch.read.state_dict import Evidence, read_state

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read(path: Path, facts: Facts) -> Checkpoint:
    found = entry_in(path)
    entry = followed(path, found) if found else path
    sharded = any(map_file(entry)[4:8])  # the top of a header's length is zero; an index is text
    checkpoint = Checkpoint(path, form="sharded" * sharded)
    read_file = partial(read_tensors, metadata=checkpoint.metadata)
    tensors = read_shards(entry, read_file) if sharded else read_file(entry)
    described = torch_metadata.decode(checkpoint.metadata.pop(torch_metadata.KEY, None))
    read_state(checkpoint, tensors, facts, Evidence(described))
    refuse_lone_shard(checkpoint, entry)
    return checkpoint


def read_tensors(path: Path, metadata: dict[str, str]) -> dict[str, Tensor]:
    """Adds the file's own text to `metadata`."""
    refuse_mistake(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata.update(file.metadata() or {})
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except SafetensorError as fault:
        raise UnreadableSource(f"{path} is cut off or damaged ({fault})") from None
    # The library has checked that the tensors follow the header in this order with no gap.
    cursor = Cursor(map_file(path), str(path))
    cursor.take(cursor.integer("Q"))
    tensors = {}
    for name, (code, shape) in entries.items():
        if code not in DTYPES:
            raise Refused(f"{name} has the type {code}, which is not supported")
        tensors[name] = Tensor.of(cursor.array(dtype_named(DTYPES[code]), shape))
    return tensors
