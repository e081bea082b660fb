"""The classes, arguments and activations that each generation of Keras takes.

A model that changes its generation may hold nothing of Keras's own that is not listed here.
"""

from __future__ import annotations

import re

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import (
    ACTIVATIONS_SINCE,
    OPERATION_LAYERS,
    RENORM_STATISTICS,
    call_arguments,
)
from cudnn_convert.frameworks.keras.file.legacy import split_name
from cudnn_convert.frameworks.keras.file.model import KerasLayer

ONLY_IN_KERAS_2 = OPERATION_LAYERS | {
    *("LocallyConnected1D", "LocallyConnected2D", "DenseFeatures", "SequenceFeatures"),
    *("RandomHeight", "RandomWidth", "RandomFourierFeatures", "LinearModel", "WideDeepModel"),
    *("BatchNormalizationV1", "SyncBatchNormalization", "ConvRNN2D", "PeepholeLSTMCell"),
    *("DropoutWrapper", "ResidualWrapper", "DeviceWrapper"),
}
_OPAQUE_IN_KERAS_3 = (
    r"Lambda|(Group(ed)?Query|MultiHead)Attention|(RMS|Spectral|Batch)Normalization|Pipeline"
    r"|(Ternary|Einsum)?Dense|(Reversible)?Embedding|Conv[123]D|Adaptive(Average|Max)Pooling[123]D"
    r"|(Mel|STFT)Spectrogram|Resizing|CenterCrop|TextVectorization|(String|Integer)Lookup"
    r"|Random(Brightness|Contrast|Crop|Flip|Rotation|Translation|Zoom)|(Jax|Flax|TFSM)Layer"
)
"""Keras 3's own classes, for an .h5 in which no module tells. Some are opaque when quantized."""
_ALIKE_IN_BOTH = ("CategoryEncoding", "Hashing")

_WINDOW = "kernel_size strides padding data_format dilation_rate activation use_bias"
_CELL = "activation recurrent_activation use_bias unit_forget_bias dropout recurrent_dropout"
_RUNNER = "return_sequences return_state go_backwards stateful unroll zero_output_for_mask"
_ARGUMENTS = {
    r"InputLayer": "batch_shape sparse",
    r"Dense": "units activation use_bias",
    r"EinsumDense": "equation output_shape bias_axes activation",
    r"Embedding": "input_dim output_dim mask_zero input_length",
    r"(LSTM|GRU|SimpleRNN)(Cell)?|CuDNN.*": f"units reset_after implementation {_CELL} {_RUNNER}",
    r"ConvLSTM.D": f"filters {_WINDOW} {_CELL} {_RUNNER}",
    r"RNN": _RUNNER,
    r"Bidirectional": "merge_mode",
    r"Conv.D(Transpose)?": f"filters groups output_padding {_WINDOW}",
    r"(Depthwise|Separable)Conv.D": f"filters depth_multiplier {_WINDOW}",
    r"(Average|Max)Pooling.D": "pool_size strides padding data_format",
    r"Global.*|Flatten": "data_format keepdims",
    r"(Cropping|ZeroPadding)1D": "cropping padding",
    r"(Cropping|ZeroPadding|UpSampling).D": "cropping padding size interpolation data_format",
    r"(Batch|Layer|Group)Normalization": "axis epsilon center scale momentum groups synchronized",
    r"Normalization": "axis mean variance invert",
    r"UnitNormalization|Softmax|Concatenate": "axis",
    r"(Additive)?Attention": "use_scale score_mode dropout",
    r"MultiHeadAttention": (
        "num_heads key_dim value_dim dropout use_bias output_shape attention_axes"
        " query_shape key_shape value_shape"
    ),
    r".*Dropout.*|GaussianNoise": "rate stddev noise_shape seed data_format",
    r"Activation": "activation",
    r"ActivityRegularization": "l1 l2",
    r"(Leaky|Thresholded)?ReLU|ELU": "alpha negative_slope max_value threshold theta",
    r"PReLU": "shared_axes",
    r"Rescaling": "scale offset",
    r"Masking": "mask_value",
    r"Dot": "axes normalize",
    r"Permute": "dims",
    r"RepeatVector": "n",
    r"Reshape": "target_shape",
}
"""By a pattern of the class: what both generations take, once `configs.py` has adapted it."""
_ANY_LAYER = re.compile(r"trainable|dtype|.*_(regularizer|constraint)")


