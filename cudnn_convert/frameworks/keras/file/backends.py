"""Where the Theano and CNTK backends computed something else than TensorFlow."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import numpy as np

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.keras.file.classes import CONV_LSTM, CONVOLUTIONS
from cudnn_convert.frameworks.keras.file.compatibility import without_equivalent
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, KerasPort
from cudnn_convert.frameworks.keras.file.parse import name_paths


def has_cntk_padding(layer: KerasLayer) -> bool:
    """Whether CNTK may place its `same` padding otherwise. A plain convolution's is the same."""
    config = layer.config
    if not layer.builtin or config.get("padding") != "same":
        return False
    window = config.get("kernel_size") or config["pool_size"]
    is_plain = re.fullmatch(r"Conv[123]D", layer.kind) and max(config["dilation_rate"]) == 1
    return max(config["strides"]) > 1 or (not is_plain and any(size % 2 == 0 for size in window))


def adapt_theano(model: KerasLayer) -> Iterator[Note]:
    """Makes the model compute under TensorFlow's rules what it did."""
    for parent in list(model.walk()):
        for layer in list(parent.layers):
            if layer.kind in CONVOLUTIONS | CONV_LSTM:
                _flip_kernels(layer)
                yield Note("changed", layer.path, "Theano's kernels are flipped")
            if not _has_theano_padding(layer):
                continue
            if re.fullmatch(r"Conv[123]D", layer.kind):
                _pad_before(parent, layer)
                yield Note("changed", layer.path, "Theano's padding is now a layer before it")
            else:
                padding = f"padding={layer.config['padding']}"
                layer.class_name = without_equivalent(layer.class_name, "Theano", padding)
                layer.builtin = False
    name_paths(model)


def _flip_kernels(layer: KerasLayer) -> None:
    """Theano convolves where the other backends correlate."""
    for weight in layer.weights:
        if weight.role != "bias":
            flip = functools.partial(np.flip, axis=tuple(range(weight.tensor.ndim - 2)))
            weight.tensor = weight.tensor.derive(flip, weight.tensor.shape)


def _has_theano_padding(layer: KerasLayer) -> bool:
    """With `same`, Theano pads more at the start, and as much whatever the stride is."""
    config = layer.config
    if not layer.builtin or config.get("padding") not in ("same", "full"):
        return False
    window = config.get("kernel_size") or config["pool_size"]
    agreeing = (1, 3) if "Pooling" in layer.kind else range(1, max(window) + 1, 2)
    return config["padding"] == "full" or any(
        size not in agreeing or (size > 1 and stride > 1)
        for size, stride in zip(window, config["strides"], strict=True)
    )


def _pad_before(parent: KerasLayer, layer: KerasLayer) -> None:
    config = layer.config
    pairs = []
    for size, dilation in zip(config["kernel_size"], config["dilation_rate"], strict=True):
        reach = (size - 1) * dilation
        is_full = config["padding"] == "full"
        pairs.append([reach, reach] if is_full else [reach - reach // 2, reach // 2])
    settings = {"padding": pairs, "data_format": config.get("data_format")}
    if layer.kind == "Conv1D":
        settings = {"padding": pairs[0]}
    name = UniqueNames(each.name for each in parent.layers).claim(f"{layer.name}_padding")
    padding = KerasLayer(layer.kind.replace("Conv", "ZeroPadding"), name, settings)
    padding.calls = layer.calls
    layer.calls = [Call([KerasPort(name, index)]) for index in range(len(layer.calls))]
    config["padding"] = "valid"
    if parent.is_model:
        parent.layers.insert(parent.layers.index(layer), padding)
    else:
        parent.layers = [KerasLayer("Sequential", f"{layer.name}_padded", layers=[padding, layer])]
