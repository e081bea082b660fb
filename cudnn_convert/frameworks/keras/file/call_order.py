"""The order of a functional model's calls and layers."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from cudnn_convert.core.ordering import strong_components
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, KerasPort, leaves, ports_in

NumberedCall = tuple[KerasLayer, int]
"""A layer and the index of one of its calls."""


def damaged(problem: str) -> UnreadableSource:
    return UnreadableSource(f"the model's config is damaged: {problem}")


def check_wiring(model: KerasLayer) -> None:
    """Every tensor that a functional model mentions must come from a call, and without a loop."""
    inputs, outputs, by_name = ports_in(model.inputs), ports_in(model.outputs), model.by_name()
    if not inputs or not outputs:
        raise damaged(f"{model.name} lacks an input or output")
    for port in (*inputs, *used_ports(model)):
        layer = by_name.get(port.layer)
        count = 0 if layer is None else 1 if layer.kind == "InputLayer" else len(layer.calls)
        if not 0 <= port.call < count or port.output < 0:
            raise damaged(f"{model.name} has no call {port.call} of a layer {port.layer}")
    _traverse(model)


def used_ports(model: KerasLayer) -> list[KerasPort]:
    """The tensors that a functional model's layers take, and its outputs."""
    taken = [port for layer in model.layers for call in layer.calls for port in call.ports]
    return taken + ports_in(model.outputs)


def calls_in_order(model: KerasLayer) -> list[NumberedCall]:
    """The calls that the outputs need, each after those that feed it. Input layers have none."""
    return [(layer, index) for layer, index in _traverse(model)[0] if layer.calls]


def layers_by_depth(model: KerasLayer) -> list[KerasLayer]:
    """The order that Keras gives `model.layers` on loading, and pairs them with weights by.

    The layers furthest from the outputs come first.
    """
    finished, visited = _traverse(model)
    depth: dict[KerasLayer, int] = {}
    for (layer, _), steps in _depths(model, finished).items():
        depth[layer] = max(depth.get(layer, 0), steps)
    unused_inputs = [layer for layer in model.layers if layer not in depth and not layer.calls]
    return [*sorted(visited, key=lambda layer: -depth[layer]), *unused_inputs]


def calls_as_run(model: KerasLayer) -> list[NumberedCall]:
    """The very order in which Keras runs the calls: those furthest from the outputs first."""
    depth = _depths(model, _traverse(model)[0])
    return sorted((node for node in depth if node[0].calls), key=lambda node: -depth[node])


def graph_of(
    model: KerasLayer,
) -> tuple[list[tuple[KerasLayer, int, Call]], list[KerasPort], list[KerasPort]]:
    """Calls in order, inputs and outputs, of a Sequential too."""
    if model.kind == "Functional":
        calls = [(layer, index, layer.calls[index]) for layer, index in calls_as_run(model)]
        return calls, ports_in(model.inputs), ports_in(model.outputs)
    layers = [layer for layer in model.layers if layer.kind != "InputLayer"]
    start = model.layers[0].name if len(layers) < len(model.layers) else ""
    chain = [KerasPort(start), *(KerasPort(layer.name) for layer in layers)]
    calls = [(layer, 0, Call([port])) for layer, port in zip(layers, chain, strict=False)]
    return calls, chain[:1], chain[-1:]


def _depths(model: KerasLayer, finished: list[NumberedCall]) -> dict[NumberedCall, int]:
    """How far each call is from the outputs, in the order in which Keras meets them."""
    by_name = model.by_name()
    depth: dict[NumberedCall, int] = defaultdict(int)
    of_layer: dict[KerasLayer, int] = defaultdict(int)
    for layer, index in reversed(finished):
        depth[layer, index] = of_layer[layer] = max(of_layer[layer], depth[layer, index])
        for port in layer.calls[index].ports if layer.calls else ():
            node = by_name[port.layer], port.call
            depth[node] = max(depth[node], of_layer[layer] + 1)
    return depth


def bound_inputs(model: KerasLayer, given: Any, release: tuple[int, ...]) -> list[Any]:
    """What a nested model is called with, as a flat list in the order of its inputs.

    A dict is matched with the inputs' keys or names. Keras 3.4 to 3.6 only sort it by its keys.
    """
    if isinstance(given, dict):
        keyed = isinstance(model.inputs, dict)
        names = sorted(model.inputs) if keyed else [port.layer for port in ports_in(model.inputs)]
        by_name = names and set(names) <= given.keys() and not (3, 4) <= release < (3, 7)
        given = [given[key] for key in (names if by_name else sorted(given))]
    return leaves(given)


def _traverse(model: KerasLayer) -> tuple[list[NumberedCall], list[KerasLayer]]:
    """Depth first from the outputs: calls as they are finished, and layers as they are met."""
    by_name = model.by_name()
    visited: dict[KerasLayer, None] = {}

    def makers(ports: list[KerasPort]) -> list[NumberedCall]:
        return [(by_name[port.layer], port.call) for port in ports]

    def visit(call: NumberedCall) -> list[NumberedCall]:
        layer, index = call
        visited[layer] = None
        return makers(layer.calls[index].ports) if layer.calls else []

    finished = []
    for call, *loop in strong_components(makers(ports_in(model.outputs)), visit):
        if loop or call in visit(call):
            raise damaged(f"{call[0].name} feeds itself")
        finished.append(call)
    return finished, list(visited)
