"""Checks that a rewritten model has its source's layers, settings and wiring."""

from __future__ import annotations

import filecmp
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import CheckFailed
from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.call_order import layers_by_depth
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CUDNN, OPERATION_LAYERS
from cudnn_convert.frameworks.keras.file.extras import fingerprints
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasFile,
    KerasLayer,
    KerasPort,
    ports_in,
)
from cudnn_convert.frameworks.keras.file.naming import new_names
from cudnn_convert.frameworks.keras.read.cells import activation_name
from cudnn_convert.frameworks.keras.read.multi_gpu import replicated_model
from cudnn_convert.frameworks.keras.rewrite.additions import ADDED, original_ports
from cudnn_convert.frameworks.keras.rewrite.configs import is_needless, with_todays_names
from cudnn_convert.frameworks.keras.rewrite.old_releases import OWN, restarts
from cudnn_convert.frameworks.keras.rewrite.relayout import CUDNN_KEYS, is_norm_constraint

_SET_BY_US = ("dtype", "trainable", "zero_output_for_mask", "batch_input_shape", "rng_type")
_SYNONYMS = {"alpha": "negative_slope", "theta": "threshold", "silu": "swish"}


class _Changes(NamedTuple):
    """What the rewrite was meant to change."""

    names: dict[KerasLayer, str]
    stateless: set[KerasLayer]
    major: int


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    before, after = source.parsed(KerasFile), output.parsed(KerasFile)
    if source.path.is_file() and filecmp.cmp(source.path, output.path, shallow=False):
        return
    _compare_extras(before, after)
    if before.model.is_model:
        model = replicated_model(before.model) or before.model
        restarting = [layer for layer in model.walk() if restarts(layer, before, source.facts)]
        stateless = {half for layer in restarting for half in layer.layers}
        _compare(model, after.model, _Changes(new_names(model), stateless, after.major))
    elif (
        _datasets(before.model) != _datasets(after.model)
        or before.model.config != after.model.config
    ):
        raise CheckFailed("the output does not hold the source's layers and weights in their order")


def _compare_extras(before: KerasFile, after: KerasFile) -> None:
    """What an application stored beside the model is looked up at its old path."""
    for beside in before.extras:
        expected = fingerprints(beside)
        found = fingerprints(beside._replace(file=after.extras[0].file))
        if lost := [str(extra) for extra in expected if found.get(extra) != expected[extra]]:
            raise CheckFailed(f"the rewrite lost or changed {listed(lost)}")
    for name, load in before.assets.items():
        if name not in after.assets or after.assets[name]() != load():
            raise CheckFailed(f"the rewrite lost or changed {name}")
    if before.metadata != after.metadata:
        raise CheckFailed("the rewrite changed the archive's metadata")


def _datasets(model: KerasLayer) -> list[list[str]]:
    """By group, without the recurrent biases, which a CuDNN layer may have gained."""
    groups = []
    for group in (*model.layers, replace(model, layers=[])):
        weights = [
            weight
            for layer in group.walk()
            for weight in layer.weights
            if layer.kind not in CELL_OF or weight.role != "bias"
        ]
        groups.append([group.name, *(w.name for w in sorted(weights, key=lambda w: w.position))])
    return groups


def _require(is_same: bool, what: str, layer: KerasLayer) -> None:
    if not is_same:
        raise CheckFailed(f"the rewrite changed {what} of {layer.path or 'the model'}")


