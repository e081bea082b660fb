"""The two files that paddle.save writes: a pickle of NumPy arrays, or safetensors."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers import safetensors
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, check_limit
from cudnn_convert.containers.probe import is_pickle
from cudnn_convert.containers.unpickle import Instance, as_array, as_mapping, load_pickle
from cudnn_convert.core.arrays import Array, contiguous, dtype_named, is_bfloat16
from cudnn_convert.core.notes import MOST_NUMBERS, Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.paddle import NAME_TABLE

_SLICE_TABLE = "UnpackBigParamInfor@@"
_OPTIMIZER_KEY = re.compile(
    r"LR_Scheduler$|_(moment[12]?|beta[12]_pow_acc|velocity|mean_square|_avg_squared_grad)_[0-9]+$"
)


@dataclass
class StateDict:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    own_names: dict[str, str] = field(default_factory=dict)
    """Paddle's own name for a tensor, where the file has it. It starts with the layer's class."""


def read_file(checkpoint: Checkpoint) -> StateDict:
    """Sets the checkpoint's form and metadata, and notes what is left out."""
    path = checkpoint.path
    data = map_file(path)
    if is_pickle(bytes(data[:9])):
        checkpoint.form = "pickle"
        return _read_pickle(load_pickle(data, str(path)), checkpoint)
    checkpoint.form = "safetensors"
    tensors = safetensors.read_tensors(path, checkpoint.metadata)
    return StateDict(tensors, _own_names(json.loads(checkpoint.metadata.pop(NAME_TABLE, "{}"))))


def write_file(state: StateDict, path: Path) -> None:
    if path.suffix.lower() == ".safetensors":
        metadata = {"format": "pd", NAME_TABLE: json.dumps(state.own_names)}
        safetensors.save(state.tensors, path, metadata)
        return
    for name, tensor in state.tensors.items():
        is_plain = tensor.dtype.kind in "bifc" or tensor.dtype.name in ("uint8", "bfloat16")
        if not is_plain or tensor.dtype.name.startswith("float8") or name.endswith("@@"):
            raise Refused(
                f".pdparams cannot hold {name} ({tensor.dtype.name}); --stacks-only leaves it out"
            )
    with path.open("wb") as file:
        pickler = _TensorPickler(file, protocol=4)
        pickler.fast = True  # without a memo, which would keep every array in memory
        pickler.dump({**state.tensors, NAME_TABLE: state.own_names})


class _TensorPickler(pickle.Pickler):
    """Loads each tensor when its turn comes."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        array = contiguous(value.load())
        return (array.view(np.uint16) if is_bfloat16(array.dtype) else array).__reduce__()


def _read_pickle(root: object, checkpoint: Checkpoint) -> StateDict:
    entries = as_mapping(root)
    if entries is None:
        raise UnreadableSource(f"{checkpoint.path} is a pickle, but not of a Paddle state dict")
    state = StateDict(own_names=_own_names(entries.pop(NAME_TABLE, {})))
    _join_slices(entries)
    weights, dropped = {}, []
    for path, value in _leaves(entries):
        own_name, array = _named_array(value)
        if array is None:
            dropped.append(".".join(path) + _small_value(value))
        else:
            weights[path] = own_name, array
    # As in {"model": state_dict, "epoch": 3}.
    is_wrapped = len({path[0] for path in weights}) == 1 and min(map(len, weights)) > 1
    for path, (own_name, array) in weights.items():
        name = ".".join(path[1:] if is_wrapped else path)
        name.encode()  # a pickle may hold half a surrogate pair, which no output can
        if name in state.tensors:
            raise Refused(f"{checkpoint.path} has two tensors that are called {name}")
        if array.dtype == np.uint16:  # how Paddle hands bfloat16 to NumPy
            array = array.view(dtype_named("bfloat16"))
        state.tensors[name] = Tensor.of(array)
        if own_name:
            state.own_names[name] = own_name
    if dropped:
        checkpoint.notes.append(Note("dropped", "", f"not weights: {listed(dropped, 500)}"))
    return state


def _small_value(value: object) -> str:
    """For a note. A model may need a mean or a scale for its inputs."""
    numbers = value if isinstance(value, list | tuple) else [value]
    if len(numbers) <= MOST_NUMBERS and all(isinstance(number, int | float) for number in numbers):
        return f"={value}"
    scalar = as_array(value)
    return "" if scalar is None else f"={scalar[()]!s}"


def _own_names(table: object) -> dict[str, str]:
    return {key: name for key, name in (as_mapping(table) or {}).items() if isinstance(name, str)}


def _join_slices(entries: dict[Any, Any]) -> None:
    """Pickle protocols 2 and 3 make Paddle cut an array of over 1 GB into slices."""
    for name, cut in entries.pop(_SLICE_TABLE, {}).items():
        slices = [np.asarray(as_array(entries.pop(part))) for part in cut["slices"]]
        entries[name] = np.concatenate(slices).reshape(cut["OriginShape"])


def _leaves(root: dict[Any, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its keys. An optimizer's state is one value."""
    pending: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), root)]
    count = 0
    for path, entries in pending:
        count += len(entries)
        check_limit(count, MAX_OBJECTS, "the number of pickled entries")
        check_limit(len(path), MAX_DEPTH, "the nesting of pickled dicts")
        if any(_OPTIMIZER_KEY.search(str(key)) for key in entries):
            yield path or ("an optimizer's state",), None
            continue
        for key, value in entries.items():
            inner = dict(enumerate(value)) if isinstance(value, list) else as_mapping(value)
            if inner and not _is_one_value(value, inner):
                pending.append(((*path, str(key)), inner))
            else:
                yield (*path, str(key)), value


def _is_one_value(value: object, inner: dict[Any, Any]) -> bool:
    """Such as a list of labels or a vocabulary, whose entries a note need not name."""
    is_plain = all(isinstance(item, int | float | str) for item in inner.values())
    return is_plain and (isinstance(value, list) or len(inner) > MOST_NUMBERS)


def _named_array(value: object) -> tuple[str, Array | None]:
    if isinstance(value, Instance) and value.name == "tuple" and value.args:
        value = value.args[0]
    elif isinstance(value, Instance) and value.name == "eval":  # a tensor of a static program
        value = value.args[1]["data"]
    elif isinstance(value, Instance) and value.name == "scalar":  # a score or a count
        return "", None
    name = ""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        name, value = value
    return name, value if isinstance(value, np.ndarray) else as_array(value)
