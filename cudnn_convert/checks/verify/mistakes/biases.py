"""Biases that were dropped, doubled, wrongly summed or shifted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.mistakes.mistake import Change, Mistake, by_gate, on_parts
from cudnn_convert.checks.verify.network import LoadedCell
from cudnn_convert.core.arrays import Array

_NewBiases: TypeAlias = Callable[[Array, Array], tuple[Array, Array] | None]
"""From the input and the recurrent bias to their new values; None if it does not apply."""


def forget_bias_starts(is_lstm: bool) -> tuple[int, ...]:
    """By how much a cell's two biases may differ in the forget gate when training starts."""
    return (0, 1, -1) if is_lstm else (0,)


def with_twin_bias(part: str, start: float, cell: LoadedCell) -> LoadedCell | None:
    """Restores a bias that is all zeros from the other one.

    Both get the same gradient, so training keeps them equal, except for a forget bias.
    """
    other = cell.arrays["br" if part == "bw" else "bw"]
    if cell.arrays[part].any() or not other.any():
        return None
    return cell.changed(**{part: other + by_gate(other, (0, start, 0, 0)) if start else other})


def bias_mistakes(gates: str) -> Iterator[Mistake]:
    lacks = "a bias is dropped: {bad} lacks "
    recurrent, first = lacks + "the recurrent bias (bias_hh)", lacks + "the input bias (bias_ih)"
    yield _mistake("bias_dropped", lacks + "its biases", lambda w, r: (0 * w, 0 * r))
    yield _mistake("bias_dropped", recurrent, lambda w, r: (w, 0 * r))
    yield _mistake("bias_dropped", first, lambda w, r: (0 * w, r))
    for start in forget_bias_starts(is_lstm=gates == "ifgo"):
        for text, part in ((recurrent, "br"), (first, "bw")):
            yield Mistake(
                "bias_dropped", text, None, functools.partial(with_twin_bias, part, start)
            )
    doubled, summed = "the bias is doubled: ", "the biases are wrongly summed: "
    twice = _mistake(
        "bias_doubled",
        doubled + "{bad} has twice that of {good} (or two biases were averaged in {good})",
        lambda w, r: (2 * w, 2 * r),
        lambda w, r: (w / 2, r / 2),
    )
    yield replace(twice, fix="make the sum of the two biases the same on both sides")
    yield _mistake(
        "bias_doubled",
        doubled + "{bad} has the whole bias in both of its places",
        lambda w, r: (w + r, w + r),
        lambda w, r: (w, 0 * r) if (w == r).all() else None,
    )

    def contains(total: Array, part: Array) -> bool:
        """Outside a GRU, taking the part from the total equals dropping it: go by the values."""
        return gates == "rzn" or bool(total @ part > 0.45 * (part @ part))

    for which, make, undo in (
        ("recurrent", lambda w, r: (w + r, r), lambda w, r: (w - r, r) if contains(w, r) else None),
        ("input", lambda w, r: (w, w + r), lambda w, r: (w, r - w) if contains(r, w) else None),
    ):
        text = doubled + f"{{bad}} has the {which} bias both in the sum and on its own"
        yield _mistake("bias_doubled", text, make, undo)
    if gates == "rzn":
        text = "a bias is dropped: {bad} lacks the candidate's recurrent bias"
        yield _mistake("bias_dropped", text, lambda w, r: (w, r * by_gate(r, (1, 1, 0))))
        text = summed + "{bad} merges the GRU candidate's two, which the reset gate keeps apart"
        yield _mistake("bias_summed", text, lambda w, r: (w + r, 0 * r))
        yield _mistake("bias_summed", text, lambda w, r: (0 * w, w + r))
        yield _mistake("bias_summed", text, lambda w, r: ((w + r) / 2, (w + r) / 2))
        text = summed + "the input and recurrent biases have changed places in {bad}"
        yield _self_inverse(text, lambda w, r: (r, w))
    text = summed + "{bad} subtracts one from the other"
    yield _self_inverse(text, lambda w, r: (w, -r))
    for how, axes in (("neighbouring values", (-1, 2, 1)), ("whole gates", (len(gates), 2, -1))):
        yield _mistake(
            "bias_summed",
            summed + f"{{bad}} pairs {how} of the joined vector, not its two halves",
            functools.partial(_interleaved, axes),
        )


def forget_bias_mistake(value: float, measured: bool = False) -> Mistake:
    def shift(amount: float) -> Change:
        return on_parts(("bw",), lambda bias: bias + by_gate(bias, (0, amount, 0, 0)))

    text = (
        f"a forget bias of {value:.3g} is added in {{bad}} that {{good}} does not have"
        if value > 0
        else f"a forget bias of {-value:.3g} is missing from {{bad}}"
    )
    verb = f"subtract {value:.3g} from" if value > 0 else f"add {-value:.3g} to"
    fix = f"{verb} the forget gate's part of one bias, the second quarter in torch.nn"
    undo = None if measured else shift(-value)
    return Mistake("forget_bias", text, shift(value), undo, symmetric=True, fix=fix)


def _mistake(kind: str, text: str, make: _NewBiases, undo: _NewBiases | None = None) -> Mistake:
    return Mistake(kind, text, _on_biases(make), _on_biases(undo) if undo else None)


def _self_inverse(text: str, change: _NewBiases) -> Mistake:
    return replace(_mistake("bias_summed", text, change, change), symmetric=True)


def _on_biases(function: _NewBiases) -> Change:
    def change(cell: LoadedCell) -> LoadedCell | None:
        old = cell.arrays["bw"], cell.arrays["br"]
        new = function(*old)
        if new is None or all(map(np.array_equal, old, new)):
            return None
        return cell.changed(bw=new[0], br=new[1])

    return change


def _interleaved(axes: tuple[int, ...], first: Array, second: Array) -> tuple[Array, Array]:
    pairs = np.concatenate([first, second]).reshape(axes)
    return pairs[:, 0].ravel(), pairs[:, 1].ravel()
