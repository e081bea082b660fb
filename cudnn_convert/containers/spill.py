"""Arrays for a library that wants all of them at once, in bounded memory."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cudnn_convert.containers.binary import Cursor, map_open_file
from cudnn_convert.core.arrays import Array, as_bytes, contiguous
from cudnn_convert.core.tensor import Tensor

_IN_MEMORY_BYTES = 256 << 20
_ALIGNMENT = 64


def load_all(tensors: Mapping[str, Tensor], scratch: Path) -> dict[str, Array]:
    """Contiguous arrays, one per distinct tensor. Past a budget, computed ones wait on disk."""
    arrays: dict[Tensor, Array] = {}
    offsets: dict[Tensor, int] = {}
    budget = _IN_MEMORY_BYTES
    with tempfile.TemporaryFile(dir=scratch) as spill:
        for tensor in dict.fromkeys(tensors.values()):
            array = contiguous(tensor.load())
            cost = 0 if _is_mapped(array) else array.nbytes
            if cost <= budget:
                arrays[tensor], budget = array, budget - cost
            else:
                spill.write(bytes(-spill.tell() % _ALIGNMENT))
                offsets[tensor] = spill.tell()
                spill.write(as_bytes(array))
            del array
        spill.flush()
        data = map_open_file(spill)
    for tensor, offset in offsets.items():
        arrays[tensor] = Cursor(data, "a scratch file", offset).array(tensor.dtype, tensor.shape)
    return {name: arrays[tensor] for name, tensor in tensors.items()}


def _is_mapped(array: Array) -> bool:
    owner: object = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        owner = base
    return isinstance(owner, mmap.mmap)
