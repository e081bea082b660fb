"""The three forms in which Keras records an operation on tensors.

Keras 3 has a class of keras.ops, Keras 2 a TensorFlow function's name, and TensorFlow 1.14 to 2.3
a graph node. Each is matched by its whole name: `sparse.softmax` is not `nn.softmax`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from cudnn_convert.frameworks.keras.file.classes import snake_case
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.calls import KerasCall, KerasTensor, LayerFunction
from cudnn_convert.frameworks.keras.model.operations import OPERATIONS
from cudnn_convert.graph.nodes import Unsupported, Value

_KERAS_MODULES = {f"keras.src.ops.{name}" for name in ("core", "math", "nn", "numpy")}
_KERAS_NAMES = {
    **{name: name for name in OPERATIONS},
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "true_divide": "divide",
    "convert_to_tensor": "cast",
    "stop_gradient": "copy",
}

_FUNCTIONS = {
    **{
        f"math.{name}": name
        for name in (
            *("add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "not_equal"),
            *("greater", "greater_equal", "less", "less_equal", "logical_and", "logical_or"),
            *("logical_not", "exp", "log", "sqrt", "rsqrt", "abs", "sin", "cos", "erf", "sign"),
            *("negative", "square", "tanh", "sigmoid", "softplus", "l2_normalize", "cumsum"),
        )
    },
    **{f"math.reduce_{n}": n for n in ("sum", "mean", "max", "min", "prod", "any", "all", "std")},
    **{
        f"nn.{name}": name
        for name in (
            *("relu", "relu6", "softsign", "selu", "silu", "elu", "leaky_relu", "gelu"),
            *("softmax", "log_softmax"),
        )
    },
    **{
        name: name
        for name in (
            *("reshape", "transpose", "expand_dims", "squeeze", "stack", "unstack", "split"),
            *("tile", "cast", "zeros_like", "ones_like", "broadcast_to", "where"),
        )
    },
    "__operators__.add": "add",
    "__operators__.eq": "equal",
    "__operators__.ne": "not_equal",
    "__operators__.getitem": "get_item",
    "math.truediv": "divide",
    "math.pow": "power",
    "math.reduce_variance": "var",
    "linalg.matmul": "matmul",
    "clip_by_value": "clip",
    "concat": "concatenate",
    "reverse": "flip",
    "convert_to_tensor": "cast",
    "identity": "copy",
    "stop_gradient": "copy",
}
# TensorFlow 1's `where` does not broadcast as the later one does.
_FUNCTIONS |= {f"compat.v1.{key}": name for key, name in _FUNCTIONS.items() if key != "where"}

_NODES = {
    **{
        kind: snake_case(kind)
        for kind in (
            *("Add", "Maximum", "Minimum", "Equal", "NotEqual", "Greater", "GreaterEqual", "Less"),
            *("LessEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "Exp", "Log", "Sqrt", "Rsqrt"),
            *("Abs", "Sin", "Cos", "Erf", "Sign", "Square", "Tanh", "Sigmoid", "Relu", "Relu6"),
            *("Softplus", "Softsign", "Selu", "Elu", "LeakyRelu", "Softmax", "LogSoftmax", "Sum"),
            *("Mean", "Max", "Min", "Prod", "Any", "All", "Reshape", "Transpose", "ExpandDims"),
            *("Squeeze", "Tile", "ZerosLike", "OnesLike", "BroadcastTo"),
        )
    },
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), "matmul"),
    **dict.fromkeys(("Identity", "StopGradient"), "copy"),
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "divide",
    "Pow": "power",
    "Neg": "negative",
    "ReverseV2": "flip",
    "SelectV2": "where",
    "StridedSlice": "get_item",
    "ConcatV2": "concatenate",
    "Pack": "stack",
    "Unpack": "unstack",
}

_PARAMETERS = {
    **dict.fromkeys(("x1", "a", "input", "input_tensor", "tensor", "values", "value", "xs"), "x"),
    **dict.fromkeys(("features", "logits", "t"), "x"),
    **dict.fromkeys(("x2", "b"), "y"),
    **dict.fromkeys(("newshape", "perm", "axes", "slice_spec", "key"), "shape"),
    **dict.fromkeys(("adjoint_a", "adj_x"), "transpose_a"),
    **dict.fromkeys(("adjoint_b", "adj_y"), "transpose_b"),
    "keep_dims": "keepdims",
    "squeeze_dims": "axis",
    "negative_slope": "alpha",
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
    "num_or_size_splits": "sections",
    "indices_or_sections": "indices",
    "multiples": "repeats",
}
"""The libraries' names for the parameters of the functions in `operations.py`."""


