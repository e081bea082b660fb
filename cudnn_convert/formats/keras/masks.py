"""Where masks flow by the rules of Keras 2, whose configs do not say."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from cudnn_convert.containers.limits import MAX_OBJECTS, check_limit
from cudnn_convert.formats.keras.classes import CODE_LAYERS, ELEMENTWISE, MERGES, RECURRENT
from cudnn_convert.formats.keras.graph import Node, calls_in_order
from cudnn_convert.formats.keras.model import Call, KerasLayer, Port, ports_in

ATTENTION = frozenset({"Attention", "AdditiveAttention", "MultiHeadAttention"})
SKIPPING_MERGES = ("Multiply", "Maximum", "Minimum")
"""From Keras 3.4 they leave an operand out where it is masked."""
_PASSING = (
    ELEMENTWISE
    | ATTENTION
    | {*("Dense", "BatchNormalization", "LayerNormalization", "GroupNormalization", "PReLU")}
)
_PASSING_IN_KERAS_3 = ("Identity", "Normalization", "Rescaling")


@dataclass(frozen=True)
class Padding:
    """The mask `tensor != value`, with `any` over the last axis as often as `reductions` says."""

    tensor: Port
    value: float
    reductions: int


@dataclass(frozen=True)
class Mask:
    terms: tuple[Padding, ...] | None
    """It is true where all of these are. None if no tensors of this model give it."""
    fragile: bool = False
    """Whether it came a way on which some release of Keras 3 drops or changes it."""


@dataclass
class MaskFlow:
    received: dict[Node, list[Mask]] = field(default_factory=lambda: defaultdict(list))
    """By call. A Sequential's layers count as called once."""
    by_input: dict[Node, list[Mask | None]] = field(default_factory=dict)
    """The same, with a place for each of the call's inputs."""
    masked: set[KerasLayer] = field(default_factory=set)
    """The layers that get a mask, with those that they wrap."""
    _steps: int = 0

    @staticmethod
    def of(model: KerasLayer) -> MaskFlow:
        flow = MaskFlow()
        if model.is_model and any(map(_makes_mask, model.walk())):
            flow._through_model(model, [])
        return flow

    def _through_model(self, model: KerasLayer, masks: list[Mask | None]) -> list[Mask | None]:
        calls, inputs, outputs = _graph_of(model)
        known = dict(zip(inputs, _foreign(masks), strict=False))
        for layer, index, call in calls:
            self._steps += 1
            check_limit(self._steps, MAX_OBJECTS, "the number of calls in the model")
            incoming = [known.get(port) for port in call.inputs]
            if any(incoming):
                self.received[layer, index] += filter(None, incoming)
                self.by_input[layer, index] = incoming
            if any(incoming) or ports_in(call.kwargs.get("mask")):
                self.masked.update([layer] if layer.is_model else layer.walk())
            outgoing = self._through(layer, incoming, call.inputs[0]) if incoming else []
            known |= {Port(layer.name, index, i): mask for i, mask in enumerate(outgoing)}
        return _foreign([known.get(port) for port in outputs])

    def _through(self, layer: KerasLayer, masks: list[Mask | None], x: Port) -> list[Mask | None]:
        """The masks of a layer's outputs; those past the end of the list are None."""
        if layer.is_model:
            return self._through_model(layer, masks)
        if layer.kind == "TimeDistributed":
            return [self._distributed(layer.layers[0], masks[0], x)]
        if _makes_mask(layer):
            value = layer.config.get("mask_value", 0)
            return [Mask((Padding(x, value, int(layer.kind == "Masking")),))]
        present = [mask for mask in masks if mask]
        if layer.kind in MERGES and present:
            return [_merged(layer, present, len(masks))]
        if layer.kind in RECURRENT and masks[0]:
            outputs = 2 if layer.config.get("merge_mode", "") is None else 1
            passed = Mask(masks[0].terms, fragile=True) if returns_sequences(layer) else None
            return [passed] * outputs
        if layer.kind in _PASSING_IN_KERAS_3 and masks[0]:
            return [Mask(None, fragile=True)]
        if layer.kind == "Softmax" and masks[0]:
            return [Mask(masks[0].terms, fragile=True)]
        if is_custom(layer) and masks[0]:
            return [Mask(None, masks[0].fragile)]
        return masks[:1] if layer.kind in _PASSING else []

    def _distributed(self, inner: KerasLayer, mask: Mask | None, x: Port) -> Mask | None:
        result = next(iter(self._through(inner, [mask], x)), None)
        if result or not mask:
            return result and Mask(result.terms, fragile=True)
        # A step whose inner sequence is all padding is padding.
        if inner.kind in RECURRENT and mask.terms and len(mask.terms) == 1:
            term = mask.terms[0]
            return Mask((Padding(term.tensor, term.value, term.reductions + 1),), fragile=True)
        return Mask(None, fragile=True)


def _graph_of(
    model: KerasLayer,
) -> tuple[list[tuple[KerasLayer, int, Call]], list[Port], list[Port]]:
    """Calls in order, inputs and outputs, of a Sequential too."""
    if model.kind == "Functional":
        calls = [(layer, index, layer.calls[index]) for layer, index in calls_in_order(model)]
        return calls, ports_in(model.inputs), ports_in(model.outputs)
    layers = [layer for layer in model.layers if layer.kind != "InputLayer"]
    start = model.layers[0].name if len(layers) < len(model.layers) else ""
    chain = [Port(start), *(Port(layer.name) for layer in layers)]
    calls = [(layer, 0, Call([port])) for layer, port in zip(layers, chain, strict=False)]
    return calls, chain[:1], chain[-1:]


def returns_sequences(layer: KerasLayer) -> bool:
    runner = layer.layers[0] if layer.kind == "Bidirectional" else layer
    return bool(runner.config.get("return_sequences"))


def is_custom(layer: KerasLayer) -> bool:
    return not layer.builtin and layer.class_name not in CODE_LAYERS and not layer.is_operation


def _makes_mask(layer: KerasLayer) -> bool:
    masks_zero = layer.kind == "Embedding" and bool(layer.config.get("mask_zero"))
    return masks_zero or layer.kind == "Masking"


def _foreign(masks: list[Mask | None]) -> list[Mask | None]:
    return [mask and Mask(None, mask.fragile) for mask in masks]


def _merged(layer: KerasLayer, masks: list[Mask], inputs: int) -> Mask:
    """Keras 2 takes `and` of the masks that there are. Keras 3 takes `or`, and needs them all."""
    along_time = layer.config.get("axis") == 1
    if along_time or any(mask.terms is None for mask in masks):
        return Mask(None, fragile=True)
    terms = tuple(dict.fromkeys(term for mask in masks for term in mask.terms or ()))
    alike = len(masks) == inputs and len(terms) == 1 and layer.kind not in SKIPPING_MERGES
    return Mask(terms, not alike or any(mask.fragile for mask in masks))
