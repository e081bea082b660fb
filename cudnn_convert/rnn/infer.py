"""The shapes that a packed buffer of a given length can have."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn_convert.rnn.packed import input_size_for, packed_size
from cudnn_convert.rnn.stack import GATES, Shape

MAX_LAYERS = 8


def shapes_that_fit(length: int, known: Mapping[str, Any]) -> list[Shape]:
    """Every shape that agrees with the known fields of `Shape` and packs to `length`."""
    found = []
    for cell, layers, both in itertools.product(
        [known["cell"]] if "cell" in known else GATES,
        [known["num_layers"]] if "num_layers" in known else range(1, MAX_LAYERS + 1),
        [known["bidirectional"]] if "bidirectional" in known else (False, True),
    ):
        if known.get("proj_size") and cell != "lstm":
            continue
        for hidden in [known["hidden_size"]] if "hidden_size" in known else itertools.count(1):
            shape = Shape(cell, 1, hidden, layers, both, known.get("proj_size", 0))
            if packed_size(shape) > length:
                break
            inputs = input_size_for(length, shape)
            if inputs and inputs == known.get("input_size", inputs):
                found.append(replace(shape, input_size=inputs))
    return found
