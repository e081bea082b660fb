"""Tells when a rewrite has nothing to change. A copy then keeps the optimizer and all else."""

from __future__ import annotations

import shutil
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import inside
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras import CONFIG, METADATA, WEIGHTS, on_demand
from cudnn_convert.frameworks.keras.file import legacy
from cudnn_convert.frameworks.keras.file.extras import Extra, Extras
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.file.output import Form, write_archive
from cudnn_convert.frameworks.keras.file.serialize import serialize
from cudnn_convert.frameworks.keras.masks import has_masks
from cudnn_convert.frameworks.keras.read.multi_gpu import replicated_model
from cudnn_convert.frameworks.keras.rewrite import old_releases, relayout

_FORMS = {
    "archive": Form.ARCHIVE,
    "Keras 3 weights": Form.TREE,
    "whole model": Form.LISTS,
    "weights only": Form.LISTS,
}


def may_be_copied(source: Checkpoint, document: KerasFile, form: Form, options: Options) -> bool:
    """For a whole model in one of Keras 3's forms, `came_out_alike` has the last word."""
    if _FORMS.get(source.form) is not form or options.dtype or options.architecture:
        return False
    if any(stack.layout != (options.layout or "gemm") for stack in source.stacks):
        return False
    model = document.model
    if document.from_keras_1:
        return False
    if not model.is_model:
        return True
    if replicated_model(model):
        return False
    if form is not Form.LISTS:
        return document.major == 3
    if not legacy.loads_as_read(document):
        return False
    if document.major == 3:
        # .h5 is the form for Keras 2: such a file is translated, unless that loses something.
        return bool(document.training)
    has_input = model.kind != "Sequential" or model.states_input
    return has_input and not _keras_3_computes_otherwise(document)


def came_out_alike(before: KerasLayer, after: KerasLayer) -> bool:
    """Whether adapting a model of Keras 3 to today's release has changed nothing."""
    return _tensors(before) == _tensors(after) and serialize(before, 3) == serialize(after, 3)


def untouched_training_state(before: KerasFile, after: KerasFile, form: Form) -> Extras | None:
    """That of a Keras 2 .h5, if it still fits: it goes by the weights' order and layers' names."""
    old, new = before.model, after.model
    if (before.container, before.major, form) != ("legacy", 2, Form.LISTS) or not before.training:
        return None
    if before.from_keras_1:
        return None
    renamed = not {layer.name for layer in old.layers} <= {layer.name for layer in new.layers}
    if renamed or _tensors(old) != _tensors(new) or not legacy.loads_as_read(before):
        return None
    file = before.extras[0].file
    parts = {
        Extra("", "training_config"): "training_config" in file.root.attributes,
        Extra("optimizer_weights"): "optimizer_weights" in file.root.groups,
    }
    return Extras(file, tuple(part for part, present in parts.items() if present))


def _tensors(model: KerasLayer) -> list[Tensor]:
    return [weight.tensor for weight in model.all_weights()]


def _is_misread(layer: KerasLayer) -> bool:
    """Keras 3 ignores `mask=None` and several axes, and connects nested models in another way."""
    if any(call.kwargs.get("mask", "") is None for call in layer.calls):
        return True
    if layer.is_model:
        by_name = any(isinstance(argument, dict) for call in layer.calls for argument in call.args)
        return by_name or len(layer.calls) > 1
    axis = layer.config.get("axis", 0)
    return layer.builtin and (axis is None or (isinstance(axis, list) and len(axis) > 1))


def _keras_3_computes_otherwise(document: KerasFile) -> bool:
    model = document.model
    return (
        document.backend == "theano"
        or any(layer.uses_hard_sigmoid or _is_misread(layer) for layer in model.walk())
        or (has_masks(model) and on_demand.mask_releases.depend_on_release(document))
        or old_releases.depends_on_release(document)
    )


def copy(source: Checkpoint, document: KerasFile, destination: Path) -> Written:
    """The output is the same whatever the open facts are."""
    for fact in source.facts.open:
        source.facts.about(fact.where).dismiss()
    if source.path.is_dir():
        own = [name for name in (METADATA, CONFIG, WEIGHTS) if (source.path / name).exists()]
        write_archive(destination, {name: inside(source.path, name) for name in own}, document)
    else:
        shutil.copyfile(source.path, destination)
    placed = [
        Placed(stack.name, relayout.usage(stack, stack.layout, as_stored=True), (stack.name,))
        for stack in source.stacks
    ]
    message = "needs no change, so the output is a copy"
    if source.form == "whole model":
        advice = {2: "For Keras 3, write .keras", 3: "For Keras 2, write .keras, and from that .h5"}
        message += f". {advice[document.major]}"
    return Written(placed, source.tensors, [Note("carried", "", message)])
