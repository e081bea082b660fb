"""A stand-in for weights that a file holds in a form that is not read."""

from __future__ import annotations

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused


def unreadable_tensor(name: str, reason: str) -> Tensor:
    """It stops a job that would write it, and no job that was told to leave it out."""

    def refuse() -> Array:
        raise Refused(f"{name}: {reason}. --stacks-only writes the recurrent stacks without it")

    return Tensor(np.dtype(np.uint8), (0,), refuse)
