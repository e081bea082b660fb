"""What Keras up to 2.3 computed otherwise than later tf.keras and Keras 3."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import CELL_OF
from cudnn_convert.frameworks.keras.file.known import ACTIVATIONS_SINCE
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.read.cells import KERAS_2_2, KERAS_2_3
from cudnn_convert.frameworks.keras.read.masks import MaskFlow, returns_sequences

OWN = "own_"
"""Goes before the name of an author's activation, so that Keras does not take it for its own."""


def _later_activations(document: KerasFile) -> Iterator[tuple[KerasLayer, str]]:
    """Layers and keys that name a function which Keras has today, and may not have had then."""
    old = document.defaults in (KERAS_2_2, KERAS_2_3)
    release = min(document.release, (2, 3, 1)) if old else document.release
    for layer in document.model.walk() if document.major == 2 else ():
        for key in ("activation", "recurrent_activation") if layer.builtin else ():
            if ACTIVATIONS_SINCE.get(str(layer.config.get(key)), ()) > release:
                yield layer, key


def settle_activations(document: KerasFile, facts: Facts) -> Iterator[Note]:
    """A config holds only a function's name, and users' gelu is often not the one Keras adopted."""
    for layer, key in _later_activations(document):
        name = layer.config[key]
        found_in = (
            f"the author's definition of {name}, and compare it with today's keras.activations"
        )
        if facts.about(layer.path).ask(
            "builtin_activations", (True, False), found_in, has_default=False
        ):
            continue
        if layer.kind in CELL_OF:
            raise Refused(f"{layer.path} has its author's own {name}, which Keras would replace")
        layer.config[key] = OWN + name
        message = f"its {name} is the author's own: load_model needs custom_objects[{OWN + name!r}]"
        yield Note("changed", layer.path, message)


def repeats_at_padding(layer: KerasLayer, document: KerasFile, facts: Facts) -> bool:
    """Whether a masked Bidirectional gives its latest output at padded steps, and not zeros."""
    config = layer.layers[0].config
    if document.version == "2.2.4-tf" and not _is_from_tensorflow_1(layer):
        found_in = (
            "its output at a padded step. TensorFlow 2.0 and 2.1 gave zeros on a GPU, "
            "and on a CPU repeated the latest output of a default LSTM or GRU"
        )
        about = facts.about(layer.path)
        return not about.ask("zero_output_for_mask", (True, False), found_in, has_default=False)
    return document.release < (2, 4) or _keeps_repeating(config, document)


def _keeps_repeating(config: dict[str, object], document: KerasFile) -> bool:
    """The Bidirectional of Keras 3 overrules this setting of its layers, unless it is None."""
    return document.major == 3 and config.get("zero_output_for_mask", False) is None


def _is_from_tensorflow_1(layer: KerasLayer) -> bool:
    """TensorFlow 1.13 to 2.1 all sign alike, but only the initializers of 1.x state a dtype."""
    initializers = [
        value
        for inner in layer.walk()
        for key, value in inner.config.items()
        if key.endswith("_initializer") and isinstance(value, dict)
    ]
    return bool(initializers) and all("dtype" in each["config"] for each in initializers)


def repeating_layers(document: KerasFile, masks: MaskFlow, facts: Facts) -> list[KerasLayer]:
    """Those Bidirectional layers whose repeated outputs reach an output of the model."""
    showing = _showing_bidirectionals(document, masks)
    return [layer for layer in showing if repeats_at_padding(layer, document, facts)]


def _showing_bidirectionals(document: KerasFile, masks: MaskFlow) -> list[KerasLayer]:
    showing = (layer for layer in document.model.walk() if layer in masks.shows_padding)
    return [layer for layer in showing if layer.kind == "Bidirectional"]


def authors_activations(document: KerasFile) -> Iterator[Note]:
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


def unsure_padding(document: KerasFile) -> Iterator[Note]:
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


def differences(document: KerasFile, major: int) -> Iterator[str]:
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


def refuse_differences(document: KerasFile, major: int) -> None:
    for difference in differences(document, major):
        raise Refused(f"{difference}. Write .onnx or .safetensors")


def _difference(layer: KerasLayer, document: KerasFile) -> str | None:
    if layer.kind == "UpSampling2D" and layer.config.get("interpolation") == "bilinear":
        return "interpolates between other points"
    shows_states = layer.config.get("return_state") or _has_initial_state(layer)
    stacked = (inner.kind == "StackedRNNCells" and inner.layers[1:] for inner in layer.walk())
    if shows_states and document.release < (2, 2, 3) and any(stacked):
        return "lists the states of stacked cells in another order"
    return None


def _fills_padding(layer: KerasLayer, document: KerasFile) -> bool:
    starts = _has_initial_state(layer) and document.release < (2, 2, 5)
    return (layer.kind == "Bidirectional" or starts) and returns_sequences(layer)


def _has_initial_state(layer: KerasLayer) -> bool:
    return any("initial_state" in call.kwargs for call in layer.calls)
