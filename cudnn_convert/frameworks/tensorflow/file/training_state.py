"""Tells a TensorFlow checkpoint's training state from its weights, by name."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.file.cell_variables import OPAQUE

AVERAGE = "/ExponentialMovingAverage"

_SLOT = re.compile(
    r"/(Adam|AdamW|AdaMax|Adamax|Nadam|LazyAdam|RMSProp|Momentum|Adagrad|AdagradDA|ProximalAdagrad"
    r"|Adadelta|Ftrl|Adafactor|ExponentialMovingAverage)(_[0-9]+)?\Z|/\.OPTIMIZER_SLOT/"
)
# A hand-written batch normalisation keeps the statistics for inference in such averages.
_STATISTIC = re.compile(rf"(\A|/)moments(_[0-9]+)?/.*{AVERAGE}\Z")
_COUNTER = re.compile(
    r"(\A|/)(global_step|save_counter|beta[12]_power|seed_generator_state)(_[0-9]+)?\Z"
    r"|(\A|/)(Adam|Adamax|Nadam|RMSprop|SGD|Adagrad|Adadelta|Ftrl)(_[0-9]+)?/"
    r"(iter|iterations|lr|learning_rate|beta_1|beta_2|decay|momentum|rho)\Z"
)


def training_state(tensors: Mapping[str, Tensor]) -> set[str]:
    """Optimizer slots, moving averages and counters."""
    return {
        name
        for name in tensors
        if (_SLOT.search(name) and not _STATISTIC.search(name))
        or _COUNTER.search(name)
        or _shadows(name, tensors)
    }


def lone_averages(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Where a checkpoint holds moving averages instead of weights: each weight's name, and its."""
    averages = {
        name.removesuffix(AVERAGE): name
        for name in tensors
        if name.endswith(AVERAGE) and not (_STATISTIC.search(name) or _shadows(name, tensors))
    }
    lone = {name: average for name, average in averages.items() if name not in tensors}
    # Losses and statistics have averages too, but are no matrices.
    of_weights = (tensors[key].ndim > 1 or name.endswith(OPAQUE) for name, key in lone.items())
    return lone if any(of_weights) else {}


def _shadows(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """A slot of any optimizer is SCOPE/VARIABLE/SLOT, and has its variable's shape."""
    *steps, slot = name.split("/")
    for start in range(min(len(steps), 8)):
        primary = tensors.get("/".join(steps[start:]))
        scoped = start == 0 or slot in ("m", "v", "vhat", "rms", "mg", "momentum", "accumulator")
        if primary and primary.shape == tensors[name].shape and (scoped or steps[start + 1 :]):
            return True
    return False


SlotName = tuple[str, str]
"""What stands before and after a variable's name in the name of its slot."""


def slot_of(name: str, variables: Container[str]) -> tuple[str, SlotName] | None:
    """The variable whose name a slot's name holds; the longest, if there are several."""
    steps = name.split("/")[:64]
    for length in range(len(steps) - 1, 0, -1):
        for start in range(len(steps) - length + 1):
            if (variable := "/".join(steps[start : start + length])) in variables:
                before = "".join(f"{step}/" for step in steps[:start])
                return variable, (before, name[len(before) + len(variable) :])
    return None
