"""Moves a whole model between Keras 2 and Keras 3."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.arrays import DType
from cudnn_convert.dialects.keras import KERAS_3, TF_2
from cudnn_convert.errors import Refused
from cudnn_convert.formats.keras import (
    code_layers,
    configs,
    mask_calls,
    naming,
    precision,
    standalone,
)
from cudnn_convert.formats.keras.graph import layers_by_depth
from cudnn_convert.formats.keras.hard_sigmoid import keep_hard_sigmoid
from cudnn_convert.formats.keras.model import Document, KerasLayer
from cudnn_convert.formats.keras.output import VERSIONS
from cudnn_convert.notes import Note


def adapt_model(document: Document, major: int, dtype: DType | None) -> Iterator[Note]:
    """Makes the model load in one generation of Keras, and compute there what it did."""
    model = document.model
    yield from configs.supply_input(model)
    yield from standalone.differences(document, major)
    if document.major < major:
        yield from code_layers.translate(model)
        yield from mask_calls.spell_out_masks(document)
    elif document.major > major:
        mask_calls.imply_masks(document)
    slope = (KERAS_3 if major == 3 else TF_2).hard_sigmoid_slope
    yield from keep_hard_sigmoid(model, document.defaults.hard_sigmoid_slope / slope, dtype)
    yield from configs.adapt_configs(model, document.major, major)
    precision.state_dtype(model)
    yield from naming.rename(model)
    if document.major != major:
        document.version = VERSIONS[major]
        for layer in model.walk():
            if layer.kind == "Functional":
                yield from _reorder(layer)
    if document.backend == "theano":
        document.backend = "tensorflow"  # the reader has flipped the kernels


def _reorder(model: KerasLayer) -> Iterator[Note]:
    """Keras 2 also lists the layers that only `add_loss` or `add_metric` use."""
    needed = layers_by_depth(model)
    kept = set(needed)
    for layer in model.layers:
        if layer not in kept:
            if any(inner.weights or inner.found for inner in layer.walk()):
                raise Refused(f"{layer.path} has weights, but no output of the model depends on it")
            yield Note("dropped", layer.path, "no output depends on it")
    model.layers = needed
