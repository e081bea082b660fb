"""What the report must say about loading an output."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.keras.file.classes import CUDNN, is_namesake
from cudnn_convert.frameworks.keras.file.compatibility import ONLY_IN_KERAS_2
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.file.obstacles import keras_3_obstacles
from cudnn_convert.frameworks.keras.file.output import Form


def loading_notes(model: KerasLayer, destination: Path, form: Form) -> Iterator[Note]:
    for layer in model.walk():
        if layer.class_name and not layer.builtin and not layer.is_operation:
            message = f"{layer.class_name} is passed through unopened; {_need(layer)}"
            yield Note("carried", layer.path or layer.name, message)
        if layer.same_as and layer.weights:
            message = f"was shared with {layer.same_as.path}; Keras loads that only as a copy"
            yield Note("changed", layer.path, message)
    if not destination.name.endswith((form.value, ".hdf5")):
        yield Note("caution", "", f"Keras 3 loads this file only if its name ends in {form.value}")
    if form is Form.LISTS and (reasons := keras_3_obstacles(model)):
        message = f"this file is for Keras 2 only, as it has {listed(reasons)}"
        if any(layer.kind in CUDNN for layer in model.walk()):
            yield Note("hint", "", message)
        else:
            advice = "To prevent wrong numbers, Keras 3 cannot load it: write .keras for Keras 3"
            yield Note("caution", "", f"{message}. {advice}")


def _need(layer: KerasLayer) -> str:
    if layer.class_name in ONLY_IN_KERAS_2:
        return "only Keras 2 has that class"
    if layer.class_name == "Lambda":
        return "its code loads only in the Python that saved it, and with safe_mode=False"
    if layer.config.get("renorm"):
        return "of Keras 3, only recent releases have renorm"
    if is_namesake(layer.class_name, layer.config):
        return "it is not Keras's class of that name, so load_model needs it in custom_objects"
    return "unless Keras has that class, load_model needs it in custom_objects"
