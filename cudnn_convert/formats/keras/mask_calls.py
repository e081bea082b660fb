"""Keeps what masks do between Keras 2, where they are implied, and Keras 3, which passes them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from cudnn_convert.errors import Refused
from cudnn_convert.formats.keras.classes import RECURRENT
from cudnn_convert.formats.keras.graph import calls_in_order
from cudnn_convert.formats.keras.masks import (
    ATTENTION,
    SKIPPING_MERGES,
    Mask,
    MaskFlow,
    Padding,
    is_custom,
)
from cudnn_convert.formats.keras.model import Call, Document, KerasLayer, Names, Port, map_ports
from cudnn_convert.notes import Note

_READERS = RECURRENT | {"GlobalAveragePooling1D"}
MASK_REMOVER = "Copy"
_OPERATIONS = "keras.src.ops.numpy"


def fragile_readers(model: KerasLayer) -> list[KerasLayer]:
    """The layers that Keras 3, left to itself, may mask otherwise than Keras 2."""
    received = MaskFlow.of(model).received
    return [
        layer
        for (layer, index), masks in received.items()
        if _at_risk(layer, index, masks) or layer.kind in (*SKIPPING_MERGES, "Softmax")
    ]


def _reads_mask(layer: KerasLayer) -> bool:
    if layer.kind == "TimeDistributed":
        return _reads_mask(layer.layers[0])
    return layer.kind in _READERS | ATTENTION


def _at_risk(layer: KerasLayer, index: int, masks: list[Mask]) -> bool:
    has_states = bool(layer.calls) and "initial_state" in layer.calls[index].kwargs
    return _reads_mask(layer) and (has_states or any(mask.fragile for mask in masks))


def _must_not_see_mask(layer: KerasLayer, document: Document) -> bool:
    """Whether Keras 3 acts on a mask that the source's release only passed on."""
    return layer.kind in SKIPPING_MERGES or (layer.kind == "Softmax" and document.release < (2, 5))


def spell_out_masks(document: Document) -> Iterator[Note]:
    """For Keras 3: computes each mask by operations in the graph, and passes it by name."""
    flow = MaskFlow.of(document.model)
    risky = {
        layer
        for (layer, index), masks in flow.received.items()
        if _at_risk(layer, index, masks) or _must_not_see_mask(layer, document)
    }
    for model in [layer for layer in document.model.walk() if layer.is_model]:
        has_input = bool(model.layers) and model.layers[0].kind == "InputLayer"
        if model.kind == "Sequential" and has_input and not risky.isdisjoint(model.layers):
            _make_functional(model)
            message = "is now a functional model, so that each layer gets its mask in Keras 3"
            yield Note("changed", model.path or model.name, message)
        operations = _Operations(model)
        for layer in list(model.layers):
            for index in range(len(layer.calls) or 1):
                masks = flow.received.get((layer, index))
                if not masks or (layer.calls and "mask" in layer.calls[index].kwargs):
                    continue
                hidden = _must_not_see_mask(layer, document)
                if layer.calls and hidden:
                    layer.calls[index].args = map_ports(layer.calls[index].args, operations.bare)
                elif layer.calls and (
                    mask := operations.passed(layer, flow.by_input[layer, index])
                ):
                    layer.calls[index].kwargs["mask"] = mask
                elif hidden or _at_risk(layer, index, masks):
                    raise Refused(
                        f"Keras 3 would not give {layer.path} the mask that it has in Keras 2, "
                        "and so compute something else on padded input: write .h5, for Keras 2"
                    )
                elif is_custom(layer) and any(each.fragile for each in masks):
                    message = (
                        "Keras 3 may not hand it the mask that Keras 2 did. If its code reads "
                        "the mask, it computes something else on padded input: write .h5"
                    )
                    yield Note("caution", layer.path, message)


def _make_functional(model: KerasLayer) -> None:
    for before, layer in pairwise(model.layers):
        layer.calls = [Call([Port(before.name)])]
    model.class_name, model.envelope = "Functional", {}
    model.inputs, model.outputs = Port(model.layers[0].name), Port(model.layers[-1].name)


