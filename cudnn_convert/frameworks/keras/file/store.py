"""Keras 3's container: groups named after classes and attributes, with numbered weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import h5py

from cudnn_convert.containers.hdf5 import Dataset, Group, WeightsFile
from cudnn_convert.core.names import natural_order
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import WITH_CELL, roles_of, snake_case
from cudnn_convert.frameworks.keras.file.hdf5_write import put_tensor
from cudnn_convert.frameworks.keras.file.legacy import ConfigMismatch, split_name
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, KerasWeight

_TRAINING_STATE = re.compile(r"_?(compiled?_)?(optimizer|metrics|loss_tracker)")
_OLD_LAYER_LIST = "_layer_checkpoint_dependencies"
_PLACES = {
    "TimeDistributed": ("layer",),
    "Bidirectional": ("forward_layer", "backward_layer"),
    "RNN": ("cell",),
}


def tidied(root: Group) -> tuple[Group, bool]:
    """The tree under today's names and without training state, and whether it had any."""
    tidy, trained = Group(), False
    for path, group in root.walk():
        # Some releases joined paths with the separator of Windows.
        parts = [part for part in re.split(r"[/\\]", path) if part]
        if any(map(_TRAINING_STATE.fullmatch, parts)):
            trained = trained or bool(group.datasets)
            continue
        place = tidy
        for part in parts:
            name = "layers" if part == _OLD_LAYER_LIST else part
            place = place.groups.setdefault(name, Group())
            if name != part:
                place.attributes[_OLD_LAYER_LIST] = []
        place.attributes |= group.attributes
        place.datasets |= group.datasets
    return tidy, trained


def assign(file: WeightsFile, model: KerasLayer, root: Group) -> None:
    """Hands each layer of a config its weights, and an opaque layer all that lie below it."""
    earlier: dict[tuple[str, str], KerasLayer] = {}

    def visit(layer: KerasLayer, group: Group) -> None:
        twin = earlier.setdefault((layer.class_name, layer.name), layer)
        if twin is not layer and not group.groups and _share(layer, twin):
            return
        if not layer.builtin:
            layer.weights, layer.labels = _all_below(file, group)
            return
        for role, place in _own_places(layer):
            # Keras 2 kept the parts of an attention layer in private attributes.
            dataset = group.dataset(place) or group.dataset(f"_{place}")
            if dataset is None:
                raise ConfigMismatch(f"the file lacks the {role} of {layer.path}")
            layer.weights.append(KerasWeight(role, file.tensor(dataset), place))
        for child, place in _child_places(layer, group):
            visit(child, group.group(place) or Group())

    visit(model, root)
    taken = sum(len(layer.weights) for layer in model.walk() if not layer.same_as)
    stored = sum(len(group.datasets) for _, group in root.walk())
    if taken != stored:
        raise ConfigMismatch(
            f"the config accounts for {taken} weights, but the file holds {stored}"
        )


def _share(layer: KerasLayer, twin: KerasLayer) -> bool:
    """A layer that two nested models share is stored where Keras meets it first."""
    copies, originals = list(layer.walk()), list(twin.walk())
    alike = [inner.class_name for inner in copies] == [inner.class_name for inner in originals]
    if not alike or not twin.all_weights():
        return False
    for copy, original in zip(copies, originals, strict=True):
        copy.same_as, copy.labels = original, original.labels
        copy.weights = [KerasWeight(w.role, w.tensor, w.name, w.position) for w in original.weights]
    return True


def _all_below(file: WeightsFile, group: Group) -> tuple[list[KerasWeight], dict[str, str]]:
    datasets: dict[str, Dataset] = {}
    labels = {}
    for path, below in group.walk():
        datasets |= {path + name: dataset for name, dataset in below.datasets.items()}
        if below.text("name") and path.endswith("vars/"):
            labels[path.removesuffix("/")] = below.text("name")
    weights = [
        KerasWeight(name, file.tensor(datasets[name]), name, position)
        for position, name in enumerate(sorted(datasets, key=natural_order))
    ]
    return weights, labels


def _own_places(layer: KerasLayer) -> Iterator[tuple[str, str]]:
    counts: Counter[str] = Counter()
    for role in roles_of(layer.kind, layer.config):
        part = "cell" if layer.kind in WITH_CELL else role.rpartition("/")[0]
        yield role, f"{part}/vars/{counts[part]}".lstrip("/")
        counts[part] += 1


def _child_places(layer: KerasLayer, stored: Group | None = None) -> list[tuple[KerasLayer, str]]:
    if layer.kind in _PLACES:
        return list(zip(layer.layers, _PLACES[layer.kind], strict=True))
    folder = "layers" if layer.is_model else "cells"
    present = (stored and stored.group(folder)) or Group()
    counts: Counter[str] = Counter()
    places = []
    for child in layer.layers:
        stem = snake_case(child.class_name)
        if child.is_operation or (child.kind == "InputLayer" and layer.kind == "Sequential"):
            continue
        name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        places.append((child, f"{folder}/{name}"))
        counts[stem] += 2 if _counts_twice(present, name, f"{stem}_{counts[stem] + 1}") else 1
    return places


def _counts_twice(stored: Group, name: str, following: str) -> bool:
    """Keras 2.13 met each layer with weights twice, and so wrote dense, dense_2, dense_4."""
    if _OLD_LAYER_LIST not in stored.attributes or following in stored.groups:
        return False
    return any(group.datasets for _, group in stored.groups.get(name, Group()).walk())


def write_tree(file: h5py.File, document: KerasFile) -> None:
    def visit(layer: KerasLayer, prefix: str) -> None:
        own = file.require_group(f"{prefix}vars")
        if layer.class_name:
            own.attrs["name"] = layer.name
        if layer.builtin:
            tensors = layer.tensors
            for role, place in _own_places(layer):
                put_tensor(file, prefix + place, tensors[role])
            for child, place in _child_places(layer):
                visit(child, f"{prefix}{place}/")
            return
        for place, weight in _opaque_places(layer, document):
            put_tensor(file, prefix + place, weight.tensor)
            weight.moved_to(place)
        for place, label in layer.labels.items():
            file.require_group(prefix + place or "/").attrs["name"] = label

    if document.model.builtin and document.model.weights:
        raise Refused("the model has weights of its own, outside its layers: write .h5")
    visit(document.model, "")


def _opaque_places(layer: KerasLayer, document: KerasFile) -> list[tuple[str, KerasWeight]]:
    weights = sorted(layer.all_weights(), key=lambda weight: weight.position)
    if document.container == "store":
        return [(weight.name, weight) for weight in weights]
    # Weights that a layer made without a scope of its own lie directly under its name, or nowhere.
    scopes = {split_name(weight.name)[0] for weight in weights} - {""}
    own = re.compile(rf"(.*/)?{re.escape(layer.name)}(_[0-9]+)?|[^/]*")
    if layer.found or len(scopes) > 1 or not all(map(own.fullmatch, scopes)):
        raise Refused(
            f"{layer.path or layer.name} ({layer.class_name}) has layers inside, which Keras 3 "
            "looks for under names that only its code knows: write .h5"
        )
    return [(f"vars/{index}", weight) for index, weight in enumerate(weights)]
