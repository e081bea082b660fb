"""Directions that are swapped, reversed or missing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.mistakes.mistake import Change, LayerMistake, Mistake, on_parts
from cudnn_convert.checks.verify.network import LoadedCell

SWAPPED_WEIGHTS = LayerMistake(
    "the directions are swapped: each has the other's weights in {bad}",
    lambda row: tuple(replace(a, arrays=b.arrays) for a, b in zip(row, row[::-1], strict=True)),
    "exchange the two directions' weights (in torch.nn the backward ones end in _reverse)",
)
LAYER_MISTAKES = (
    SWAPPED_WEIGHTS,
    LayerMistake(
        "the directions are swapped: {bad} joins their outputs in the other order",
        lambda row: row[::-1],
        "put the forward half of the output first",
    ),
    LayerMistake(
        "the directions are swapped: each half runs the other way in {bad}",
        lambda row: tuple(replace(cell, backwards=not cell.backwards) for cell in row),
        "run the first half forwards and the second backwards",
    ),
)


def direction_mistakes() -> Iterator[Mistake]:
    def halves(cell: LoadedCell) -> LoadedCell | None:
        w = cell.arrays["w"]
        return cell.changed(w=np.roll(w, w.shape[1] // 2, 1)) if cell.joined_input else None

    def turned(backwards: bool) -> Change:
        return lambda u: replace(u, backwards=backwards) if u.backwards != backwards else None

    def flip(cell: LoadedCell) -> LoadedCell:
        return replace(cell, flipped=not cell.flipped)

    text = (
        "the directions are swapped: {bad} takes the halves of the layer below in the other order"
    )
    fix = "exchange the two halves of the columns of this layer's input matrix"
    yield Mistake("directions_swapped", text, halves, halves, symmetric=True, fix=fix)
    text = "{bad} runs forwards where {good} runs backwards (go_backwards)"
    yield Mistake("direction_reversed", text, turned(False), turned(True))
    text = "the output of {bad} is reversed in time, as Keras leaves that of a go_backwards layer"
    yield Mistake("output_reversed", text, flip)
    text = "a direction is missing: {bad} puts out zeros for it"
    yield Mistake("direction_missing", text, on_parts(("w", "r", "bw", "br"), np.zeros_like))
