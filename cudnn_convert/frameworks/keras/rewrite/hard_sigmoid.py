"""hard_sigmoid is clip(x / 5 + 0.5) in Keras 2 and clip(x / 6 + 0.5) in Keras 3.

Scaling what goes into it makes the one compute the other.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, DType, cast
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import ACTIVATION_KEYS, CELL_OF, CONV_LSTM
from cudnn_convert.frameworks.keras.file.model import KerasLayer, stand_in
from cudnn_convert.frameworks.keras.read.cells import PLAIN, activation_name

_GRADIENT_POWERS = {"m": 1, "momentum": 1, "mean": 1, "norm": 1, "v": 2, "vhat": 2, "delta": 0}
"""Each slot of an optimizer, with the power of the gradient in it."""
_WEIGHT_PENALTY = re.compile(r"(?!activity_).*_regularizer")


def keep_hard_sigmoid(model: KerasLayer, ratio: float, dtype: DType | None) -> Iterator[Note]:
    """`ratio` is the old slope over the new one. Scaled weights are rounded once, to `dtype`."""
    if abs(ratio - 1) < 1e-6:
        return
    for layer in [layer for layer in model.walk() if layer.uses_hard_sigmoid]:
        own, gates = (
            activation_name(layer.config.get(key)) == "hard_sigmoid" for key in ACTIVATION_KEYS
        )
        if not layer.builtin or not (own or gates):
            raise Refused(
                f"{layer.path} names hard_sigmoid, which is another function in Keras 3 than in "
                "Keras 2, and only its code knows what feeds it: "
                f"write {'.h5' if ratio > 1 else '.keras'}"
            )
        what = "weights are"
        if layer.kind == "Activation":
            rescaling = "Rescaling", {"scale": ratio, "offset": 0.0}
            stand_in(layer, [rescaling, (layer.kind, layer.config)])
            what = "input is"
        else:
            factors = np.where(_scaled_blocks(layer, own, gates), ratio, 1.0)
            for weight in layer.weights:
                if weight.role != "depthwise_kernel" or layer.kind.startswith("Depthwise"):
                    weight.tensor = _scaled(layer.path, weight.tensor, factors, dtype)
                    # A weight that is larger by a factor has a gradient that is smaller by it.
                    weight.slots = {
                        name: _scaled(layer.path, slot, factors ** -_GRADIENT_POWERS[name], None)
                        for name, slot in weight.slots.items()
                    }
        message = f"its {what} scaled by {ratio:.4g}, so that hard_sigmoid computes what it did"
        yield Note("changed", layer.path, message)
        if layer.weights:
            yield from _training_differences(layer, ratio)


def _training_differences(layer: KerasLayer, ratio: float) -> Iterator[Note]:
    """A constraint on their size would undo the scaling at the first step of training."""
    bounds = [
        key
        for key, value in layer.config.items()
        if key.endswith("_constraint") and value and "'NonNeg'" not in str(value)
    ]
    for key in bounds:
        del layer.config[key]
        yield Note("dropped", layer.path, f"its {key}, which would undo the scaling in training")
    penalties = [key for key, value in layer.config.items() if value and _WEIGHT_PENALTY.match(key)]
    message = f"in training, plain SGD has {ratio**-2:.3g} times the effect on the scaled weights"
    message += f", and Adam or RMSprop {1 / ratio:.3g} times"
    if penalties:
        message += (
            f", and under {listed(penalties)} they cost {ratio:.3g} times as much by L1 "
            f"and {ratio**2:.3g} times by L2"
        )
    yield Note("changed", layer.path, message)


def _scaled_blocks(layer: KerasLayer, own: bool, gates: bool) -> list[bool]:
    cell = "lstm" if layer.kind in CONV_LSTM else CELL_OF.get(layer.kind)
    if cell == "lstm" and own:
        raise Refused(
            f"{layer.path} applies hard_sigmoid to its cell state, which no scaling of weights "
            "carries between Keras 2 and Keras 3"
        )
    return [own if gate in "gnh" else gates for gate in PLAIN.gates(cell)] if cell else [own]


def _scaled(where: str, tensor: Tensor, factors: Array, dtype: DType | None) -> Tensor:
    if not tensor.shape or tensor.shape[-1] % len(factors):
        raise Refused(f"{where}: a weight of shape {tensor.shape} does not fit the layer")
    columns, result = np.repeat(factors, tensor.shape[-1] // len(factors)), dtype or tensor.dtype
    return Tensor(
        result, tensor.shape, lambda: cast(tensor.load().astype(FLOAT64) * columns, result)
    )
