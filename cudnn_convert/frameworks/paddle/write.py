"""Gives an export paddle.nn's names and shapes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Placed, Written, state_dict_notes
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.scopes import stack_name
from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.paddle import names
from cudnn_convert.frameworks.paddle.constructors import constructor, stack_constructor
from cudnn_convert.frameworks.paddle.file import StateDict, write_file
from cudnn_convert.graph import layers
from cudnn_convert.rnn.layout import Layout, apply_layout
from cudnn_convert.rnn.stack import Stack

_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def write(export: Export, destination: Path, options: Options) -> Written:
    state, written = StateDict(), Written([])
    claim = UniqueNames().claim
    paths = [claim(_dotted(stack.name)) for stack in export.stacks]
    for path, stack in zip(paths, export.stacks, strict=True):
        _add(state, path, _stack_tensors(stack), _cell_class(stack))
        written.stacks.append(
            Placed(path, str(stack_constructor(stack)), (stack_name(path, paths),))
        )
        written.notes += _stack_notes(stack)
    in_stacks = set(state.tensors)
    for layer in export.layers:
        path = _dotted(layer.name)
        _add(state, path, _layer_tensors(layer), _layer_class(layer))
        written.modules[path] = str(constructor(layer))
    _add(state, "", export.tensors, "")
    written.tensors = {name: t for name, t in state.tensors.items() if name not in in_stacks}
    write_file(state, destination)
    form = ", safetensors=True" if destination.suffix.lower() == ".safetensors" else ""
    call = f"model.set_state_dict(paddle.load({destination.name!r}{form}))"
    written.notes.append(Note("hint", "", f"with nn as paddle.nn, load it with {call}"))
    return written


def _dotted(path: str) -> str:
    return path.strip("/").replace("/", ".")


def _add(state: StateDict, path: str, tensors: Mapping[str, Tensor], layer_class: str) -> None:
    """With own names like Paddle's, so that the file says which class each layer has."""
    number = len(state.tensors)
    for index, (leaf, tensor) in enumerate(tensors.items()):
        name = f"{path}.{leaf}" if path else leaf
        if name in state.tensors:
            raise Refused(f"two tensors would be called {name}; separate them with --rename")
        state.tensors[name] = tensor
        state.own_names[name] = f"{layer_class or 'tensor'}_{number}.w_{index}"


def _stack_tensors(stack: Stack) -> dict[str, Tensor]:
    stack.require_standard("paddle.nn")
    shape = stack.shape
    if shape.proj_size >= shape.hidden_size:
        raise Refused(
            f"{stack.name} projects {shape.hidden_size} units to {shape.proj_size}, but Paddle's "
            "nn.LSTM takes only a smaller projection. ONNX and Keras can hold it"
        )
    nested: dict[str, Tensor] = {}
    cells = names.cell_paths(shape.num_layers, shape.bidirectional)
    for cell, (_, _, weights) in zip(cells, stack.cells(), strict=True):
        stored = apply_layout(Layout(), stack, weights)
        projection = stored.projection and stored.projection.transpose()
        parts = (stored.kernel, stored.recurrent, stored.bias, stored.recurrent_bias, projection)
        leaves = zip(names.PARTS.values(), parts, strict=True)
        nested |= {f"{cell}.{leaf}": tensor for leaf, tensor in leaves if tensor}
    flat = names.flat_names(shape.num_layers, shape.bidirectional)
    return dict(zip(flat, nested.values(), strict=False)) | nested


def _cell_class(stack: Stack) -> str:
    if stack.origins.get("go_backwards") in ("unknown", "assumed"):
        return names.UNKNOWN_DIRECTION_CELL
    if stack.go_backwards:
        return names.BACKWARD_CELL
    return names.CELL_CLASSES[stack.cell.partition("_")[0]]


def _stack_notes(stack: Stack) -> list[Note]:
    notes = state_dict_notes(stack)
    if stack.dtype != FLOAT32:
        message = f"is {stack.dtype.name}: build the model in that type, or pass --dtype float32"
        notes.append(Note("hint", stack.name, message))
    return notes


def _layer_tensors(layer: layers.Layer) -> dict[str, Tensor]:
    state = layer.state
    match layer:
        case layers.Linear():
            return state | {"weight": layer.weight.transpose()}
        case layers.PReLU():
            return {"_weight": layer.weight}
        case layers.LayerNorm():
            return {role: tensor.reshape(tensor.size) for role, tensor in state.items()}
    return {_STATISTICS.get(role, role): tensor for role, tensor in state.items()}


def _layer_class(layer: layers.Layer) -> str:
    if layer.may_be:
        return ""
    if isinstance(layer, layers.Conv | layers.ConvTranspose):
        ending = "" if isinstance(layer, layers.Conv) else "_transpose"
        return f"conv{layer.weight.ndim - 2}d{ending}"
    return next((word for word, kind in names.CLASSES.items() if isinstance(layer, kind)), "")
