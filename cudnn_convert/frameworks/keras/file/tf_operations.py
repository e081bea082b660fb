"""The TensorFlow functions that Keras 2 records as layers, and their equivalents in `keras.ops`.

TensorFlow 2.4 and later record a function's name, and 1.14 to 2.3 a graph node.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from cudnn_convert.frameworks.keras.file.classes import snake_case
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, leaves

REQUIRED = object()
"""Stands for a setting that has no default."""


class Equivalent(NamedTuple):
    """A class of `keras.ops` that computes what a TensorFlow function does."""

    class_name: str
    operands: tuple[str, ...] = ()
    """TensorFlow's names of the operands after the first."""
    settings: dict[str, Any] | None = None
    """The class's arguments, with TensorFlow's defaults."""
    takes_integers: bool = False
    """The two libraries divide, average and promote integers differently."""


# Keras's classes and TensorFlow's nodes have these names alike, and the functions in snake case.
COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")
_BINARY = ("Add", "Maximum", "Minimum", "LogicalAnd", "LogicalOr", *COMPARISONS)
_UNARY = (
    *("Exp", "Log", "Log1p", "Sqrt", "Rsqrt", "Square", "Sign", "Floor", "Sin", "Cos", "Tanh"),
    *("Erf", "Sigmoid", "Softplus"),
)
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Selu", "Softsign")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")

_REDUCTION = {"axis": None, "keepdims": False}
_AXIS = {"axis": REQUIRED}
EQUIVALENTS: dict[str, Equivalent] = {
    **{
        f"math.{snake_case(name)}": Equivalent(name, ("y",), takes_integers=True)
        for name in (*_BINARY, "Subtract", "Multiply")
    },
    **{f"math.{snake_case(n)}": Equivalent(n) for n in (*_UNARY, "Negative", "LogSigmoid")},
    **{f"nn.{name.lower()}": Equivalent(name) for name in (*_ACTIVATIONS, "Silu")},
    **{
        f"math.reduce_{name.lower()}": Equivalent(name, (), _REDUCTION, name in ("Any", "All"))
        for name in (*_REDUCTIONS, "Std", "Logsumexp")
    },
    "math.reduce_variance": Equivalent("Var", (), _REDUCTION),
    "__operators__.add": Equivalent("Add", ("y",), takes_integers=True),
    "math.logical_not": Equivalent("LogicalNot", takes_integers=True),
    "math.divide": Equivalent("Divide", ("y",)),
    "math.truediv": Equivalent("Divide", ("y",)),
    "math.abs": Equivalent("Absolute"),
    "math.pow": Equivalent("Power", ("y",)),
    "math.cumsum": Equivalent("Cumsum", (), {"axis": 0}),
    # TensorFlow bounds the squared norm by 1e-12, and Keras the norm itself.
    "math.l2_normalize": Equivalent("Normalize", (), {**_AXIS, "order": 2, "epsilon": 1e-12}),
    "linalg.matmul": Equivalent("Matmul", ("b",)),
    "nn.softmax": Equivalent("Softmax", (), {"axis": -1}),
    "nn.log_softmax": Equivalent("LogSoftmax", (), {"axis": -1}),
    "nn.gelu": Equivalent("Gelu", (), {"approximate": False}),
    "nn.leaky_relu": Equivalent("LeakyRelu", (), {"negative_slope": 0.2}),
    "clip_by_value": Equivalent("Clip", (), {"x_min": REQUIRED, "x_max": REQUIRED}),
    **{
        name: Equivalent(class_name, operands, settings, takes_integers=True)
        for name, class_name, operands, settings in (
            ("__operators__.getitem", "GetItem", (), {}),
            ("cast", "Cast", (), {"dtype": REQUIRED}),
            ("identity", "Copy", (), {}),
            ("convert_to_tensor", "Copy", (), {}),
            ("stop_gradient", "StopGradient", (), {}),
            ("zeros_like", "ZerosLike", (), {}),
            ("ones_like", "OnesLike", (), {}),
            ("where", "Where", ("x", "y"), {}),
            ("concat", "Concatenate", (), _AXIS),
            ("stack", "Stack", (), {"axis": 0}),
            ("unstack", "Unstack", (), {"num": None, "axis": 0}),
            ("split", "Split", (), {"indices_or_sections": REQUIRED, "axis": 0}),
            ("reverse", "Flip", (), _AXIS),
            ("tile", "Tile", (), {"repeats": REQUIRED}),
            ("expand_dims", "ExpandDims", (), _AXIS),
            ("compat.v1.expand_dims", "ExpandDims", (), _AXIS),
            ("squeeze", "Squeeze", (), {"axis": None}),
            ("compat.v1.squeeze", "Squeeze", (), {"axis": None}),
            ("transpose", "Transpose", (), {"axes": None}),
            ("compat.v1.transpose", "Transpose", (), {"axes": None}),
            ("reshape", "Reshape", (), {"newshape": REQUIRED}),
        )
    },
}
"""By the function's full name: `compat.v1.where` is another function than `where`."""

