"""Reads safetensors. The library validates the file; the data is then mapped, not copied."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cudnn_convert.arrays import dtype_named
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.containers.binary import Cursor, followed, inside, map_file
from cudnn_convert.containers.limits import MAX_TEXT_BYTES, check_limit
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.dialects import torch_metadata
from cudnn_convert.dialects.torch_read import note_lone_shard, read_state
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.facts import Facts
from cudnn_convert.formats.safetensors import entry_in
from cudnn_convert.tensor import Tensor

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
    tensors, metadata = _read_shards(entry) if sharded else _read_file(entry)
    checkpoint = Checkpoint(path, form="sharded" * sharded, metadata=metadata)
    described = torch_metadata.decode(metadata.pop(torch_metadata.KEY, None))
    read_state(checkpoint, tensors, facts, described)
    note_lone_shard(checkpoint, entry, "pass the .safetensors.index.json instead")
    return checkpoint


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    refuse_mistake(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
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
            raise UnreadableSource(f"{name} has the type {code}, which is not supported")
        tensors[name] = Tensor.of(cursor.array(dtype_named(DTYPES[code]), shape))
    return tensors, metadata


def _read_shards(index: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    check_limit(index.stat().st_size, MAX_TEXT_BYTES, f"the size of {index}")
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
    except (ValueError, KeyError) as fault:
        raise UnreadableSource(f"{index} is not JSON with a weight_map: {fault}") from None
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(weight_map.values()):
        if shard.endswith(".bin"):
            raise UnreadableSource(
                f"{index} lists PyTorch files such as {shard}: merge their state dicts into one"
            )
        found, text = _read_file(inside(index.parent, shard))
        tensors |= {name: t for name, t in found.items() if weight_map.get(name, shard) == shard}
        metadata |= text
    for name, shard in weight_map.items():
        if name not in tensors:
            raise UnreadableSource(f"{index} places {name} in {shard}, which does not hold it")
    return tensors, metadata
