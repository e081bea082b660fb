"""Random changes to images, which Keras makes only in training."""

from __future__ import annotations

from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.calls import KerasCall, LayerFunction
from cudnn_convert.graph.nodes import Value

_TELLING_OPTION = {
    "RandomFlip": "mode",
    "RandomRotation": "fill_mode",
    "RandomZoom": "height_factor",
    "RandomTranslation": "height_factor",
    "RandomContrast": "factor",
    "RandomBrightness": "value_range",
    "RandomHeight": "interpolation",
    "RandomWidth": "interpolation",
}
"""With an option that Keras's class of that name always states."""
_TRAINING_OPTIONS = (
    *("mode", "factor", "height_factor", "width_factor", "fill_mode", "fill_value"),
    *("interpolation", "value_range", "data_format", "rng_type", "bounding_box_format"),
)


def function_for(layer: KerasLayer) -> LayerFunction | None:
    package = str(layer.envelope.get("module") or "keras").partition(".")[0]
    is_known = _TELLING_OPTION.get(layer.class_name) in layer.config and "seed" in layer.config
    return _unchanged if is_known and package in ("keras", "tf_keras") else None


def _unchanged(at: KerasCall) -> Value:
    at.ignore(*_TRAINING_OPTIONS, *at.layer.tensors)  # the weights are the generator's state
    if (3,) <= at.release < (3, 16):
        at.keyword("training")  # these record the default, True, and override it in `predict`
    return at.x
