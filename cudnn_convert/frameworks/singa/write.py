"""Writes the zip that `Model.load_states` takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, is_float
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.singa.file.states import SavedTensor, ZipExtras, write_states
from cudnn_convert.frameworks.singa.read.cpu_layers import (
    CPU_PARAMETER,
    layer_paths,
    parameter,
    store_layer,
)
from cudnn_convert.frameworks.singa.read.stacks import BUFFER_NAME
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import Layers, Stack

_INT32 = np.dtype(np.int32)
_MODES: dict[str, str] = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}


def write(export: Export, destination: Path, options: Options) -> Written:
    # Another framework's tensor must not pass for a stack's because of its name.
    alike = (
        name
        for name in export.tensors
        if BUFFER_NAME.fullmatch(name) or CPU_PARAMETER.fullmatch(name)
    )
    roles = {name: SavedTensor(export.tensors[name], described={}) for name in alike}
    return write_zip(export, roles, ZipExtras(), destination, options)


def write_zip(
    export: Export,
    roles: Mapping[str, SavedTensor],
    extras: ZipExtras,
    destination: Path,
    options: Options,
) -> Written:
    """`roles` says which tensors are auxiliary, described or have further attributes."""
    export = export.limited_to((FLOAT32, FLOAT64), "SINGA", options)
    written = Written([])
    states: dict[str, SavedTensor] = {}

    def add(name: str, state: SavedTensor) -> None:
        member = PureWindowsPath(name)  # a name becomes the path of a zip member
        if member.anchor or ".." in member.parts or "\0" in name or "\\" in name:
            raise Refused(f"{name!r} is not safe as the name of a zip member; use --rename")
        if states.setdefault(name, state) is not state:
            raise Refused(f"two tensors would be called {name}; separate them with --rename")

    names = UniqueNames()
    owners: dict[Layers, Stack] = {}
    for stack in export.stacks:
        stack.require_standard("SINGA", projection=False)
        name = names.claim(stack.name.strip("/").replace("/", ".") or "rnn")
        store = _cudnn_layer if options.layout == "cudnn" else _cpu_layers
        tensors, usage, described = store(name, stack, written.notes)
        for index, (key, tensor) in enumerate(tensors.items()):
            role = roles.get(key, SavedTensor(tensor))
            add(key, SavedTensor(tensor, False, None if index else described, role.attributes))
        written.stacks.append(Placed(name, usage, (name,)))
        written.notes += _stack_notes(stack, owners.setdefault(stack.layers, stack))
    written.tensors = {n: _loadable(n, t, written.notes) for n, t in export.tensors.items()}
    for name, tensor in written.tensors.items():
        add(name, replace(roles.get(name, SavedTensor(tensor)), tensor=tensor))
    if any(state.tensor.dtype == FLOAT64 and not state.auxiliary for state in states.values()):
        written.notes.append(Note("caution", "", "SINGA rounds float64 to float32 as it loads"))
    write_states(destination, states, extras)
    return written


_Stored = tuple[dict[str, Tensor], str, dict[str, Any]]
"""A stack's tensors, its constructor, and what its tensors' names and shapes cannot say."""


def _cudnn_layer(name: str, stack: Stack, notes: list[Note]) -> _Stored:
    shape = stack.shape
    message = (
        "CudnnRNN's own set_params fails (SINGA 3.1 to 5.1): copy W in with the layer's W.copy_from"
    )
    notes.append(Note("hint", "", message))
    usage = (
        f"layer.CudnnRNN({shape.hidden_size}, num_layers={shape.num_layers}, "
        f"bidirectional={shape.bidirectional}, rnn_mode={_mode_text(stack)}, "
        f"batch_first={bool(stack.batch_first)}, return_sequences=True)"
    )
    return {parameter(name, "W"): pack(stack)}, usage, _description(stack)


def _cpu_layers(name: str, stack: Stack, notes: list[Note]) -> _Stored:
    if stack.cell == "gru":
        raise Refused(
            f"{stack.name} is a GRU, and SINGA has no GRU layer for the CPU. Write .onnx or "
            ".safetensors to run it on one, or pass --layout cudnn"
        )
    shape, paths = stack.shape, layer_paths(name, stack)
    tensors: dict[str, Tensor] = {}
    calls = []
    for layer, direction, weights in stack.cells():
        path = paths[layer][direction]
        tensors |= {parameter(path, k): t for k, t in store_layer(stack, weights).items()}
        sizes = f"{shape.layer_input_size(layer)}, {shape.hidden_size}"
        plain = f"layer.RNN({sizes}, nonlinearity={_mode_text(stack)})"
        calls.append((path, f"layer.LSTM({sizes})" if stack.cell == "lstm" else plain))
    if stack.cell != "lstm" and any(weights.br for _, _, weights in stack.cells()):
        notes.append(Note("merged", stack.name, "layer.RNN has one bias: the two are summed"))
    usage = calls[0][1]
    if len(calls) > 1:
        usage = "{" + ", ".join(f"{path!r}: {call}" for path, call in calls) + "}"
        message = "one layer object each, to be chained in forward"
        if shape.bidirectional:
            message += "; a _reverse one reads the sequence backwards, and its output comes second"
        notes.append(Note("surroundings", stack.name, message))
    return tensors, usage, _description(stack) | {"name": name, "layers": paths}


def _mode_text(stack: Stack) -> str:
    """As code; `...` where the source does not say whether it is tanh or ReLU."""
    return repr(_MODES[stack.known_cell]) if stack.known_cell in _MODES else "..."


def _description(stack: Stack) -> dict[str, Any]:
    assumed = "assumed" in (stack.origins.get("cell"), stack.origins.get("activation"))
    facts = {"cell": stack.known_cell, "go_backwards": stack.go_backwards, "cell_assumed": assumed}
    return asdict(stack.shape) | facts


def _stack_notes(stack: Stack, owner: Stack) -> list[Note]:
    notes = []
    if owner is not stack:
        message = f"shares the weights of {owner.name}; this format holds a copy for each"
        notes.append(Note("changed", stack.name, message))
    if stack.go_backwards:
        message = "runs backwards: reverse its input sequence, and its output back"
        notes.append(Note("surroundings", stack.name, message))
    return notes


def _loadable(name: str, tensor: Tensor, notes: list[Note]) -> Tensor:
    """One scalar, or one array of another type, would make `load_states` fail."""
    if not tensor.ndim:
        notes.append(Note("changed", name, "SINGA loads no scalar: written with the shape (1,)"))
        tensor = tensor.reshape(1)
    if is_float(tensor.dtype) or tensor.dtype.name in ("int32", "int64"):
        return tensor
    if not np.can_cast(tensor.dtype, _INT32):
        raise Refused(f"SINGA cannot hold {name} ({tensor.dtype}); --stacks-only leaves it out")
    notes.append(Note("changed", name, f"SINGA loads no {tensor.dtype.name}: widened to int32"))
    return Tensor(_INT32, tensor.shape, lambda: tensor.load().astype(_INT32))
