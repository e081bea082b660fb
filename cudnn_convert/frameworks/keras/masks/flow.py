"""Which mask each layer gets, by the rules of one release of Keras. Configs do not say."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudnn_convert.containers.limits import MAX_OBJECTS, check_limit
from cudnn_convert.frameworks.keras.file.call_order import bound_inputs, graph_of
from cudnn_convert.frameworks.keras.file.classes import ATTENTION, ELEMENTWISE, MERGES, RECURRENT
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasLayer,
    KerasPort,
    leaves,
    map_ports,
    ports_in,
)
from cudnn_convert.frameworks.keras.masks import has_masks, has_own_mask_code, makes_mask
from cudnn_convert.frameworks.keras.masks.formulas import Formulas, Mask, Scope, TensorPlace

Release = tuple[int, ...]
Masks = tuple[Mask | None, ...]

KERAS_2: Release = (2, 15)
UNITES_MASKS: Release = (3, 4)
"""From here a merge takes `or` of its masks, and Multiply, Maximum and Minimum read them."""
ENDS_MASKS: Release = (3, 16)
"""From here a recurrent layer or TimeDistributed passes no mask on."""

_SKIP_PADDING = RECURRENT | {"GlobalAveragePooling1D"}
_SKIPPING_MERGES = ("Multiply", "Maximum", "Minimum")
_STEPWISE = ELEMENTWISE | {"Dense", "BatchNormalization", "LayerNormalization", "PReLU"}
_PASSING = _STEPWISE | ATTENTION | {"GroupNormalization", "Normalization"}
_PASSING_ONLY_IN_KERAS_3 = ("Identity", "Normalization", "Rescaling")


class Use(NamedTuple):
    """One call of a layer. A Sequential's layers count as called once."""

    scope: Scope
    layer: KerasLayer
    call: int

    @property
    def output(self) -> KerasPort:
        """Its first."""
        return KerasPort(self.layer.name, self.call)

    def model_in(self, top: KerasLayer) -> KerasLayer:
        """The model or wrapper directly around the call."""
        return self.scope[-1][0] if self.scope else top


@dataclass
class _MaskedTensor:
    place: TensorPlace
    rank: int | None = None
    mask: Mask | None = None
    """Keras keeps it on the tensor object, where a layer can change it for all later ones."""
    as_mask: Mask | None = None
    """Its own formula, if operations compute it as Keras computes a mask."""
    fillers: frozenset[tuple[KerasLayer, Mask]] = frozenset()
    """The layers whose results at padded steps it holds, each with the mask of that padding."""


