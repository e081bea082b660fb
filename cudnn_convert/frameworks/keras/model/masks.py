"""Arithmetic on Keras's boolean masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudnn_convert.frameworks.keras.model.calls import KerasCall
from cudnn_convert.graph import functional
from cudnn_convert.graph.nodes import BOOL, Value

_COUNT = np.dtype(np.int32)


def any_along(mask: Value, axes: Sequence[int], keep: bool = False) -> Value:
    if not axes:
        return mask
    return functional.reduce(mask.cast(BOOL).cast(_COUNT), "Max", axes, keep).cast(BOOL)


def all_along(mask: Value, axes: Sequence[int], keep: bool = False) -> Value:
    return functional.reduce(mask.cast(BOOL).cast(_COUNT), "Min", axes, keep).cast(BOOL)


def differs(x: Value, number: float) -> Value:
    return x.op("Equal", x.like(number)).op("Not")


def zeroed(x: Value, keep: Value) -> Value:
    return keep.op("Where", x, x.like(0))


def handed_on(at: KerasCall) -> Value | None:
    """The mask that a recurrent layer or TimeDistributed leaves on its output."""
    mask = at.onward_mask
    if mask and at.release >= (3, 16):
        at.hint(f"the mask ends here, as it does in Keras {at.context.document.version}")
        return None
    return mask
