"""Pairs an optimizer's unlabelled list of variables with a model's weights, and back."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.classes import STATISTICS
from cudnn_convert.frameworks.keras.file.legacy import frozen_layers, weights_of
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, KerasWeight
from cudnn_convert.frameworks.keras.training.optimizers import NotKept, Optimizer

_UNMATCHED = "its variables do not match the model's trainable weights"


@dataclass
class Counters:
    """The optimizer's variables that belong to no weight."""

    before: list[Tensor] = field(default_factory=list)
    """The number of steps first, if there is one."""
    after: list[Tensor] = field(default_factory=list)


def stored_variables(document: KerasFile) -> list[KerasWeight]:
    file = document.extras[0].file
    if document.container == "legacy":
        has_state = "optimizer_weights" in file.root.groups
        return weights_of(file, file.root, "optimizer_weights") if has_state else []
    group = file.root.group("optimizer/vars")
    datasets = group.datasets if group else {}
    return [KerasWeight("", file.tensor(datasets[name])) for name in sorted(datasets, key=int)]


def trainable_weights(model: KerasLayer, *, as_stored: bool) -> list[KerasWeight]:
    """In the order of `model.trainable_weights`. Keras 2's groups list them in that order too."""
    frozen, weights = frozen_layers(model), []
    for layer in model.walk():
        has_parts = layer.found or any("/vars/" in weight.name for weight in layer.weights)
        if layer.same_as or model.weights or (has_parts and not layer.builtin and not as_stored):
            raise NotKept("only the model's code knows the order of its weights")
    for top in model.layers:
        own = [
            weight
            for layer in top.walk()
            for weight in layer.weights
            if layer not in frozen and not (layer.builtin and weight.role in STATISTICS)
        ]
        weights += sorted(own, key=lambda weight: weight.position) if as_stored else own
    return weights


def attach_slots(document: KerasFile, optimizer: Optimizer, stored: list[KerasWeight]) -> Counters:
    """Fills the `slots` of the trainable weights."""
    if document.release < (2, 0, 8) or document.backend == "theano":
        raise NotKept("this Keras listed the optimizer's variables in another order or layout")
    weights = trainable_weights(document.model, as_stored=document.container == "legacy")
    places = _places(weights, optimizer.slot_groups(), optimizer.is_legacy)
    counters = Counters()
    if optimizer.class_name == "Nadam" and not optimizer.is_legacy:
        counters.after, stored = [stored[-1].tensor], stored[:-1]
    if optimizer.class_name == "Adam" and _ends_in_fillers(stored, len(weights), len(places)):
        counters.after = [each.tensor for each in stored[-len(weights) :]]
        stored = stored[: -len(weights)]
    if not places and len(stored) > len(weights):  # some keep SGD's momentum although it is 0
        places = _places(weights, [["momentum"]], optimizer.is_legacy)
    count = len(stored) - len(places)
    counters.before = [each.tensor for each in stored[:count]]
    if count < 0 or any(tensor.shape for tensor in counters.before):
        raise NotKept(_UNMATCHED)
    # The optimizers of TensorFlow 2 name a slot after its weight.
    labelled = document.container == "legacy" and document.major == 2 and "name" in optimizer.config
    for (weight, _), each in zip(places, stored[count:], strict=True):
        misnamed = "/" in each.name and weight.name.removesuffix(":0") not in each.name
        if each.tensor.shape != weight.tensor.shape or (labelled and misnamed):
            raise NotKept(_UNMATCHED)
    for (weight, slot), each in zip(places, stored[count:], strict=True):
        weight.slots[slot] = each.tensor
    return counters


def _ends_in_fillers(stored: list[KerasWeight], weights: int, slots: int) -> bool:
    """Keras 2.1 to 2.3 give Adam a `vhat` of one element for each weight if they do not use it."""
    has_room = len(stored) == 1 + slots + weights
    return has_room and all(each.tensor.shape == (1,) for each in stored[-weights:])


def _places(
    weights: list[KerasWeight], groups: list[list[str]], by_slot: bool
) -> list[tuple[KerasWeight, str]]:
    if by_slot:
        groups = [[slot] for group in groups for slot in group]
    return [(weight, slot) for group in groups for weight in weights for slot in group]


def listed_state(
    document: KerasFile, optimizer: Optimizer, counters: Counters, major: int, in_both: bool
) -> list[Tensor]:
    """The variables for a target's optimizer, except Keras 3's learning rate.

    `in_both` says that the output is an .h5 which Keras 3 loads too.
    """
    same_kind = optimizer.major == major and (major == 3 or optimizer.is_legacy)
    if optimizer.class_name == "Nadam" and not same_kind:
        raise NotKept("Nadam follows another schedule of momentum in the output's Keras")
    if optimizer.class_name == "Nadam" and in_both:
        raise NotKept("Keras 3 would take one of Nadam's variables in an .h5 for the learning rate")
    as_stored = major == 2 and document.container == "legacy"
    weights = trainable_weights(document.model, as_stored=as_stored)
    groups = optimizer.slot_groups()
    if same_kind and major == 2 and "name" not in optimizer.config and not groups:
        groups = [["momentum"]]
    places = _places(weights, groups, by_slot=major == 2)
    if any(slot not in weight.slots for weight, slot in places):
        raise NotKept("the output has trainable weights that the source lacks")
    slots = [weight.slots[slot] for weight, slot in places]
    if same_kind and major == 2:
        return [*counters.before, *slots, *counters.after]
    steps = step_count(int(counters.before[0].load()) if counters.before else 0)
    return [steps, *slots, *(counters.after if same_kind else ())]


def step_count(steps: int) -> Tensor:
    return Tensor.of(np.array(steps, np.int64))
