"""Which layer gets which mask in each release of Keras, and what keeps that so in a rewrite.

Most models have no mask. This module tells, and only then is the rest of the package imported.
"""

from __future__ import annotations

from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.model import KerasLayer, ports_in


def makes_mask(layer: KerasLayer) -> bool:
    masks_zero = layer.class_name == "Embedding" and bool(layer.config.get("mask_zero"))
    return masks_zero or layer.kind == "Masking"


def has_own_mask_code(layer: KerasLayer) -> bool:
    return not layer.builtin and bool(layer.config.get("mask_zero") or layer.config.get("mask"))


def has_masks(model: KerasLayer) -> bool:
    """Whether any layer makes a mask, or is given one as an argument."""
    return any(
        makes_mask(layer)
        or has_own_mask_code(layer)
        or any(ports_in(call.kwargs.get("mask")) for call in layer.calls)
        for layer in model.walk()
    )


def masked_layers(model: KerasLayer) -> set[KerasLayer]:
    """Those that get a mask in Keras 2."""
    return on_demand.mask_flow.MaskFlow.of(model).masked if has_masks(model) else set()