def without_equivalent(class_name: str, origin: str, setting: str = "") -> str:
    """What stands for the class of a layer that no later Keras computes, in every message."""
    return f"{class_name} of {origin}" + (f" with {setting}" if setting else "")


def refuse_without_equivalent(model: KerasLayer) -> None:
    for layer in model.walk():
        if re.match(r"\w+ of (Keras 1|Theano)", layer.class_name):
            raise Refused(
                f"{layer.path} is a {layer.class_name}, which today's Keras lacks: "
                "write .safetensors for the weights, or pass --stacks-only"
            )


def is_keras_class(layer: KerasLayer) -> bool:
    """Whether an opaque layer is of one of Keras's own classes."""
    name, module = layer.class_name, layer.envelope.get("module")
    if module:
        return str(module).startswith(("keras.", "tf_keras."))
    return name in (*ONLY_IN_KERAS_2, *_ALIKE_IN_BOTH) or bool(
        re.fullmatch(_OPAQUE_IN_KERAS_3, name)
    )


def refuse_unknown(model: KerasLayer, major: int) -> None:
    """For a model that comes from the other generation."""
    for layer in model.walk():
        if what := _lacking_class(layer, major) or _lacking_argument(layer, major):
            raise lacks(layer, what, major)


def lacks(layer: KerasLayer, what: str, major: int) -> Refused:
    instead = ".h5, for Keras 2" if major == 3 else ".keras, for Keras 3"
    return Refused(f"{layer.path} has {what}, which Keras {major} lacks: write {instead}")


def _lacking_class(layer: KerasLayer, major: int) -> str | None:
    name, module = layer.class_name, layer.envelope.get("module")
    if layer.builtin:
        return None
    if major == 2:
        own = str(module).startswith("keras.") if module else re.fullmatch(_OPAQUE_IN_KERAS_3, name)
        if layer.is_operation:
            return f"the operation {name} of keras.ops"
        return f"this form of {name}" if own and name not in _ALIKE_IN_BOTH else None
    if name == "BatchNormalization":
        roles = tuple(split_name(weight.name)[1] for weight in layer.weights)
        return None if roles[-3:] == RENORM_STATISTICS else "this form of renorm"
    return f"the class {name}" if name in ONLY_IN_KERAS_2 else None


def _lacking_argument(layer: KerasLayer, major: int) -> str | None:
    if not layer.builtin:
        return None
    tables = (keys for pattern, keys in _ARGUMENTS.items() if re.fullmatch(pattern, layer.kind))
    known = next(tables, "").split()
    for key, value in layer.config.items():
        if key not in known and not _ANY_LAYER.fullmatch(key):
            return f"{key}={value!r:.40}"
        if key.endswith("activation") and ACTIVATIONS_SINCE.get(str(value), (2,))[0] > major:
            return f"the activation {value}"
    if layer.kind == "BatchNormalization" and isinstance(layer.config.get("axis"), list):
        return "batch normalisation over several axes"
    if layer.kind == "SeparableConv1D" and layer.config.get("padding") == "causal":
        return "causal padding in a SeparableConv1D"
    if major == 2 and layer.kind == "Bidirectional" and _is_cut_wrongly(layer):
        return "halves whose weights differ in this way"
    takes = set(call_arguments(layer.kind))
    if major == 2:
        takes -= {"query_mask", "value_mask", "key_mask"}
        takes |= {"mask"} if layer.kind == "GroupNormalization" else set()
    for call in layer.calls:
        if len(call.args) != 1:
            return f"a call with {len(call.args)} arguments by position"
        if major == 2 and layer.kind == "Bidirectional":
            states = call.kwargs.get("initial_state", ())
            if len(states) % 2:
                return "an odd number of initial states"
        if unknown := sorted(call.kwargs.keys() - takes):
            return f"the argument {unknown[0]} in a call"
    return None


def _is_cut_wrongly(layer: KerasLayer) -> bool:
    """Keras 2 cuts the list of weights in the middle, although frozen ones come last."""
    forward, backward = ([w.tensor.shape for w in half.all_weights()] for half in layer.layers)
    is_frozen = [half.config.get("trainable") is False for half in layer.layers]
    swapped = is_frozen == [True, False] and forward != backward
    return swapped or len(forward) > len(backward)
