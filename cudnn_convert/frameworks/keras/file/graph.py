"""The order of a functional model's calls and layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.keras.file.model import KerasLayer, Port, ports_in

NumberedCall = tuple[KerasLayer, int]
"""A layer and the index of one of its calls."""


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


def _depths(model: KerasLayer, finished: list[NumberedCall]) -> dict[NumberedCall, int]:
    """How far each call is from the outputs, in the order in which Keras meets them."""
    by_name = {layer.name: layer for layer in model.layers}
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
    if isinstance(given, list):
        return [leaf for item in given for leaf in _leaves(item)]
    return [given]


def _leaves(value: Any) -> list[Any]:
    return ports_in(value) if isinstance(value, list | dict) else [value]


def _traverse(model: KerasLayer) -> tuple[list[NumberedCall], list[KerasLayer]]:
    """Depth first from the outputs: calls as they are finished, and layers as they are met."""
    by_name = {layer.name: layer for layer in model.layers}

    def nodes(ports: list[Port]) -> Iterator[NumberedCall]:
        for port in ports:
            layer = by_name.get(port.layer)
            count = len(layer.calls) or layer.kind == "InputLayer" if layer else 0
            if layer is None or not 0 <= port.call < count or port.output < 0:
                raise UnreadableSource(
                    f"the model's config is damaged: {model.name} has no call {port.call} "
                    f"of a layer {port.layer}"
                )
            yield layer, port.call

    ends = ports_in(model.inputs), ports_in(model.outputs)
    if not all(ends):
        raise UnreadableSource(
            f"the model's config is damaged: {model.name} lacks an input or output"
        )
    list(nodes([*ends[0], *(p for each in model.layers for c in each.calls for p in c.ports)]))
    finished: dict[NumberedCall, None] = {}
    visited: dict[KerasLayer, None] = {}
    trail: dict[NumberedCall | None, Iterator[NumberedCall]] = {None: nodes(ends[1])}
    while trail:
        current = next(reversed(trail))
        node = next(trail[current], None)
        if node is None:
            trail.popitem()
            finished |= {current: None} if current else {}
        elif node in trail:
            raise UnreadableSource(f"the model's config is damaged: {node[0].name} feeds itself")
        elif node not in finished:
            layer, index = node
            visited[layer] = None
            trail[node] = nodes(layer.calls[index].ports if layer.calls else [])
    return list(finished), list(visited)