@dataclass
class MaskFlow:
    release: Release
    formulas: Formulas
    suspects: Collection[KerasLayer] = ()
    """Custom layers that are taken to make masks of their own."""
    attached: dict[Use, Masks] = field(default_factory=dict)
    """The masks on each call's inputs."""
    taken: dict[Use, Masks] = field(default_factory=dict)
    """Those that each call works with, which its `mask` argument may replace."""
    rejected: set[Use] = field(default_factory=set)
    """The calls that fail on their masks."""
    shows_padding: set[KerasLayer] = field(default_factory=set)
    """The masked layers whose results at padded steps reach an output of the model."""
    ports: dict[Scope, dict[TensorPlace, KerasPort]] = field(default_factory=dict)
    """What each model calls the tensors that it has."""

    @staticmethod
    def of(
        model: KerasLayer,
        release: Release = KERAS_2,
        formulas: Formulas | None = None,
        suspects: Collection[KerasLayer] = (),
    ) -> MaskFlow:
        """Flows can be compared if they share their `formulas`."""
        flow = MaskFlow(release, formulas or Formulas(), suspects)
        if model.is_model and (suspects or has_masks(model)):
            flow._expose(flow._through_model(model, (), []))
        return flow

    @property
    def masked(self) -> set[KerasLayer]:
        """The layers that get a mask, with those that they wrap."""
        layers = {use.layer for use, masks in self.taken.items() if any(masks)}
        return {each for layer in layers for each in ([layer] if layer.is_model else layer.walk())}

    def read_by(self, use: Use) -> Masks:
        """The masks on which a call's result depends; empty if there is none."""
        masks = self.taken.get(use, ())
        masks = masks[:2] if use.layer.kind in ("Attention", "AdditiveAttention") else masks
        return masks if any(masks) and reads_mask(use.layer, self.release) else ()

    def disagreements(self, other: MaskFlow) -> list[Use]:
        """The calls that fail in the other flow, or compute something else there."""
        return [
            use
            for use in self.taken | other.taken
            if self.read_by(use) != other.read_by(use) or use in other.rejected - self.rejected
        ]

    def _through_model(
        self, model: KerasLayer, scope: Scope, given: Sequence[_MaskedTensor]
    ) -> list[_MaskedTensor]:
        calls, inputs, outputs = graph_of(model)
        shapes = {layer.name: layer.config.get("batch_shape") for layer in model.layers}
        known = dict(zip(inputs, given, strict=False))

        def tensor(port: KerasPort) -> _MaskedTensor:
            shape = shapes.get(port.layer)
            return known.setdefault(
                port, _MaskedTensor(TensorPlace(scope, port), shape and len(shape))
            )

        for layer, index, call in calls:
            first = call.args[0] if call.args else []
            ports = inputs_of(layer, call, self.release)
            xs = [tensor(port) for port in ports]
            self._expose(map(tensor, set(call.ports) - set(ports)))
            keywords = map_ports(call.kwargs, lambda port: self._as_mask(tensor(port)))
            if self.release >= (3,) and keywords.get("mask") is None:
                keywords.pop("mask", None)
            if layer.is_model and isinstance(first, dict) and self.release >= (3,):
                # Keras 3 matches the inputs by name, but their masks in the order of the keys.
                keywords.setdefault("mask", map_ports(first, lambda port: tensor(port).mask))
            results = self._through(Use(scope, layer, index), xs, keywords)
            if layer.is_operation and results:
                results[0].as_mask = self._formula(layer, call, xs)
            for output, result in enumerate(results):
                port = KerasPort(layer.name, index, output)
                if layer.class_name in ("Copy", "Identity"):
                    result.place, result.rank = xs[0].place, xs[0].rank
                elif len(result.place.scope) > len(scope):
                    result.place = TensorPlace(scope, port)
                known[port] = result
        results = [tensor(port) for port in outputs]
        self.ports[scope] = {each.place: port for port, each in reversed(known.items())}
        return results

    def _as_mask(self, tensor: _MaskedTensor) -> Mask:
        return tensor.as_mask or self.formulas.make("Given", tensor.place, rank=tensor.rank)

    def _formula(self, operation: KerasLayer, call: Call, xs: list[_MaskedTensor]) -> Mask | None:
        """Up to 3.15, Keras 3 records the operations by which its layers compute their masks."""
        name, last = operation.class_name, call.args[-1] if call.args else None
        if name == "NotEqual" and isinstance(last, int | float):
            return self.formulas.make(name, xs[0].place, last, rank=xs[0].rank)
        if name in ("LogicalAnd", "LogicalOr") and len(xs) == 2:
            return self.formulas.combine(name, [self._as_mask(x) for x in xs])
        if name == "Concatenate" and isinstance(axis := operation.config.get("axis"), int):
            parts = [self._as_mask(x) for x in xs]
            return self.formulas.make(name, axis, *parts, rank=parts[0].rank)
        last_axis = operation.config.get("axis") in (-1, [-1])
        if name == "Any" and last_axis and not operation.config.get("keepdims"):
            return self.formulas.any_feature(self._as_mask(xs[0]))
        return xs[0].as_mask if name == "ConvertToTensor" else None

    def _through(
        self, use: Use, xs: list[_MaskedTensor], keywords: dict[str, Any]
    ) -> list[_MaskedTensor]:
        """A call's first outputs. The others have no mask."""
        check_limit(len(self.taken), MAX_OBJECTS, "the number of calls in the model")
        layer, inside = use.layer, (*use.scope, (use.layer, use.call))
        self.attached[use] = attached = tuple(x.mask for x in xs)
        self.taken[use] = masks = self._taken(layer, attached, keywords)
        if not xs:
            return []
        if layer.is_model:
            for x, mask in zip(xs, masks, strict=False):
                x.mask = mask
            return self._through_model(layer, inside, xs)
        fillers = self._fillers(layer, xs, masks)
        if layer.kind == "TimeDistributed":
            step = _MaskedTensor(xs[0].place, xs[0].rank, masks[0])
            inner = self._through(Use(inside, layer.layers[0], 0), [step], {})
            fillers = fillers.union(*(each.fillers for each in inner))
            mask = self._distributed(use, masks[0], inner[0].mask if inner else None)
        else:
            # A recurrent layer may pass on a mask that it was not given.
            passes_own = layer.kind in RECURRENT and not masks[0]
            ignored = "mask" in keywords and self.release >= (2, 4)
            mask = self._passed_on(use, xs, attached if passes_own and not ignored else masks)
        if layer.kind == "MultiHeadAttention" and self.release >= (3,):
            for x in xs:
                x.mask = None
        keeps_rank = layer.kind in _PASSING | MERGES | RECURRENT or layer.kind == "Masking"
        rank = xs[0].rank if keeps_rank else None
        if layer.kind == "Embedding":
            rank = xs[0].rank and xs[0].rank + 1
        elif layer.kind in RECURRENT:
            rank = 3 if layer.returns_sequences and "Conv" not in layer.kind else None
        halves = 2 if layer.config.get("merge_mode", "") is None else 1
        places = (TensorPlace(use.scope, KerasPort(layer.name, use.call, i)) for i in range(halves))
        return [_MaskedTensor(place, rank, mask, fillers=fillers) for place in places]

    def _taken(self, layer: KerasLayer, attached: Masks, keywords: dict[str, Any]) -> Masks:
        if layer.kind == "MultiHeadAttention":
            named = [keywords.get(f"{role}_mask") for role in ("query", "value", "key")]
            return tuple(given or own for given, own in zip(named, attached, strict=False))
        if "mask" not in keywords:
            # With a second tensor among the arguments, Keras 3 no longer fills in `mask`.
            has_states = layer.kind in RECURRENT and keywords.get("initial_state")
            return (None,) if has_states and self.release >= (3,) else attached
        given = keywords["mask"]
        if isinstance(given, dict):
            by_name = layer.is_model and self.release < (3,)
            given = bound_inputs(layer, given, self.release) if by_name else leaves(given)
        listed = given if isinstance(given, list) else [given]
        masks = [mask if isinstance(mask, Mask) else None for mask in listed]
        masks += [None] * len(attached)
        if layer.is_model and self.release >= (3,):
            return tuple(mask or own for mask, own in zip(masks, attached, strict=False))
        return tuple(masks[: len(attached)])

    def _passed_on(self, use: Use, xs: list[_MaskedTensor], masks: Masks) -> Mask | None:
        layer, formulas = use.layer, self.formulas
        if makes_mask(layer):
            value = layer.config.get("mask_value", 0)
            if not isinstance(value, int | float):
                return formulas.make("Unknown", use)
            differs = formulas.make("NotEqual", xs[0].place, value, rank=xs[0].rank)
            return formulas.any_feature(differs) if layer.kind == "Masking" else differs
        if layer in self.suspects or has_own_mask_code(layer) or (layer.is_custom and any(masks)):
            return formulas.make("Unknown", use, *masks)
        if layer.kind in MERGES:
            return self._merged(use, masks)
        if layer.kind in RECURRENT:
            return masks[0] if layer.returns_sequences and self.release < ENDS_MASKS else None
        if self.release < (3,) and layer.kind in _PASSING_ONLY_IN_KERAS_3:
            return None
        if layer.kind == "MultiHeadAttention" and self.release < (2, 10):
            return None
        return masks[0] if layer.class_name in _PASSING and not layer.is_operation else None

    def _merged(self, use: Use, masks: Masks) -> Mask | None:
        """Keras 2 takes `and` of the masks that there are. Keras 3 takes `or`, of all or none."""
        present = [mask for mask in masks if mask]
        if not present or (3,) <= self.release < UNITES_MASKS:
            return None
        keras_2, complete = self.release < (3,), len(present) == len(masks)
        axis, rank = use.layer.config.get("axis", -1), present[0].rank
        if axis in (-1, rank) or (rank is None and axis == 2):
            operation = "LogicalAnd" if keras_2 else "LogicalOr"
            return self.formulas.combine(operation, present) if keras_2 or complete else None
        # Joined along time. A mask lacks its tensor's last axis.
        if complete and (axis < 0 or not _is_distributed(use.scope)):
            mask_axis = axis + 1 if axis < 0 else axis
            return self.formulas.make("Concatenate", mask_axis, *present, rank=rank)
        if keras_2 and not complete:
            self.rejected.add(use)
        return self.formulas.make("Unknown", use, keras_2, *masks)

    def _distributed(self, use: Use, mask: Mask | None, of_step: Mask | None) -> Mask | None:
        if self.release >= (3,):
            return mask if self.release < ENDS_MASKS else None
        inner = use.layer.layers[0]
        takes_masks = inner.kind in _PASSING | _SKIP_PADDING or inner.layers or makes_mask(inner)
        if mask and inner.builtin and (not takes_masks or inner.kind in _PASSING_ONLY_IN_KERAS_3):
            self.rejected.add(use)
        if of_step or not mask:
            return of_step
        # A step whose inner sequence is all padding is padding.
        takes_sequences = any(each.kind in _SKIP_PADDING for each in inner.walk())
        rank = mask.rank or (3 if takes_sequences else 2)
        for _ in range(2, rank):
            mask = self.formulas.any_feature(mask)
        return mask

    def _fillers(
        self, layer: KerasLayer, xs: list[_MaskedTensor], masks: Masks
    ) -> frozenset[tuple[KerasLayer, Mask]]:
        """Padded steps are skipped by a layer that has their mask, and kept by a stepwise one."""
        on_features = layer.config.get("axis", -1) in (-1, 2, [-1], [2])
        stepwise = layer.kind in _STEPWISE | MERGES and on_features
        kept: set[tuple[KerasLayer, Mask]] = set()
        for position, (x, mask) in enumerate(zip(xs, masks, strict=False)):
            attends = layer.kind in ATTENTION
            if stepwise or layer.kind == "TimeDistributed" or (attends and position == 0):
                kept |= x.fillers
            else:
                skipped = mask if attends or layer.kind in _SKIP_PADDING else None
                self.shows_padding |= {filler for filler, own in x.fillers if own is not skipped}
        if masks[0] and (layer.kind == "MultiHeadAttention" or layer.returns_sequences):
            kept.add((layer, masks[0]))
        return frozenset(kept)

    def _expose(self, tensors: Iterable[_MaskedTensor]) -> None:
        self.shows_padding |= {layer for tensor in tensors for layer, _ in tensor.fillers}


