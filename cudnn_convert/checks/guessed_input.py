"""Runs a whole model on ones, which are valid as ids and lengths too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cudnn_convert.checkpoint.library import Model, NotRunnable, in_library
from cudnn_convert.errors import CheckFailed

_LENGTHS = (16, 1, 512)
"""An ordinary sequence, one step of a stream, and a sequence that strided convolutions shrink."""
_LARGEST_INPUT = 1 << 24
_MOST_TRIES = 100

_Declared = tuple[int | None, ...]


def run_on_guessed_input(model: Model, feature_sizes: Sequence[int]) -> None:
    """Fails unless the model runs at one of the likely sizes of its free axes.

    A graph may declare an axis free and still take only one size, such as its state's batch.
    """
    declared = [port.shape for port in model.inputs if port.shape is not None]
    if len(declared) < len(model.inputs):
        raise NotRunnable("it does not state the rank of every input")
    guesses = dict.fromkeys(_guesses(declared, feature_sizes))
    small = [shapes for shapes in guesses if sum(map(math.prod, shapes)) <= _LARGEST_INPUT]
    if not small:
        raise NotRunnable("its input is too large")
    failures = []
    for shapes in small[:_MOST_TRIES]:
        ports = zip(model.inputs, shapes, strict=True)
        try:
            with in_library(
                f"the whole model, on ones of the shape {', '.join(map(str, shapes))},"
            ):
                model.run({port.name: np.ones(shape, port.dtype) for port, shape in ports})
        except CheckFailed as failure:
            failures.append(failure)
        else:
            return
    others = f", as it did at {len(failures) - 1} other sizes" if failures[1:] else ""
    raise CheckFailed(
        f"in {model.library}, {failures[0]}{others}. If it needs a particular input, "
        "check it with `verify --runtime --inputs X --expect Y`"
    )


def _guesses(
    declared: Sequence[_Declared], feature_sizes: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], ...]]:
    """A shape for each input. The batch may be either of the first two axes."""
    fixed = [size for shape in declared for size in shape[:2] if size]
    widths = [None, *list(dict.fromkeys(feature_sizes))[:2]]
    batches = list(dict.fromkeys([_LENGTHS[0], 1, *fixed]))[:6]
    for length, width, batch, batch_axis in itertools.product(_LENGTHS, widths, batches, (0, 1)):
        # An input of one axis holds a length for each sequence.
        yield tuple(
            _filled(shape, length, {len(shape) - 1: width, batch_axis: batch})
            if len(shape) > 1
            else _filled(shape, batch, {})
            for shape in declared
        )


def _filled(shape: _Declared, usual: int, by_axis: dict[int, int | None]) -> tuple[int, ...]:
    return tuple(size or by_axis.get(axis) or usual for axis, size in enumerate(shape))
