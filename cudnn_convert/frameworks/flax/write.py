"""Arranges an export as the variables of flax.linen modules."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.export import Export, Placed, Written, zero_bias_notes
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.scopes import stack_name
from cudnn_convert.core.arrays import FLOAT64, Array, cast
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.flax import cells
from cudnn_convert.frameworks.flax.constructors import constructor, stack_constructor
from cudnn_convert.frameworks.flax.file import Tree, write_tree
from cudnn_convert.graph import layers
from cudnn_convert.rnn.layout import apply_layout, split_gates
from cudnn_convert.rnn.stack import CellWeights, Stack

_NORM_LEAVES = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}


def write(export: Export, destination: Path, options: Options) -> Written:
    variables: Tree = {}
    written = Written([])
    claim = UniqueNames().claim
    paths = [claim(_path(stack.name)) for stack in export.stacks]
    for path, stack in zip(paths, export.stacks, strict=True):
        _require_flax_form(stack)
        depth = stack.shape.num_layers
        places = [_path(path, f"layers_{index}") for index in range(depth)] if depth > 1 else [path]
        for index, direction, weights in stack.cells():
            cell = cells.DIRECTIONS[direction] if stack.shape.bidirectional else "cell"
            for leaf, tensor in _cell_tensors(stack, weights).items():
                _put(variables, _path("params", places[index], cell, leaf), tensor)
        parts = tuple(stack_name(place, paths) for place in places)
        written.stacks.append(Placed(path, str(stack_constructor(stack)), parts))
        written.notes += _stack_notes(stack)
    others = [("params", _path(name), tensor) for name, tensor in export.tensors.items()]
    for layer in export.layers:
        written.modules[_path(layer.name)] = str(constructor(layer))
        if isinstance(layer, layers.Embedding) and layer.max_norm is not None:
            message = f"its rows are shortened to its max_norm of {layer.max_norm:g}"
            written.notes.append(Note("merged", layer.name, message))
        for leaf, tensor in _layer_tensors(layer).items():
            collection = "batch_stats" if leaf in ("mean", "var") else "params"
            others.append((collection, _path(layer.name, leaf), tensor))
    for collection, name, tensor in others:
        _put(variables, f"{collection}/{name}", tensor)
    written.tensors = {name: tensor for _, name, tensor in others}
    write_tree(variables, destination)
    written.notes.append(Note("hint", "", _how_to_load(destination.name)))
    return written


def _how_to_load(file_name: str) -> str:
    return (
        "with nn as flax.linen, assign these modules in your model's setup(), then call "
        f"model.apply(flax.serialization.msgpack_restore(open({file_name!r}, 'rb').read()), x)"
    )


def _path(*parts: str) -> str:
    return "/".join(filter(None, "/".join(parts).replace(".", "/").split("/")))


def _put(tree: Tree, path: str, tensor: Tensor) -> None:
    if tensor.dtype.kind in "OSUMm" or tensor.dtype.names:
        raise Refused(f"Flax cannot hold {path} ({tensor.dtype}); --stacks-only leaves it out")
    *folders, leaf = path.split("/")
    node: Tree | Tensor = tree
    for key in folders:
        node = node.setdefault(key, {}) if isinstance(node, dict) else node
    if not isinstance(node, dict) or leaf in node:
        raise Refused(f"two entries would be at {path}; separate them with --rename")
    node[leaf] = tensor


def _require_flax_form(stack: Stack) -> None:
    """The cells take their activations as arguments, but have no other option that we need."""
    variant = stack.variant
    if variant.activation in cells.ACTIVATIONS:
        variant = replace(variant, activation=None)
    if variant.recurrent_activation in cells.GATE_ACTIVATIONS:
        variant = replace(variant, recurrent_activation="sigmoid")
    replace(stack, variant=variant).require_standard("Flax", projection=False)
    if stack.go_backwards and stack.shape.bidirectional:
        raise Refused(f"{stack.name} has its backward half first, which Flax cannot express")


def _gate_scale(stack: Stack) -> float:
    """What makes Flax's hard sigmoid compute the source's."""
    if stack.variant.recurrent_activation != "hard_sigmoid":
        return 1.0
    return round(stack.variant.hard_sigmoid_slope / cells.HARD_SIGMOID_SLOPE, 6)


def _cell_tensors(stack: Stack, weights: CellWeights) -> dict[str, Tensor]:
    scale = _gate_scale(stack)
    # Scaled weights are rounded once, afterwards.
    precise = stack if scale == 1 else replace(stack, dtype=FLOAT64)
    stored = apply_layout(cells.LAYOUT, precise, weights)
    tensors = {}
    for index, whole in enumerate(filter(None, (stored.kernel, stored.recurrent, stored.bias))):
        for gate, block in split_gates(cells.LAYOUT, stack.cell, whole).items():
            if scale != 1 and gate not in "gnh":
                block = block.derive(lambda array: array * scale, block.shape)
            tensors[cells.leaves(stack.cell, gate)[index]] = block
    if stored.recurrent_bias:
        tensors[cells.CANDIDATE_BIAS] = stored.recurrent_bias
    return {leaf: tensor.astype(stack.dtype) for leaf, tensor in tensors.items()}


def _stack_notes(stack: Stack) -> list[Note]:
    notes = zero_bias_notes(stack)
    if any(weights.bw and weights.br for _, _, weights in stack.cells()):
        notes.append(Note("merged", stack.name, "its two biases are summed"))
    if (scale := _gate_scale(stack)) != 1:
        message = f"its gates' weights are multiplied by {scale:g}, for Flax's hard sigmoid"
        notes.append(Note("changed", stack.name, message))
    return notes


def _layer_tensors(layer: layers.Layer) -> dict[str, Tensor]:
    match layer:
        case layers.Embedding():
            return {"embedding": _within_max_norm(layer)}
        case layers.Linear() | layers.Conv() | layers.ConvTranspose():
            kernel = layer.weight.transpose(*range(2, layer.weight.ndim), 1, 0)
            return {"kernel": kernel} | ({"bias": layer.bias} if layer.bias else {})
        case layers.PReLU():
            slope = layer.weight
            return {"negative_slope": slope.reshape() if slope.size == 1 else slope}
    return {_NORM_LEAVES[role]: tensor for role, tensor in layer.state.items()}


def _within_max_norm(layer: layers.Embedding) -> Tensor:
    """nn.Embed has no max_norm, so the table holds what a look-up would give."""
    table, limit = layer.weight, layer.max_norm
    if limit is None:
        return table

    def shortened(rows: Array) -> Array:
        lengths = np.linalg.norm(rows.astype(FLOAT64), layer.norm_type, axis=1, keepdims=True)
        return cast(rows * np.where(lengths > limit, limit / (lengths + 1e-7), 1), table.dtype)

    return table.derive(shortened, table.shape)
