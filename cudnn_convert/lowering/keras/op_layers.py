"""TensorFlowOpLayer: one graph node, as which TensorFlow 1.14 to 2.3 record an operation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cudnn_convert.formats.onnx.graph import Unsupported, Value
from cudnn_convert.lowering.keras.operations import apply_operation
from cudnn_convert.lowering.keras.site import Site

_KEYWORDS = {"keep_dims": "keepdims", "squeeze_dims": "axis", "axis": "axis"}
_NAMES = {"Sub": "subtract", "Mul": "multiply", "RealDiv": "divide", "Neg": "negative"}
_NAMES |= {"ReverseV2": "reverse", "BatchMatMul": "matmul", "BatchMatMulV2": "matmul"}


def op_layer(at: Site) -> Value:
    node, inputs = at.option("node_def"), list[Any](at.flows)
    for place, value in sorted((int(k), v) for k, v in (at.option("constants") or {}).items()):
        inputs.insert(place, value)
    kind = node["op"]
    # Types and counts follow from the inputs.
    attributes = {
        key: _attribute(value)
        for key, value in node.get("attr", {}).items()
        if "type" not in value and key != "N" and not key.startswith("_")
    }
    if kind == "StridedSlice":
        return apply_operation(at, "getitem", [inputs[0], _keys(inputs[1:], attributes)], {})
    settings = {_KEYWORDS.get(key, key): value for key, value in attributes.items()}
    if kind == "ConcatV2":
        return apply_operation(at, "concat", [inputs[:-1], inputs[-1]], settings)
    if kind == "Pack":
        return apply_operation(at, "stack", [inputs], settings)
    if kind == "Cast":
        raise Unsupported("the operation Cast")
    return apply_operation(at, _NAMES.get(kind, kind), inputs, settings)


def _attribute(value: Mapping[str, Any]) -> Any:
    """Protobuf's JSON writes integers as text."""
    if "list" in value:
        return [int(number) for number in value["list"].get("i", [])]
    return int(value["i"]) if "i" in value else value.get("b", value)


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
