"""What old releases of Keras 2 gave at padded steps, where today's give zeros."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.call_order import used_ports
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.masks.additions import MaskAdditions
from cudnn_convert.frameworks.keras.masks.flow import MaskFlow, Use
from cudnn_convert.frameworks.keras.rewrite.old_releases import is_from_tensorflow_1


def padded_steps_may_change(document: KerasFile) -> bool:
    """Whether today's Keras may give other values at the padded steps of this very file."""
    masks = MaskFlow.of(document.model, document.release)
    return bool(_starts_from_state(document, masks)) or any(
        document.release < (2, 4) or _is_unsure(layer, document)
        for layer in _showing_bidirectionals(document, masks)
    )


def repeating_layers(document: KerasFile, masks: MaskFlow, facts: Facts) -> list[KerasLayer]:
    """Those Bidirectional layers whose repeated outputs reach an output of the model."""
    showing = _showing_bidirectionals(document, masks)
    return [layer for layer in showing if _repeats_at_padding(layer, document, facts)]


def _showing_bidirectionals(document: KerasFile, masks: MaskFlow) -> list[KerasLayer]:
    showing = (layer for layer in document.model.walk() if layer in masks.shows_padding)
    return [layer for layer in showing if layer.kind == "Bidirectional"]


def _repeats_at_padding(layer: KerasLayer, document: KerasFile, facts: Facts) -> bool:
    """Whether a masked Bidirectional gives its latest output at padded steps, and not zeros."""
    if _is_unsure(layer, document):
        found_in = (
            "its output at a padded step. TensorFlow 2.0 and 2.1 gave zeros on a GPU, "
            "and on a CPU repeated the latest output of a default LSTM or GRU"
        )
        about = facts.about(layer.path)
        return not about.ask("zero_output_for_mask", (True, False), found_in, has_default=False)
    if document.major == 3:  # its Bidirectional overrules this setting, unless it is None
        return layer.layers[0].config.get("zero_output_for_mask", False) is None
    return document.release < (2, 4)


def _is_unsure(layer: KerasLayer, document: KerasFile) -> bool:
    return document.version == "2.2.4-tf" and not is_from_tensorflow_1(layer)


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
        if _is_stateful(use.layer):  # no operation can read that state
            raise _refusal(use.layer, "gives the state that it kept", ".onnx or .py")
        if major == 2:
            raise _refusal(use.layer, "gives its initial state", ".keras or .onnx")
        _add_initial_state(use.model_in(document.model), use, masks)
        message = "operations after it give its initial state until the first unmasked step"
        yield Note("changed", use.layer.path, message)


def _refusal(layer: KerasLayer, what: str, instead: str) -> Refused:
    return Refused(
        f"at padded steps {layer.path} {what}, where today's Keras gives zeros: write {instead}"
    )


def _starts_from_state(document: KerasFile, masks: MaskFlow) -> list[Use]:
    """Up to Keras 2.2.4, the output before the first unmasked step is the state at the start."""
    if document.release >= (2, 2, 5):
        return []
    uses: dict[tuple[KerasLayer, int], Use] = {}
    for use in filter(masks.read_by, masks.taken):
        layer = use.layer
        is_given = layer.calls and "initial_state" in layer.calls[use.call].kwargs
        is_unrolled = any(inner.config.get("unroll") for inner in layer.walk())
        if layer.kind not in RECURRENT or is_unrolled or not (is_given or _is_stateful(layer)):
            continue
        if layer.returns_sequences:
            is_shown = layer in masks.shows_padding
        else:
            is_shown = not layer.calls or use.output in used_ports(use.model_in(document.model))
        if is_shown:
            uses.setdefault((layer, use.call), use)
    return list(uses.values())


def _is_stateful(layer: KerasLayer) -> bool:
    return bool(layer.halves[0].config.get("stateful"))


def _add_initial_state(model: KerasLayer, use: Use, masks: MaskFlow) -> None:
    layer, additions = use.layer, MaskAdditions(model)
    add, states = additions.operation, layer.calls[use.call].kwargs["initial_state"]
    formula, merge = masks.taken[use][0], layer.config.get("merge_mode", "concat")
    mask = formula and additions.mask(formula, masks.ports[use.scope])
    if (
        not mask
        or merge not in ("concat", "sum")
        or any(h.kind not in CELL_OF for h in layer.halves)
    ):
        raise _refusal(layer, "gives its initial state", ".onnx")
    parts = []
    for index, half in enumerate(layer.halves):
        state = states[index * len(states) // 2]
        if layer.returns_sequences:
            steps = add("Flip", mask, axis=1) if half.config.get("go_backwards") else mask
            seen = add("Cumsum", add("Cast", steps, dtype="int32"), axis=1)
            started = add("Greater", add("Flip", seen, axis=1) if index else seen, 0)
            state = add("ExpandDims", state, axis=1)
        else:
            started = add("Any", mask, axis=-1, keepdims=False)
        parts.append(add("Where", add("ExpandDims", started, axis=-1), 0.0, state))
    if parts[1:]:
        parts = [add("Concatenate", parts, axis=-1) if merge == "concat" else add("Add", *parts)]
    additions.substitute(use.output, add("Add", use.output, parts[0]))
