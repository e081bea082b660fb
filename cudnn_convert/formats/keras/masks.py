"""Where masks flow. No config of Keras 2 says so, and Keras 3 merges them by other rules."""

from __future__ import annotations

from dataclasses import dataclass, field

from cudnn_convert.containers.limits import MAX_OBJECTS, check_limit
from cudnn_convert.formats.keras.classes import ELEMENTWISE, MERGES, RECURRENT
from cudnn_convert.formats.keras.graph import Node, calls_in_order
from cudnn_convert.formats.keras.model import KerasLayer, Port, ports_in

_PASSING = ELEMENTWISE | {
    *("Dense", "BatchNormalization", "LayerNormalization", "GroupNormalization", "PReLU"),
    *("TimeDistributed", "Attention", "AdditiveAttention", "MultiHeadAttention"),
}
READERS = RECURRENT | {
    "GlobalAveragePooling1D",
    "Attention",
    "AdditiveAttention",
    "MultiHeadAttention",
    "Softmax",
}
"""The classes whose result depends on a mask."""


@dataclass(frozen=True)
class Mask:
    origin: Port | KerasLayer
    """The tensor whose padding it marks, or else the layer that made it."""
    half_merged_at: KerasLayer | None = None
    """A merge with an unmasked tensor on its way: Keras 2 keeps the mask there, Keras 3 does not."""


@dataclass
class MaskFlow:
    """By the rules of Keras 2."""

    received: dict[KerasLayer, list[Mask]] = field(default_factory=dict)
    uneven_merges: dict[KerasLayer, None] = field(default_factory=dict)
    """Those that Keras 3 computes differently at padded steps."""
    _steps: int = 0

    @staticmethod
    def of(model: KerasLayer) -> MaskFlow:
        flow = MaskFlow()
        if model.is_model and any(map(makes_mask, model.walk())):
            flow._through(model, [], None)
        return flow

    def _through(
        self, layer: KerasLayer, masks: list[Mask | None], source: Port | None
    ) -> list[Mask | None]:
        """The masks of a layer's outputs; those past the end of the list are None."""
        self._steps += 1
        check_limit(self._steps, MAX_OBJECTS, "the number of calls in the model")
        present = [mask for mask in masks if mask]
        if present:
            self.received.setdefault(layer, []).extend(present)
        if layer.kind == "Functional":
            return self._through_graph(layer, masks)
        if layer.kind in ("Sequential", "TimeDistributed"):
            inner = masks if layer.is_model else []
            for child in layer.layers:
                inner = inner if child.kind == "InputLayer" else self._through(child, inner, None)
            if layer.is_model or any(inner):
                return inner
        if makes_mask(layer):
            return [Mask(source or layer)]
        if not present:
            return []
        if layer.kind in MERGES:
            return [self._merged(layer, masks, present)]
        if layer.kind in RECURRENT:
            half = layer.layers[0] if layer.kind == "Bidirectional" else layer
            outputs = 2 if layer.config.get("merge_mode", "") is None else 1
            return masks[:1] * outputs if half.config.get("return_sequences") else []
        custom = not layer.builtin and layer.class_name != "Lambda"
        return masks[:1] if layer.kind in _PASSING or custom else []

    def _merged(self, layer: KerasLayer, masks: list[Mask | None], present: list[Mask]) -> Mask:
        alike = len(present) == len(masks) and len({mask.origin for mask in present}) == 1
        if not alike or layer.kind != "Concatenate":
            self.uneven_merges[layer] = None
        earlier = next((mask.half_merged_at for mask in present if mask.half_merged_at), None)
        half = layer if len(present) < len(masks) else earlier
        return Mask(present[0].origin if alike else layer, half)

    def _through_graph(self, model: KerasLayer, masks: list[Mask | None]) -> list[Mask | None]:
        known = dict(zip(ports_in(model.inputs), masks, strict=False))
        for layer, index in calls_in_order(model):
            call = layer.calls[index]
            incoming = [known.get(port) for port in call.inputs]
            if (given := ports_in(call.kwargs.get("mask"))) and not any(incoming):
                incoming = [Mask(given[0])]
            outgoing = self._through(layer, incoming, next(iter(call.inputs), None))
            known |= {Port(layer.name, index, i): mask for i, mask in enumerate(outgoing)}
        return [known.get(port) for port in ports_in(model.outputs)]


def makes_mask(layer: KerasLayer) -> bool:
    return layer.kind == "Masking" or (
        layer.kind == "Embedding" and bool(layer.config.get("mask_zero"))
    )


def mask_detours(model: KerasLayer) -> dict[Node, dict[Port, int]]:
    """The operations that Keras 3 adds to a functional model to compute its masks.

    For each call that takes a mask: the tensors that it is computed from, with the length of the
    path. These paths count for the order of the model's layers.
    """
    paths: dict[Port, dict[Port, int]] = {}
    detours = {}
    for layer, index in calls_in_order(model):
        inputs = layer.calls[index].inputs
        incoming = [paths.get(port, {}) for port in inputs]
        first = incoming[0] if incoming else {}
        if first and layer.kind in READERS | {"TimeDistributed", "BatchNormalization"}:
            detours[layer, index] = first
        outgoing = _longer([first], 0) if layer.kind in _PASSING | RECURRENT else {}
        if makes_mask(layer) and inputs:
            outgoing = {inputs[0]: 3 if layer.kind == "Masking" else 2}
        elif layer.kind == "Concatenate" and any(incoming):
            outgoing = _longer([*incoming, dict.fromkeys(inputs, 1)], 4)
        elif layer.kind in MERGES and all(incoming):
            outgoing = _longer(incoming, 1)
        elif layer.kind in RECURRENT:
            half = layer.layers[0] if layer.kind == "Bidirectional" else layer
            outgoing = outgoing if half.config.get("return_sequences") else {}
        paths[Port(layer.name, index)] = outgoing
    return detours


def _longer(paths: list[dict[Port, int]], steps: int) -> dict[Port, int]:
    longest: dict[Port, int] = {}
    for port, length in (item for path in paths for item in path.items()):
        longest[port] = max(longest.get(port, 0), length + steps)
    return longest