def inputs_of(layer: KerasLayer, call: Call, release: Release) -> list[KerasPort]:
    """The tensors whose masks count for a call."""
    if layer.is_model:
        return ports_in(bound_inputs(layer, call.args[0] if call.args else [], release))
    if layer.kind == "MultiHeadAttention":
        named = [call.kwargs.get(key) for key in ("query", "value", "key")]
        return ports_in([call.args, named])[:3]
    return call.inputs


def reads_mask(layer: KerasLayer, release: Release) -> bool:
    """Whether a mask can change what the layer itself computes outside training."""
    if layer.kind in _SKIPPING_MERGES:
        return release >= UNITES_MASKS
    if layer.kind == "GroupNormalization":
        return (2, 13) <= release < (3,)
    if layer.class_name == "Lambda":
        return _may_take_mask(layer.config.get("function"))
    if since := {"Softmax": (2, 5), "MultiHeadAttention": (2, 10)}.get(layer.kind):
        return release >= since
    return layer.kind in _SKIP_PADDING | ATTENTION or layer.is_custom


def _may_take_mask(function: Any) -> bool:
    """Bytecode holds the names of its arguments as text. A mere name shows nothing."""
    if isinstance(function, dict) and function.get("class_name") == "__lambda__":
        function = [function["config"]["code"]]
    if not isinstance(function, list):
        return True
    return b"mask" in base64.decodebytes(str(function[0]).encode() + b"==")


def _is_distributed(scope: Scope) -> bool:
    return any(layer.kind == "TimeDistributed" for layer, _ in scope)
