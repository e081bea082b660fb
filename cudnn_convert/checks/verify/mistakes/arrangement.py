"""The right values in the wrong places: gates in another order, matrices reshaped."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from cudnn_convert.checks.verify.flatten_order import flatten_order
from cudnn_convert.checks.verify.mistakes.mistake import Mistake, by_gate, on_parts
from cudnn_convert.checks.verify.network import LoadedCell
from cudnn_convert.core.arrays import Array, copy_into

_MATRICES = {"w": "input matrix", "r": "recurrent matrix", "projection": "projection"}
_GATE_NAMES = {
    "ifgo": ("input", "forget", "candidate", "output"),
    "rzn": ("reset", "update", "candidate"),
}
_USUAL_ORDERS = {"ifgo": ("igfo", "ifog", "iofg", "igof"), "rzn": ("zrn",)}
"""TensorFlow's and CNTK's, Torch7's and SINGA's, ONNX's and its inverse; Keras's and ONNX's GRU."""


def gate_order_mistakes(gates: str) -> Iterator[Mistake]:
    if len(gates) == 1:
        return
    usual = _USUAL_ORDERS[gates]
    every = dict.fromkeys([*usual, *map("".join, itertools.permutations(gates))])
    names = dict(zip(gates, _GATE_NAMES[gates], strict=True))
    for orders, parts, where in (
        (every, ("w", "r", "bw", "br"), ""),
        (usual, ("w", "r"), " in its matrices"),
        (usual, ("bw", "br"), " in its biases"),
        (usual, ("w",), " in its input matrix"),
        (usual, ("r",), " in its recurrent matrix"),
    ):
        for order in filter(gates.__ne__, orders):
            text = (
                f"the gates are in another order: {{bad}} has {', '.join(order)} "
                f"({', '.join(names[gate] for gate in order)}){where} where {', '.join(gates)} "
                "is expected"
            )
            blocks = [order.index(gate) for gate in gates]
            fix = f"split the rows into {len(gates)} blocks, and take them in the order {blocks}"
            make = on_parts(parts, functools.partial(_reorder, gates, order))
            undo = on_parts(parts, functools.partial(_reorder, order, gates))
            is_common = order in usual and not where
            yield Mistake(
                "gate_order",
                text,
                make,
                undo,
                symmetric=True,
                often_with="reshaped" if is_common else "",
                rare=not is_common,
                fix=fix,
                moves_matrices="bw" not in parts or not where,
            )
    if gates == "ifgo":
        # TensorFlow's forget gate is the third.
        text = "a forget bias of 1 is added to the candidate in {bad}, not to the forget gate"
        make = on_parts(("bw",), lambda bias: bias + by_gate(bias, (0, -1, 1, 0)))
        undo = on_parts(("bw",), lambda bias: bias - by_gate(bias, (0, -1, 1, 0)))
        yield Mistake("forget_bias", text, make, undo)


def swapped_matrices() -> Mistake:
    """Matrices of different widths are swapped by cutting a joined kernel at the wrong end."""

    def cut_anew(forward: bool, cell: LoadedCell) -> LoadedCell:
        w, r = cell.arrays["w"], cell.arrays["r"]
        if w.shape == r.shape:
            return cell.changed(w=r, r=w)
        if forward:
            r, w = np.hsplit(np.hstack([w, r]), [r.shape[1]])
        else:
            w, r = np.hsplit(np.hstack([r, w]), [w.shape[1]])
        return cell.changed(w=w, r=r)

    text = "weight_ih and weight_hh are swapped in {bad}"
    make, undo = (functools.partial(cut_anew, forward) for forward in (True, False))
    return Mistake("matrices_swapped", text, make, undo, moves_matrices=True)


def reshape_mistakes(gates: str) -> Iterator[Mistake]:
    """A whole matrix may be reshaped while its gates are still in another framework's order."""
    ways = [(gates, 1), *((order, 1) for order in _USUAL_ORDERS.get(gates, ()))]
    if len(gates) > 1:
        ways.append((gates, len(gates)))
    groups = (("w", "r"), ("w",), ("r",), ("projection",), ("w", "r", "projection"))
    for (order, blocks), parts, outward in itertools.product(ways, groups, (True, False)):
        if "projection" in parts and (order, blocks) != ("ifgo", 1):
            continue
        which = " and ".join(_MATRICES[part] for part in parts)
        text = f"a matrix is reshaped instead of transposed: the {which} of {{bad}}"
        make, undo = (
            on_parts(parts, functools.partial(_reshaped, gates, order, blocks, way))
            for way in (outward, not outward)
        )
        is_common = order == gates and parts in groups[:2]
        yield Mistake(
            "reshaped",
            f"{text}, gate by gate" if blocks > 1 else text,
            make,
            undo,
            symmetric=True,
            often_with="gate_order" if is_common else "",
            rare=order != gates,
            moves_matrices=parts != ("projection",),
        )


def flatten_order_mistakes(cell: LoadedCell, other: LoadedCell) -> Iterator[Mistake]:
    """The layers before the stack may flatten their axes in another order on each side."""
    if order := flatten_order(cell.arrays["w"], other.arrays["w"]):
        text = f"the input matrix of {{bad}} has {order}"
        yield Mistake("flatten_order", text, on_parts(("w",), order.apply))


def _reorder(old: str, new: str, array: Array) -> Array:
    if old == new:
        return array
    blocks = array.reshape(len(old), -1, *array.shape[1:])
    return blocks[[old.index(gate) for gate in new]].reshape(array.shape)


def _reshaped(gates: str, order: str, count: int, outward: bool, matrix: Array) -> Array:
    blocks = _reorder(gates, order, matrix).reshape(count, -1, matrix.shape[1])
    if not outward:
        blocks = blocks.reshape(count, matrix.shape[1], -1)
    turned = np.empty((count, blocks.shape[2], blocks.shape[1]), matrix.dtype)
    for index in range(count):
        copy_into(turned[index], blocks[index].T)
    del blocks  # it may be a copy, and another one follows
    return _reorder(order, gates, turned.reshape(matrix.shape))
