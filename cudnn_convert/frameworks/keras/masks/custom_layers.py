"""Asks whether a custom layer makes a mask, where the target's Keras would pass it on otherwise."""

from __future__ import annotations

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.compatibility import is_keras_class
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.masks.flow import ENDS_MASKS, KERAS_2, MaskFlow, Release


def refuse_own_masks(document: KerasFile, major: int, facts: Facts) -> None:
    """Only a layer's code could compute such a mask again for the layers that lose it."""
    if document.major == major:
        return
    target = KERAS_2 if major == 2 else ENDS_MASKS
    for layer in document.model.walk():
        is_users = layer.is_custom and not is_keras_class(layer)
        if not is_users or not (reader := _first_affected(document, layer, target)):
            continue
        found_in = f"a compute_mask method of {layer.class_name} that returns a mask of its own"
        if facts.about(layer.path).ask("makes_mask", (False, True), found_in):
            raise Refused(
                f"in today's Keras {major}, the mask that {layer.path} makes would have another "
                f"effect on {reader.path}: write {'.h5' if major == 3 else '.keras'}"
            )


def _first_affected(document: KerasFile, maker: KerasLayer, target: Release) -> KerasLayer | None:
    """The first layer whose result the releases would disagree on, if `maker` made a mask."""
    model, release = document.model, document.release
    plain = MaskFlow.of(model, release)
    if maker in plain.masked:
        return None  # it already counts as changing the mask that it gets
    source, other = (MaskFlow.of(model, at, plain.formulas, [maker]) for at in (release, target))
    plain_other = MaskFlow.of(model, target, plain.formulas)
    affected = {*source.disagreements(plain), *other.disagreements(plain_other)}
    layers = [use.layer for use in source.disagreements(other) if use in affected]
    if release < (2, 4):  # its Bidirectional repeats its output at padded steps
        showing = source.shows_padding - plain.shows_padding
        layers += [
            each for each in model.walk() if each in showing and each.kind == "Bidirectional"
        ]
    return next(iter(layers), None)
