"""The typed records of a model's ordinary layers, with what the rest of the file shows of each."""

from __future__ import annotations

import re
from dataclasses import replace

from cudnn_convert.frameworks.keras.file.backends import has_cntk_padding
from cudnn_convert.frameworks.keras.file.classes import RENORM_STATISTICS
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.read.extra_weights import as_builtin
from cudnn_convert.frameworks.keras.read.layers import exported, read_layer
from cudnn_convert.frameworks.keras.read.other_weights import named_layers
from cudnn_convert.frameworks.keras.read.ranks import input_ranks
from cudnn_convert.graph.layers import Layer

Records = dict[KerasLayer, list[Layer]]


def read_records(document: KerasFile) -> Records:
    records: Records = {}
    previous_kernel: tuple[int, ...] = ()
    ranks = input_ranks(document.model)
    for layer, name, sources in named_layers(document.model):
        if layer.origin != "config" and document.backend == "theano" and "Conv" in layer.kind:
            continue
        rank = layer.shown.get("input_rank", ranks.get(layer))
        axes = min(max((rank or _likely_rank(layer, previous_kernel)) - 2, 1), 3)
        own = _records(document, layer, name, sources, axes)
        if layer.same_as and layer.same_as in records:
            # Sharing is identity, which a reshaped weight would lose.
            pairs = zip(own, records[layer.same_as], strict=False)
            own = [replace(first, name=each.name, sources=each.sources) for each, first in pairs]
        records[layer] = own
        kernels = (tensor.shape for role, tensor in layer.tensors.items() if "kernel" in role)
        previous_kernel = next(kernels, previous_kernel)
    return records


def exported_records(document: KerasFile) -> Records:
    """Those that an export gives torch.nn's names, which has no place for renorm's statistics."""
    ranks = input_ranks(document.model)
    return {
        layer: exported(
            layer.shown.get("class_name", layer.class_name),
            records,
            layer.shown.get("input_rank", ranks.get(layer)),
        )
        for layer, records in read_records(document).items()
        if not layer.config.get("renorm")
    }


def _records(
    document: KerasFile, layer: KerasLayer, name: str, sources: dict[str, str], spatial_axes: int
) -> list[Layer]:
    known = as_builtin(layer)
    kind, config = layer.shown.get("class_name", known.kind), layer.config | layer.shown
    if layer.origin == "config":
        config = {"axis": -1, "epsilon": 1e-3, "momentum": 0.99} | config
    elif "Conv" in kind and not layer.shown and _has_groups(document):
        config["groups"] = None
    if document.backend == "cntk" and has_cntk_padding(layer):
        config["padding"] = None
    tensors = {role: t for role, t in known.tensors.items() if role not in RENORM_STATISTICS}
    records = read_layer(name, kind, config, tensors, sources, spatial_axes)
    if records and _may_be_transposed(layer, document):
        # Both classes take the same tensors, so only the class is open.
        (other,) = read_layer(name, f"{kind}Transpose", config, tensors, sources)
        return [replace(records[0], may_be=other)]
    return records


def _has_groups(document: KerasFile) -> bool:
    """Convolutions have had them since TensorFlow 2.3, whose Keras calls itself 2.4.0."""
    return document.release >= (2, 4) and not document.version.endswith("tf")


def _may_be_transposed(layer: KerasLayer, document: KerasFile) -> bool:
    """Whether neither the shapes nor a name that Keras gave tell the two convolutions apart."""
    if layer.origin != "weights" or layer.shown or not re.fullmatch(r"Conv[123]D", layer.kind):
        return False
    if re.fullmatch(r"conv[123]d(_[0-9]+)?", layer.name):
        return False
    *_, inputs, outputs = layer.tensors["kernel"].shape
    existed = layer.kind != "Conv1D" or document.release >= (2, 4)
    return existed and (inputs == outputs or "bias" not in layer.tensors)


def _likely_rank(layer: KerasLayer, previous_kernel: tuple[int, ...]) -> int:
    """For the name of a BatchNorm module. They all compute alike, and each rejects other ranks."""
    axis = layer.config.get("axis")
    if isinstance(axis, list) and axis in ([2], [3], [4]):
        return int(axis[0]) + 1
    same_width = layer.weights[0].tensor.size in previous_kernel[-2:]
    return len(previous_kernel) if same_width else 2
