"""Keras 2's Lambda layers and TensorFlow operations, in the forms that Keras 3 has for them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from cudnn_convert.formats.keras.classes import snake_case
from cudnn_convert.formats.keras.graph import calls_in_order
from cudnn_convert.formats.keras.model import Call, KerasLayer, ports_in
from cudnn_convert.notes import Note, listed

TENSORFLOW_CALLS = ("TFOpLambda", "SlicingOpLambda")
_FUNCTION_KEYS = ("function", "output_shape", "mask")
_REDUCTION = {"axis": None, "keepdims": False}
_SECOND_OPERANDS = ("y", "b", "slice_spec")

_ARITHMETIC: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        f"math.{name}": (name.capitalize(), {})
        for name in (
            *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
            *("exp", "log", "sqrt", "square", "tanh", "negative"),
        )
    },
    **{f"math.reduce_{n}": (n.capitalize(), _REDUCTION) for n in ("sum", "mean", "max", "min")},
    "__operators__.add": ("Add", {}),
    "math.truediv": ("Divide", {}),
    "math.abs": ("Absolute", {}),
    "math.pow": ("Power", {}),
    "linalg.matmul": ("Matmul", {}),
    "math.sigmoid": ("Sigmoid", {}),
    "nn.relu": ("Relu", {}),
    "nn.softmax": ("Softmax", {"axis": -1}),
}
"""By TensorFlow's name: the class of `keras.ops`, and its settings with TensorFlow's defaults."""
_MOVES: dict[str, tuple[str, dict[str, Any]]] = {
    "__operators__.getitem": ("GetItem", {}),
    "concat": ("Concatenate", {"axis": 0}),
    "stack": ("Stack", {"axis": 0}),
    "expand_dims": ("ExpandDims", {"axis": 0}),
    "squeeze": ("Squeeze", {"axis": None}),
    "transpose": ("Transpose", {"axes": None}),
    "reshape": ("Reshape", {"newshape": None}),
}
_RENAMED = {"perm": "axes", "shape": "newshape"}


def lambda_for_keras_3(config: dict[str, Any]) -> dict[str, Any]:
    """The bytecode stays the text that it is. Only the keys around it change."""
    kinds = {key: config.get(f"{key}_type") for key in _FUNCTION_KEYS}
    result = {
        key: value
        for key, value in config.items()
        if not key.endswith(("module", "_type")) and key != "batch_input_shape"
    }
    for key, kind in kinds.items():
        if kind == "lambda":
            parts = dict(zip(("code", "defaults", "closure"), config[key], strict=True))
            result[key] = {"class_name": "__lambda__", "config": parts}
    return result


def translate(model: KerasLayer) -> Iterator[Note]:
    replaced: list[str] = []
    for layer in model.walk():
        if layer.class_name == "Lambda":
            layer.config = lambda_for_keras_3(layer.config)
            layer.envelope = {"module": "keras.layers", "registered_name": None}
        elif layer.kind == "Functional":
            replaced += _replace_calls(layer)
    if replaced:
        yield Note("changed", listed(replaced), "TensorFlow operations are now those of keras.ops")


def _replace_calls(model: KerasLayer) -> Iterator[str]:
    # The two libraries divide and average integers differently.
    integers = {
        layer.name
        for layer in model.layers
        if layer.kind == "InputLayer" and "float" not in str(layer.config.get("dtype") or "float")
    }
    stems = {re.sub(r"_[0-9]+$", "", layer.name) for layer in model.layers}
    for layer, _ in calls_in_order(model):
        if layer.class_name in TENSORFLOW_CALLS and len(layer.calls) == 1:
            table = _ARITHMETIC | _MOVES
            if any(port.layer in integers for port in layer.calls[0].ports):
                integers.add(layer.name)
                table = _MOVES
            form = table.get(str(layer.config.get("function")).removeprefix("compat.v1."))
            if form and _replace(layer, *form):
                # Without a name it loads in more releases, unless the one that it gets is taken.
                layer.takes_name = not layer.config or snake_case(layer.class_name) in stems
                yield layer.path


def _replace(layer: KerasLayer, class_name: str, defaults: dict[str, Any]) -> bool:
    """Leaves a call alone that has an argument which the operation lacks."""
    (call,) = layer.calls
    given = {
        _RENAMED.get(key, key): value
        for key, value in call.kwargs.items()
        if key != "name" and value is not None and value is not False
    }
    second = [given.pop(key) for key in _SECOND_OPERANDS if key in given]
    if class_name == "GetItem":
        if ports_in(second) or not second:
            return False
        second = [[_index(key) for key in (second[0] if isinstance(second[0], list) else second)]]
    if given.keys() - defaults.keys() or ports_in(given):
        return False
    module = "nn" if class_name in ("Sigmoid", "Relu", "Softmax") else "numpy"
    layer.class_name, layer.config = class_name, defaults | given
    layer.envelope = {"module": f"keras.src.ops.{module}", "registered_name": class_name}
    layer.calls = [Call([*call.args, *second])]
    return True


def _index(key: Any) -> Any:
    if not isinstance(key, dict):
        return key
    if key.get("class_name") == "__ellipsis__":
        return {"class_name": "__ellipsis__", "config": {}}
    return {"class_name": "__slice__", "config": key}
