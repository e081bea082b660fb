"""Follows a model's wiring, and holds the table from a layer's class to its function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.builder import MISSING
from cudnn_convert.containers.limits import check_limit
from cudnn_convert.frameworks.keras.file.call_order import bound_inputs, calls_as_run
from cudnn_convert.frameworks.keras.file.classes import RECURRENT, is_namesake
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasLayer,
    KerasPort,
    leaves,
    map_leaves,
    map_ports,
    ports_in,
)
from cudnn_convert.frameworks.keras.file.parse import with_keywords
from cudnn_convert.frameworks.keras.model import (
    attention,
    augmentation,
    elementwise,
    merges,
    normalisation,
    recurrent,
    reshaping,
    spatial,
)
from cudnn_convert.frameworks.keras.model.calls import (
    KerasCall,
    KerasTensor,
    LayerFunction,
    ModelContext,
    flat,
)
from cudnn_convert.frameworks.keras.model.masks import any_along, handed_on
from cudnn_convert.frameworks.keras.model.op_layers import operation_for
from cudnn_convert.frameworks.keras.model.placeholders import placeholder
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import BOOL, ShapeError, Unsupported, Value

_MOST_CALLS = 100_000
_LOST = KerasTensor(MISSING)
"""The output of a layer that could not be converted."""
_STEPWISE = {
    *("Dense", "Embedding", "Activation", "ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "PReLU"),
    *("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
}


def input_layers(model: KerasLayer) -> list[KerasLayer]:
    """A Sequential without one uses that of a model at its start, or else a blank one."""
    if model.kind == "Functional":
        return [model.by_name()[port.layer] for port in ports_in(model.inputs)]
    if model.layers and model.layers[0].is_model:
        return input_layers(model.layers[0])
    stated = [layer for layer in model.layers[:1] if layer.kind == "InputLayer"]
    return stated or [KerasLayer("InputLayer", "input")]


def run_model(
    context: ModelContext, model: KerasLayer, tensors: list[KerasTensor]
) -> list[KerasTensor]:
    if model.kind == "Sequential":
        for layer in model.layers:
            tensors = call_layer(context, layer, [tensors] if tensors[1:] else list(tensors), {})
        return tensors
    results: dict[tuple[str, int], list[KerasTensor]] = {
        (layer.name, 0): call_layer(context, layer, [tensor], {})
        for layer, tensor in zip(input_layers(model), tensors, strict=True)
    }

    def resolve(port: KerasPort) -> KerasTensor:
        outputs = results[port.layer, port.call]
        return _LOST if outputs[0] is _LOST else outputs[port.output]

    for layer, index in calls_as_run(model):
        call = layer.calls[index]
        args, kwargs = map_ports(call.args, resolve), map_ports(call.kwargs, resolve)
        results[layer.name, index] = call_layer(context, layer, args, kwargs)
    return [resolve(port) for port in ports_in(model.outputs)]


def call_layer(
    context: ModelContext, layer: KerasLayer, args: list[Any], kwargs: dict[str, Any]
) -> list[KerasTensor]:
    context.calls += 1
    check_limit(context.calls, _MOST_CALLS, "the number of calls of layers")
    known = context.known_form(layer)
    operation = operation_for(known)
    function = operation or LAYERS.get(known.kind) or augmentation.function_for(known)
    path = layer.path or layer.name
    has_custom_cell = known.kind in RECURRENT and not all(part.builtin for part in known.walk())
    if context.builder.options.placeholders and (function is None or has_custom_cell):
        function = placeholder
        context.placeholders[layer] = None

    def run() -> list[KerasTensor]:
        at = KerasCall(context, layer, args, kwargs)
        if function is None:
            raise at.needs_code(_why_unknown(layer))
        if function not in (operation, placeholder):
            call = with_keywords(known, Call(args, kwargs))
            at = KerasCall(context, layer, call.args, call.kwargs)
            at.refuse_constants()
        if _LOST in flat([args, kwargs]) and function not in (_model, _time_distributed):
            return [_LOST] if function is placeholder else _check_options(function, layer, at)
        with context.builder.scope(path, layer not in context.frozen), _training_mode(at):
            return _results(function, at)

    tensors = context.builder.layer(path, layer.class_name, run)
    return [_LOST] if tensors is MISSING or not tensors else tensors


@contextmanager
def _training_mode(at: KerasCall) -> Iterator[None]:
    """Keras 3.0 to 3.15 record `training=False` for most calls, and override it in `fit`."""
    context, outer = at.context, at.context.never_trains
    if at.kwargs.get("training") is False and not (3,) <= at.release < (3, 16):
        context.never_trains = True
    try:
        yield
    finally:
        context.never_trains = outer


def _why_unknown(layer: KerasLayer) -> str:
    if layer.class_name == "Lambda":
        return "it holds Python code, which is never opened"
    if is_namesake(layer.class_name, layer.config):
        return "it is a custom layer with the name of one of Keras's"
    if layer.config.get("quantization_config") or "_from_" in str(layer.config.get("dtype")):
        return "it is quantized: convert the model as it was before quantize()"
    return "this kind of layer is not supported"


def _results(function: LayerFunction, at: KerasCall) -> list[KerasTensor]:
    result = function(at)
    if function is not placeholder:  # which carries all that it is given
        at.refuse_unread()
    return [KerasTensor(result)] if isinstance(result, Value) else flat(result)


def _check_options(function: LayerFunction, layer: KerasLayer, at: KerasCall) -> list[KerasTensor]:
    """After an unsupported layer shapes are unknown, but a layer's options can be checked."""
    for rank in (3, 4, 5, 2):
        stand_in = KerasTensor(at.builder.fresh("unknown", at.builder.dtype, [None] * rank))
        args, kwargs = map_leaves([at.args, at.kwargs], partial(_known_or, stand_in))
        with suppress(ShapeError, ValueError):
            _results(function, KerasCall(at.context, layer, args, kwargs))
            break
    return [_LOST]


