"""Brings the configs of layers into a form that the target's Keras accepts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import (
    ACTIVATION_KEYS,
    ATTENTION,
    CELL_OF,
    CLASS_BY_SNAKE_CASE,
    DEPTHWISE,
    ELEMENTWISE,
    RECURRENT,
    SEPARABLE,
    is_namesake,
)
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, KerasPort, stand_in
from cudnn_convert.frameworks.keras.file.parse import with_keywords
from cudnn_convert.frameworks.keras.read.cells import activation_name
from cudnn_convert.frameworks.keras.rewrite.additions import Additions

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("time_major", "ragged", "optional", "keepdims", "causal"), False),
    **dict.fromkeys(("synchronized", "renorm", "rms_scaling", "use_gate", "sparse"), False),
    **dict.fromkeys(("zero_output_for_mask", "robust_masking"), False),
    **dict.fromkeys(("quantization_config", "sliding_window", "dtype"), None),
    **dict.fromkeys(("noise_shape", "output_padding", "seed", "virtual_batch_size"), None),
    "num_constants": 0,
    "groups": 1,
    "autocast": True,
    "score_mode": "dot",
}
"""Keys that some Keras rejects, with the value at which they say nothing."""
_NEVER_NEEDED = re.compile(
    r".*_initializer|batch_input_shape|renorm_.*|fused|lora_.*|(query|key|value)_shape"
    r"|enable_caching_device|flash_attention|softmax_robust_masking"
)
_WITHOUT_TRAINABLE = re.compile(r"SpatialDropout[123]D|Discretization")
"""Keras 3.16 takes no `trainable` for these, not even from earlier releases of Keras 3."""


def is_needless(layer: KerasLayer, key: str, major: int) -> bool:
    """Whether a rewrite may drop a key of a known class, and still compute the same."""
    rescaled = key.endswith("_constraint") and layer.uses_hard_sigmoid
    causal = key == "causal" or (key == "padding" and _is_causal_separable(layer))
    return rescaled or (causal and major == 3) or _says_nothing(layer, key, major)


def _says_nothing(layer: KerasLayer, key: str, major: int) -> bool:
    if layer.is_model:
        return key != "trainable"
    if key == "groups" and layer.kind == "GroupNormalization":
        return False
    recurrent = layer.kind in RECURRENT or layer.kind in CELL_OF
    has_no_plain_kernel = layer.kind in DEPTHWISE | SEPARABLE
    return bool(
        _NEVER_NEEDED.fullmatch(key)
        or (key in _DEFAULTS and layer.config[key] == _DEFAULTS[key])
        or (key.startswith("kernel_") and key != "kernel_size" and has_no_plain_kernel)
        or (major == 3 and "'RadialConstraint'" in str(layer.config[key]))
        or (key == "seed" and (recurrent or layer.kind in ATTENTION))
        or (key in ("input_dim", "input_length", "use_cudnn") and recurrent)
        or (key in ("input_length", "implementation") and major == 3)
        or (layer.kind, key, layer.config[key]) == ("ZeroPadding1D", "data_format", "channels_last")
    )


def adapt_configs(model: KerasLayer, source_major: int, major: int) -> Iterator[Note]:
    if (source_major, major) != (3, 3):
        _spread_trainable(model)
        yield from _adapt_layers(model, source_major, major)
    for layer in model.walk():
        if _WITHOUT_TRAINABLE.fullmatch(layer.class_name):
            layer.config.pop("trainable", None)
        layer.config = with_todays_names(layer.config)


def with_todays_names(value: Any) -> Any:
    """Keras 3 up to 3.6 wrote other names for two initializers, in custom layers' configs too."""
    if isinstance(value, list):
        return [with_todays_names(item) for item in value]
    if not isinstance(value, dict):
        return value
    name, own = value.get("class_name"), str(value.get("module")).startswith("keras.")
    if own and name in ("OrthogonalInitializer", "IdentityInitializer"):
        name = name.removesuffix("Initializer")
        return value | {"module": "keras.initializers", "class_name": name, "registered_name": None}
    return {key: with_todays_names(item) for key, item in value.items()}


