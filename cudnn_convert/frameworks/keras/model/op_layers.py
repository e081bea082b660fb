"""The three forms in which Keras records an operation on tensors.

Keras 3 has a class of keras.ops, Keras 2 a TensorFlow function's name, and TensorFlow 1.14 to 2.3
a graph node. Each is matched by its whole name: `sparse.softmax` is not `nn.softmax`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from cudnn_convert.frameworks.keras.file.classes import snake_case
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer
from cudnn_convert.frameworks.keras.file.tf_operations import EQUIVALENTS, as_function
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
    **{key: _KERAS_NAMES.get(snake_case(form.class_name)) for key, form in EQUIVALENTS.items()},
    "__operators__.eq": "equal",
    "__operators__.ne": "not_equal",
    "math.l2_normalize": "l2_normalize",
    "broadcast_to": "broadcast_to",
    "convert_to_tensor": "cast",
}
# TensorFlow 1's `where` does not broadcast as the later one does.
_FUNCTIONS |= {f"compat.v1.{key}": name for key, name in _FUNCTIONS.items() if key != "where"}

_PARAMETERS = {
    **dict.fromkeys(("x1", "a", "input", "input_tensor", "tensor", "values", "value", "xs"), "x"),
    **dict.fromkeys(("features", "logits", "t"), "x"),
    **dict.fromkeys(("x2", "b"), "y"),
    **dict.fromkeys(("newshape", "perm", "axes", "slice_spec", "key"), "shape"),
    "adjoint_a": "transpose_a",
    "adjoint_b": "transpose_b",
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
    if layer.class_name in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"):
        return _tensorflow_function
    return _keras_operation if layer.is_operation else None


def _keras_operation(at: KerasCall) -> list[KerasTensor]:
    kind, module = at.layer.class_name, at.layer.envelope.get("module")
    name = _KERAS_NAMES.get(snake_case(kind)) if module in _KERAS_MODULES else None
    settings = {key: at.option(key) for key in at.layer.config}
    return _apply(at, kind, name, at.args, settings | {key: at.keyword(key) for key in at.kwargs})


def _tensorflow_function(at: KerasCall) -> list[KerasTensor]:
    at.ignore("function", "node_def", "constants")
    kwargs = {key: at.keyword(key) for key in at.kwargs if key != "name"}
    function, call = as_function(at.layer, Call(at.args, kwargs))
    return _apply(at, f"tf.{function}", _FUNCTIONS.get(function), call.args, call.kwargs)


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
