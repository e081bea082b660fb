"""Names for the variables of an object-based checkpoint, whose keys may say nothing."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Container, Mapping
from typing import Any

from cudnn_convert.containers.limits import MAX_DEPTH, check_limit
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    NAMELESS_LSTM,
    cell_tail,
    has_lstm_shape,
)
from cudnn_convert.frameworks.tensorflow.file.library import ObjectGraph

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
CUDNN_WEIGHTS = "_cudnn_convert_weights"
"""Where a rewrite puts the old variables of a Keras CuDNN layer. They keep their names."""

# Lists that repeat an object's variables by position.
_ALIASES = re.compile(r"_?(all_|trainable_|non_trainable_)?(variables|weights)|keras_api|_tracked")
_OPTIMIZER_PARTS = frozenset({"iter", "_iterations", "iterations", "beta1_power"})
_KERAS_3_PARTS = frozenset({"_operations", "_kernel", "_inbound_nodes", "_all_variables"})


class Objects:
    def __init__(
        self, serialized: bytes, stored: Mapping[str, Tensor], captured: Container[int]
    ) -> None:
        self.proto = ObjectGraph.FromString(serialized)
        nodes = self.proto.nodes
        self.keys: dict[int, str] = {}
        """The checkpoint key of each variable, by its number."""
        labels = {}
        for number, node in enumerate(nodes):
            for attribute in node.attributes:
                if attribute.checkpoint_key in stored:
                    self.keys[number] = attribute.checkpoint_key
                    labels[number] = attribute.full_name
        self.labels = {key: labels[number] for number, key in self.keys.items()}
        """Each variable's own name, by its key."""
        self.paths = self._walk(through_aliases=False)
        """Of each object that can be reached without a numbered list of variables."""
        self._name_cells(labels, stored)
        self.names: dict[str, str] = {}
        """The key of each of the model's own variables, by our name for it."""
        listed = self._walk(through_aliases=True)
        # Keras 3.0 saves a second, unused copy of each variable.
        used = {label for number, label in labels.items() if number in captured}
        spare = self._spare_copies(captured)
        for number, key in self.keys.items():
            if number in spare:
                continue
            if number in self.paths:
                self.names[unique_name(self.paths[number], self.names)] = key
            elif number in listed and (number in captured or labels[number] not in used):
                self.names[self._free(labels[number] or listed[number])] = key
        described = {attribute.checkpoint_key for node in nodes for attribute in node.attributes}
        self.described = frozenset(described)
        children = {child.local_name for node in nodes for child in node.children}
        self.is_keras_3 = bool(children & _KERAS_3_PARTS)

    def _spare_copies(self, captured: Container[int]) -> set[int]:
        """A rewritten CuDNN layer has its weights twice. The old ones count if they are used."""
        nodes, spare = self.proto.nodes, set()
        for node in nodes:
            parts = {child.local_name: child.node_id for child in node.children}
            if parts.keys() >= {"cell", CUDNN_WEIGHTS}:
                old, new = (
                    {child.node_id for child in nodes[parts[name]].children}
                    for name in (CUDNN_WEIGHTS, "cell")
                )
                spare |= new if any(number in captured for number in old) else old
        return spare

    def _name_cells(self, labels: Mapping[int, str], stored: Mapping[str, Tensor]) -> None:
        """A path does not say that an object is a TensorFlow 1 cell; its variables' names do."""
        for number, node in enumerate(self.proto.nodes):
            own = {c.local_name: c.node_id for c in node.children if c.node_id in labels}
            if number not in self.paths or "recurrent_kernel" in own:
                continue
            path = re.sub(r"(\A|/)cell-([0-9]+)\Z", r"\1multi_rnn_cell/cell_\2", self.paths[number])
            tails = {variable: cell_tail(labels[variable]) for variable in own.values()}
            nameless = own.keys() == {"kernel", "bias"} and not any(map(labels.get, tails))
            if nameless and has_lstm_shape(stored[self.keys[own["kernel"]]]):
                # tf.contrib's CudnnLSTM saves these, but so may a class of the user's.
                tails = {own[leaf]: f"{NAMELESS_LSTM}/{leaf}" for leaf in own}
            # Keras lists the variables of inner layers too, but under numbers.
            if not any(name.isdecimal() for name in own):
                self.paths |= {n: f"{path}/{t}".lstrip("/") for n, t in tails.items() if t}

    def _free(self, label: str) -> str:
        """Layers may have the same name. Their variables come in order, so number the scope."""
        scope, slash, leaf = label.rpartition("/") if "/" in label else (label, "", "")
        name, count = label, 0
        while name in self.names:
            count += 1
            name = f"{scope}_{count}{slash}{leaf}"
        return name

    def _walk(self, through_aliases: bool) -> dict[int, str]:
        """The shortest path to each object, outside optimizers and metrics."""
        nodes, paths, pending = self.proto.nodes, {0: ""}, deque([0])
        while pending:
            number = pending.popleft()
            check_limit(paths[number].count("/"), 5 * MAX_DEPTH, "the depth of objects")
            for child in nodes[number].children:
                name, found = child.local_name, child.node_id
                is_list = _ALIASES.fullmatch(name) and found not in self.keys
                if found in paths or (is_list and not through_aliases):
                    continue
                if name.strip("_") != "metrics" and not _is_optimizer(name, nodes[found]):
                    # Keras 3 keeps some weights in private attributes, such as `_kernel`.
                    step = name.lstrip("_") if found in self.keys else name
                    paths[found] = f"{paths[number]}/{step}".lstrip("/")
                    if name == CUDNN_WEIGHTS:
                        paths[found] = paths[number]
                    pending.append(found)
        return paths


def _is_optimizer(name: str, node: Any) -> bool:
    parts = {child.local_name for child in node.children}
    counts = parts & _OPTIMIZER_PARTS and any(re.search("learning_rate|beta", p) for p in parts)
    return bool(name == "optimizer" or node.slot_variables or counts)
