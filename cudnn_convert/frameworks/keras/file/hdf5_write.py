"""Writes HDF5 as every version of Keras and h5py reads it, with the same bytes each time."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cudnn_convert.containers.watchdog import LIBRARY_LOCK
from cudnn_convert.core.arrays import contiguous, is_bfloat16
from cudnn_convert.core.tensor import Tensor

_ATTRIBUTE_BYTES = 64_512
"""What fits into an object's header. Keras cuts longer lists into numbered attributes."""


class _PatientFile(io.FileIO):
    """Keeps a failure to itself: libhdf5 cannot close a file after one, and crashes later."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        return size or 0


@contextmanager
def new_file(path: Path) -> Iterator[h5py.File]:
    with LIBRARY_LOCK, _PatientFile(path, "w+") as raw:
        try:
            with h5py.File(raw, "w", libver="earliest", track_order=False) as file:
                yield file
        finally:
            if raw.error:
                raise raw.error


def put_tensor(group: h5py.Group, name: str, tensor: Tensor) -> None:
    array = contiguous(tensor.load())
    opaque = is_bfloat16(tensor.dtype)
    data = array.view("V2") if opaque else array
    dataset = group.create_dataset(name, data=data, track_times=False)
    if opaque:
        dataset.attrs["dtype"] = "bfloat16"


def put_text(group: h5py.Group, name: str, text: str) -> None:
    """As bytes: old Keras decodes what it reads, and new Keras takes either."""
    group.attrs[name] = text.encode()


def put_names(group: h5py.Group, name: str, values: Sequence[str]) -> None:
    array = np.array([value.encode() for value in values], dtype="S")
    step = max(1, _ATTRIBUTE_BYTES // array.itemsize)
    if len(array) <= step:
        group.attrs[name] = array
        return
    for index, start in enumerate(range(0, len(array), step)):
        group.attrs[f"{name}{index}"] = array[start : start + step]
