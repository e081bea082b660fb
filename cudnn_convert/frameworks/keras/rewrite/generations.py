"""Moves a whole model between Keras 2 and Keras 3."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.arrays import DType
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file import naming
from cudnn_convert.frameworks.keras.file.call_order import bound_inputs, layers_by_depth
from cudnn_convert.frameworks.keras.file.classes import CODE_LAYERS, snake_case
from cudnn_convert.frameworks.keras.file.compatibility import (
    refuse_unknown,
    refuse_without_equivalent,
)
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, ports_in
from cudnn_convert.frameworks.keras.masks import has_masks
from cudnn_convert.frameworks.keras.read.cells import KERAS_3, TF_2
from cudnn_convert.frameworks.keras.rewrite import configs, old_releases, precision
from cudnn_convert.frameworks.keras.rewrite.hard_sigmoid import keep_hard_sigmoid

_VERSIONS = {2: "2.15.0", 3: "3.7.0"}
"""What a model from the other generation is signed with: a release whose rules it now follows.
Keras 3.4 to 3.6 would not match a nested model's inputs by name."""


def adapt_model(
    document: KerasFile, major: int, dtype: DType | None, facts: Facts
) -> Iterator[Note]:
    """Makes the model load in one generation of Keras, and compute there what it did."""
    model = document.model
    if major == 2 or not model.envelope.get("build_config"):
        yield from configs.supply_input(model)
    refuse_without_equivalent(model)
    crossing = document.major != major or document.from_keras_1
    for layer in model.walk():
        if document.container == "legacy" and not layer.builtin and layer.config.get("lora_rank"):
            raise Refused(f"{layer.path} has LoRA, which an .h5 holds unmerged: save it as .keras")
    if difference := next(old_releases.differences(document), None):
        raise Refused(f"{difference}. Write .safetensors for the weights, or pass --stacks-only")
    yield from old_releases.ask_about_activations(document, facts)
    yield from old_releases.keep_restarting(document, facts)
    if document.major < major:
        if any(layer.class_name in CODE_LAYERS for layer in model.walk()):
            yield from on_demand.code_layers.translate(model)
        yield from configs.pad_causal_layers(model)
    masks = None
    if has_masks(model) or any(layer.is_custom for layer in model.walk()):
        masks = on_demand.mask_releases.SourceMasks(document, major, facts)
    _list_dict_arguments(document)
    slope = (KERAS_3 if major == 3 else TF_2).hard_sigmoid_slope
    yield from keep_hard_sigmoid(model, document.defaults.hard_sigmoid_slope / slope, dtype)
    yield from configs.adapt_configs(model, document.major, major)
    if masks:
        yield from masks.restore()
    precision.state_dtype(model)
    yield from naming.rename(model)
    for layer in model.walk():
        if layer.kind == "Functional" and (crossing or major == 3 or document.backend == "theano"):
            yield from _reorder(layer)
            _name_clashing_operations(layer)
    if crossing:
        refuse_unknown(model, major)
    # That signature leaves padded steps open, and the initializers that determined them are gone.
    if crossing or (document.version == "2.2.4-tf" and masks and masks.flow.shows_padding):
        document.version = _VERSIONS[major]
    if document.backend == "theano":
        document.backend = "tensorflow"  # the reader has flipped the kernels


def _list_dict_arguments(document: KerasFile) -> None:
    """Releases match a dict with a nested model's list of inputs differently, and a list alike."""
    for layer in document.model.walk():
        for call in layer.calls if layer.is_model and not isinstance(layer.inputs, dict) else ():
            if call.args and isinstance(given := call.args[0], dict):
                inputs = bound_inputs(layer, given, document.release)
                if inputs == ports_in(given):
                    call.args[0] = inputs if inputs[1:] else inputs[0]
                elif any(naming.legal_name(name) != name for name in given):
                    raise Refused(f"{layer.path} is called with names that Keras 3 rejects")


def _name_clashing_operations(model: KerasLayer) -> None:
    """Without a name an operation loads in more releases, unless the one that it gets is taken."""
    stems = {re.sub(r"_[0-9]+$", "", layer.name) for layer in model.layers if layer.takes_name}
    for layer in model.layers:
        layer.takes_name |= snake_case(layer.class_name) in stems


def _reorder(model: KerasLayer) -> Iterator[Note]:
    """Keras 2 also lists the layers that only `add_loss` or `add_metric` use."""
    needed = layers_by_depth(model)
    kept = set(needed)
    for layer in model.layers:
        if layer not in kept:
            if layer.all_weights():
                raise Refused(f"{layer.path} has weights, but no output of the model depends on it")
            yield Note("dropped", layer.path, "no output depends on it")
    model.layers = needed