def _adapt_layers(model: KerasLayer, source_major: int, major: int) -> Iterator[Note]:
    for layer in list(model.walk()):
        if not layer.builtin:
            if source_major == 2:
                _adapt_opaque(layer, major)
            continue
        if layer.config.get("lora_rank"):
            yield Note("merged", layer.path, "Keras 2 has no LoRA: it is part of the kernel")
        config = layer.config
        layer.config = {k: v for k, v in config.items() if not _says_nothing(layer, k, major)}
        for key in config.keys() - layer.config.keys():
            if key.endswith("_constraint") and config[key]:
                yield Note("dropped", layer.path, f"its {key}, which Keras {major} lacks")
        if source_major != major:
            layer.envelope = {}
        _adapt_values(layer, major)
        if major == 3:
            yield from _replace_for_keras_3(layer)
        elif source_major == 3:
            layer.calls = [_call_for_keras_2(layer, call) for call in layer.calls]


def _adapt_opaque(layer: KerasLayer, major: int) -> None:
    layer.config.pop("batch_input_shape", None)
    if layer.class_name.startswith("Random") and "seed" in layer.config:
        layer.config.pop("rng_type", None)
    if major == 3 and is_namesake(layer.class_name, layer.config):
        # Without a module, Keras 3 would put its own class in the place of a missing one.
        layer.envelope = {"module": None, "registered_name": layer.class_name} | layer.envelope


def _spread_trainable(model: KerasLayer) -> None:
    """Versions differ on whether freezing reaches inner layers, and so on the weights' order."""
    for layer in model.walk():
        if layer.config.get("trainable") is False:
            for child in layer.layers:
                if child.kind != "InputLayer" and not child.is_operation:
                    child.config["trainable"] = False


def _adapt_values(layer: KerasLayer, major: int) -> None:
    config = layer.config
    if isinstance(axis := config.get("axis"), list) and len(axis) == 1:
        config["axis"] = axis[0]
    # In old Keras a layer's dtype is that of its input. Keras 3 would make integer weights.
    if layer.kind != "InputLayer" and "float" not in str(config.get("dtype", "float")):
        del config["dtype"]
    if layer.kind == "LeakyReLU":
        old, new = ("alpha", "negative_slope") if major == 3 else ("negative_slope", "alpha")
        if old in config:
            config[new] = config.pop(old)
    if layer.kind == "MultiHeadAttention" and major == 2:
        config |= dict.fromkeys(("query_shape", "key_shape", "value_shape"))
    if layer.kind == "Bidirectional":
        for half in layer.layers:
            half.config.pop("zero_output_for_mask", None)  # the wrapper sets it
    for key in ACTIVATION_KEYS:
        value = config.get(key)
        if value and (name := activation_name(value)):
            # A stack is compared with its source by this name, which tf-keras takes too.
            config[key] = "swish" if name == "silu" and layer.kind not in CELL_OF else name
        elif isinstance(value, dict) and value.get("class_name") in CLASS_BY_SNAKE_CASE.values():
            inner = KerasLayer(value["class_name"], "", dict(value["config"]))
            if isinstance(inner.config.get("dtype"), dict):
                del inner.config["dtype"]
            _adapt_values(inner, major)
            config[key] = {
                "module": "keras.layers",
                "class_name": inner.kind,
                "config": inner.config,
            }


