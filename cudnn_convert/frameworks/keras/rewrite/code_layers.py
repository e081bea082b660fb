"""Keras 2's Lambda layers and TensorFlow operations, in the forms that Keras 3 has for them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.keras.file.call_order import calls_in_order
from cudnn_convert.frameworks.keras.file.classes import OPERATION_LAYERS, operation_envelope
from cudnn_convert.frameworks.keras.file.compatibility import lacks
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, ports_in
from cudnn_convert.frameworks.keras.file.tf_operations import (
    COMPARISONS,
    EQUIVALENTS,
    REQUIRED,
    as_function,
)
from cudnn_convert.frameworks.keras.rewrite.additions import Additions

_FUNCTION_KEYS = ("function", "output_shape", "mask")
_RENAMED = {
    "perm": "axes",
    "shape": "newshape",
    "multiples": "repeats",
    "alpha": "negative_slope",
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
    "num_or_size_splits": "indices_or_sections",
}
_TAKE_LISTS = ("Concatenate", "Stack")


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
    for layer in list(model.walk()):
        if layer.class_name == "Lambda":
            layer.config = lambda_for_keras_3(layer.config)
            layer.envelope = {"module": "keras.layers", "registered_name": None}
        elif layer.kind == "Functional":
            replaced += _replace_calls(layer)
    if replaced:
        yield Note("changed", listed(replaced), "TensorFlow operations are now those of keras.ops")


def _replace_calls(model: KerasLayer) -> Iterator[str]:
    types = {layer.name: str(layer.config.get("dtype") or "float32") for layer in model.layers}
    additions = Additions(model)
    for layer, _ in calls_in_order(model):
        if layer.class_name in OPERATION_LAYERS and len(layer.calls) == 1:
            types[layer.name] = _replace(layer, types, additions)
            layer.takes_name = not layer.config
            yield layer.path


def _replace(layer: KerasLayer, types: dict[str, str], additions: Additions) -> str:
    """Returns the type of the result. `types` has those of the earlier layers' results."""
    function, call = as_function(layer, layer.calls[0])

    def refuse(detail: str) -> Exception:
        return lacks(layer, f"tf.{function}{detail}", 3)

    form = EQUIVALENTS.get(function)
    if form is None or len(call.args) != 1:
        raise refuse("")
    given = {_RENAMED.get(k, k): v for k, v in call.kwargs.items() if k != "name" and v is not None}
    if any(name not in given for name in form.operands):
        raise refuse(f" without {' and '.join(form.operands)}")
    operands = [*call.args, *(given.pop(name) for name in form.operands)]
    values = ports_in(operands[1:] if form.class_name == "Where" else operands)
    dtype = types[values[0].layer].removeprefix("mixed_") if values else "float32"
    if "float" not in dtype and not form.takes_integers:
        raise refuse(f" of {dtype}")
    class_name, settings = form.class_name, dict(form.settings or {})
    if class_name not in _TAKE_LISTS:
        # TensorFlow stacks a list of tensors where it takes one tensor.
        operands = [
            additions.operation("Stack", x, axis=0) if _is_tensor_list(x) else x for x in operands
        ]
        if any(isinstance(x, list) and ports_in(x) for x in operands):
            raise refuse(" of a list of tensors and constants")
        operands = [_array(x, dtype) if isinstance(x, list) else x for x in operands]
    elif not _is_tensor_list(operands[0]):
        raise refuse(" of other things than the model's tensors")
    if class_name == "GetItem" and not ports_in(given):
        keys = given.pop("slice_spec", None)
        operands.append([_index(key) for key in (keys if isinstance(keys, list) else [keys])])
    if class_name == "Matmul" and (given.get("transpose_a") or given.get("transpose_b")):
        left = "ji" if given.pop("transpose_a", False) else "ij"
        right = "kj" if given.pop("transpose_b", False) else "jk"
        class_name, settings = "Einsum", {"subscripts": f"...{left},...{right}->...ik"}
    for key, value in given.items():
        if ports_in(value) or (key not in settings and value is not False):
            raise refuse(f" with a computed {key}" if ports_in(value) else f" with {key}")
    settings |= {key: value for key, value in given.items() if key in settings}
    if missing := [key for key, value in settings.items() if value is REQUIRED]:
        raise refuse(f" without {missing[0]}")
    if class_name == "Split" and not isinstance(settings["indices_or_sections"], int):
        sizes = settings["indices_or_sections"][:-1]
        if min(sizes, default=-1) < 0:
            raise refuse(" with a size of -1")
        settings["indices_or_sections"] = list(accumulate(sizes))
    if class_name == "Normalize":
        settings["epsilon"] **= 0.5
    layer.class_name, layer.config, layer.calls = class_name, settings, [Call(operands)]
    layer.envelope = operation_envelope(class_name)
    return "bool" if class_name in COMPARISONS else str(settings.get("dtype", dtype))


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and value == ports_in(value)


def _array(numbers: list[Any], dtype: str) -> dict[str, Any]:
    return {"class_name": "__numpy__", "config": {"value": numbers, "dtype": dtype}}


def _index(key: Any) -> Any:
    if not isinstance(key, dict):
        return key
    if key.get("class_name") == "__ellipsis__":
        return {"class_name": "__ellipsis__", "config": {}}
    return {"class_name": "__slice__", "config": key}
