"""Follows a model's wiring, and holds the table from a layer's class to its function."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import check_limit
from cudnn_convert.formats.keras.classes import is_namesake
from cudnn_convert.formats.keras.graph import calls_in_order
from cudnn_convert.formats.keras.model import KerasLayer, Port, map_ports, ports_in
from cudnn_convert.formats.onnx import shaping
from cudnn_convert.formats.onnx.graph import Misfit, Unsupported, Value
from cudnn_convert.lowering.builder import MISSING
from cudnn_convert.lowering.keras import (
    attention,
    elementwise,
    merges,
    operations,
    recurrent,
    reshaping,
    spatial,
)
from cudnn_convert.lowering.keras.masks import any_along, handed_on
from cudnn_convert.lowering.keras.op_layers import op_layer
from cudnn_convert.lowering.keras.site import Context, Flow, LayerFunction, Site, flat

_MOST_CALLS = 100_000
_LOST = Flow(MISSING)


def input_layers(model: KerasLayer) -> list[KerasLayer]:
    """A Sequential that has none takes its first layer's, or one that states nothing."""
    if model.kind == "Functional":
        by_name = {layer.name: layer for layer in model.layers}
        return [by_name[port.layer] for port in ports_in(model.inputs)]
    if model.layers and model.layers[0].is_model:
        return input_layers(model.layers[0])
    stated = [layer for layer in model.layers[:1] if layer.kind == "InputLayer"]
    return stated or [KerasLayer("InputLayer", "input")]


def run_model(context: Context, model: KerasLayer, flows: list[Flow]) -> list[Flow]:
    if model.kind == "Sequential":
        for layer in model.layers:
            flows = call_layer(context, layer, [flows] if flows[1:] else list(flows), {})
        return flows
    results: dict[tuple[str, int], list[Flow]] = {
        (layer.name, 0): call_layer(context, layer, [flow], {})
        for layer, flow in zip(input_layers(model), flows, strict=True)
    }

    def resolve(port: Port) -> Flow:
        outputs = results[port.layer, port.call]
        return _LOST if outputs[0] is _LOST else outputs[port.output]

    for layer, index in calls_in_order(model):
        if index < len(layer.calls):
            call = layer.calls[index]
            args, kwargs = map_ports(call.args, resolve), map_ports(call.kwargs, resolve)
            results[layer.name, index] = call_layer(context, layer, args, kwargs)
    return [resolve(port) for port in ports_in(model.outputs)]


def call_layer(
    context: Context, layer: KerasLayer, args: list[Any], kwargs: Mapping[str, Any]
) -> list[Flow]:
    context.calls += 1
    check_limit(context.calls, _MOST_CALLS, "the number of calls of layers")
    function = LAYERS.get(layer.kind) or operations.function_for(layer)
    if layer.class_name == "TensorFlowOpLayer":
        function = op_layer

    def run() -> list[Flow]:
        if function is None:
            if is_namesake(layer.class_name, layer.config):
                raise Unsupported("it is a custom layer with the name of one of Keras's")
            opaque = layer.class_name == "Lambda"
            raise Unsupported("it holds Python code, which is never opened" if opaque else "")
        at = Site(context, layer, args, kwargs)
        if _LOST in at.flows and function not in (_model, _time_distributed):
            return _rehearse(function, at)
        return _results(function, at)

    flows = context.builder.layer(layer.path or layer.name, layer.class_name, run)
    return [_LOST] if flows is MISSING or not flows else flows


def _results(function: LayerFunction, at: Site) -> list[Flow]:
    if at.layer.kind:
        at.refuse_constants()
    result = function(at)
    at.refuse_unread()
    return [Flow(result)] if isinstance(result, Value) else flat(result)


def _rehearse(function: LayerFunction, at: Site) -> list[Flow]:
    """After an unsupported layer shapes are unknown, but a layer's options can still be judged."""
    for rank in (3, 4, 5, 2):
        stand_in = Flow(at.builder.fresh("unknown", at.builder.dtype, [None] * rank))
        args = [
            [stand_in if x is _LOST else x for x in arg] if isinstance(arg, list) else arg
            for arg in (stand_in if arg is _LOST else arg for arg in at.args)
        ]
        with suppress(Misfit, ValueError):
            _results(function, Site(at.context, at.layer, args, at.kwargs))
            break
    return [_LOST]


def _model(at: Site) -> list[Flow]:
    at.ignore("build_input_shape")
    flows, given = at.flows, at.keyword("mask")
    # Keras 3 records the inputs' own masks here, with None for those that have none.
    masks = given if isinstance(given, list) else [given] * len(flows)
    flows = [
        Flow(flow.value, mask.value) if isinstance(mask, Flow) else flow
        for flow, mask in zip(flows, masks, strict=True)
    ]
    if _LOST in flows:
        flows = [_LOST] * len(input_layers(at.layer))
    return run_model(at.context, at.layer, flows)


def _input(at: Site) -> Flow:
    """A nested model converts its input to the stated type, and to the rank by an axis of 1."""
    at.ignore("sparse", "ragged", "optional", "batch_size")
    x, shape, dtype = at.raw, at.option("batch_shape"), str(at.option("dtype"))
    if shape and x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = shaping.squeeze(x, -1)
    elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
        x = shaping.unsqueeze(x, -1)
    return Flow(x.cast(np.dtype(dtype)) if dtype.startswith("int") else x, at.mask)


def _time_distributed(at: Site) -> list[Flow]:
    (inner,) = at.layer.layers
    if _LOST in at.flows:
        call_layer(at.context, inner, [_LOST], {})
    x, mask = at.flows[0].value, at.mask
    if x.rank < 2 or (mask and mask.rank < 2):
        raise Misfit(f"its input {x} is no batch of sequences")
    if mask and at.release < (2, 4) and _has_fixed_batch(at.context.document.model):
        raise Unsupported("a mask with a fixed batch size, before Keras 2.4")
    masks = [mask, *(flow.mask for flow in at.flows[1:])]
    steps = [
        Flow(shaping.regroup(flow.value, 0, 2), own and shaping.regroup(own, 0, 2))
        for flow, own in zip(at.flows, masks, strict=True)
    ]

    def apart(y: Value) -> Value:
        return shaping.reshape(y, [*shaping.sizes(x)[:2], *shaping.sizes(y)[1:]])

    results = []
    for y, inner_mask in call_layer(at.context, inner, [steps] if steps[1:] else list(steps), {}):
        if at.release >= (3,):
            results.append(Flow(apart(y), handed_on(at, mask)))
        elif inner_mask and inner_mask is not steps[0].mask:
            results.append(Flow(apart(y), apart(inner_mask)))
        else:
            kept = mask if inner_mask or not mask else any_along(mask, range(2, mask.rank))
            results.append(Flow(apart(y), kept))
    return results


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
    **recurrent.LAYERS,
    **reshaping.LAYERS,
    **spatial.LAYERS,
}