def _replace_for_keras_3(layer: KerasLayer) -> Iterator[Note]:
    config = layer.config
    if config.pop("causal", False):
        for call in layer.calls:
            call.kwargs["use_causal_mask"] = True
    if layer.kind == "ThresholdedReLU":
        layer.class_name, config["threshold"] = "ReLU", config.pop("theta", 1.0)
        yield Note("changed", layer.path, "Keras 3 has no ThresholdedReLU: it is a ReLU")
    elif layer.kind == "GaussianNoise" and config.get("stddev", 0) > 1:
        scale = 2.0 ** math.ceil(math.log2(config["stddev"]))  # a power of two rounds nothing
        down, up = (("Rescaling", {"scale": by, "offset": 0.0}) for by in (1 / scale, scale))
        stand_in(layer, [down, (layer.kind, config | {"stddev": config["stddev"] / scale}), up])
        message = (
            "Keras 3 takes no GaussianNoise above 1: it now stands between two Rescaling layers"
        )
        yield Note("changed", layer.path, message)


def _is_causal_separable(layer: KerasLayer) -> bool:
    return layer.kind == "SeparableConv1D" and layer.config.get("padding") == "causal"


def pad_causal_layers(model: KerasLayer) -> Iterator[Note]:
    """Of Keras 3's convolutions, only Conv1D has causal padding."""
    for parent in [layer for layer in model.walk() if layer.is_model]:
        additions = Additions(parent)
        for layer in list(filter(_is_causal_separable, parent.layers)):
            config = layer.config
            steps = (config["kernel_size"][0] - 1) * config["dilation_rate"][0]
            settings = {key: config[key] for key in ("dtype", "data_format") if key in config}
            for call in layer.calls or [Call([])]:
                pad = additions.layer(
                    "ZeroPadding1D", Call(call.args), padding=[steps, 0], **settings
                )
                call.args = [KerasPort(pad.name)]
            if parent.kind == "Sequential":
                pad.calls = []
                parent.layers.insert(parent.layers.index(layer), parent.layers.pop())
            del config["padding"]
            yield Note("changed", layer.path, "its causal padding is now a ZeroPadding1D")


def _call_for_keras_2(layer: KerasLayer, call: Call) -> Call:
    """Keras 3 records every default, and Keras 2 would keep `training=False` even in `fit`."""
    call = with_keywords(layer, call)
    kept = {
        key: value
        for key, value in call.kwargs.items()
        if value not in (None, False) and not (isinstance(value, list) and not any(value))
    }
    return Call(call.args, kept)


def supply_input(model: KerasLayer) -> Iterator[Note]:
    """Keras 2.2 forgets the shape of a Sequential's InputLayer, and cannot load its own file."""
    if model.kind != "Sequential" or model.states_input:
        return
    # These leave the shape as it is; an outer layer is met before the layers inside it.
    neutral = ELEMENTWISE | {"Sequential", "Masking", "Bidirectional", "RNN", "StackedRNNCells"}
    telling = [layer for layer in model.walk() if layer.kind not in neutral]
    first = next(iter(telling), model)
    beyond_dense = next((layer for layer in telling if layer.kind != "Dense"), model)
    shape: list[int | None] | None = None
    if first.kind == "InputLayer":
        shape = first.config.get("batch_shape")
    elif first.kind == "Embedding":
        shape = [None, first.config.get("input_length")]
    elif beyond_dense.kind in CELL_OF:
        shape = [None, None, first.weights[0].tensor.shape[0]]
    elif first.kind == "Conv1D" and not {"Flatten", "Reshape"} & {each.kind for each in telling}:
        channels = first.weights[0].tensor.shape[1] * first.config.get("groups", 1)
        channels_first = first.config.get("data_format") == "channels_first"
        shape = [None, channels, None] if channels_first else [None, None, channels]
    if shape is None:
        raise Refused(
            f"the config of {model.name} does not give its input's shape, without which load_model "
            "fails. Write .onnx with --input-shape, or .safetensors"
        )
    name = UniqueNames(layer.name for layer in model.layers).claim("input")
    config = {"batch_shape": shape, "dtype": first.config.get("dtype", "float32")}
    model.layers.insert(0, KerasLayer("InputLayer", name, config, path=name))
    yield Note("inferred", model.name, f"inferred the input's shape {shape} from {first.path}")
