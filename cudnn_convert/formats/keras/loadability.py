"""What the report must say about loading an output."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.formats.keras.classes import CUDNN, is_namesake
from cudnn_convert.formats.keras.hard_sigmoid import uses_hard_sigmoid
from cudnn_convert.formats.keras.mask_calls import fragile_readers
from cudnn_convert.formats.keras.model import KerasLayer, ports_in
from cudnn_convert.formats.keras.output import Form
from cudnn_convert.notes import Note, listed

_NOT_IN_KERAS_3 = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "LocallyConnected")


def loading_notes(model: KerasLayer, destination: Path, form: Form) -> Iterator[Note]:
    for layer in model.walk():
        if layer.class_name and not layer.builtin and not layer.is_operation:
            message = f"{layer.class_name} is passed through unopened; {_need(layer)}"
            removed = layer.class_name.startswith(_NOT_IN_KERAS_3) and form.major == 3
            yield Note("caution" if removed else "carried", layer.path or layer.name, message)
        if layer.class_name == "Lambda" and form.major == 2 and "function_type" not in layer.config:
            yield Note("caution", layer.path, "Keras 2 does not load a Lambda of Keras 3")
        if layer.same_as and layer.weights:
            message = f"was shared with {layer.same_as.path}; Keras loads that only as a copy"
            yield Note("changed", layer.path, message)
    if not destination.name.endswith((form.value, ".hdf5")):
        yield Note("caution", "", f"Keras 3 loads this file only if its name ends in {form.value}")
    if form is not Form.LISTS:
        return
    silent = {
        "its hard_sigmoid is another function": list(filter(uses_hard_sigmoid, model.walk())),
        "it passes masks on by other rules": fragile_readers(model),
    }
    for why, layers in silent.items():
        if layers:
            names = listed(list(dict.fromkeys(layer.path for layer in layers)))
            message = f"this file is for Keras 2. Keras 3 gets wrong numbers from it, as {why}"
            yield Note("caution", names, f"{message}: write .keras for Keras 3")
    if reasons := list(dict.fromkeys(_keras_3_obstacles(model))):
        message = f"this file is for Keras 2 only, as it has {listed(reasons)}"
        on_gpu = any(layer.kind in CUDNN for layer in model.walk())
        yield Note(
            "hint" if on_gpu else "caution",
            "",
            message + ": write .keras for Keras 3" * (not on_gpu),
        )


def _need(layer: KerasLayer) -> str:
    if layer.class_name.startswith(_NOT_IN_KERAS_3):
        return "only Keras 2 has that class, so load it from .h5"
    if layer.class_name == "Lambda":
        return "its code loads only in the Python that saved it, and with safe_mode=False"
    if is_namesake(layer.class_name, layer.config):
        return "it is not Keras's class of that name, so load_model needs it in custom_objects"
    return "unless Keras has that class, load_model needs it in custom_objects"


def _keras_3_obstacles(model: KerasLayer) -> Iterator[str]:
    for layer in model.walk():
        config = layer.config
        if layer.kind in CUDNN:
            yield "CuDNN layers"
        if layer.class_name.startswith(_NOT_IN_KERAS_3):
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
                yield (
                    "initial states" if "initial_state" in call.kwargs else "tensors passed by name"
                )
        if layer.kind == "Bidirectional" and layer.layers[0].config.get("go_backwards"):
            yield "a Bidirectional around a backwards layer"
        if config.get("num_constants"):
            yield "a recurrent layer with constants"
        if config.get("time_major"):
            yield "time-major layers"
        if isinstance(config.get("axis"), list):
            yield "a layer over several axes"
        causal = layer.builtin and config.get("causal")
        strong_noise = layer.kind == "GaussianNoise" and config.get("stddev", 0) > 1
        if strong_noise or causal or layer.kind in ("ThresholdedReLU", "MultiHeadAttention"):
            yield f"a {layer.class_name} that Keras 3 rejects"
