"""TensorFlow 1.14 to 2.3 record an operation as a graph node. This gives the function for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cudnn_convert.frameworks.keras.file.classes import snake_case
from cudnn_convert.frameworks.keras.file.compatibility import lacks
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, ports_in

_FUNCTIONS: dict[str, str] = {
    **{
        node: f"math.{snake_case(node)}"
        for node in (
            *("Abs", "Exp", "Log", "Log1p", "Sqrt", "Rsqrt", "Square", "Sign", "Floor", "Sin"),
            *("Cos", "Tanh", "Erf", "Sigmoid", "Softplus", "LogicalNot"),
        )
    },
    **{
        node: f"math.{snake_case(node)} y"
        for node in (
            *("Add", "Maximum", "Minimum", "Pow", "LogicalAnd", "LogicalOr", "Equal", "NotEqual"),
            *("Greater", "GreaterEqual", "Less", "LessEqual"),
        )
    },
    **{
        node: f"nn.{snake_case(node)}"
        for node in (
            "Relu",
            "Relu6",
            "LeakyRelu",
            "Elu",
            "Selu",
            "Softsign",
            "Softmax",
            "LogSoftmax",
        )
    },
    **{
        node: f"math.reduce_{node.lower()} axis"
        for node in ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
    },
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), "linalg.matmul b"),
    "AddV2": "math.add y",
    "Sub": "math.subtract y",
    "Mul": "math.multiply y",
    "RealDiv": "math.truediv y",
    "Neg": "math.negative",
    "Cast": "cast",
    "Identity": "identity",
    "StopGradient": "stop_gradient",
    "SelectV2": "where x y",
    "ConcatV2": "concat axis",
    "Pack": "stack",
    "Unpack": "unstack",
    "ReverseV2": "reverse axis",
    "Tile": "tile multiples",
    "ExpandDims": "expand_dims axis",
    "Squeeze": "squeeze",
    "Transpose": "transpose perm",
    "Reshape": "reshape shape",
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


def as_function(layer: KerasLayer) -> tuple[str, Call]:
    """The full name of the function that a layer of Keras 2 calls, and the call."""
    (call,) = layer.calls
    if layer.class_name != "TensorFlowOpLayer":
        config = layer.config
        return str(config.get("function") or f"Tensor.{config.get('attr_name')}"), call
    node, inputs = layer.config["node_def"], list[Any](call.inputs)
    for place, value in sorted(
        (int(k), v) for k, v in (layer.config.get("constants") or {}).items()
    ):
        inputs.insert(place, value)
    function, *names = _FUNCTIONS.get(node["op"], f"raw_ops.{node['op']}").split()
    if function in ("concat", "stack"):
        count = len(inputs) - len(names)
        inputs = [inputs[:count], *inputs[count:]]
    if len(inputs) != 1 + len(names):
        raise lacks(layer, f"the operation {node['op']}", 3)
    kwargs = dict(zip(names, inputs[1:], strict=True)) | {
        _KEYWORDS.get(key, key): _attribute(value)
        for key, value in node.get("attr", {}).items()
        if ("type" not in value or key == "DstT") and key not in _IMPLIED and key[0] != "_"
    }
    if node["op"] == "StridedSlice" and not ports_in(kwargs):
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
            keys.append(
                {"start": start, "stop": None if "end_mask" in flags else stop, "step": step}
            )
    return keys