class _Operations:
    """Adds each operation to a model once."""

    def __init__(self, model: KerasLayer) -> None:
        self._model, self._names = model, Names(layer.name for layer in model.layers)
        self._made: dict[tuple[Any, ...], Port] = {}

    def passed(self, layer: KerasLayer, masks: list[Mask | None]) -> Any:
        """A call's `mask` argument; None if it has none, or this model's tensors do not give it."""
        # Keras 3 would add operations of its own for the last two, and so reorder the layers.
        if layer.kind in _READERS | {"TimeDistributed", "BatchNormalization"}:
            return self._mask(masks[0].terms) if masks[0] and masks[0].terms else None
        takes_list = layer.kind in ("Attention", "AdditiveAttention")
        if takes_list and all(mask.terms for mask in masks if mask):
            return [mask and self._mask(mask.terms or ()) for mask in masks]
        return None

    def bare(self, tensor: Port) -> Port:
        """The tensor without its mask, which no operation passes on."""
        return self._add(MASK_REMOVER, tensor)

    def _mask(self, terms: tuple[Padding, ...]) -> Port:
        result = None
        for term in terms:
            port = self._add("NotEqual", term.tensor, term.value)
            for _ in range(term.reductions):
                port = self._add("Any", port, axis=-1, keepdims=False)
            result = self._add("LogicalAnd", result, port) if result else port
        assert result
        return result

    def _add(self, class_name: str, *args: Any, **config: Any) -> Port:
        if (class_name, *args) not in self._made:
            name = self._names.claim("padding_mask")
            envelope = {"module": _OPERATIONS, "registered_name": class_name}
            operation = KerasLayer(class_name, name, config, False, envelope, takes_name=not config)
            operation.calls = [Call(list(args))]
            self._model.layers.append(operation)
            self._made[class_name, *args] = Port(name)
        return self._made[class_name, *args]


def imply_masks(document: Document) -> None:
    """For Keras 2: removes Keras 3's mask operations where Keras 2 arrives at the same masks."""
    flow = MaskFlow.of(document.model)
    for model in [layer for layer in document.model.walk() if layer.is_model]:
        by_name = {layer.name: layer for layer in model.layers}
        for layer in model.layers:
            for index, call in enumerate(layer.calls or [Call([])]):
                masks, given = flow.received.get((layer, index), []), call.kwargs.get("mask")
                passed = _terms(given, by_name) if isinstance(given, Port) else None
                if masks and layer.kind in SKIPPING_MERGES and document.release >= (3, 4):
                    raise Refused(
                        f"{layer.path} leaves out masked operands, which Keras 2 does not, and so "
                        "would compute something else on padded input: write .keras"
                    )
                if masks and (not _reads_mask(layer) or set(masks[0].terms or [None]) == passed):
                    call.kwargs.pop("mask", None)
                elif masks and not isinstance(given, Port) and _at_risk(layer, index, masks):
                    raise Refused(
                        f"Keras 2 would give {layer.path} a mask that Keras 3 does not always pass "
                        "on, and so compute something else on padded input: write .keras"
                    )
        if model.kind == "Functional":
            needed = {layer for layer, _ in calls_in_order(model)}
            model.layers = [
                each for each in model.layers if each in needed or not each.is_operation
            ]


def _terms(port: Port, by_name: dict[str, KerasLayer], depth: int = 0) -> set[Padding] | None:
    """A mask as `spell_out_masks` and Keras 3's own masking layers compute it."""
    layer = by_name[port.layer]
    args = layer.calls[port.call].args if layer.is_operation and depth < 8 else []
    if args and layer.class_name == "NotEqual" and isinstance(args[-1], int | float):
        return {Padding(args[0], args[-1], 0)} if isinstance(args[0], Port) else None
    parts = [_terms(arg, by_name, depth + 1) if isinstance(arg, Port) else None for arg in args[:2]]
    terms = {term for part in parts for term in part or ()}
    if all(parts) and layer.class_name == "Any" and layer.config.get("axis") in (-1, [-1]):
        return (
            {Padding(t.tensor, t.value, t.reductions + 1) for t in terms}
            if len(terms) == 1
            else None
        )
    return terms if parts and all(parts) and layer.class_name == "LogicalAnd" else None
