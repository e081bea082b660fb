"""The weights that belong to no stack, and the torch.nn modules that take them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CHILD_KEYS, RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.read.layers import adapt_layer, padding_caveat
from cudnn_convert.frameworks.keras.read.ranks import input_ranks


def named_layers(model: KerasLayer) -> Iterator[tuple[KerasLayer, str, dict[str, str]]]:
    """Each layer with other weights, its name, and by role their names in `Checkpoint.tensors`."""
    layer_names, tensor_names = UniqueNames(), UniqueNames()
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


def read_others(checkpoint: Checkpoint, document: KerasFile) -> None:
    """Fills the checkpoint's tensors and layers."""
    guessed, unconfigured = [], []
    previous: tuple[int, ...] = ()
    ranks = input_ranks(document.model)
    for layer, name, sources in named_layers(document.model):
        tensors = layer.tensors
        checkpoint.tensors |= {sources[role]: tensor for role, tensor in tensors.items()}
        if layer.origin != "config" and document.backend == "theano" and "Conv" in layer.kind:
            continue
        kind, config = layer.shown.get("class_name", layer.kind), layer.config | layer.shown
        rank = layer.shown.get("input_rank", ranks.get(layer))
        axes = min(max((rank or _likely_rank(layer, previous)) - 2, 1), 3)
        modules = adapt_layer(name, kind, config, tensors, sources, axes, rank)
        if modules and _may_be_transposed(layer, document):
            # Both modules take the same tensors, so only the class is open.
            (other,) = adapt_layer(name, f"{kind}Transpose", config, tensors, sources)
            modules = [replace(modules[0], may_be=other)]
        checkpoint.layers += modules
        previous = next((t.shape for role, t in tensors.items() if "kernel" in role), previous)
        if modules and (caveat := padding_caveat(kind, config)):
            checkpoint.export_notes.append(Note("surroundings", name, caveat))
        if modules and layer.origin != "config" and not layer.shown:
            unconfigured.append(name)
            if layer.origin == "weights" and "kernel" in tensors:
                guessed.append(f"{name} a {layer.kind}")
    if guessed:
        message = f"inferred from the names and shapes of their weights: {listed(guessed)}"
        checkpoint.export_notes.append(Note("inferred", "", message))
    if not document.model.is_model and (unconfigured or checkpoint.stacks):
        message = "the file does not say how its layers are wired"
        if unconfigured:
            message += ", nor their strides, padding, groups and epsilon"
        if not document.has_config:
            message += "; --architecture does"
        checkpoint.export_notes.append(Note("surroundings", "", message))


def _may_be_transposed(layer: KerasLayer, document: KerasFile) -> bool:
    """Whether neither the shapes nor a name that Keras gave tell the two convolutions apart."""
    if layer.origin != "weights" or layer.shown or not re.fullmatch(r"Conv[123]D", layer.kind):
        return False
    if re.fullmatch(r"conv[123]d(_[0-9]+)?", layer.name):
        return False
    *_, inputs, outputs = layer.tensors["kernel"].shape
    existed = layer.kind != "Conv1D" or document.release >= (2, 4)
    return existed and (inputs == outputs or "bias" not in layer.tensors)


def other_computation(model: KerasLayer) -> list[str]:
    """The layers that compute something besides the stacks, once training is over."""
    idle = ("InputLayer", "Identity", "ActivityRegularization", "GaussianNoise")
    inert = {*RECURRENT, *CELL_OF, *CHILD_KEYS, *idle}
    return [
        f"{layer.path or layer.name} ({layer.class_name})"
        for layer in model.walk()
        if layer.class_name and layer.kind not in inert and "Dropout" not in layer.kind
    ]


def _likely_rank(layer: KerasLayer, previous_kernel: tuple[int, ...]) -> int:
    """Chooses among the BatchNorm modules, which compute alike and reject another rank."""
    axis = layer.config.get("axis")
    if isinstance(axis, list) and axis in ([2], [3], [4]):
        return int(axis[0]) + 1
    same_width = layer.weights[0].tensor.size in previous_kernel[-2:]
    return len(previous_kernel) if same_width else 2
