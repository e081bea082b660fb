"""What old releases of Keras 2 computed otherwise than tf-keras and Keras 3."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.classes import ACTIVATION_KEYS, ACTIVATIONS_SINCE, CELL_OF
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.read.cells import KERAS_2_2, KERAS_2_3

OWN = "own_"
"""Goes before the name of an author's activation, so that Keras does not take it for its own."""


def _later_activations(document: KerasFile) -> Iterator[tuple[KerasLayer, str]]:
    """Layers and keys that name a function which Keras has today, and may not have had then."""
    old = document.defaults in (KERAS_2_2, KERAS_2_3)
    release = min(document.release, (2, 3, 1)) if old else document.release
    for layer in document.model.walk():
        for key in ACTIVATION_KEYS:
            if layer.builtin and ACTIVATIONS_SINCE.get(str(layer.config.get(key)), ()) > release:
                yield layer, key


def ask_about_activations(document: KerasFile, facts: Facts) -> Iterator[Note]:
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


def differences(document: KerasFile) -> Iterator[str]:
    """What today's Keras computes in another way, whatever the config says."""
    if document.release >= (2, 4):
        return
    for layer in document.model.walk():
        cause = f"{layer.path}: Keras {document.version}"
        if layer.kind == "UpSampling2D" and layer.config.get("interpolation") == "bilinear":
            yield f"{cause} interpolates between other points than later releases"
        if document.backend == "cntk" and on_demand.backends.has_cntk_padding(layer):
            yield f"{layer.path}: the CNTK backend places same padding otherwise than today's Keras"
        starts = any("initial_state" in call.kwargs for call in layer.calls)
        stacked = (inner.kind == "StackedRNNCells" and inner.layers[1:] for inner in layer.walk())
        shows_states = starts or layer.config.get("return_state")
        if shows_states and document.release < (2, 2, 3) and any(stacked):
            yield f"{cause} lists the states of stacked cells in another order than later releases"


def is_from_tensorflow_1(layer: KerasLayer) -> bool:
    """TensorFlow 1.13 to 2.1 all sign alike, but only the initializers of 1.x state a dtype."""
    initializers = [
        value
        for inner in layer.walk()
        for key, value in inner.config.items()
        if key.endswith("_initializer") and isinstance(value, dict)
    ]
    return bool(initializers) and all("dtype" in each["config"] for each in initializers)


def _may_restart(layer: KerasLayer, document: KerasFile) -> bool:
    """The Bidirectional of these releases loses its layer's `stateful`, which `predict` goes by."""
    is_stateful = layer.kind == "Bidirectional" and layer.layers[0].config.get("stateful")
    is_affected = (2, 1) <= document.release < (2, 4) or document.version == "2.2.4-tf"
    return bool(is_stateful and is_affected)


def restarts(layer: KerasLayer, document: KerasFile, facts: Facts) -> bool:
    """Whether it is a stateful Bidirectional that started each prediction from zeros."""
    if not _may_restart(layer, document):
        return False
    if document.version != "2.2.4-tf":
        return True
    found_in = (
        "how TensorFlow ran the model: true with eager execution, the default from 2.0 on, "
        "and false in a graph, where this layer started each prediction from zeros"
    )
    about, has_default = facts.about(layer.path), is_from_tensorflow_1(layer)
    return not about.ask("keeps_state", (False, True), found_in, has_default=has_default)


def keep_restarting(document: KerasFile, facts: Facts) -> Iterator[Note]:
    for layer in document.model.walk():
        if restarts(layer, document, facts):
            for half in layer.layers:
                half.config["stateful"] = False
            message = (
                f"is no longer stateful: Keras {document.version} started each of its predictions "
                "from zeros, and kept its state only in training"
            )
            yield Note("changed", layer.path, message)


def depends_on_release(document: KerasFile) -> bool:
    """Whether a later Keras may compute something else with this very file, masks aside."""
    restarting = (_may_restart(layer, document) for layer in document.model.walk())
    return any(differences(document)) or any(_later_activations(document)) or any(restarting)