_FUNCTIONS: dict[str, str] = {
    **{node: f"math.{snake_case(node)}" for node in (*_UNARY, "Abs", "LogicalNot")},
    **{node: f"math.{snake_case(node)} y" for node in (*_BINARY, "Pow")},
    **{n: f"nn.{snake_case(n)}" for n in (*_ACTIVATIONS, "LeakyRelu", "Softmax", "LogSoftmax")},
    **{node: f"math.reduce_{node.lower()} axis" for node in _REDUCTIONS},
    **{
        node: snake_case(node)
        for node in ("Cast", "Identity", "StopGradient", "Squeeze", "ZerosLike", "OnesLike")
    },
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), "linalg.matmul b"),
    "AddV2": "math.add y",
    "Sub": "math.subtract y",
    "Mul": "math.multiply y",
    "RealDiv": "math.truediv y",
    "Neg": "math.negative",
    "SelectV2": "where x y",
    "ConcatV2": "concat axis",
    "Pack": "stack",
    "Unpack": "unstack",
    "ReverseV2": "reverse axis",
    "Tile": "tile multiples",
    "ExpandDims": "expand_dims axis",
    "Transpose": "transpose perm",
    "Reshape": "reshape shape",
    "BroadcastTo": "broadcast_to shape",
    "StridedSlice": "__operators__.getitem begin end strides",
}
"""By a node's type: the function, and the names of its arguments after the first."""
_KEYWORDS = {
    "keep_dims": "keepdims",
    "squeeze_dims": "axis",
    "adj_x": "transpose_a",
    "adj_y": "transpose_b",
    "DstT": "dtype",
}
_TYPES = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64"}
_IMPLIED = ("N", "incompatible_shape_error")


def as_function(layer: KerasLayer, call: Call) -> tuple[str, Call]:
    """The full name of the function that a layer of Keras 2 calls, and its call of that."""
    config = layer.config
    if layer.class_name != "TensorFlowOpLayer":
        return str(config.get("function") or f"Tensor.{config.get('attr_name')}"), call
    node, inputs, constants = config["node_def"], leaves(call.args), config.get("constants") or {}
    for place in sorted(constants, key=int):
        inputs.insert(int(place), constants[place])
    function, *names = _FUNCTIONS.get(node["op"], f"raw_ops.{node['op']}").split()
    if function in ("concat", "stack"):
        count = len(inputs) - len(names)
        inputs = [inputs[:count], *inputs[count:]]
    if len(inputs) != 1 + len(names):
        return f"raw_ops.{node['op']}", call
    kwargs = dict(zip(names, inputs[1:], strict=True)) | {
        _KEYWORDS.get(key, key): _attribute(value)
        for key, value in node.get("attr", {}).items()
        if ("type" not in value or key == "DstT") and key not in _IMPLIED and key[0] != "_"
    }
    if node["op"] == "StridedSlice" and all(isinstance(bounds, list) for bounds in inputs[1:]):
        kwargs = {"slice_spec": _slices(kwargs)}
    return function, Call(inputs[:1], kwargs)


def _attribute(value: Mapping[str, Any]) -> Any:
    """Protobuf's JSON writes integers as text."""
    if "list" in value:
        return [int(number) for number in value["list"].get("i", [])] or None
    if "type" in value:
        return _TYPES.get(value["type"], value["type"].removeprefix("DT_").lower())
    return int(value["i"]) if "i" in value else value.get("b", value.get("f", value))


def _slices(node: Mapping[str, Any]) -> list[Any]:
    """As later releases record them. The node has a bit for each axis in each of its masks."""
    keys: list[Any] = []
    bounds = zip(node["begin"], node["end"], node["strides"], strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        flags = {key for key, bits in node.items() if key.endswith("_mask") and bits >> axis & 1}
        if "ellipsis_mask" in flags:
            keys.append({"class_name": "__ellipsis__"})
        elif flags & {"new_axis_mask", "shrink_axis_mask"}:
            keys.append(None if "new_axis_mask" in flags else start)
        else:
            start = None if "begin_mask" in flags else start
            stop = None if "end_mask" in flags else stop
            keys.append({"start": start, "stop": stop, "step": step})
    return keys
