"""One layer's config of Keras 1, as Keras 2 spells it."""

from __future__ import annotations

import re
from typing import Any

from cudnn_convert.core.notes import listed

Config = dict[str, Any]

DATA_FORMATS = {"tf": "channels_last", "th": "channels_first"}
OMITS_ORDERING = re.compile(r"(ZeroPadding|UpSampling|Cropping|SpatialDropout)[23]D")
"""These have a `dim_ordering`, but their configs leave it out."""

_WINDOW = "nb_filter:filters border_mode:padding activation bias:use_bias atrous_rate:dilation_rate"
_SPATIAL = f"{_WINDOW} subsample:strides dim_ordering:data_format kernel_size"
_KEYS = {
    r"InputLayer": "sparse",
    r"(TimeDistributed)?Dense": "output_dim:units activation bias:use_bias",
    r"Embedding": "input_dim output_dim mask_zero input_length",
    r"LSTM|GRU|SimpleRNN": (
        "output_dim:units activation inner_activation:recurrent_activation dropout_W:dropout "
        "dropout_U:recurrent_dropout return_sequences go_backwards stateful unroll"
    ),
    r"Bidirectional": "layer merge_mode",
    r"TimeDistributed": "layer",
    r"(Atrous)?Convolution1D": f"{_WINDOW} filter_length:kernel_size subsample_length:strides",
    r"(Atrous)?Convolution[23]D": _SPATIAL,
    r"(Max|Average)Pooling1D": "pool_length:pool_size stride:strides border_mode:padding",
    r"(Max|Average)Pooling[23]D": "pool_size strides border_mode:padding dim_ordering:data_format",
    r"Global(Max|Average)Pooling[123]D": "dim_ordering:data_format",
    r"ZeroPadding[123]D": "padding dim_ordering:data_format",
    r"Cropping[123]D": "cropping dim_ordering:data_format",
    r"UpSampling[123]D": "length:size size dim_ordering:data_format",
    r"(Spatial|Gaussian)?Dropout([123]D)?": "p:rate dim_ordering:data_format",
    r"BatchNormalization": "axis epsilon momentum",
    r"GaussianNoise": "sigma:stddev",
    r"Activation": "activation",
    r"ActivityRegularization": "l1 l2",
    r"LeakyReLU|ELU": "alpha",
    r"ThresholdedReLU": "theta",
    r"PReLU": "shared_axes",
    r"Masking": "mask_value",
    r"Reshape": "target_shape",
    r"Permute": "dims",
    r"RepeatVector": "n",
    r"Flatten": "",
}
"""By a pattern of the class, its keys. The name in Keras 2 follows a colon if it is another."""
_OF_ANY_LAYER = "name trainable batch_input_shape input_dtype:dtype"
_WITHOUT_EFFECT = re.compile(r"(.*_)?init|input_dim|input_length|consume_less")
_WITHOUT_EQUAL = re.compile(
    r"Lambda|Highway|MaxoutDense|SReLU|ParametricSoftplus|LocallyConnected[12]D|ConvLSTM2D"
    r"|Deconvolution2D|SeparableConvolution2D"
)
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
_ROLES = {"W": "kernel", "U": "recurrent", "b": "bias"}
_NORM_KEYS = {"m": "max_value", "low": "min_value", "high": "max_value"}
_PENALTIES = ("L1L2Regularizer", "WeightRegularizer", "ActivityRegularizer")
_CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")


class NoEquivalent(Exception):
    """Says what about a layer has no counterpart in Keras 2, unless that is the class itself."""


