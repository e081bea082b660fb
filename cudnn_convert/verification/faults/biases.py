"""Biases that were dropped, doubled, wrongly summed or shifted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from cudnn_convert.arrays import Array
from cudnn_convert.verification.faults.fault import (
    Change,
    Fault,
    by_gate,
    on_parts,
)
from cudnn_convert.verification.network import Unit


def bias_faults(gates: str) -> Iterator[Fault]:
    _Pair: TypeAlias = Callable[[Array, Array], tuple[Array, Array] | None]

    def fault(kind: str, text: str, plant: _Pair, undo: _Pair | None = None) -> Fault:
        def lifted(function: _Pair) -> Change:
            def change(unit: Unit) -> Unit | None:
                old = unit.arrays["bw"], unit.arrays["br"]
                new = function(*old)
                if new is None or all(map(np.array_equal, old, new)):
                    return None
                return unit.changed(bw=new[0], br=new[1])

            return change

        return Fault(kind, text, lifted(plant), lifted(undo) if undo else None)

    def dropped(which: str, first: Any, second: Any) -> Fault:
        # Of two equal biases, it is likelier that one is a copy too many.
        return fault(
            "bias_dropped",
            f"a bias is dropped: {{bad}} lacks {which}",
            lambda w, r: None if first != second and (w == r).all() else (w * first, r * second),
        )

    yield dropped("its biases", 0, 0)
    yield dropped("the recurrent bias (bias_hh)", 1, 0)
    yield dropped("the input bias (bias_ih)", 0, 1)
    doubled, summed = "the bias is doubled: ", "the biases are wrongly summed: "
    yield fault(
        "bias_doubled",
        doubled + "{bad} has twice that of {good} (or two biases were averaged in {good})",
        lambda w, r: (2 * w, 2 * r),
        lambda w, r: (w / 2, r / 2),
    )
    yield fault(
        "bias_doubled",
        doubled + "{bad} has the whole bias in both of its places",
        lambda w, r: (w + r, w + r),
        lambda w, r: (w, 0 * r) if (w == r).all() else None,
    )

    def holds(total: Array, part: Array) -> bool:
        """Outside a GRU, taking the part from the total equals dropping it: go by their looks."""
        return gates == "rzn" or bool(total @ part > 0.45 * (part @ part))

    for which, plant, undo in (
        ("recurrent", lambda w, r: (w + r, r), lambda w, r: (w - r, r) if holds(w, r) else None),
        ("input", lambda w, r: (w, w + r), lambda w, r: (w, r - w) if holds(r, w) else None),
    ):
        text = doubled + f"{{bad}} has the {which} bias both in the sum and on its own"
        yield fault("bias_doubled", text, plant, undo)
    if gates == "rzn":
        text = "a bias is dropped: {bad} lacks the candidate's recurrent bias"
        yield fault("bias_dropped", text, lambda w, r: (w, r * by_gate(r, (1, 1, 0))))
        text = summed + "{bad} merges the GRU candidate's two, which the reset gate keeps apart"
        yield fault("bias_summed", text, lambda w, r: (w + r, 0 * r))
        yield fault("bias_summed", text, lambda w, r: (0 * w, w + r))
        yield fault("bias_summed", text, lambda w, r: ((w + r) / 2, (w + r) / 2))
        text = summed + "the input and recurrent biases have changed places in {bad}"
        yield replace(fault("bias_summed", text, *[lambda w, r: (r, w)] * 2), mutual=True)
    text = summed + "{bad} subtracts one from the other"
    yield replace(fault("bias_summed", text, *[lambda w, r: (w, -r)] * 2), mutual=True)
    for how, axes in (("neighbouring values", (-1, 2, 1)), ("whole gates", (len(gates), 2, -1))):
        yield fault(
            "bias_summed",
            summed + f"{{bad}} pairs {how} of the joined vector, not its two halves",
            functools.partial(_interleaved, axes),
        )


def forget_bias_fault(value: float, guessed: bool = False) -> Fault:
    def shift(amount: float) -> Change:
        return on_parts(("bw",), lambda bias: bias + by_gate(bias, (0, amount, 0, 0)))

    text = (
        f"a forget bias of {value:.3g} is added in {{bad}} that {{good}} does not have"
        if value > 0
        else f"a forget bias of {-value:.3g} is missing from {{bad}}"
    )
    return Fault("forget_bias", text, shift(value), None if guessed else shift(-value), mutual=True)


def _interleaved(axes: tuple[int, ...], first: Array, second: Array) -> tuple[Array, Array]:
    pairs = np.concatenate([first, second]).reshape(axes)
    return pairs[:, 0].ravel(), pairs[:, 1].ravel()
