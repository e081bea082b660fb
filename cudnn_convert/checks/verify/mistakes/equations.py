"""The right weights in a cell that computes something else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from cudnn_convert.checks.verify.mistakes.mistake import Mistake, by_gate, on_parts
from cudnn_convert.checks.verify.network import LoadedCell

_SLOPES = {0.2: "0.2 (Keras 2)", 1 / 6: "1/6 (Keras 3)"}


def equation_mistakes(gates: str) -> Iterator[Mistake]:
    relu, tanh = {"activation": "relu"}, {"activation": "tanh"}
    yield _switch("activation", "{bad} uses ReLU where {good} uses tanh", relu, tanh)
    if len(gates) == 1:
        return
    hard = [{"recurrent_activation": "hard_sigmoid", "hard_sigmoid_slope": s} for s in _SLOPES]
    for variant, slope in zip(hard, _SLOPES.values(), strict=True):
        text = f"{{bad}} has hard_sigmoid gates of slope {slope} where {{good}} has sigmoid"
        yield _switch("hard_sigmoid", text, variant, {"recurrent_activation": "sigmoid"})
    text = "the hard_sigmoid gates have the slope 1/6 (Keras 3) in {bad} and 0.2 in {good}"
    yield _switch("hard_sigmoid", text, hard[1], hard[0])
    if gates == "rzn":
        text = (
            "{bad} is a reset-before GRU (reset_after=False), while {good} applies the reset gate "
            "after the recurrent matrix, as cuDNN does; no weights make one compute the other"
        )
        yield _switch("reset_before", text, {"reset_before": True}, {"reset_before": False})
        negate = on_parts(("w", "r", "bw", "br"), lambda a: (a.T * by_gate(a, (1, -1, 1))).T)
        text = "the update gate of {bad} is inverted: z stands for 1 - z"
        yield Mistake("update_gate", text, negate, negate, symmetric=True)


def _switch(kind: str, text: str, bad: dict[str, Any], good: dict[str, Any]) -> Mistake:
    """`bad` and `good` are fields of the cell's `Variant`."""
    return Mistake(kind, text, partial(_switched, good, bad), partial(_switched, bad, good))


def _switched(old: dict[str, Any], new: dict[str, Any], cell: LoadedCell) -> LoadedCell | None:
    has_old = all(_same(getattr(cell.variant, key), old[key]) for key in old)
    return replace(cell, variant=replace(cell.variant, **new)) if has_old else None


def _same(first: object, second: object) -> bool:
    return abs(first - second) < 1e-6 if type(first) is type(second) is float else first == second
