"""Seeded inputs, and the marks that choose a Keras."""

import numpy as np
import pytest

in_keras_2 = pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
in_both = pytest.mark.parametrize("keras", ["keras", "tf_keras"], indirect=True)

IDS = np.array(
    [[3, 1, 4, 1, 5, 2], [2, 6, 5, 0, 0, 0], [0, 0, 7, 8, 1, 3], [0, 4, 0, 0, 2, 0], [0] * 6],
    "int32",
)
"""Rows that are whole, padded behind, padded in front, full of holes, and empty."""


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")