def translate_layer(class_name: str, config: Config, dropped: list[str]) -> tuple[str, Config]:
    """Adds to `dropped` the settings that are left out, which only training used."""
    if _WITHOUT_EQUAL.fullmatch(class_name):
        raise NoEquivalent
    if class_name == "Merge":
        return _merge(config)
    keys = next((keys for name, keys in _KEYS.items() if re.fullmatch(name, class_name)), None)
    if keys is None:  # a custom layer
        return class_name, {key: value for key, value in config.items() if key != "input_dtype"}
    pairs = (entry.split(":") for entry in f"{_OF_ANY_LAYER} {keys}".split())
    names = {pair[0]: pair[-1] for pair in pairs}
    old, new = dict(config), {}
    if class_name == "BatchNormalization" and (mode := old.pop("mode", 0)):
        raise NoEquivalent(f"mode={mode}")
    if class_name == "Embedding" and old.pop("dropout", 0):
        dropped.append("dropout")
    sides = [key for key in old if re.fullmatch(r"nb_(row|col)|kernel_dim[123]", key)]
    if sides:
        sides.sort(key=lambda key: (key == "nb_col", key))
        old["kernel_size"] = [old.pop(key) for key in sides]
    unknown = []
    for key, value in old.items():
        if key in names:
            new[names[key]] = value
        elif key.endswith(("_regularizer", "_constraint")):
            if value and (setting := _training_setting(class_name, key, value)):
                new |= setting
            elif value:
                dropped.append(key)
        elif not _WITHOUT_EFFECT.fullmatch(key):
            unknown.append(key)
    if unknown:
        raise NoEquivalent(listed(unknown))
    class_name = re.sub(r"(Atrous)?Convolution", "Conv", class_name)
    _adapt_values(class_name, new)
    # Keras 2's Dense applies to the last axis of any input.
    return class_name.replace("TimeDistributedDense", "Dense"), new


def _merge(config: Config) -> tuple[str, Config]:
    mode, common = config.get("mode"), {"name": config.get("name"), "trainable": True}
    if config.get("mode_type", "raw") != "raw" or not isinstance(mode, str):
        raise NoEquivalent("a function as its mode")
    if mode == "concat":
        return "Concatenate", common | {"axis": config["concat_axis"]}
    if mode == "dot":
        return "Dot", common | {"axes": config["dot_axes"], "normalize": False}
    if mode not in _MERGES:
        raise NoEquivalent(f"mode={mode}")
    return _MERGES[mode], common


def _training_setting(class_name: str, key: str, value: Config) -> Config | None:
    """A regularizer or constraint of one of Keras's own classes."""
    role, _, kind = key.rpartition("_")
    role = "embeddings" if (class_name, role) == ("Embedding", "W") else _ROLES.get(role, role)
    name = value.get("name")
    settings = {_NORM_KEYS.get(key, key): item for key, item in value.items() if key != "name"}
    # A convolution's kernel has other axes in Keras 2.
    has_other_axes = "Conv" in class_name and role == "kernel" and "axis" in settings
    if name in _PENALTIES or (name in _CONSTRAINTS and not has_other_axes):
        name = "L1L2" if name in _PENALTIES else name
        return {f"{role}_{kind}": {"class_name": name, "config": settings}}
    return None


def _adapt_values(class_name: str, config: Config) -> None:
    if "data_format" in config:
        config["data_format"] = DATA_FORMATS[config["data_format"]]
    if config.get("shared_axes") == [None]:
        config["shared_axes"] = None
    if re.fullmatch(r"Conv.D|(Max|Average)Pooling1D", class_name):
        rank = int(class_name[-2])
        if class_name.startswith("Conv"):
            config.setdefault("dilation_rate", 1)
            config.setdefault("use_bias", True)
        for key in ("kernel_size", "pool_size", "strides", "dilation_rate"):
            if isinstance(config.get(key), int):
                config[key] = [config[key]] * rank
    if class_name.startswith("ZeroPadding"):
        pairs = _padding_pairs(config["padding"], int(class_name[-2]))
        config["padding"] = pairs[0] if class_name == "ZeroPadding1D" else pairs


def _padding_pairs(padding: Any, rank: int) -> list[list[int]]:
    if isinstance(padding, dict):
        sides = ("top", "bottom", "left", "right")[-2 * rank :]
        padding = [padding.get(f"{side}_pad", 0) for side in sides]
    if isinstance(padding, int):
        padding = [padding]
    if len(padding) == rank:
        return [[size, size] for size in padding]
    return [padding[start : start + 2] for start in range(0, len(padding), 2)]
