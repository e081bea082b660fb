"""Recognises the ops of `tf.nn.dropout`, in the spellings of TensorFlow 0.12 to 2."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.constants import is_zero, scalar
from cudnn_convert.frameworks.tensorflow.dataflow.ops import ADDITIONS, Edge, Op, operands

_DIVISIONS = ("Div", "RealDiv")


class DropoutOps(NamedTuple):
    x: Edge
    setting: Edge
    keeps: bool
    """Whether the setting is the share that is kept, and not the rate."""


def dropout_ops(op: Op) -> DropoutOps | None:
    """x / keep * floor(keep + noise), or x / (1 - rate) where noise >= rate."""
    if op.kind == "SelectV2" and is_zero(op.source(2)):
        mask, scaled = op.inputs[:2]
    elif op.kind == "Mul":
        scaled, mask = op.inputs
        (mask,) = operands(mask, "Cast") or [mask]  # from the comparison's booleans
    else:
        return None
    floored, compared = operands(mask, "Floor"), operands(mask, "GreaterEqual")
    pair = operands(floored[0], *ADDITIONS)[::-1] if floored else compared
    if not (pair and _is_uniform(pair[0]) and (scaling := operands(scaled, "Mul", *_DIVISIONS))):
        return None
    setting, (x, factor) = pair[1], scaling
    divides = not operands(scaled, "Mul")
    if (inverse := operands(factor, *_DIVISIONS)) and scalar(inverse[0]) == 1:
        factor, divides = inverse[1], not divides
    found = DropoutOps(x, setting, keeps=bool(floored))
    if compared and (kept := _complement(setting)):
        found = DropoutOps(x, kept, keeps=True)
    if divides and setting == (factor if floored else _complement(factor)):
        return found
    given, number = scalar(setting), scalar(factor)
    if given is None or not number:
        return None
    share = given if floored else 1 - given
    return found if math.isclose(share, number if divides else 1 / number, rel_tol=1e-2) else None


def _complement(edge: Edge) -> Edge | None:
    """p, if the edge is 1 - p."""
    difference = operands(edge, "Sub")
    return difference[1] if difference and scalar(difference[0]) == 1 else None


def _is_uniform(edge: Edge) -> bool:
    """Whether it is noise from 0 to 1. TensorFlow 1 scales that by 1 - 0 and adds 0."""
    if (shifted := operands(edge, *ADDITIONS)) and scalar(shifted[1]) == 0:
        edge = shifted[0]
    scaled = operands(edge, "Mul")
    if scaled and list(map(scalar, operands(scaled[1], "Sub"))) == [1, 0]:
        edge = scaled[0]
    return edge.op.kind == "RandomUniform"
