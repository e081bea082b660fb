"""Follows a sequence through the nodes that only move its axes or reverse its time."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cudnn_convert.frameworks.mxnet.file.symbol import Ref, Symbol, SymbolNode, passed_through

_RANK = 3


@dataclass(frozen=True)
class Route:
    """The way from one value to another that holds the same numbers."""

    end: Ref
    axes: tuple[int, ...]
    """Where the followed axes are at the end. The first is time."""
    nodes: tuple[SymbolNode, ...] = ()
    reversal: SymbolNode | None = None
    """The node that reverses time. A route ends before a second one."""
    first_move: tuple[int, ...] | None = None
    """Where the axes were after they first moved."""

    @property
    def lengths(self) -> Ref | None:
        """Within which the rows are reversed."""
        node = self.reversal
        return node.inputs[-1] if node and node.flag("use_sequence_length") else None


def route_back(ref: Ref, axes: tuple[int, ...] = (0, 1, 2)) -> Route:
    """To where the value comes from."""
    route = Route(ref, tuple(axis % _RANK for axis in axes))
    while (node := route.end.node).inputs and not route.end.output:
        longer = _through(route, node, passed_through(node) or node.inputs[0], axis_order(node))
        if longer is None:
            break
        route = longer
    return route


def route_on(ref: Ref, symbol: Symbol) -> Route:
    """To where the value goes, for as long as it has only one use."""
    route = Route(ref, (0, 1, 2))
    while route.end not in symbol.heads and len(users := symbol.users_of(route.end)) == 1:
        node, order = users[0], axis_order(users[0])
        inverse = order and tuple(order.index(axis) for axis in range(_RANK))
        is_data = (passed_through(node) or node.inputs[0]) == route.end
        longer = _through(route, node, Ref(node), inverse) if is_data else None
        if longer is None:
            break
        route = longer
    return route


def reversed_axes(node: SymbolNode) -> list[int]:
    """Those that the node reads from their end, in any of MXNet's spellings."""
    if node.op == "SequenceReverse":
        return [node.integer("axis", 0)]
    if node.kind == "reverse":
        return list(node.integers("axis"))
    steps = node.bounds("step") if node.kind == "slice" else ()
    return [axis for axis, step in enumerate(steps) if step and step < 0]


def _through(
    route: Route, node: SymbolNode, end: Ref, order: tuple[int, ...] | None
) -> Route | None:
    longer = replace(route, end=end, nodes=(*route.nodes, node))
    if passed_through(node):
        return longer
    if order:
        axes = tuple(order[axis] for axis in route.axes)
        return replace(longer, axes=axes, first_move=route.first_move or axes)
    only_time = [axis % _RANK for axis in reversed_axes(node)] == [route.axes[0]]
    if only_time and not route.reversal and _keeps_every_element(node):
        return replace(longer, reversal=node)
    return None


def _keeps_every_element(node: SymbolNode) -> bool:
    if node.kind != "slice":
        return True
    whole_axis = ((None, 1), (0, 1), (None, -1), (-1, -1))  # as (begin, step)
    bounds = zip(node.bounds("begin"), node.bounds("end"), node.bounds("step"), strict=False)
    return all(end is None and (begin, step or 1) in whole_axis for begin, end, step in bounds)


def axis_order(node: SymbolNode, rank: int = _RANK) -> tuple[int, ...] | None:
    """The input's axis for each of the output's, if the node only moves so many axes."""
    order = list(range(rank))
    if node.kind == "SwapAxis":
        first, second = node.integer("dim1", 0), node.integer("dim2", 0)
        if not -rank <= min(first, second) <= max(first, second) < rank:
            return None
        order[first], order[second] = order[second], order[first]
        return tuple(order)
    if node.kind == "transpose":
        moved = tuple(axis % rank for axis in node.integers("axes") or reversed(order))
        return moved if sorted(moved) == order else None
    return None
