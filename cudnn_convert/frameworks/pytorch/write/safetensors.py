"""Writes safetensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.spill import load_all
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import EnvironmentFault, Refused
from cudnn_convert.frameworks.pytorch.file import metadata as torch_metadata
from cudnn_convert.frameworks.pytorch.read.safetensors import DTYPES
from cudnn_convert.frameworks.pytorch.write.state_dict import torch_state


def write(export: Export, destination: Path, options: Options) -> Written:
    state = torch_state(export, keeps_sharing=False)
    kept = export.source.metadata if export.source.format == "safetensors" else {}
    save(state.tensors, destination, {**kept, torch_metadata.KEY: state.metadata})
    return state.written


def save(tensors: Mapping[str, Tensor], destination: Path, metadata: Mapping[str, str]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES.values() or name == "__metadata__":
            raise Refused(
                f"safetensors cannot hold {name} ({tensor.dtype.name}); --stacks-only leaves it out"
            )
    try:
        # The library writes raw memory, so a transposed view would come out scrambled.
        save_file(load_all(tensors, destination.parent), destination, {"format": "pt", **metadata})
    except SafetensorError as fault:
        raise EnvironmentFault(f"cannot write {destination.name}: {fault}") from fault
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
