"""What keeps Keras 3 from loading an .h5 of Keras 2, or from computing the same with it."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.classes import CUDNN
from cudnn_convert.frameworks.keras.file.compatibility import ONLY_IN_KERAS_2
from cudnn_convert.frameworks.keras.file.model import KerasLayer, ports_in
from cudnn_convert.frameworks.keras.masks import has_masks


def keras_3_obstacles(model: KerasLayer) -> list[str]:
    """Each completes "it has ..."."""
    found = [obstacle for layer in model.walk() for obstacle in _obstacles_in(layer)]
    if has_masks(model) and on_demand.mask_releases.differ_in_keras_3(model):
        found.append("masks that Keras 3 passes on by other rules")
    return list(dict.fromkeys(found))


def _obstacles_in(layer: KerasLayer) -> Iterator[str]:
    config = layer.config
    if layer.uses_hard_sigmoid:
        yield "hard_sigmoid, which is another function in Keras 3"
    if layer.kind in CUDNN:
        yield "CuDNN layers"
    if layer.class_name in ONLY_IN_KERAS_2:
        yield f"a {layer.class_name}"
    if config.get("output_shape_type") == "lambda" or (
        layer.kind == "TimeDistributed" and layer.layers[0].class_name == "Lambda"
    ):
        yield "a Lambda in a form that Keras 3 rejects"
    for child in layer.layers:
        if child.kind == "Functional" or (child.is_model and layer.kind == "Functional"):
            yield "nested models"
    for call in layer.calls:
        if ports_in(call.kwargs):
            yield "initial states" if "initial_state" in call.kwargs else "tensors passed by name"
        if call.kwargs.get("mask", "") is None:
            yield "mask=None, which Keras 3 ignores"
    if layer.kind == "Bidirectional" and layer.layers[0].config.get("go_backwards"):
        yield "a Bidirectional around a backwards layer"
    if config.get("num_constants"):
        yield "a recurrent layer with constants"
    if config.get("time_major"):
        yield "time-major layers"
    if not isinstance(config.get("axis", 0), int):
        yield "a layer over several axes or none"  # Keras 3 drops such an axis as it loads
    causal = layer.builtin and config.get("causal")
    causal = causal or (layer.kind == "SeparableConv1D" and config.get("padding") == "causal")
    strong_noise = layer.kind == "GaussianNoise" and config.get("stddev", 0) > 1
    if strong_noise or causal or layer.kind in ("ThresholdedReLU", "MultiHeadAttention"):
        yield f"a {layer.class_name} that Keras 3 rejects"
