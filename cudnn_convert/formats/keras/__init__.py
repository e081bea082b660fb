"""Keras: HDF5 files and .keras archives."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
CONFIG, WEIGHTS, METADATA = "config.json", "model.weights.h5", "metadata.json"


def recognise(probe: Probe) -> str | None:
    if probe.head.startswith(HDF5_MAGIC):
        return "keras-h5"
    zipped = {CONFIG, WEIGHTS} <= set(probe.zip_names)
    unzipped = (probe.path / CONFIG).is_file() and (probe.path / WEIGHTS).is_file()
    return "keras" if zipped or unzipped else None
