"""Keras's own layer classes, and the weights that each creates."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cudnn_convert.rnn.stack import Cell


def _each_rank(*patterns: str) -> frozenset[str]:
    return frozenset(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


CELL_OF: dict[str, Cell] = {
    "LSTM": "lstm",
    "GRU": "gru",
    "SimpleRNN": "rnn_tanh",
    "CuDNNLSTM": "lstm",
    "CuDNNGRU": "gru",
    "LSTMCell": "lstm",
    "GRUCell": "gru",
    "SimpleRNNCell": "rnn_tanh",
}
"""The classes that hold one direction's kernel, recurrent kernel and bias."""
PLAIN_CLASS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "SimpleRNN", "rnn_relu": "SimpleRNN"}
CUDNN = frozenset({"CuDNNLSTM", "CuDNNGRU"})
CONV_LSTM = _each_rank("ConvLSTM{}D")
WITH_CELL = CONV_LSTM | {"LSTM", "GRU", "SimpleRNN"}
"""Keras 3 stores their weights under `cell`."""
RECURRENT = WITH_CELL | CUDNN | {"RNN", "Bidirectional"}

CONVOLUTIONS = _each_rank("Conv{}D", "Conv{}DTranspose")
DEPTHWISE = frozenset({"DepthwiseConv1D", "DepthwiseConv2D"})
SEPARABLE = frozenset({"SeparableConv1D", "SeparableConv2D"})
MERGES = frozenset({"Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"})
ELEMENTWISE = _each_rank("SpatialDropout{}D") | {
    *("Activation", "ActivityRegularization", "AlphaDropout", "Dropout", "ELU", "GaussianDropout"),
    *("GaussianNoise", "Identity", "LeakyReLU", "ReLU", "Rescaling", "Softmax", "ThresholdedReLU"),
    "UnitNormalization",
}
CHILD_KEYS = {
    "Functional": ("layers",),
    "Sequential": ("layers",),
    "TimeDistributed": ("layer",),
    "Bidirectional": ("layer", "backward_layer"),
    "RNN": ("cell",),
    "StackedRNNCells": ("cells",),
}
"""Where a config holds other layers."""
ATTENTION = frozenset({"Attention", "AdditiveAttention", "MultiHeadAttention"})
OPERATION_LAYERS = frozenset(
    {"TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"}
    | {"InstanceMethod", "InstanceProperty", "ClassMethod"}
)
"""How Keras 2 records a TensorFlow function that was applied to a model's tensor."""
CODE_LAYERS = OPERATION_LAYERS | {"Lambda"}
"""Opaque, but known to have no weights."""

_WEIGHTLESS = (
    _each_rank("AveragePooling{}D", "MaxPooling{}D", "GlobalAveragePooling{}D")
    | _each_rank("GlobalMaxPooling{}D", "Cropping{}D", "UpSampling{}D", "ZeroPadding{}D")
    | {"InputLayer", "Dot", "Flatten", "Masking", "Permute", "RepeatVector", "Reshape"}
    | {*MERGES, *ELEMENTWISE, *CHILD_KEYS}
)
_ATTENTION_PARTS = ("query_dense", "key_dense", "value_dense", "output_dense")
_ROLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WEIGHTLESS, ()),
    **dict.fromkeys([*CELL_OF, *CONV_LSTM], ("kernel", "recurrent_kernel", "bias")),
    **dict.fromkeys(["Dense", "EinsumDense", *CONVOLUTIONS], ("kernel", "bias")),
    **dict.fromkeys(DEPTHWISE, ("depthwise_kernel", "bias")),
    **dict.fromkeys(SEPARABLE, ("depthwise_kernel", "pointwise_kernel", "bias")),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization"], ("gamma", "beta")),
    "BatchNormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "Normalization": ("mean", "variance", "count"),
    "Embedding": ("embeddings",),
    "PReLU": ("alpha",),
    "Attention": ("scale", "concat_score_weight"),
    "AdditiveAttention": ("scale",),
    "MultiHeadAttention": tuple(f"{p}/{r}" for p in _ATTENTION_PARTS for r in ("kernel", "bias")),
}
ALL_ROLES = frozenset(role for roles in _ROLES.values() for role in roles)
_ALWAYS_STATED = {
    "Attention": ("use_scale",),
    "AdditiveAttention": ("use_scale",),
    "MultiHeadAttention": ("key_dim", "attention_axes"),
    "LayerNormalization": ("axis", "epsilon", "center", "scale"),
    "GroupNormalization": ("groups", "axis", "epsilon"),
    "Normalization": ("axis",),
    "UnitNormalization": ("axis",),
    "Rescaling": ("scale", "offset"),
    "Conv1DTranspose": ("kernel_size", "use_bias"),
    "DepthwiseConv1D": ("kernel_size", "depth_multiplier"),
}
"""Users gave their own classes these names before Keras did, and .h5 records no module."""
STATISTICS = frozenset({"moving_mean", "moving_variance", "mean", "variance", "count"})
"""The roles that are never trainable."""
RENORM_STATISTICS = ("moving_stddev", "renorm_mean", "renorm_stddev")
"""Only training uses them."""

