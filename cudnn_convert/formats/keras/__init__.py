"""Keras: HDF5 files and .keras archives."""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe
from cudnn_convert.settings import BOOLEAN, Key

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
CONFIG, WEIGHTS, METADATA = "config.json", "model.weights.h5", "metadata.json"


def _version(text: str) -> str:
    if not re.fullmatch(r"[23]\.[0-9]{1,3}(\.[0-9]{1,3})?(-tf)?", text):
        raise ValueError
    return text


FACT_KEYS = {
    # Whether a gelu, swish or mish from before Keras had one is the function that it has today.
    "builtin_activations": BOOLEAN,
    "keras_version": Key(_version, "a version of Keras, such as 2.3.1 or 3.10"),
    # Whether a masked Bidirectional gives zeros at padded steps. If not, it repeats a state.
    "zero_output_for_mask": BOOLEAN,
}


def recognise(probe: Probe) -> str | None:
    if probe.head.startswith(HDF5_MAGIC):
        return "keras-h5"
    if b'"weight_map"' in probe.head and b'.weights.h5"' in probe.head:
        return "keras-h5"  # the index of sharded weights
    zipped = {CONFIG, WEIGHTS} <= set(probe.zip_names)
    unzipped = (probe.path / CONFIG).is_file() and (probe.path / WEIGHTS).is_file()
    return "keras" if zipped or unzipped else None
