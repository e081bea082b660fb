"""Holds a rewritten model to its source: the same layers, settings and wiring."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import CheckFailed
from cudnn_convert.formats.keras.classes import CELL_OF, CUDNN
from cudnn_convert.formats.keras.configs import is_needless, new_names
from cudnn_convert.formats.keras.model import Document, KerasLayer, Port, ports_in
from cudnn_convert.formats.keras.multi_gpu import replicated_model
from cudnn_convert.formats.keras.relayout import CUDNN_KEYS
from cudnn_convert.options import Options

_SET_BY_US = ("dtype", "trainable", "zero_output_for_mask", "batch_input_shape")
_SYNONYMS = {
    "alpha": "negative_slope",
    "theta": "threshold",
    "silu": "swish",
    "softmax_v2": "softmax",
}


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    before, after = source.document, output.document
    assert isinstance(before, Document)
    assert isinstance(after, Document)
    if before.model.is_model:
        model = replicated_model(before.model) or before.model
        _compare(model, after.model, new_names(model), after.major)
    elif (
        _datasets(before.model) != _datasets(after.model)
        or before.model.config != after.model.config
    ):
        raise CheckFailed("the output does not hold the source's layers and weights in their order")


def _datasets(model: KerasLayer) -> list[list[str]]:
    """By group, without the recurrent biases, which a CuDNN layer may have gained."""
    groups = []
    for group in (*model.layers, model):
        layers = (
            group.walk()
            if group is not model
            else [model, *(i for f in model.found for i in f.walk())]
        )
        weights = [
            w for i in layers for w in i.weights if (i.kind in CELL_OF, w.role) != (True, "bias")
        ]
        groups.append([group.name, *(w.name for w in sorted(weights, key=lambda w: w.position))])
    return groups


def _compare(old: KerasLayer, new: KerasLayer, names: dict[KerasLayer, str], major: int) -> None:
    def demand(holds: bool, what: str) -> None:
        if not holds:
            raise CheckFailed(f"the rewrite changed {what} of {old.path or 'the model'}")

    if old.kind in ("Activation", "GaussianNoise") and new.kind == "Sequential":
        kinds = [layer.kind for layer in new.layers if layer.kind != "Rescaling"]
        return demand(kinds == [old.kind], "the class")
    swapped = not CUDNN.isdisjoint((old.kind, new.kind)) and new.kind in CELL_OF
    pair = old.class_name, new.class_name
    replaced = pair in (("Sequential", "Functional"), ("ThresholdedReLU", "ReLU"))
    demand(pair[0] == pair[1] or swapped or replaced, "the class")
    kept = {_SYNONYMS.get(key, key): value for key, value in new.config.items()}
    for key, value in old.config.items():
        if key in _SET_BY_US or (swapped and not CUDNN_KEYS.fullmatch(key)):
            continue
        if _SYNONYMS.get(key, key) not in kept:
            demand(old.builtin and is_needless(old, key, major), key)
        elif not old.builtin:
            demand(repr(kept[_SYNONYMS.get(key, key)]) == repr(value), key)
        elif not (is_needless(old, key, major) or isinstance(value, dict)):
            demand(_plain(kept[_SYNONYMS.get(key, key)]) == _plain(value), key)
    if old.is_model:
        renamed = {layer.name: names[layer] for layer in old.layers}
        if old.kind == "Sequential" and len(new.layers) > len(old.layers) and _lacks_input(old):
            supplied = next(layer for layer in new.layers if layer.kind == "InputLayer")
            old = replace(old, layers=[supplied, *old.layers])
            names[supplied] = supplied.name
        due, found = _wiring(old, renamed), _wiring(new, {})
        counterparts = {layer.name: layer for layer in new.layers}
        # Only the operations that compute masks may come or go.
        pairs = [
            (i, counterparts.get(names[i]))
            for i in old.layers
            if not i.is_operation or names[i] in counterparts
        ]
        demand(
            all(found.get(name) == due[name] for name in ("", *(names[i] for i, _ in pairs))),
            "the wiring",
        )
        demand(all(i.is_operation or i.name in due for i in new.layers), "the layers")
    else:
        demand(len(old.layers) == len(new.layers) or swapped, "the layers")
        pairs = list(zip(old.layers, new.layers, strict=False))
    for inner, counterpart in pairs:
        assert counterpart
        _compare(inner, counterpart, names, major)
    return None


def _lacks_input(model: KerasLayer) -> bool:
    return all(layer.kind != "InputLayer" for layer in model.layers)


def _plain(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return _SYNONYMS.get(str(value), str(value))


def _wiring(model: KerasLayer, renamed: dict[str, str]) -> dict[str, list[list[Port]]]:
    """By layer, what each call takes, masks aside. Under "", the model's inputs and outputs."""
    wiring: dict[str, list[list[Port]]] = {}
    if model.kind == "Sequential":
        chain = [Port(renamed.get(layer.name, layer.name)) for layer in model.layers]
        wiring = {"": [chain[:1], chain[-1:]], **{port.layer: [] for port in chain}}
        return wiring | {port.layer: [[before]] for before, port in pairwise(chain)}

    def moved(ports: list[Port]) -> list[Port]:
        return [Port(renamed.get(p.layer, p.layer), p.call, p.output) for p in ports]

    for layer in model.layers:
        wiring[renamed.get(layer.name, layer.name)] = [
            moved(
                ports_in(
                    [call.args, [call.kwargs.get(key) for key in _argument_order(call.kwargs)]]
                )
            )
            for call in layer.calls
        ]
    return wiring | {"": [moved(ports_in(model.inputs)), moved(ports_in(model.outputs))]}


def _argument_order(kwargs: dict[str, Any]) -> list[str]:
    """Keras 3 may pass by position what Keras 2 takes by name."""
    first = ["inputs", "sequences", "query", "value", "key"]
    return [*first, *sorted(key for key in kwargs if key not in first and key != "mask")]
