"""With --placeholders, a layer whose code the file lacks becomes a class for the user to write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.model import KerasLayer, leaves
from cudnn_convert.frameworks.keras.model.calls import KerasCall, KerasTensor, flat
from cudnn_convert.frameworks.keras.read.other_weights import short_role
from cudnn_convert.graph import expansions
from cudnn_convert.graph.layers import Placeholder
from cudnn_convert.graph.nodes import BOOL, Dims, ShapeError, Value

_CODE_KEYS = ("function", "output_shape", "mask")
"""The options of a Lambda that may hold bytecode."""


def output_names(layer: KerasLayer, count: int) -> list[str]:
    """Under which --set knows a placeholder's outputs."""
    return [layer.path] if count == 1 else [f"{layer.path}/{index}" for index in range(count)]


def placeholder(at: KerasCall) -> list[KerasTensor]:
    context, layer = at.context, at.layer
    if context.on_trial:
        raise ShapeError("its code may need the size of a free axis")
    inputs = dict(_arguments(at))
    first = next(iter(inputs.values()))
    mask = next((x for name, x in inputs.items() if name.startswith("mask")), None)
    makes_mask = mask is None and bool(layer.config.get("mask_zero"))
    if mask or makes_mask:
        context.masked_placeholders.add(layer.path)
    keeps_mask = layer.path in context.choices.keeping_masks
    recorded = context.recorded_outputs(layer)
    names = output_names(layer, len(recorded))
    batch = first.dims[0] if first.rank else None
    shapes: list[Dims] = [
        [batch, *(known.shape[1:] if known else context.choices.dims(name))]
        for name, known in zip(names, recorded, strict=True)
    ]
    dtypes = [known and known.dtype for known in recorded]
    if makes_mask and keeps_mask:
        shapes, dtypes = [*shapes, shapes[0][:-1]], [*dtypes, BOOL]
    record = Placeholder(
        layer.path.rpartition("/")[2] if layer.class_name == "Lambda" else layer.class_name,
        _config(at),
        dict(_weights(layer)),
        arguments=list(inputs),
        stacks=[stack.name for inner in layer.walk() for stack in inner.stacks],
        name=layer.path,
    )
    for name in record.stacks:  # the user's code runs them, on their weights as stored
        at.builder.source.facts.about(name).dismiss()
    outputs = expansions.placeholder(record, list(inputs.values()), shapes, dtypes)
    if makes_mask and keeps_mask:
        mask = outputs.pop()
    for name, y in zip(names, outputs, strict=True):
        context.placeholder_outputs.setdefault(name, []).append(y)
    return [KerasTensor(y, mask if keeps_mask else None) for y in outputs]


def activation_placeholder(at: KerasCall, x: Value, given: Any) -> Value:
    """For a function of the user's. It keeps its input's shape, and the layer keeps the mask."""
    config = given if isinstance(given, dict) else {"function": given}
    name = config.get("function") or config.get("config")
    record = Placeholder(
        name if isinstance(name, str) else f"{at.layer.name}_activation",
        {} if isinstance(name, str) else _without_code(config),
        {},
        name=f"{at.layer.path}_activation",
    )
    return expansions.placeholder(record, [x], [x.dims])[0]


def _arguments(at: KerasCall) -> Iterator[tuple[str, Value]]:
    """The tensors that the layer is called with, then the masks that Keras attached to them."""
    names = UniqueNames()
    for tensor in at.inputs:
        yield names.claim("x"), tensor.value
    for key in at.kwargs:
        for tensor in flat(at.keyword(key)):
            yield names.claim(key), tensor.value
    if not flat(at.kwargs.get("mask")) and not at.is_mask_off:
        for index, tensor in enumerate(at.inputs):
            if tensor.mask:
                yield names.claim(f"mask_{index + 1}" if at.inputs[1:] else "mask"), tensor.mask


def _config(at: KerasCall) -> dict[str, Any]:
    layer = at.layer
    config = _described(layer)
    if layer.class_name == "Lambda":
        # The name keeps two Lambdas apart that differ only in their code.
        config = {"name": layer.path} | {k: v for k, v in config.items() if v not in (None, {})}
    constants = {key: v for key, v in at.kwargs.items() if v is not None and not flat(v)}
    constants |= {f"argument {i + 1}": v for i, v in enumerate(at.args) if not flat(v)}
    if mixed := [v for v in (*at.args, *at.kwargs.values()) if flat(v) and _holds_constant(v)]:
        constants["beside the tensors"] = mixed
    return dict(_without_code(config | ({"called_with": constants} if constants else {})))


def _holds_constant(argument: Any) -> bool:
    return any(leaf is not None and not isinstance(leaf, KerasTensor) for leaf in leaves(argument))


def _described(layer: KerasLayer) -> dict[str, Any]:
    """Its config, with those of the layers in it."""
    inner = [{"class_name": each.class_name, "config": _described(each)} for each in layer.layers]
    own = {key: value for key, value in layer.config.items() if key not in ("dtype", "trainable")}
    return own | ({"layers": inner} if inner else {})


def _without_code(config: Any) -> Any:
    """Drops marshalled functions at any depth, but keeps the values that they closed over."""
    if isinstance(config, list | tuple):
        return [_without_code(item) for item in config]
    if not isinstance(config, Mapping):
        return ... if isinstance(config, KerasTensor) else config
    kept = dict(config)
    if kept.get("class_name") == "__lambda__":
        inner = kept.get("config")
        captured = inner if isinstance(inner, dict) else {}
        return _captured(captured.get("defaults"), captured.get("closure"))
    for key in _CODE_KEYS:
        form = kept.pop(f"{key}_type") if kept.get(f"{key}_type") in ("lambda", "raw") else None
        dump = kept.get(key)
        if form == "lambda":
            parts = dump.get("items") if isinstance(dump, dict) else dump
            kept[key] = _captured(*parts[1:3]) if isinstance(parts, list) else "<lambda>"
    return {key: _without_code(value) for key, value in kept.items()}


def _captured(defaults: Any = None, closure: Any = None) -> Any:
    values = {"defaults": defaults, "closure": closure}
    return _without_code({key: value for key, value in values.items() if value}) or "<lambda>"


def _weights(layer: KerasLayer) -> Iterator[tuple[str, Tensor]]:
    """Its own and those of the layers in it, in Keras's shapes."""
    names = UniqueNames()
    for inner in layer.walk():
        for weight in inner.weights:
            own = short_role(inner, weight.role)
            name = own if inner is layer else f"{inner.name}/{own}"
            yield names.claim(name), weight.tensor
