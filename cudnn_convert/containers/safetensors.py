"""safetensors files. The library validates one; the data is then mapped, not copied."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cudnn_convert.containers.binary import Cursor, map_file
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.containers.spill import load_all
from cudnn_convert.core.arrays import dtype_named
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import EnvironmentFault, Refused, UnreadableSource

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


def read_tensors(path: Path, metadata: dict[str, str]) -> dict[str, Tensor]:
    """Adds the file's own text to `metadata`."""
    refuse_mistake(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata.update(file.metadata() or {})
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except SafetensorError as error:
        raise UnreadableSource(f"{path} is cut off or damaged ({error})") from None
    # The library has checked that the tensors follow the header in this order with no gap.
    cursor = Cursor(map_file(path), str(path))
    cursor.take(cursor.integer("Q"))
    tensors = {}
    for name, (code, shape) in entries.items():
        if code not in DTYPES:
            raise Refused(f"{name} has the type {code}, which is not supported")
        tensors[name] = Tensor.of(cursor.array(dtype_named(DTYPES[code]), shape))
    return tensors


def save(tensors: Mapping[str, Tensor], destination: Path, metadata: Mapping[str, str]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES.values() or name == "__metadata__":
            raise Refused(
                f"safetensors cannot hold {name} ({tensor.dtype.name}); --stacks-only leaves it out"
            )
    try:
        # The library writes raw memory, so a transposed view would come out scrambled.
        save_file(load_all(tensors, destination.parent), destination, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise EnvironmentFault(f"cannot write {destination.name}: {error}") from error
    _sort_metadata(destination)


def _sort_metadata(path: Path) -> None:
    """The library orders metadata by a random hash, and the same input must give the same bytes."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        file.seek(8)
        file.write(text.ljust(length))