def _known_or(stand_in: KerasTensor, argument: Any) -> Any:
    return stand_in if argument is _LOST else argument


def _model(at: KerasCall) -> list[KerasTensor]:
    with at.builder.nested_model(at.layer.path):
        return _run_nested(at)


def _run_nested(at: KerasCall) -> list[KerasTensor]:
    at.ignore("build_input_shape")
    inputs, given = at.args[0], at.keyword("mask")
    if _LOST in flat([inputs, given]):
        return run_model(at.context, at.layer, [_LOST] * len(input_layers(at.layer)))
    by_name = isinstance(inputs, dict) and len(inputs) == len(at.inputs)
    tensors = bound_inputs(at.layer, inputs, at.release) if by_name else at.inputs
    if given is None and by_name and at.release >= (3,):
        given = {key: tensor.mask and KerasTensor(tensor.mask) for key, tensor in inputs.items()}
    if given is None and not at.is_mask_off:
        return run_model(at.context, at.layer, tensors)
    if at.release < (2, 4):
        # These compute the outputs without the masks, and yet pass the masks on.
        bare = run_model(at.context, at.layer, [KerasTensor(tensor.value) for tensor in tensors])
        pairs = zip(bare, run_model(at.context, at.layer, tensors), strict=True)
        return [y if y is _LOST else KerasTensor(y.value, masked.mask) for y, masked in pairs]
    if at.release < (3,) and at.layer.kind == "Sequential" and not at.layer.states_input:
        raise Unsupported("mask= for a Sequential that states no input")
    if isinstance(given, dict):
        # Keras 3 matches the inputs by name, but their masks in the order of the keys.
        given = bound_inputs(at.layer, given, at.release) if at.release < (3, 4) else leaves(given)
    masks = given if isinstance(given, list) else [given] * len(tensors)
    # The model puts these masks on the caller's own tensors. In Keras 3, None leaves one as it is.
    for tensor, mask in zip(tensors, masks, strict=True):
        if mask or at.release < (3,):
            tensor.mask = mask and mask.value.cast(BOOL)
    return run_model(at.context, at.layer, tensors)


def _input(at: KerasCall) -> KerasTensor:
    """A nested model converts its input to the stated type, and to the rank by an axis of 1."""
    at.ignore("sparse", "ragged", "optional", "batch_size")
    x, shape, dtype = at.raw, at.option("batch_shape"), str(at.option("dtype"))
    if shape and x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = shaping.squeeze(x, -1)
    elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
        x = shaping.unsqueeze(x, -1)
    if dtype.startswith(("int", "uint", "bool")):
        x = x.cast(np.dtype(dtype))
    if x is at.raw:
        return at.inputs[0]
    return KerasTensor(x, None if (2, 4) <= at.release < (3,) else at.mask)


def _time_distributed(at: KerasCall) -> list[KerasTensor]:
    (inner,) = at.layer.layers
    if _LOST in flat([at.args, at.kwargs]):
        call_layer(at.context, inner, [_LOST], {})
        return [_LOST]
    x, mask = at.inputs[0].value, at.mask
    if x.rank < 2 or (mask and mask.rank < 2):
        raise ShapeError(f"its input {x} is no batch of sequences")
    if mask and at.release < (2, 4) and _has_fixed_batch(at.context.document.model):
        raise Unsupported("a mask with a fixed batch size, before Keras 2.4")
    masks = [mask, *(tensor.mask for tensor in at.inputs[1:])]
    is_direct = x.rank > 2 and _takes_any_leading_axes(inner)

    def together(value: Value) -> Value:
        return value if is_direct else shaping.regroup(value, 0, 2)

    def apart(y: Value) -> Value:
        return y if is_direct else shaping.reshape(y, shaping.sizes(x)[:2] + shaping.sizes(y)[1:])

    steps = [
        KerasTensor(together(tensor.value), own and together(own))
        for tensor, own in zip(at.inputs, masks, strict=True)
    ]
    results = []
    own_mask = steps[0].mask
    inner_input = at.args[0]
    if isinstance(inner_input, dict):
        inner_input = dict(zip(sorted(inner_input), steps, strict=True))
    else:
        inner_input = steps if steps[1:] else steps[0]
    for tensor in call_layer(at.context, inner, [inner_input], {}):
        if at.release >= (3,):
            kept = handed_on(at)
        elif tensor.mask and tensor.mask is not own_mask:
            kept = apart(tensor.mask)
        else:
            kept = at.onward_mask
            kept = kept if tensor.mask or not kept else any_along(kept, range(2, kept.rank))
        results.append(KerasTensor(apart(tensor.value), kept))
    return results


def _takes_any_leading_axes(layer: KerasLayer) -> bool:
    """Whether the layer gives the same with and without TimeDistributed."""
    activation = layer.config.get("activation")
    names_an_axis = isinstance(activation, dict) and activation.get("class_name") == "Softmax"
    return layer.kind in _STEPWISE and not (names_an_axis or layer.config.get("noise_shape"))


def _has_fixed_batch(model: KerasLayer) -> bool:
    return any((layer.config.get("batch_shape") or [None])[0] for layer in input_layers(model))


LAYERS: dict[str, LayerFunction] = {
    "Functional": _model,
    "Sequential": _model,
    "InputLayer": _input,
    "TimeDistributed": _time_distributed,
    **attention.LAYERS,
    **elementwise.LAYERS,
    **merges.LAYERS,
    **normalisation.LAYERS,
    **recurrent.LAYERS,
    **reshaping.LAYERS,
    **spatial.LAYERS,
}
