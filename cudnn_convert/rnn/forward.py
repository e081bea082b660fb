"""A NumPy forward pass from a zero state. Sequences are (time, batch, features)."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack, Variant


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "linear": lambda x: x,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "elu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
}


def can_run(variant: Variant) -> bool:
    known = {None, "hard_sigmoid", *_ACTIVATIONS}
    return not variant.opaque and {variant.activation, variant.recurrent_activation} <= known


def run_stack(stack: Stack, x: Array, lengths: Array | None = None) -> Array:
    """The whole output, forward half first, in the dtype of `x`; zero past a row's length."""
    if not can_run(stack.variant):
        raise Refused(f"{stack.name} cannot be run here: it has {' and '.join(stack.departures())}")
    for layer in stack.layers:
        halves = []
        for direction, weights in enumerate(layer):
            arrays, backwards = load_cell(weights, x.dtype), stack.runs_backwards(direction)
            halves.append(run_cell(stack.cell, stack.variant, arrays, x, backwards, lengths))
        x = np.concatenate(halves, axis=2)
    return x


def load_cell(weights: CellWeights, dtype: np.dtype) -> dict[str, Array]:
    """A cell's arrays by their names in `CellWeights`."""
    return {part: t.load().astype(dtype, copy=False) for part, t in weights.tensors().items()}


def run_cell(
    cell: Cell,
    variant: Variant,
    arrays: Mapping[str, Array],
    x: Array,
    backwards: bool = False,
    lengths: Array | None = None,
) -> Array:
    """One direction of one layer. Output t belongs to input t in either direction."""
    steps, batch, inputs = x.shape
    # A mapped matrix may be unaligned, and NumPy would then copy it anew at every step.
    arrays = {part: np.require(array, x.dtype, "A") for part, array in arrays.items()}
    w, r = arrays["w"], arrays["r"]
    step = _STEPS.get(cell, _rnn_step)
    h = np.zeros((batch, r.shape[1]), x.dtype)
    c = np.zeros((batch, r.shape[0] // 4), x.dtype)
    y = np.zeros((steps, *h.shape), x.dtype)
    activation = _activation(
        variant.activation or ("relu" if cell == "rnn_relu" else "tanh"), variant
    )
    gate = _activation(variant.recurrent_activation, variant)
    with np.errstate(all="ignore"):
        driven = (x.reshape(-1, inputs) @ w.T).reshape(steps, batch, len(w)) + arrays.get("bw", 0)
        for t in reversed(range(steps)) if backwards else range(steps):
            new_h, new_c = step(arrays, variant, activation, gate, driven[t], h, c)
            live = np.s_[:] if lengths is None else t < lengths
            y[t, live] = h[live] = new_h[live]
            c[live] = new_c[live]
    return y


_Function = Callable[[Array], Array]
_Arrays = Mapping[str, Array]


def _activation(name: str, variant: Variant) -> _Function:
    if name == "hard_sigmoid":
        return lambda x: np.clip(variant.hard_sigmoid_slope * x + 0.5, 0, 1)
    return _ACTIVATIONS[name]


def _recurrent(arrays: _Arrays, h: Array) -> Array:
    product: Array = h @ arrays["r"].T + arrays.get("br", 0)
    return product


def _rnn_step(
    arrays: _Arrays, _: Variant, act: _Function, __: _Function, a: Array, h: Array, c: Array
) -> tuple[Array, Array]:
    return act(a + _recurrent(arrays, h)), c


def _lstm_step(
    arrays: _Arrays, variant: Variant, act: _Function, gate: _Function, a: Array, h: Array, c: Array
) -> tuple[Array, Array]:
    i, f, g, o = np.split(a + _recurrent(arrays, h), 4, axis=1)
    peepholes = arrays.get("peepholes")
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = gate(f) * c + gate(i) * act(g)
    if variant.cell_clip is not None:
        c = np.clip(c, -variant.cell_clip, variant.cell_clip)
    if peepholes is not None:
        o = o + peepholes[2] * c
    h = gate(o) * act(c)
    return (h @ arrays["projection"].T if "projection" in arrays else h), c


def _gru_step(
    arrays: _Arrays, variant: Variant, act: _Function, gate: _Function, a: Array, h: Array, c: Array
) -> tuple[Array, Array]:
    a_r, a_z, a_n = np.split(a, 3, axis=1)
    u_r, u_z, u_n = np.split(_recurrent(arrays, h), 3, axis=1)
    reset, update = gate(a_r + u_r), gate(a_z + u_z)
    if variant.reset_before:
        candidate = act(a_n + np.split(_recurrent(arrays, reset * h), 3, axis=1)[2])
    else:
        candidate = act(a_n + reset * u_n)
    return (1 - update) * candidate + update * h, c


_STEPS = {"lstm": _lstm_step, "gru": _gru_step}
