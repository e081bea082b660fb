"""Keras 2's container: a group per top-level layer, each with a flat list of weights."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import h5py

from cudnn_convert.containers.hdf5 import Group, WeightsFile
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.keras.file.classes import ALL_ROLES, CODE_LAYERS, STATISTICS, roles_of
from cudnn_convert.frameworks.keras.file.hdf5_write import put_names, put_tensor, put_text
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, KerasWeight

TOP_LEVEL = "top_level_model_weights"
Taken = tuple[KerasLayer, str, KerasWeight]
"""A stored weight, with the layer and the role that it was given."""


class ConfigMismatch(UnreadableSource):
    """The config and the weights are not those of one model."""


def has_layer_list(group: Group) -> bool:
    return "layer_names" in group.attributes or "layer_names0" in group.attributes


def read_groups(file: WeightsFile, root: Group) -> KerasLayer:
    """The weights alone: a model of no class, with an opaque layer for each group."""
    model = KerasLayer("", "model", builtin=False)
    for name in _names(root, "layer_names"):
        weights = weights_of(file, root, name)
        model.layers.append(KerasLayer("", name, builtin=False, weights=weights, path=name))
    if len({layer.name for layer in model.layers}) != len(model.layers):
        raise UnreadableSource(f"{file.what} is damaged: it lists a layer twice")
    if TOP_LEVEL in root.groups:
        model.weights = weights_of(file, root, TOP_LEVEL)
    return model


def _names(group: Group, attribute: str) -> list[str]:
    pieces = (group.attributes.get(f"{attribute}{index}") for index in itertools.count())
    rest = [name for piece in itertools.takewhile(bool, pieces) for name in piece or ()]
    return group.attributes.get(attribute) or rest


def weights_of(file: WeightsFile, root: Group, layer: str) -> list[KerasWeight]:
    group = root.group(layer)
    if group is None:
        raise UnreadableSource(f"{file.what} is damaged: it lists a layer {layer} that it lacks")
    names = _names(group, "weight_names")
    if len(set(names)) != len(names):
        raise UnreadableSource(f"{file.what} is damaged: {layer} lists a weight twice")
    listed_at_all = any(key.startswith("weight_names") for key in group.attributes)
    if not listed_at_all and any(below.datasets for _, below in group.walk()):
        raise UnreadableSource(f"{file.what} is damaged: {layer} has no list of its weights")
    weights = []
    for position, name in enumerate(names):
        dataset = group.dataset(name)
        if dataset is None:
            raise UnreadableSource(f"{file.what} is damaged: {layer} lacks its weight {name}")
        weights.append(KerasWeight(name, file.tensor(dataset), name, position))
    return weights


def split_name(name: str) -> tuple[str, str]:
    """A weight's scope, and its role without what TensorFlow added to make it unique."""
    scope, _, leaf = name.rpartition("/")
    return scope, re.sub(r"(_[0-9]+)?(:[0-9]+)?$", "", leaf, count=1)


def assign(model: KerasLayer, stored: KerasLayer) -> None:
    """Hands each layer of a config its weights, pairing top-level layers by order as Keras does."""
    model.weights = stored.weights
    groups = [group for group in stored.layers if group.weights]
    names = {group.name for group in groups}
    possible = [layer for layer in model.layers if _holders(layer)]
    likely = [
        layer
        for layer in possible
        if layer.name in names or any(holder.builtin for holder in _holders(layer))
    ]
    # A single group for many layers: saved from the wrapper that multi_gpu_model makes.
    for layers in (likely, possible, [model]):
        if len(layers) == len(groups):
            for layer, group in zip(layers, groups, strict=True):
                _distribute(layer, group.weights)
            return
    raise ConfigMismatch(
        f"the config has {counted(len(likely), 'layer')} with weights "
        f"({listed([layer.name for layer in likely])}), but the file holds {len(groups)}"
    )


def _holders(layer: KerasLayer) -> list[KerasLayer]:
    """The layers in it that have weights of their own, or may have."""
    return [
        inner
        for inner in layer.walk()
        if (roles_of(inner.kind, inner.config) if inner.builtin else _may_have_weights(inner))
    ]


def _may_have_weights(layer: KerasLayer) -> bool:
    return layer.class_name not in CODE_LAYERS and not layer.is_operation


