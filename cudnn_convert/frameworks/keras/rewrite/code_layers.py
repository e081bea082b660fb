"""Keras 2's Lambda layers and TensorFlow operations, in the forms that Keras 3 has for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.keras.file.call_order import calls_in_order
from cudnn_convert.frameworks.keras.file.classes import OPERATION_LAYERS, operation_envelope
from cudnn_convert.frameworks.keras.file.compatibility import lacks
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, ports_in
from cudnn_convert.frameworks.keras.rewrite.additions import Additions
from cudnn_convert.frameworks.keras.rewrite.node_defs import as_function

_FUNCTION_KEYS = ("function", "output_shape", "mask")
_REQUIRED = object()


class _Equivalent(NamedTuple):
    """A class of `keras.ops` that computes what a TensorFlow function does."""

    class_name: str
    operands: tuple[str, ...] = ()
    """TensorFlow's names of the operands after the first."""
    settings: dict[str, Any] | None = None
    """The class's arguments, with TensorFlow's defaults."""
    takes_integers: bool = False
    """The two libraries divide, average and promote integers differently."""


_REDUCTION = {"axis": None, "keepdims": False}
_AXIS = {"axis": _REQUIRED}
_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")


def _class_of(name: str) -> str:
    return name.title().replace("_", "")


_FORMS: dict[str, _Equivalent] = {
    **{
        f"math.{name}": _Equivalent(_class_of(name), ("y",), takes_integers=True)
        for name in (
            *("add", "subtract", "multiply", "maximum", "minimum", "logical_and", "logical_or"),
            *_COMPARISONS,
        )
    },
    **{
        f"math.{name}": _Equivalent(_class_of(name))
        for name in (
            *("exp", "log", "log1p", "sqrt", "rsqrt", "square", "negative", "sign", "floor"),
            *("sin", "cos", "tanh", "erf", "sigmoid", "log_sigmoid", "softplus"),
        )
    },
    **{
        f"nn.{name}": _Equivalent(_class_of(name))
        for name in ("relu", "relu6", "elu", "selu", "silu", "softsign")
    },
    **{
        f"math.reduce_{name}": _Equivalent(_class_of(name), (), _REDUCTION, name in ("any", "all"))
        for name in ("sum", "mean", "max", "min", "prod", "std", "logsumexp", "any", "all")
    },
    "math.reduce_variance": _Equivalent("Var", (), _REDUCTION),
    "__operators__.add": _Equivalent("Add", ("y",), takes_integers=True),
    "math.logical_not": _Equivalent("LogicalNot", takes_integers=True),
    "math.divide": _Equivalent("Divide", ("y",)),
    "math.truediv": _Equivalent("Divide", ("y",)),
    "math.abs": _Equivalent("Absolute"),
    "math.pow": _Equivalent("Power", ("y",)),
    "math.cumsum": _Equivalent("Cumsum", (), {"axis": 0}),
    # TensorFlow bounds the squared norm by 1e-12, and Keras the norm itself.
    "math.l2_normalize": _Equivalent("Normalize", (), {**_AXIS, "order": 2, "epsilon": 1e-12}),
    "linalg.matmul": _Equivalent("Matmul", ("b",)),
    "nn.softmax": _Equivalent("Softmax", (), {"axis": -1}),
    "nn.log_softmax": _Equivalent("LogSoftmax", (), {"axis": -1}),
    "nn.gelu": _Equivalent("Gelu", (), {"approximate": False}),
    "nn.leaky_relu": _Equivalent("LeakyRelu", (), {"negative_slope": 0.2}),
    "clip_by_value": _Equivalent("Clip", (), {"x_min": _REQUIRED, "x_max": _REQUIRED}),
    **{
        name: _Equivalent(class_name, operands, settings, takes_integers=True)
        for name, class_name, operands, settings in (
            ("__operators__.getitem", "GetItem", (), {}),
            ("cast", "Cast", (), {"dtype": _REQUIRED}),
            ("identity", "Copy", (), {}),
            ("convert_to_tensor", "Copy", (), {}),
            ("stop_gradient", "StopGradient", (), {}),
            ("zeros_like", "ZerosLike", (), {}),
            ("ones_like", "OnesLike", (), {}),
            ("where", "Where", ("x", "y"), {}),
            ("concat", "Concatenate", (), _AXIS),
            ("stack", "Stack", (), {"axis": 0}),
            ("unstack", "Unstack", (), {"num": None, "axis": 0}),
            ("split", "Split", (), {"indices_or_sections": _REQUIRED, "axis": 0}),
            ("reverse", "Flip", (), _AXIS),
            ("tile", "Tile", (), {"repeats": _REQUIRED}),
            ("expand_dims", "ExpandDims", (), _AXIS),
            ("compat.v1.expand_dims", "ExpandDims", (), _AXIS),
            ("squeeze", "Squeeze", (), {"axis": None}),
            ("compat.v1.squeeze", "Squeeze", (), {"axis": None}),
            ("transpose", "Transpose", (), {"axes": None}),
            ("compat.v1.transpose", "Transpose", (), {"axes": None}),
            ("reshape", "Reshape", (), {"newshape": _REQUIRED}),
        )
    },
}
"""By the function's full name: `compat.v1.where` is another function than `where`."""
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
_GIVE_TRUTH = {*map(_class_of, _COMPARISONS)}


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
    function, call = as_function(layer)

    def refuse(detail: str) -> Exception:
        return lacks(layer, f"tf.{function}{detail}", 3)

    form = _FORMS.get(function)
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
            raise refuse(f" with {'a computed ' * bool(ports_in(value))}{key}")
    settings |= {key: value for key, value in given.items() if key in settings}
    if missing := [key for key, value in settings.items() if value is _REQUIRED]:
        raise refuse(f" without {missing[0]}")
    if class_name == "Split" and not isinstance(settings["indices_or_sections"], int):
        sizes = settings["indices_or_sections"][:-1]
        if min(sizes, default=-1) < 0:
            raise refuse(" with a size of -1")
        settings["indices_or_sections"] = [sum(sizes[: i + 1]) for i in range(len(sizes))]
    if class_name == "Normalize":
        settings["epsilon"] **= 0.5
    layer.class_name, layer.config, layer.calls = class_name, settings, [Call(operands)]
    layer.envelope = operation_envelope(class_name)
    return "bool" if class_name in _GIVE_TRUTH else str(settings.get("dtype", dtype))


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
