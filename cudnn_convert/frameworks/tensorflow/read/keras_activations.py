"""Checks the activation that a Keras config names against what the graph computes.

Keras 2 saves a user's function by its bare name, so a `gelu` there need not be Keras's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.frameworks.tensorflow.dataflow.constants import scalar
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin, reach
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES

LATE_BUILT_INS = frozenset({"gelu", "swish", "silu", "mish"})
"""People wrote these themselves before Keras had them."""

_SAMPLES = np.linspace(-8, 8, 161)
_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Cast": np.asarray,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "ClipByValue": np.clip,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Exp": np.exp,
    "Erf": _erf,
    "Erfc": lambda x: 1 - _erf(x),
    "Neg": np.negative,
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "Softmax": lambda x: np.exp(x) / np.exp(x).sum(),
}
_BUILT_IN: dict[str, Callable[[Array], Any]] = {
    **{
        kind.lower(): _OPS[kind]
        for kind in ("Tanh", "Sigmoid", "Relu", "Elu", "Selu", "Softplus", "Softsign", "Softmax")
    },
    **dict.fromkeys(("swish", "silu"), lambda x: x * _sigmoid(x)),
    "linear": np.asarray,
    "exponential": np.exp,
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "mish": lambda x: x * np.tanh(_softplus(x)),
}
"""Keras 2's."""
_WITHIN_STEP = frozenset(
    {*_OPS, "BiasAdd", "Split", "SplitV", "StridedSlice", "Identity", "IdentityN"}
)
_DEEPEST = 20


def applies_built_in(product: Op, name: str) -> bool:
    """Whether the step with this product puts a gate through Keras's function of this name."""

    @cache
    def curve(edge: Edge, depth: int = 0) -> tuple[Edge | None, Any]:
        """The one tensor that the edge is a function of, if any, and that function's values."""
        edge = origin(edge)
        if (number := scalar(edge)) is not None:
            return None, number
        if edge.op.kind in _OPS and depth < _DEEPEST:
            operands = [curve(each, depth + 1) for each in edge.op.inputs]
            if len(arguments := {argument for argument, _ in operands if argument}) <= 1:
                return next(iter(arguments), None), _OPS[edge.op.kind](*(y for _, y in operands))
        return edge, _SAMPLES

    def is_complete(op: Op) -> bool:
        """Whether the function ends here, and does not go on in a further op."""
        users = [user for user in op.consumers if not user.kind.startswith("IdentityN")]
        argument = curve(Edge(op))[0]
        return not users or any(
            user.kind not in _OPS or curve(Edge(user))[0] != argument for user in users
        )

    if name not in _BUILT_IN:
        return False
    step = reach([product], lambda op: [user for user in op.consumers if user.kind in _WITHIN_STEP])
    expected = _BUILT_IN[name](_SAMPLES)
    # Half precision rounds the constants.
    is_half = DTYPES[product.attribute("T", "type")].itemsize == 2
    return any(
        np.allclose(curve(Edge(op))[1], expected, 0, 2e-2 if is_half else 1e-6) and is_complete(op)
        for op in step
        if op.kind in _OPS or name == "linear"
    )