def operation_for(layer: KerasLayer) -> LayerFunction | None:
    """None if the layer is no operation."""
    if layer.class_name in ("TFOpLambda", "SlicingOpLambda"):
        return _tensorflow_function
    if layer.class_name == "TensorFlowOpLayer":
        return _graph_node
    return _keras_operation if layer.is_operation else None


def _keras_operation(at: KerasCall) -> list[KerasTensor]:
    kind, module = at.layer.class_name, at.layer.envelope.get("module")
    name = _KERAS_NAMES.get(snake_case(kind)) if module in _KERAS_MODULES else None
    settings = {key: at.option(key) for key in at.layer.config}
    return _apply(at, kind, name, at.args, settings | {key: at.keyword(key) for key in at.kwargs})


def _tensorflow_function(at: KerasCall) -> list[KerasTensor]:
    function = str(at.option("function"))
    settings = {key: at.keyword(key) for key in at.kwargs if key != "name"}
    return _apply(at, f"tf.{function}", _FUNCTIONS.get(function), at.args, settings)


def _graph_node(at: KerasCall) -> list[KerasTensor]:
    node, inputs = at.option("node_def"), list[Any](at.inputs)
    for place, value in sorted((int(k), v) for k, v in (at.option("constants") or {}).items()):
        inputs.insert(place, value)
    kind = node["op"]
    # Types and counts follow from the inputs.
    settings = {
        key: _attribute(value)
        for key, value in node.get("attr", {}).items()
        if "type" not in value
        and key not in ("N", "incompatible_shape_error")
        and not key.startswith("_")
    }
    if kind == "StridedSlice":
        inputs, settings = [inputs[0], _keys(inputs[1:], settings)], {}
    elif kind == "ConcatV2":
        inputs = [inputs[:-1], inputs[-1]]
    elif kind == "Pack":
        inputs = [inputs]
    return _apply(at, kind, _NODES.get(kind), inputs, settings)


def _apply(
    at: KerasCall, label: str, name: str | None, args: list[Any], settings: Mapping[str, Any]
) -> list[KerasTensor]:
    if name is None:
        raise Unsupported(f"the operation {label}")
    signature = inspect.signature(OPERATIONS[name])
    given: dict[str, Any] = {}
    for key, value in settings.items():
        parameter = _PARAMETERS.get(key, key)
        # None can mean something, as in softmax(axis=None). Elsewhere it switches an extra off.
        is_extra = parameter not in signature.parameters or parameter in given
        if not (is_extra and (value is None or value is False)):
            given[parameter] = _plain(value)
    try:
        bound = signature.bind(at, *_plain(args), **given)
    except TypeError as error:
        raise Unsupported(f"this form of {label} ({error})") from None
    result = OPERATIONS[name](*bound.args, **bound.kwargs)
    if name == "cast" and at.inputs and result is at.raw and given.get("dtype") != "float64":
        return at.inputs  # the very tensor, and so with its mask
    return [KerasTensor(y) for y in ([result] if isinstance(result, Value) else result)]


def _plain(argument: Any) -> Any:
    """With values for tensors, and with Python's own slices."""
    if isinstance(argument, KerasTensor):
        return argument.value
    if isinstance(argument, list):
        return [_plain(item) for item in argument]
    if not isinstance(argument, dict):
        return argument
    kind, config = argument.get("class_name"), argument.get("config", argument)
    if kind == "__ellipsis__":
        return ...
    if kind == "__tuple__":
        return _plain(argument.get("items", config))
    if isinstance(config, dict) and config.keys() == {"start", "stop", "step"}:
        return slice(*(_plain(config[key]) for key in ("start", "stop", "step")))
    return argument


def _attribute(value: Mapping[str, Any]) -> Any:
    """Protobuf's JSON writes integers as text."""
    if "list" in value:
        return [int(number) for number in value["list"].get("i", [])]
    return int(value["i"]) if "i" in value else value.get("b", value.get("f", value))


def _keys(bounds: list[Any], masks: Mapping[str, int]) -> list[Any]:
    if not all(isinstance(bound, list) for bound in bounds):
        raise Unsupported("a slice whose bounds are computed")
    keys: list[Any] = []
    for index, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        flags = {name.removesuffix("_mask") for name, bits in masks.items() if bits >> index & 1}
        if flags & {"ellipsis", "new_axis"}:
            keys.append(... if "ellipsis" in flags else None)
        elif "shrink_axis" in flags:
            keys.append(start)
        else:
            keys.append(
                slice(None if "begin" in flags else start, None if "end" in flags else stop, step)
            )
    return keys
