"""Recognises the files of Keras 1. This package translates them to Keras 2.0's as they are read."""

from __future__ import annotations

import json
import re
from typing import Any

from cudnn_convert.frameworks.keras.file.model import KerasLayer

WEIGHT_NAME = (
    r"([^/]+?)_([WUb](?:_[icfozrh]|_carry)?|gamma|beta|running_mean|running_std|alphas)"
    r"(?:_[0-9]+)?(?::0)?"
)
"""Its groups are the layer and the role, as in `lstm_1_W_i:0`."""


def is_keras_1_config(config: dict[str, Any]) -> bool:
    """The first releases did not sign it. Every input has an `input_dtype`, and Keras 2's none."""
    if "keras_version" in config:
        return str(config["keras_version"]).startswith("1.")
    text = json.dumps(config)
    return '"input_dtype": ' in text and '"dtype": ' not in text


def are_keras_1_weights(stored: KerasLayer, version: str) -> bool:
    """`save_weights` wrote no version."""
    if version:
        return version.startswith("1.")
    return any(re.fullmatch(WEIGHT_NAME, weight.name) for weight in stored.all_weights())
