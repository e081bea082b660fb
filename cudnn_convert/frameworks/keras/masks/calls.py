"""Gives each layer the mask that it had in the source, in a release that has other rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.call_order import calls_in_order
from cudnn_convert.frameworks.keras.file.classes import ATTENTION, CUDNN, call_arguments
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasLayer,
    KerasPort,
    map_ports,
    ports_in,
)
from cudnn_convert.frameworks.keras.masks.additions import MaskAdditions
from cudnn_convert.frameworks.keras.masks.empty_rows import affected_calls
from cudnn_convert.frameworks.keras.masks.flow import (
    ENDS_MASKS,
    KERAS_2,
    UNITES_MASKS,
    MaskFlow,
    Masks,
    Release,
    Use,
    inputs_of,
)
from cudnn_convert.frameworks.keras.masks.formulas import Mask

_ROUNDS = 4
"""A correction changes what later layers get, so the flow is followed again after each round."""
_ZEROES_MASKED_WEIGHTS: Release = (3, 10)


def masks_change(model: KerasLayer, since: Release) -> bool:
    """Whether a release of Keras 3 from `since` on would mask any layer otherwise than Keras 2."""
    source = MaskFlow.of(model)
    flows = [MaskFlow.of(model, at, source.formulas) for at in (since, UNITES_MASKS, ENDS_MASKS)]
    attention = [*_attention_on_padding(source), *_causal_attention_on_padding(source)]
    return any(map(source.disagreements, flows)) or bool(affected_calls(model, source) or attention)


def keep_masks(model: KerasLayer, source: MaskFlow, major: int) -> Iterator[Note]:
    """`source` is the flow in the release that wrote the model, from before any layer changed."""
    releases = [KERAS_2] if major == 2 else [max(source.release, UNITES_MASKS), ENDS_MASKS]
    if major == 2 and source.release >= (3,):
        _forget_recorded_masks(model)
    editor = _MaskEditor(model, source, major)
    if source.release < (3,) and major == 3:
        editor.spell_out()
    for rounds_left in reversed(range(_ROUNDS)):
        flows = [MaskFlow.of(model, release, source.formulas) for release in releases]
        wrong = [use for flow in flows for use in source.disagreements(flow)]
        if not wrong:
            break
        if not rounds_left:
            raise _refusal(wrong[0].layer, major, "would get another mask")
        editor.correct(flows, set(wrong))
    for use, masks in source.taken.items():
        if use.layer.kind in CUDNN and any(masks) and source.release >= (3,):
            raise Refused(f"{use.layer.path} is masked, and CuDNN layers take no mask")
    for since, layers in (
        (_ZEROES_MASKED_WEIGHTS, _attention_on_padding(source)),
        (ENDS_MASKS, _causal_attention_on_padding(source)),
    ):
        if layers and (source.release >= since) != (major == 3):
            raise _refusal(layers[0], major, "would give other weights where all is masked")
    for each in model.walk():
        if major == 2 and each.kind == "Functional":
            needed = {layer for layer, _ in calls_in_order(each)}
            each.layers = [one for one in each.layers if one in needed or not one.is_operation]
    yield from editor.notes


def _refusal(layer: KerasLayer, major: int, what: str) -> Refused:
    return Refused(
        f"in today's Keras {major}, {layer.path} {what}, and so compute something else on padded "
        f"input: write {'.h5 or .onnx' if major == 3 else '.keras'}"
    )


def _attention_on_padding(flow: MaskFlow) -> list[KerasLayer]:
    """A padded query attends evenly. From 3.10 it gets zeros, unless a fused routine is used."""
    return [
        layer
        for layer in dict.fromkeys(use.layer for use in flow.taken if flow.read_by(use))
        if layer.kind == "MultiHeadAttention"
        and (
            (layer.config.get("dropout") and layer in flow.shows_padding)
            or any(call.kwargs.get("return_attention_scores") for call in layer.calls)
        )
    ]


def _causal_attention_on_padding(flow: MaskFlow) -> list[KerasLayer]:
    """A query that sees only padded values gets another result from 3.16, unless it is masked."""
    layers = []
    for use in flow.taken:
        layer, masks = use.layer, flow.read_by(use)
        if layer.kind in ("Attention", "AdditiveAttention") and masks[1:] and layer.calls:
            kwargs = layer.calls[use.call].kwargs
            is_causal = kwargs.get("use_causal_mask") or layer.config.get("causal")
            if is_causal and masks[1] and masks[0] is not masks[1]:
                layers.append(layer)
    return layers


def _forget_recorded_masks(model: KerasLayer) -> None:
    """Keras 2 has no `keras.ops`, and mostly arrives at the same masks without being told."""
    for each in model.walk():
        operations = {layer.name for layer in each.layers if layer.is_operation}
        for call in (call for layer in each.layers for call in layer.calls):
            if any(port.layer in operations for port in ports_in(call.kwargs.get("mask"))):
                del call.kwargs["mask"]


def _make_functional(model: KerasLayer) -> None:
    """For a Sequential that starts with its input."""
    for before, layer in pairwise(model.layers):
        layer.calls = [Call([KerasPort(before.name)])]
    model.class_name, model.envelope = "Functional", {}
    model.inputs, model.outputs = KerasPort(model.layers[0].name), KerasPort(model.layers[-1].name)


class _MaskEditor:
    """Changes calls so that they take the masks that they took in the source."""

    def __init__(self, model: KerasLayer, source: MaskFlow, major: int) -> None:
        self._top, self._source, self._major = model, source, major
        self._additions: dict[KerasLayer, MaskAdditions] = {}
        self.notes: list[Note] = []

    def spell_out(self, only: KerasLayer | None = None) -> None:
        """Up to 3.15, Keras 3 would add operations of its own, and so reorder the layers."""
        for use, masks in self._source.taken.items():
            model = use.model_in(self._top)
            takes_part = any(masks) and "mask" in call_arguments(use.layer.kind)
            if takes_part and model.kind == "Functional" and only in (None, model):
                self._give(use, masks)

    def correct(self, flows: Sequence[MaskFlow], wrong: set[Use]) -> None:
        """Also corrects the nested models and wrappers around the calls that are wrong."""
        around = {Use(use.scope[:i], *node) for use in wrong for i, node in enumerate(use.scope)}
        for use, masks in self._source.taken.items():
            model = use.model_in(self._top)
            needed = use in around and any(flow.taken.get(use) != masks for flow in flows)
            if not (needed or use in wrong) or not model.states_input:
                continue
            if model.kind == "Sequential":
                _make_functional(model)
                message = "is now a functional model, so that each layer gets the mask that it had"
                self.notes.append(Note("changed", model.path or model.name, message))
                if self._major == 3:
                    self.spell_out(model)
            unread = use not in around and not self._source.read_by(use)
            self._give(use, (None,) * len(masks) if unread else masks, flows)

    def _give(self, use: Use, masks: Masks, flows: Sequence[MaskFlow] = ()) -> None:
        layer, call = use.layer, use.layer.calls[use.call]
        takes_argument = "mask" in call_arguments(layer.kind) or layer.class_name == "Lambda"
        ports = [self._port(use, mask) if mask else None for mask in masks]
        can_pass = takes_argument and all(p for p, m in zip(ports, masks, strict=True) if m)
        argument = ports if ports[1:] or layer.kind in ATTENTION else ports[0]
        if self._major == 2:
            if takes_argument and all(flow.attached.get(use) == masks for flow in flows):
                call.kwargs.pop("mask", None)
            elif can_pass or (layer.kind == "GroupNormalization" and not any(masks)):
                call.kwargs["mask"] = argument if any(masks) else None
            return
        if can_pass and any(masks):
            call.kwargs["mask"] = argument
        elif not any(masks):
            call.kwargs.pop("mask", None)
        if flows:
            self._attach(use, call, masks, ports if not can_pass else None, flows)

    def _attach(
        self,
        use: Use,
        call: Call,
        masks: Masks,
        ports: list[KerasPort | None] | None,
        flows: Sequence[MaskFlow],
    ) -> None:
        """Takes masks off the inputs that must have none, and puts `ports` on the others."""
        additions, dtype = self._additions_to(use), use.layer.config.get("dtype")
        dtype = dtype if isinstance(dtype, str) and "float" in dtype else None
        changes: dict[KerasPort, KerasPort] = {}
        inputs = inputs_of(use.layer, call, KERAS_2)
        for index, (x, mask) in enumerate(zip(inputs, masks, strict=False)):
            port = ports and ports[index]
            wrong = any(flow.attached[use][index] is not mask for flow in flows)
            if x not in changes and wrong and (port or not mask):
                changes[x] = additions.with_mask(x, port or None, dtype)
        call.args = map_ports(call.args, lambda x: changes.get(x, x))
        for key in {"query", "value", "key"} & call.kwargs.keys():
            call.kwargs[key] = map_ports(call.kwargs[key], lambda x: changes.get(x, x))

    def _additions_to(self, use: Use) -> MaskAdditions:
        model = use.model_in(self._top)
        if model not in self._additions:
            self._additions[model] = MaskAdditions(model)
        return self._additions[model]

    def _port(self, use: Use, mask: Mask) -> KerasPort | None:
        """The mask as a tensor of the model that the call is in, if that has all it needs."""
        if self._major == 2 and mask.operation != "Given":
            return None
        return self._additions_to(use).mask(mask, self._source.ports[use.scope])
