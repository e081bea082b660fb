"""Sorts a graph's nodes so that each follows those it depends on.

The search is depth first and uses no recursion, for which unrolled graphs are too deep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def dependency_order(roots: Iterable[T], inputs_of: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they depend on, for a graph without loops."""
    return [node for group in strong_components(roots, inputs_of) for node in group]


def strong_components(
    roots: Iterable[T], inputs_of: Callable[[T], Iterable[T]]
) -> Iterator[list[T]]:
    """Each node by itself, but the nodes of a loop together. This is Tarjan's algorithm."""
    unfinished: list[T] = []
    # By node, the lowest position in `unfinished` that it reaches.
    lowest: dict[T, float] = {}
    path: list[tuple[T, int, Iterator[T]]] = []

    def enter(node: T) -> None:
        lowest[node] = len(unfinished)
        path.append((node, len(unfinished), iter(inputs_of(node))))
        unfinished.append(node)

    for root in roots:
        if root not in lowest:
            enter(root)
        while path:
            node, position, inputs = path[-1]
            for other in inputs:
                if other not in lowest:
                    enter(other)
                    break
                lowest[node] = min(lowest[node], lowest[other])
            else:
                path.pop()
                if lowest[node] == position:
                    yield unfinished[position:]
                    lowest.update(dict.fromkeys(unfinished[position:], math.inf))
                    del unfinished[position:]
                else:
                    parent = path[-1][0]
                    lowest[parent] = min(lowest[parent], lowest[node])