def _compare(old: KerasLayer, new: KerasLayer, changes: _Changes) -> None:
    if old.kind in ("Activation", "GaussianNoise") and new.kind == "Sequential":
        kinds = [layer.kind for layer in new.layers if layer.kind != "Rescaling"]
        _require(kinds == [old.kind], "the class", old)
        return
    if old.class_name in OPERATION_LAYERS and new.is_operation:
        return
    if old in changes.stateless:
        old = replace(old, config=old.config | {"stateful": False})
    if old.class_name == "Lambda" and changes.major == 3:
        old = replace(old, config=on_demand.code_layers.lambda_for_keras_3(old.config))
    swapped = not CUDNN.isdisjoint((old.kind, new.kind)) and new.kind in CELL_OF
    replaced = (old.kind, new.kind) in (("Sequential", "Functional"), ("ThresholdedReLU", "ReLU"))
    _require(old.class_name == new.class_name or swapped or replaced, "the class", old)
    kept = {_SYNONYMS.get(key, key): value for key, value in new.config.items()}
    for key, value in old.config.items():
        if key in _SET_BY_US or (swapped and not CUDNN_KEYS.fullmatch(key)):
            continue
        if swapped and is_norm_constraint(key, value):
            continue
        is_activation_layer = key.endswith("activation") and _is_layer(value)
        if not (old.builtin and (is_activation_layer or is_needless(old, key, changes.major))):
            _require(
                _plain(kept.get(_SYNONYMS.get(key, key), "missing")) == _plain(value), key, old
            )
    if old.is_model:
        pairs = _paired_layers(old, new, changes.names)
    else:
        _require(len(old.layers) == len(new.layers) or swapped, "the layers", old)
        pairs = list(zip(old.layers, new.layers, strict=False))
    for inner, counterpart in pairs:
        _compare(inner, counterpart, changes)


def _paired_layers(
    old: KerasLayer, new: KerasLayer, names: dict[KerasLayer, str]
) -> list[tuple[KerasLayer, KerasLayer]]:
    """A missing input may come, masks' operations come or go, and what no output needs go."""
    counterparts = new.by_name()
    needed = set(layers_by_depth(old) if old.kind == "Functional" else old.layers)
    layers = [
        layer
        for layer in old.layers
        if names[layer] in counterparts
        or (layer in needed and not (layer.is_operation or layer.class_name in OPERATION_LAYERS))
    ]
    renamed = {layer.name: names[layer] for layer in old.layers}
    if not old.states_input:
        supplied = [layer for layer in new.layers if layer.kind == "InputLayer"]
        old = replace(old, layers=[*supplied, *old.layers])
    expected, found = _wiring(old, renamed), _wiring(new, {})
    unexpected = (each for each in new.layers if each.name not in expected)
    only_additions = all(each.is_operation or each.name.startswith(ADDED) for each in unexpected)
    _require(only_additions, "the layers", old)
    for name in ("", *(names[layer] for layer in layers)):
        _require(found.get(name) == expected.get(name), "the wiring", old)
    return [(layer, counterparts[names[layer]]) for layer in layers]


def _is_layer(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("config"), dict)


def _plain(value: Any) -> str:
    """The same for the forms in which the generations of Keras spell one value."""
    if isinstance(value, dict | str):
        value = activation_name(value) or value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    text = str(with_todays_names(value)).removeprefix(OWN)
    return _SYNONYMS.get(text, text)


def _wiring(model: KerasLayer, renamed: dict[str, str]) -> dict[str, list[list[KerasPort]]]:
    """By layer, what each call takes, masks aside. Under "", the model's inputs and outputs."""
    wiring: dict[str, list[list[KerasPort]]] = {}
    if model.kind == "Sequential":
        chain = [
            KerasPort(renamed.get(layer.name, layer.name))
            for layer in model.layers
            if not layer.name.startswith(ADDED)
        ]
        wiring = {"": [chain[:1], chain[-1:]], **{port.layer: [] for port in chain}}
        return wiring | {port.layer: [[before]] for before, port in pairwise(chain)}

    def moved(ports: list[KerasPort]) -> list[KerasPort]:
        ports = original_ports(model, ports)
        return [KerasPort(renamed.get(p.layer, p.layer), p.call, p.output) for p in ports]

    for layer in model.layers:
        wiring[renamed.get(layer.name, layer.name)] = [moved(_taken(call)) for call in layer.calls]
    return wiring | {"": [moved(ports_in(model.inputs)), moved(ports_in(model.outputs))]}


def _taken(call: Call) -> list[KerasPort]:
    """In one order, because Keras 3 may pass by position what Keras 2 takes by name."""
    first = ["inputs", "sequences", "query", "value", "key"]
    keys = [*first, *sorted(call.kwargs.keys() - {*first, "mask"})]
    return ports_in([call.args, [call.kwargs.get(key) for key in keys]])
