"""What old releases of Keras 2 computed otherwise than tf-keras and Keras 3."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, RECURRENT
from cudnn_convert.frameworks.keras.file.known import ACTIVATIONS_SINCE
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, Port, ports_in, rewire
from cudnn_convert.frameworks.keras.read.cells import KERAS_2_2, KERAS_2_3
from cudnn_convert.frameworks.keras.read.masks import MaskFlow, Use, returns_sequences
from cudnn_convert.frameworks.keras.rewrite.added import Additions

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


def repeats_at_padding(layer: KerasLayer, document: KerasFile, facts: Facts) -> bool:
    """Whether a masked Bidirectional gives its latest output at padded steps, and not zeros."""
    config = layer.layers[0].config
    if _is_unsure(layer, document):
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


def _is_unsure(layer: KerasLayer, document: KerasFile) -> bool:
    """TensorFlow 1.13 to 2.1 all sign alike, but only the initializers of 1.x state a dtype."""
    initializers = [
        value
        for inner in layer.walk()
        for key, value in inner.config.items()
        if key.endswith("_initializer") and isinstance(value, dict)
    ]
    from_1 = bool(initializers) and all("dtype" in each["config"] for each in initializers)
    return document.version == "2.2.4-tf" and not from_1


def differences(document: KerasFile) -> Iterator[str]:
    """What today's Keras computes in another way, whatever the config says."""
    for layer in document.model.walk() if document.release < (2, 4) else ():
        cause = f"{layer.path}: Keras {document.version}"
        if layer.kind == "UpSampling2D" and layer.config.get("interpolation") == "bilinear":
            yield f"{cause} interpolates between other points than later releases"
        starts = any("initial_state" in call.kwargs for call in layer.calls)
        stacked = (inner.kind == "StackedRNNCells" and inner.layers[1:] for inner in layer.walk())
        shows_states = starts or layer.config.get("return_state")
        if shows_states and document.release < (2, 2, 3) and any(stacked):
            yield f"{cause} lists the states of stacked cells in another order than later releases"


def depends_on_release(document: KerasFile) -> bool:
    """Whether a later Keras may compute something else with this very file."""
    masks = MaskFlow.of(document.model, document.release)
    showing = _showing_bidirectionals(document, masks)
    return bool(
        list(differences(document))
        or list(_later_activations(document))
        or list(_starts_from_state(document, masks))
        or any(document.release < (2, 4) or _is_unsure(layer, document) for layer in showing)
    )


def repeating_layers(document: KerasFile, masks: MaskFlow, facts: Facts) -> list[KerasLayer]:
    """Those Bidirectional layers whose repeated outputs reach an output of the model."""
    showing = _showing_bidirectionals(document, masks)
    return [layer for layer in showing if repeats_at_padding(layer, document, facts)]


def _showing_bidirectionals(document: KerasFile, masks: MaskFlow) -> list[KerasLayer]:
    showing = (layer for layer in document.model.walk() if layer in masks.shows_padding)
    return [layer for layer in showing if layer.kind == "Bidirectional"]


def keep_padded_steps(
    document: KerasFile, masks: MaskFlow, repeating: list[KerasLayer], major: int
) -> Iterator[Note]:
    for layer in repeating:
        if major == 2:
            raise _refusal(layer, "repeats its latest output", ".keras or .onnx")
        for half in layer.layers:
            half.config["zero_output_for_mask"] = None
        yield Note("changed", layer.path, "is set to repeat its latest output at padded steps")
    for use in _starts_from_state(document, masks):
        if major == 2:
            raise _refusal(use.layer, "gives its initial state", ".keras or .onnx")
        _add_initial_state(use.model_in(document.model), use, masks)
        message = "operations after it give its initial state until the first unmasked step"
        yield Note("changed", use.layer.path, message)


def _refusal(layer: KerasLayer, what: str, instead: str) -> Refused:
    return Refused(
        f"at padded steps {layer.path} {what}, where today's Keras gives zeros: write {instead}"
    )


def _starts_from_state(document: KerasFile, masks: MaskFlow) -> Iterator[Use]:
    """Up to Keras 2.2.4, the output before the first unmasked step is the initial state."""
    met = set()
    for use in masks.taken if document.release < (2, 2, 5) else ():
        layer = use.layer
        if layer.kind in RECURRENT and layer.calls and masks.read_by(use) and use[1:] not in met:
            met.add(use[1:])
            model = use.model_in(document.model)
            taken = [port for each in model.layers for call in each.calls for port in call.ports]
            used = Port(layer.name, use.call) in [*taken, *ports_in(model.outputs)]
            shown = layer in masks.shows_padding if returns_sequences(layer) else used
            unrolled = any(inner.config.get("unroll") for inner in layer.walk())
            if shown and not unrolled and "initial_state" in layer.calls[use.call].kwargs:
                yield use


def _add_initial_state(model: KerasLayer, use: Use, masks: MaskFlow) -> None:
    layer, additions = use.layer, Additions(model)
    add, states = additions.operation, layer.calls[use.call].kwargs["initial_state"]
    halves = layer.layers if layer.kind == "Bidirectional" else [layer]
    formula, merge = masks.taken[use][0], layer.config.get("merge_mode", "concat")
    mask = formula and additions.mask(formula, masks.ports[use.scope])
    if not mask or merge not in ("concat", "sum") or any(h.kind not in CELL_OF for h in halves):
        raise _refusal(layer, "gives its initial state", ".onnx")
    parts = []
    for index, half in enumerate(halves):
        state = states[index * len(states) // 2]
        if returns_sequences(layer):
            steps = add("Flip", mask, axis=1) if half.config.get("go_backwards") else mask
            seen = add("Cumsum", add("Cast", steps, dtype="int32"), axis=1)
            started = add("Greater", add("Flip", seen, axis=1) if index else seen, 0)
            state = add("ExpandDims", state, axis=1)
        else:
            started = add("Any", mask, axis=-1, keepdims=False)
        parts.append(add("Where", add("ExpandDims", started, axis=-1), 0.0, state))
    if parts[1:]:
        parts = [add("Concatenate", parts, axis=-1) if merge == "concat" else add("Add", *parts)]
    output = Port(layer.name, use.call)
    total = add("Add", output, parts[0])
    rewire(model, lambda port: total if port == output else port, except_in=additions.layers)
