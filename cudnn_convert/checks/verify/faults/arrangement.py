"""The right values in the wrong places: gates in another order, matrices reshaped."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from cudnn_convert.checks.verify.faults.fault import Fault, by_gate, on_parts
from cudnn_convert.checks.verify.network import Unit
from cudnn_convert.core.arrays import Array, copy_into

_MATRICES = {"w": "input matrix", "r": "recurrent matrix", "projection": "projection"}
_GATE_NAMES = {
    "ifgo": ("input", "forget", "candidate", "output"),
    "rzn": ("reset", "update", "candidate"),
}
_USUAL_ORDERS = {"ifgo": ("igfo", "ifog", "iofg", "igof"), "rzn": ("zrn",)}
"""TensorFlow's and CNTK's, Torch7's and SINGA's, ONNX's and its inverse; Keras's and ONNX's GRU."""


def gate_order_faults(gates: str) -> Iterator[Fault]:
    if len(gates) == 1:
        return
    usual = _USUAL_ORDERS[gates]
    every = dict.fromkeys([*usual, *map("".join, itertools.permutations(gates))])
    names = dict(zip(gates, _GATE_NAMES[gates], strict=True))
    for orders, parts, scope in (
        (every, ("w", "r", "bw", "br"), ""),
        (usual, ("w", "r"), " in its matrices"),
        (usual, ("bw", "br"), " in its biases"),
        (usual, ("w",), " in its input matrix"),
        (usual, ("r",), " in its recurrent matrix"),
    ):
        for order in filter(gates.__ne__, orders):
            text = (
                f"the gates are in another order: {{bad}} has {', '.join(order)} "
                f"({', '.join(names[gate] for gate in order)}){scope} where {', '.join(gates)} "
                "is expected"
            )
            blocks = [order.index(gate) for gate in gates]
            fix = f"split the rows into {len(gates)} blocks, and take them in the order {blocks}"
            plant = on_parts(parts, functools.partial(_reorder, gates, order))
            undo = on_parts(parts, functools.partial(_reorder, order, gates))
            hides = "reshaped" * (order in usual and not scope)
            yield Fault(
                "gate_order",
                text,
                plant,
                undo,
                mutual=True,
                hides=hides,
                rare=not hides,
                fix=fix,
                moves_matrices="bw" not in parts or not scope,
            )
    if gates == "ifgo":
        # TensorFlow's forget gate is the third.
        text = "a forget bias of 1 is added to the candidate in {bad}, not to the forget gate"
        plant, undo = (
            on_parts(("bw",), functools.partial(lambda s, b: b + by_gate(b, (0, -s, s, 0)), sign))
            for sign in (1, -1)
        )
        yield Fault("forget_bias", text, plant, undo)


def swapped_matrices() -> Fault:
    """Matrices of different widths are swapped by cutting a joined kernel at the wrong end."""

    def cut_anew(forward: bool, unit: Unit) -> Unit:
        w, r = unit.arrays["w"], unit.arrays["r"]
        if w.shape == r.shape:
            return unit.changed(w=r, r=w)
        if forward:
            r, w = np.hsplit(np.hstack([w, r]), [r.shape[1]])
        else:
            w, r = np.hsplit(np.hstack([r, w]), [w.shape[1]])
        return unit.changed(w=w, r=r)

    text = "weight_ih and weight_hh are swapped in {bad}"
    plant, undo = (functools.partial(cut_anew, forward) for forward in (True, False))
    return Fault("matrices_swapped", text, plant, undo, moves_matrices=True)


def reshape_faults(gates: str) -> Iterator[Fault]:
    """A whole matrix may be reshaped while its gates are still in another framework's order."""
    ways = [(gates, 1), *((order, 1) for order in _USUAL_ORDERS.get(gates, ()))]
    ways += [(gates, len(gates))] * (len(gates) > 1)
    groups = (("w", "r"), ("w",), ("r",), ("projection",), ("w", "r", "projection"))
    for (order, blocks), parts, outward in itertools.product(ways, groups, (True, False)):
        if "projection" in parts and (order, blocks) != ("ifgo", 1):
            continue
        which = " and ".join(_MATRICES[part] for part in parts)
        text = f"a matrix is reshaped instead of transposed: the {which} of {{bad}}"
        plant, undo = (
            on_parts(parts, functools.partial(_reshaped, gates, order, blocks, way))
            for way in (outward, not outward)
        )
        text += ", gate by gate" * (blocks > 1)
        hides = "gate_order" * (order == gates and parts in groups[:2])
        yield Fault(
            "reshaped",
            text,
            plant,
            undo,
            mutual=True,
            hides=hides,
            rare=order != gates,
            moves_matrices=parts != ("projection",),
        )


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