ACTIVATION_KEYS = ("activation", "recurrent_activation")
ACTIVATIONS_SINCE: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("linear", "relu", "elu", "selu", "tanh", "sigmoid", "hard_sigmoid"), (2,)),
    **dict.fromkeys(("softmax", "softplus", "softsign"), (2,)),
    "exponential": (2, 2, 3),
    "swish": (2, 4),
    # TensorFlow 2.3, which has none of these, signs its files 2.4.0 as TensorFlow 2.4 does.
    **dict.fromkeys(("silu", "gelu", "leaky_relu", "relu6", "log_softmax"), (2, 5)),
    "mish": (2, 12),
    **dict.fromkeys(("hard_silu", "hard_swish", "celu", "glu", "hard_shrink", "hard_tanh"), (3,)),
    **dict.fromkeys(("log_sigmoid", "soft_shrink", "sparse_plus", "sparse_sigmoid"), (3,)),
    **dict.fromkeys(("sparsemax", "squareplus", "tanh_shrink", "threshold"), (3,)),
}
"""The release from which Keras takes each name for its own function."""


_OPERATIONS = {
    "core": "Cast ConvertToTensor Slice StopGradient Unstack",
    "math": "Erf Logsumexp Rsqrt",
    "nn": (
        "Elu Gelu HardSigmoid LeakyRelu LogSigmoid LogSoftmax Normalize OneHot Relu Relu6 Selu "
        "Sigmoid Silu Softmax Softplus Softsign"
    ),
    "numpy": (
        "Abs Absolute Add All Any Argmax Average BroadcastTo Clip Concatenate Copy Cos Cumsum "
        "Divide Einsum Equal Exp ExpandDims Flip Floor GetItem Greater GreaterEqual Less LessEqual "
        "Log Log1p LogicalAnd LogicalNot LogicalOr Matmul Max Maximum Mean Min Minimum Multiply "
        "Negative NotEqual OnesLike Pad Power Prod Repeat Reshape Sign Sin Split Sqrt Square "
        "Squeeze Stack Std Subtract Sum Swapaxes Take Tanh Tile Transpose TrueDivide Var Where "
        "ZerosLike"
    ),
}
OPERATION_MODULES = {name: key for key, names in _OPERATIONS.items() for name in names.split()}
"""The usual classes of `keras.ops`, each with its module."""


def operation_envelope(class_name: str) -> dict[str, Any]:
    module = f"keras.src.ops.{OPERATION_MODULES[class_name]}"
    return {"module": module, "registered_name": class_name}


def call_arguments(kind: str) -> tuple[str, ...]:
    """What a call of a known class takes after its input, in the order of Keras 3."""
    if kind in RECURRENT:
        return "initial_state", "mask", "training"
    if kind == "MultiHeadAttention":
        masks = ("query_mask", "value_mask", "key_mask", "attention_mask")
        return "value", "key", *masks, "return_attention_scores", "training", "use_causal_mask"
    if kind in ATTENTION:
        return "mask", "training", "return_attention_scores", "use_causal_mask"
    if kind in ("Functional", "Sequential", "TimeDistributed", "BatchNormalization"):
        return "training", "mask"
    if kind in ("GlobalAveragePooling1D", "Softmax"):
        return "mask", "training"
    return ("states", "training") if kind.endswith(("Cell", "Cells")) else ("training",)


def is_builtin(class_name: str, module: object, config: Mapping[str, Any]) -> bool:
    """Whether the class is Keras's own, with no option that gives it further weights."""
    own = module is None or bool(
        re.match(r"(tf_keras|keras|tensorflow)($|\.(?!src\.ops))", str(module))
    )
    # Keras adds LoRA's matrices to the kernel as it saves, except in .h5, which names no module.
    extras = ["renorm", "quantization_config", "use_gate", *([] if module else ["lora_rank"])]
    quantized = re.search(r"_from_|Quantized|DTypePolicyMap", str(config.get("dtype")))
    activation = config.get("activation")
    learned = isinstance(activation, dict) and activation.get("class_name") == "PReLU"
    plain = not (quantized or learned or any(map(config.get, extras)))
    return class_name in _ROLES and own and plain and not is_namesake(class_name, config)


def is_namesake(class_name: str, config: Mapping[str, Any]) -> bool:
    """Whether it is a custom class that has the name of one of Keras's."""
    return not all(key in config for key in _ALWAYS_STATED.get(class_name, ()))


def roles_of(kind: str, config: Mapping[str, Any]) -> list[str]:
    """A known class's own weights, in the order of their creation."""
    root_mean_square = config.get("rms_scaling")
    present = {
        "bias": config.get("bias_axes") if kind == "EinsumDense" else config.get("use_bias", True),
        "gamma": config.get("scale", True) or root_mean_square,
        "beta": config.get("center", True) and not root_mean_square,
        "scale": config.get("use_scale", kind == "AdditiveAttention"),
        "concat_score_weight": config.get("score_mode") == "concat",
        **dict.fromkeys(_ROLES["Normalization"], config.get("mean") is None),
    }
    return [role for role in _ROLES[kind] if present.get(role.rpartition("/")[2], True)]


def snake_case(class_name: str) -> str:
    """What Keras 3 calls a class's groups, and every Keras its unnamed layers."""
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", class_name))
    return words.lower()


CLASS_BY_SNAKE_CASE = {snake_case(name): name for name in _ROLES}
