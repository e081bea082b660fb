"""Writes a state dict that `torch.load(weights_only=True)` takes."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.spill import load_all
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.optional import require
from cudnn_convert.errors import EnvironmentFault, Refused
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.write.state_dict import torch_state


def write(export: Export, destination: Path, options: Options) -> Written:
    state = torch_state(export, keeps_sharing=True)
    torch = require("torch", "writing a PyTorch file (.safetensors needs no torch)")
    arrays = load_all(state.tensors, destination.parent)
    # torch.save stores a tensor once however many names it has.
    shared = {id(array): _to_torch(torch, name, array) for name, array in arrays.items()}
    state_dict: Any = OrderedDict((name, shared[id(array)]) for name, array in arrays.items())
    # load_state_dict hands this table to modules by name, and they ignore keys they do not know.
    state_dict._metadata = OrderedDict({"": {metadata.KEY: state.metadata}})
    try:
        # Given a path, torch would write the file's own name into it.
        with destination.open("wb") as file:
            torch.save(state_dict, file)
    except RuntimeError as error:
        raise EnvironmentFault(
            f"cannot write {destination.name}: {error.__context__ or error}"
        ) from error
    return state.written


def _to_torch(torch: Any, name: str, array: Array) -> Any:
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise Refused(f"torch has no {array.dtype.name} for {name}; --stacks-only leaves it out")
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the array is read-only: nothing writes to it
        return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)
