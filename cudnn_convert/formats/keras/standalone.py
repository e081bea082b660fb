"""What Keras up to 2.3 computed otherwise than later tf.keras and Keras 3."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.dialects.keras import KERAS_2_2, KERAS_2_3
from cudnn_convert.errors import Refused
from cudnn_convert.formats.keras.masks import MaskFlow, returns_sequences
from cudnn_convert.formats.keras.model import Document, KerasLayer
from cudnn_convert.notes import Note


def authors_activations(document: Document) -> Iterator[Note]:
    """A config holds only a function's name, and users' gelu is often not the one Keras adopted."""
    if document.defaults not in (KERAS_2_2, KERAS_2_3):
        return
    for layer in document.model.walk():
        if layer.builtin and (name := layer.config.get("activation")) in ("gelu", "swish", "mish"):
            message = (
                f"Keras {document.version} had no {name}, so it was the author's own function: "
                "ONNX and later releases take the standard one"
            )
            yield Note("caution", layer.path, message)


def unsure_padding(document: Document) -> Iterator[Note]:
    """TensorFlow 1.13 to 2.1 all sign with this version, and do not agree."""
    if document.version != "2.2.4-tf":
        return
    masked = MaskFlow.of(document.model).masked
    for layer in document.model.walk():
        if layer in masked and layer.kind == "Bidirectional" and returns_sequences(layer):
            message = (
                "at padded steps it is taken to give zeros. If TensorFlow 2.0 or 2.1 ran it on a "
                "CPU, it repeated a state there; only what reads those steps is affected"
            )
            yield Note("caution", layer.path, message)


def differences(document: Document, major: int) -> Iterator[str]:
    """What today's release of a generation would load, and then compute in another way."""
    if document.release >= (2, 4):
        return
    masks = MaskFlow.of(document.model, document.release)
    for layer in document.model.walk():
        what = _difference(layer, document)
        if layer in masks.shows_padding and _fills_padding(layer, document):
            what = "gives other values at padded steps"
        if what:
            yield f"{layer.path}: Keras {document.version} {what} than today's Keras {major}"


def refuse_differences(document: Document, major: int) -> None:
    for difference in differences(document, major):
        raise Refused(f"{difference}. Write .onnx or .safetensors")


def _difference(layer: KerasLayer, document: Document) -> str | None:
    if layer.kind == "UpSampling2D" and layer.config.get("interpolation") == "bilinear":
        return "interpolates between other points"
    shows_states = layer.config.get("return_state") or _has_initial_state(layer)
    stacked = (inner.kind == "StackedRNNCells" and inner.layers[1:] for inner in layer.walk())
    if shows_states and document.release < (2, 2, 3) and any(stacked):
        return "lists the states of stacked cells in another order"
    return None


def _fills_padding(layer: KerasLayer, document: Document) -> bool:
    starts = _has_initial_state(layer) and document.release < (2, 2, 5)
    return (layer.kind == "Bidirectional" or starts) and returns_sequences(layer)


def _has_initial_state(layer: KerasLayer) -> bool:
    return any("initial_state" in call.kwargs for call in layer.calls)
