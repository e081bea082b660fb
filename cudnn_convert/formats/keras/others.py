"""The weights that belong to no stack, and the torch.nn modules that take them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.dialects.keras_layers import adapt_layer, padding_caveat
from cudnn_convert.formats.keras.classes import CELL_OF
from cudnn_convert.formats.keras.model import Document, KerasLayer, Names
from cudnn_convert.notes import Note, listed


def named_layers(model: KerasLayer) -> Iterator[tuple[KerasLayer, str, dict[str, str]]]:
    """Each layer with other weights, its name, and by role their names in `Checkpoint.tensors`."""
    layer_names, tensor_names = Names(), Names()
    for layer in model.walk():
        if layer.kind in CELL_OF or not layer.weights:
            continue
        name = layer_names.claim(layer.path)
        own_scope = rf"^(.*/)?{re.escape(layer.name)}(_[0-9]+)?/|:0$" if not layer.builtin else "^$"
        yield (
            layer,
            name,
            {
                role: tensor_names.claim(f"{name}/{re.sub(own_scope, '', role)}".lstrip("/"))
                for role in layer.tensors
            },
        )


def read_others(checkpoint: Checkpoint, document: Document) -> None:
    """Fills the checkpoint's tensors and layers."""
    guessed, unconfigured = [], []
    previous: tuple[int, ...] = ()
    for layer, name, sources in named_layers(document.model):
        tensors = layer.tensors
        checkpoint.tensors |= {sources[role]: tensor for role, tensor in tensors.items()}
        configured = layer.origin == "config"
        if not configured and document.backend == "theano" and "Conv" in layer.kind:
            continue
        axes = _spatial_axes(layer, previous)
        modules = adapt_layer(name, layer.kind, layer.config, tensors, sources, axes)
        checkpoint.layers += modules
        previous = next((t.shape for role, t in tensors.items() if "kernel" in role), previous)
        if modules and (caveat := padding_caveat(layer.kind, layer.config)):
            checkpoint.export_notes.append(Note("surroundings", name, caveat))
        if modules and not configured:
            unconfigured.append(name)
            if layer.origin == "weights" and "kernel" in tensors:
                guessed.append(f"{name} a {layer.kind}")
    if guessed:
        message = f"inferred from the names and shapes of their weights: {listed(guessed)}"
        checkpoint.export_notes.append(Note("inferred", "", message))
    if not document.model.is_model and (unconfigured or checkpoint.stacks):
        message = (
            "the file does not say how its layers are wired, which of them run backwards, or their "
            "strides, padding and epsilon"
        ) + "; --architecture does" * (not document.has_config)
        checkpoint.export_notes.append(Note("surroundings", "", message))


def _spatial_axes(layer: KerasLayer, previous_kernel: tuple[int, ...]) -> int:
    """By the recorded shape of the layer's input, or else by the convolution before it."""
    built = layer.envelope.get("build_config")
    shape = built.get("input_shape") if isinstance(built, dict) else None
    axis = layer.config.get("axis")
    if isinstance(shape, list):
        rank = len(shape)
    elif isinstance(axis, list) and axis in ([2], [3], [4]):
        rank = axis[0] + 1
    else:
        same_width = layer.weights[0].tensor.size in previous_kernel[-2:]
        rank = len(previous_kernel) if same_width else 2
    return min(max(rank - 2, 1), 3)