def _distribute(layer: KerasLayer, weights: list[KerasWeight]) -> None:
    """A nested model's list has trainable weights first, by flags that its config may have lost.

    So names decide where they can. They cannot once a layer was renamed or built twice.
    """
    units = list(units_of(layer))
    shares = _by_name(units, weights) if len(units) != 1 else {units[0].name: weights}
    taken = None
    if shares is not None:
        parts = [_by_direction(unit, shares[unit.name]) for unit in units]
        if all(part is not None for part in parts):
            taken = [item for part in parts for item in part or ()]
    taken = taken or _by_order(layer, weights)
    if taken is None or _has_swapped_halves(layer, taken):
        found = listed([f"{weight.name} {weight.tensor.shape}" for weight in weights], 6)
        raise ConfigMismatch(
            f"the config of {layer.name} does not account for its weights: {found}"
        )
    for holder, role, weight in taken:
        holder.weights.append(KerasWeight(role, weight.tensor, weight.name, weight.position))


def units_of(layer: KerasLayer) -> Iterator[KerasLayer]:
    """The layers that give their names to the scopes of weights."""
    if any(inner.is_model for inner in layer.walk()):
        for child in layer.layers:
            yield from units_of(child)
    elif _holders(layer):
        yield layer


def _by_name(
    units: list[KerasLayer], weights: list[KerasWeight]
) -> dict[str, list[KerasWeight]] | None:
    """Layers of one name are one layer that two models share, and it is listed once."""
    names = {unit.name for unit in units}
    shares: dict[str, list[KerasWeight]] = defaultdict(list)
    for weight in weights:
        parts = weight.name.split("/")[:-1]
        spans = itertools.combinations(range(len(parts) + 1), 2)
        owners = names.intersection("/".join(parts[start:stop]) for start, stop in spans)
        if len(owners) != 1:
            return None
        shares[owners.pop()].append(weight)
    return shares


def _direction(weight: KerasWeight) -> str | None:
    """The half of a Bidirectional that the weight's name shows."""
    named = re.findall(r"(?:^|/)(forward|backward)_[^/]*(?=/)", weight.name)
    return named[-1] if named else None


def _by_direction(unit: KerasLayer, weights: list[KerasWeight]) -> list[Taken] | None:
    """A frozen forward half comes last, and Keras 2's config does not say that it is frozen."""
    wrapper = next((inner for inner in unit.walk() if inner.kind == "Bidirectional"), None)
    if wrapper:
        named = [weight for weight in weights if _direction(weight) == "forward"]
        forward = _by_cell(wrapper.layers[0], named)
        backward = _by_cell(wrapper.layers[1], [w for w in weights if w not in named])
        if forward and backward:
            return forward + backward
    return _by_order(unit, weights)


def _by_cell(half: KerasLayer, weights: list[KerasWeight]) -> list[Taken] | None:
    """The same holds for a frozen one among stacked cells."""
    cells = _holders(half)
    have_own_names = len({cell.name for cell in cells}) == len(cells) > 1
    if have_own_names and (shares := _by_name(cells, weights)):
        parts = [_by_order(cell, shares[cell.name]) for cell in cells]
        if all(parts):
            return [item for part in parts for item in part or ()]
    return _by_order(half, weights)


def _has_swapped_halves(layer: KerasLayer, taken: list[Taken]) -> bool:
    named = {holder: _direction(weight) for holder, _, weight in taken}
    return any(
        "backward" in map(named.get, wrapper.layers[0].walk())
        and "forward" in map(named.get, wrapper.layers[1].walk())
        for wrapper in layer.walk()
        if wrapper.kind == "Bidirectional"
    )


def _by_order(layer: KerasLayer, weights: list[KerasWeight]) -> list[Taken] | None:
    places = list(_listed_roles(layer, set(_holders(layer))))
    opaque = {holder for holder, role in places if role is None}
    spare = len(weights) - sum(role is not None for _, role in places)
    queue, taken = deque(weights), []
    for holder, role in places:
        if role is not None:
            if not queue or not _can_be(queue[0], role):
                return None
            taken.append((holder, role, queue.popleft()))
        else:
            scope = re.compile(rf"(^|/){re.escape(holder.name)}(_[0-9]+)?/")
            alone = len(opaque) == 1 and not any(inner.is_model for inner in layer.walk())
            while queue and spare > 0 and (alone or scope.search(queue[0].name)):
                taken.append((holder, queue[0].name, queue.popleft()))
                spare -= 1
    return None if queue else taken


