"""A model's config of Keras 1, to the tree of layers that Keras 2.0 would have had."""

from __future__ import annotations

import json
import re
from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import RECURRENT
from cudnn_convert.frameworks.keras.file.compatibility import without_equivalent
from cudnn_convert.frameworks.keras.file.keras1.layers import (
    OMITS_ORDERING,
    Config,
    NoEquivalent,
    translate_layer,
)
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.file.parse import parse_model
from cudnn_convert.frameworks.keras.masks import makes_mask, masked_layers


def parse_keras_1(config: Config, version: str, notes: list[Note]) -> KerasLayer:
    """A layer that has no equivalent stays opaque, so that the other weights can be exported."""
    model = parse_model(_ConfigTranslator(config, version, notes).entry(config), 2)
    for layer in model.walk():
        if layer.kind != "InputLayer":
            layer.config.pop("dtype", None)  # that of the model's input, which now has a layer
    _limit_distributed_masks(model)
    return model


class _ConfigTranslator:
    def __init__(self, config: Config, version: str, notes: list[Note]) -> None:
        text = json.dumps(config)
        self._orderings = set(re.findall(r'"dim_ordering": "(t[fh])"', text))
        self._names = UniqueNames(re.findall(r'"name": "([^"]*)"', text))
        # Until then, a BatchNormalization's `running_std` changed its meaning several times.
        self._stores_variance = re.match(r"1\.([12]\.|0\.8)", version)
        self._notes = notes

    def entry(self, entry: Config) -> Config:
        class_name, config = entry["class_name"], entry["config"]
        if class_name == "Sequential":
            class_name, config = self._sequential(config)
        elif class_name == "Model":
            config = config | {"layers": [self.entry(each) for each in config["layers"]]}
        else:
            class_name, config = self._layer(class_name, config)
        return entry | {"class_name": class_name, "config": config}

    def _layer(self, class_name: str, config: Config) -> tuple[str, Config]:
        name, dropped = str(config.get("name")), list[str]()
        try:
            if class_name == "BatchNormalization" and not self._stores_variance:
                raise NoEquivalent("the statistics of a release before 1.0.8, or of an unknown one")
            if OMITS_ORDERING.fullmatch(class_name) and "dim_ordering" not in config:
                config = config | {"dim_ordering": self._common_ordering(name)}
            class_name, config = translate_layer(class_name, config, dropped)
        except NoEquivalent as what:
            kept = {k: v for k, v in config.items() if k in ("name", "batch_input_shape")}
            return without_equivalent(class_name, "Keras 1", str(what)), kept
        if dropped:
            message = f"its {listed(dropped)}, which only training in Keras 1 used"
            self._notes.append(Note("dropped", name, message))
        if class_name in ("Bidirectional", "TimeDistributed"):
            config["layer"] = self.entry(config["layer"])
        return class_name, config

    def _common_ordering(self, name: str) -> str:
        if len(self._orderings) != 1:
            raise NoEquivalent("a dim_ordering that the file does not show")
        (ordering,) = self._orderings
        message = f"dim_ordering={ordering}, as in every layer of the model that states one"
        self._notes.append(Note("inferred", name, message))
        return str(ordering)

    def _sequential(self, entries: list[Config]) -> tuple[str, Config]:
        """One that starts with a Merge of other models becomes a functional model."""
        name = self._names.claim("sequential")
        if not _branches(entries):
            return "Sequential", {"name": name, "layers": [self.entry(each) for each in entries]}
        layers: list[Config] = []
        output = self._chain(entries, layers)
        if len({layer["name"] for layer in layers}) < len(layers):
            raise Refused(
                "the branches of a Merge share layers, and Keras 1's config does not say which "
                "inputs they share: build the model with Keras 1's functional API, and save it"
            )
        inputs = [[layer["name"], 0, 0] for layer in layers if not layer["inbound_nodes"]]
        ends = {"input_layers": inputs, "output_layers": [output]}
        return "Model", {"name": name, "layers": layers, **ends}

    def _chain(self, entries: list[Config], layers: list[Config]) -> list[Any]:
        """Appends a Sequential's layers in the order of their weights, and returns its output."""
        tensors = [self._branch(branch, layers) for branch in _branches(entries)]
        for entry in map(self.entry, entries):
            if not tensors and entry["class_name"] != "InputLayer":
                tensors = [self._input_of(entry, layers)]
            name = entry["config"]["name"]
            layers.append(entry | {"name": name, "inbound_nodes": [tensors] if tensors else []})
            tensors = [[name, 0, 0]]
        return tensors[0]

    def _branch(self, branch: Config, layers: list[Config]) -> list[Any]:
        if branch["class_name"] != "Sequential":
            raise Refused(
                f"a Sequential of Keras 1 that merges a {branch['class_name']} is not supported: "
                "build the model with Keras 1's functional API, and save it"
            )
        return self._chain(branch["config"], layers)

    def _input_of(self, entry: Config, layers: list[Config]) -> list[Any]:
        first = entry["config"]
        while "layers" in first:
            first = first["layers"][0]["config"]
        name = self._names.claim(f"{entry['config']['name']}_input")
        config = {key: first[key] for key in ("batch_input_shape", "dtype") if key in first}
        layers.append(
            {"class_name": "InputLayer", "name": name, "config": config, "inbound_nodes": []}
        )
        return [name, 0, 0]


def _branches(entries: list[Config]) -> list[Config]:
    is_merge = entries and entries[0]["class_name"] == "Merge"
    return list(entries[0]["config"].get("layers", ())) if is_merge else []


def _limit_distributed_masks(model: KerasLayer) -> None:
    """No mask goes into or out of the layer in Keras 1's TimeDistributed. In Keras 2 both do."""
    wrappers = [layer for layer in model.walk() if layer.kind == "TimeDistributed"]
    for wrapper in wrappers:
        if wrapper.layers[0].kind == "Embedding":
            wrapper.layers[0].config["mask_zero"] = False
    masked = masked_layers(model)
    for wrapper in wrappers:
        inside = list(wrapper.walk())
        recurrent = [layer for layer in inside if layer.kind in RECURRENT]
        lets_out = any(map(makes_mask, inside)) and all(
            each.returns_sequences for each in recurrent
        )
        if lets_out or (wrapper in masked and recurrent):
            raise Refused(
                f"{wrapper.path} is a TimeDistributed of Keras 1, which passes no mask into or "
                "out of its layer as later releases do. Its weights convert if saved alone"
            )
