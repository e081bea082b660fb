"""The order of a functional model's calls and layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from cudnn_convert.errors import UnreadableSource
from cudnn_convert.formats.keras.model import KerasLayer, Port, ports_in

Node = tuple[KerasLayer, int]
"""A layer and the index of one of its calls."""


def calls_in_order(model: KerasLayer) -> list[Node]:
    """The calls that the outputs need, each after those that feed it. Input layers have none."""
    return [(layer, index) for layer, index in _traverse(model)[0] if layer.calls]


def layers_by_depth(model: KerasLayer) -> list[KerasLayer]:
    """The order that Keras gives `model.layers` on loading, and pairs them with weights by.

    The layers furthest from the outputs come first.
    """
    finished, visited = _traverse(model)
    by_name = {layer.name: layer for layer in model.layers}
    call_depth: dict[Node, int] = defaultdict(int)
    depth: dict[KerasLayer, int] = defaultdict(int)
    for layer, index in reversed(finished):
        depth[layer] = max(depth[layer], call_depth[layer, index])
        for port in layer.calls[index].ports if layer.calls else ():
            node = by_name[port.layer], port.call
            call_depth[node] = max(call_depth[node], depth[layer] + 1)
    unused_inputs = [layer for layer in model.layers if layer not in depth and not layer.calls]
    return [*sorted(visited, key=lambda layer: -depth[layer]), *unused_inputs]


def _traverse(model: KerasLayer) -> tuple[list[Node], list[KerasLayer]]:
    """Depth first from the outputs: calls as they are finished, and layers as they are met."""
    by_name = {layer.name: layer for layer in model.layers}

    def nodes(ports: list[Port]) -> Iterator[Node]:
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
    finished: dict[Node, None] = {}
    visited: dict[KerasLayer, None] = {}
    trail: dict[Node | None, Iterator[Node]] = {None: nodes(ends[1])}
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