def _can_be(weight: KerasWeight, role: str) -> bool:
    """Keras loads a weight of any name, but one of another role's name shows a wrong order."""
    named = split_name(weight.name)[1]
    fits = named == role.rpartition("/")[2] or role == f"depthwise_{named}"
    return fits or named not in ALL_ROLES


def frozen_layers(layer: KerasLayer) -> set[KerasLayer]:
    outermost = (outer for outer in layer.walk() if outer.config.get("trainable") is False)
    return {inner for outer in outermost for inner in outer.walk()}


def _listed_roles(
    layer: KerasLayer, holders: set[KerasLayer]
) -> Iterator[tuple[KerasLayer, str | None]]:
    """Layers and roles in the order of a group's list. None is any number of opaque weights."""
    frozen = frozen_layers(layer)
    for trainable in (True, False):
        for holder in filter(holders.__contains__, layer.walk()):
            if not holder.builtin:
                if not trainable or holder not in frozen:
                    yield holder, None
                continue
            for role in roles_of(holder.kind, holder.config):
                if trainable == (holder not in frozen and role not in STATISTICS):
                    yield holder, role


def loads_as_read(document: KerasFile) -> bool:
    """Whether Keras, which goes by order alone, gives each weight to the layer that we did."""
    lists = ([w.position for _, w in _listed(each, document)] for each in document.model.layers)
    return all(positions == sorted(positions) for positions in lists)


def write_groups(root: h5py.Group, document: KerasFile) -> None:
    model = document.model
    layers = [layer for layer in model.layers if layer.kind != "InputLayer" or model.inputs]
    put_names(root, "layer_names", [layer.name for layer in layers])
    put_text(root, "backend", document.backend)
    put_text(root, "keras_version", document.version)
    for layer in layers:
        _write_group(root.require_group(layer.name), _listed(layer, document))
    if model.weights:
        named = [(weight.name.replace("vars/", "param_"), weight) for weight in model.weights]
        _write_group(root.require_group(TOP_LEVEL), named)


def _write_group(group: h5py.Group, weights: Iterable[tuple[str, KerasWeight]]) -> None:
    names: dict[str, None] = {}
    for wanted, weight in weights:
        # A layer that two nested models share is written for each.
        name = wanted.lstrip("/")
        name = f"{unique_name('copy', group)}/{name}" if name in names else name
        names[name] = None
        weight.moved_to(name)
        put_tensor(group, name, weight.tensor)
    put_names(group, "weight_names", list(names))


def _listed(layer: KerasLayer, document: KerasFile) -> list[tuple[str, KerasWeight]]:
    """A top-level layer's weights, named, in the order in which Keras loads them."""
    holders = [inner for inner in layer.walk() if inner.weights]
    owned = [(holder, weight) for holder in holders for weight in holder.weights]
    opaque = [
        inner for inner in layer.walk() if not inner.builtin and (inner.weights or inner.found)
    ]
    if document.container == "legacy" and opaque:
        owned.sort(key=lambda pair: pair[1].position)
    else:
        for inner in opaque:
            if inner.found or any(not weight.name.startswith("vars/") for weight in inner.weights):
                raise Refused(
                    f"{inner.path} is a custom layer with layers inside, whose order only its code "
                    "knows: write .keras"
                )
        rank: dict[tuple[KerasLayer, str | None], int] = {}
        for place in _listed_roles(layer, set(holders)):
            rank.setdefault(place, len(rank))
        owned.sort(key=lambda pair: rank[pair[0], pair[1].role if pair[0].builtin else None])
    if document.container == "legacy":
        return [(weight.name, weight) for _, weight in owned]
    scopes = dict(_scopes(layer, layer.name))
    return [
        (f"{scopes[holder]}/{weight.role.replace('vars/', 'param_')}:0", weight)
        for holder, weight in owned
    ]


def _scopes(layer: KerasLayer, scope: str) -> Iterator[tuple[KerasLayer, str]]:
    yield layer, scope
    for index, child in enumerate(layer.layers):
        if layer.kind == "Bidirectional":
            name = ("forward_layer", "backward_layer")[index]
        else:
            name = child.name if layer.is_model else f"part_{index}"
        yield from _scopes(child, f"{scope}/{name}")
