"""Inputs and outputs that were recorded elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.options import Recorded
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.limits import check_expansion
from cudnn_convert.containers.npy import MAGIC, read_npy, read_npz
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.containers.unpickle import as_array, load_pickle
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, DType, is_float
from cudnn_convert.errors import UnreadableSource, UsageError, reading


@dataclass(frozen=True)
class Recording:
    """A stack's input and output, time-major and in float64, with zeros past each length."""

    x: Array
    y: Array
    """(time, batch, features), or (batch, features) if only the final output was kept."""
    lengths: Array | None
    dtype: DType
    """The precision of the recorded output."""
    last_step: bool = False
    """Whether a final output is `y[-1]`, and not each direction's last state."""
    states: Array | None = None
    """The recorded output, if it can be torch.nn's h_n: (layers * directions, batch, features)."""

    @property
    def output_sizes(self) -> set[int]:
        """The widths that the output of the recorded stack can have."""
        sizes = {self.y.shape[-1]}
        can_be_bidirectional = self.states is not None and len(self.states) % 2 == 0
        return sizes | {2 * self.y.shape[-1]} if can_be_bidirectional else sizes

    def interpretations(self, directions: Sequence[int]) -> list[Recording]:
        """What the output can be, for layers that have these numbers of directions."""
        plain = replace(self, states=None)
        if self.y.ndim == 3:
            found = [plain]
        elif self.states is None or len(self.states) == 1:
            found = [plain, replace(plain, last_step=True)]
        else:
            found = [self]
        if self.states is not None and len(self.states) in (directions[-1], sum(directions)):
            found.append(replace(self, y=np.hstack(list(self.states[-directions[-1] :]))))
        return found

    def view(self, output: Array, backwards: Sequence[bool]) -> Array:
        """What the recording kept of an output whose equal parts ran in these directions."""
        if self.y.ndim == 3:
            return _masked(output, self.lengths)
        rows = np.arange(output.shape[1])
        last = output[-1 if self.lengths is None else self.lengths - 1, rows]
        first = np.repeat(backwards, output.shape[2] // len(backwards)) & (not self.last_step)
        final: Array = np.where(first, output[0], last)
        return final

    def part(self, rows: Array, steps: int | None) -> Recording:
        y = self.y[:steps, rows] if self.y.ndim == 3 else self.y[rows]
        lengths = (
            None if self.lengths is None else self.lengths[rows].clip(max=steps or len(self.x))
        )
        states = None if self.states is None else self.states[:, rows]
        return replace(self, x=self.x[:steps, rows], y=y, lengths=lengths, states=states)


def load_recording(
    inputs: Recorded, expect: Recorded, lengths: Path | Sequence[int] | None, batch_first: bool
) -> Recording:
    (x, x_lengths), (y, y_lengths) = _sequences(inputs, "--inputs"), _sequences(expect, "--expect")
    if x.ndim == y.ndim == 2:  # one sequence
        x, y, batch_first = x[:, None], y[:, None], False
    if x.ndim != 3 or y.ndim not in (2, 3) or not x.size or not y.size:
        raise UsageError(
            f"--inputs has the shape {x.shape} and --expect {y.shape}, but a stack takes and gives "
            "(time, batch, features). To run a whole model, pass --runtime"
        )
    x = x.swapaxes(0, 1) if batch_first and x_lengths is None else x
    # batch_first=True does not apply to h_n.
    states = y.astype(FLOAT64) if y_lengths is None and y.shape[1:-1] == x.shape[1:2] else None
    y = y.swapaxes(0, 1) if batch_first and y_lengths is None and y.ndim == 3 else y
    has_all_steps = len(y) == len(x) if x_lengths is None else len(y) >= len(x)
    is_sequence = has_all_steps and y.shape[1] == x.shape[1]
    if states is not None and not is_sequence:
        y = states[-1].astype(y.dtype)
    known = [n for n in (x_lengths, y_lengths, _lengths(lengths)) if n is not None]
    if any(not np.array_equal(known[0], other) for other in known):
        raise UsageError("--inputs, --expect and --lengths disagree on the sequences' lengths")
    ends = known[0] if known else None
    if ends is not None:
        _check_lengths(ends, x, y, batch_first)
        if x_lengths is not None or y_lengths is not None:
            x, y = x[: ends.max()], y[: ends.max()] if y.ndim == 3 else y
    if y.shape[:-1] != (x.shape[:2] if y.ndim == 3 else x.shape[1:2]):
        raise UsageError(
            f"--inputs has (time, batch) = {x.shape[:2]}, which --expect {y.shape} does not"
            + _layout_hint(batch_first)
        )
    x, wide = x.astype(FLOAT64), y.astype(FLOAT64)
    wide = _masked(wide, ends) if y.ndim == 3 else wide
    for flag, array in (("--inputs", _masked(x, ends)), ("--expect", wide)):
        if not np.isfinite(array).all():
            raise UsageError(f"{flag} holds values that are NaN or infinite")
    return Recording(x, wide, ends, precision_of(y), states=states)


def precision_of(array: Array) -> DType:
    """float32 results are often saved as float64."""
    with np.errstate(over="ignore"):
        narrow = array.dtype == FLOAT64 and np.array_equal(array.astype(FLOAT32), array, True)
    return array.dtype if is_float(array.dtype) and not narrow else FLOAT32


def load_arrays(source: Recorded, flag: str) -> dict[str, Array]:
    """The arrays of an .npz by their names, or a single array under the empty name."""
    found = _read(source) if isinstance(source, Path) else source
    if isinstance(found, dict):
        return {name: _numbers(array, flag) for name, array in found.items()}
    if not isinstance(found, np.ndarray):
        raise UsageError(f"{flag}: a whole model takes arrays, not a list of sequences")
    return {"": _numbers(found, flag)}


def _sequences(source: Recorded, flag: str) -> tuple[Array, Array | None]:
    """An array as it is, or a list of sequences padded time-major with its lengths."""
    found = _read(source) if isinstance(source, Path) else source
    if isinstance(found, dict):
        if len(found) != 1:
            raise UsageError(f"{flag} holds {len(found)} arrays, but a stack needs one: use .npy")
        (found,) = found.values()
    if isinstance(found, np.ndarray):
        return _numbers(found, flag), None
    rows = [_numbers(row, flag) for row in found]
    if any(row.ndim != 2 for row in rows) or len({row.shape[1] for row in rows}) != 1:
        raise UsageError(f"{flag} must list (time, features) arrays of one width")
    lengths = np.array([len(row) for row in rows])
    shape = int(lengths.max()), len(rows), rows[0].shape[1]
    stored = sum({id(one): row.nbytes for one, row in zip(found, rows, strict=True)}.values())
    check_expansion(8 * shape[0] * shape[1] * shape[2], stored, f"{flag}, padded,")
    padded = np.zeros(shape, np.result_type(*{row.dtype for row in rows}))
    for index, row in enumerate(rows):
        padded[: len(row), index] = row
    return padded, lengths


def _read(path: Path) -> Any:
    with reading(path):
        refuse_mistake(path)
        data = map_file(path)
        if data[: len(MAGIC)] == MAGIC:
            return read_npy(data, str(path))
        if bytes(data[:2]) == b"PK":
            return {name: t.load() for name, t in read_npz(Archive(data, str(path))).items()}
        pickled = load_pickle(data, str(path)) if bytes(data[:1]) in b"\x80(]c" else None
        items = pickled if isinstance(pickled, list | tuple) else [pickled]
        arrays = {id(item): as_array(item) for item in items}
        if not arrays or any(array is None for array in arrays.values()):
            raise UnreadableSource(f"{path} is no .npy, .npz or pickled list of NumPy arrays")
        return [arrays[id(item)] for item in items] if items is pickled else arrays[id(pickled)]


def _numbers(values: Any, flag: str) -> Array:
    array = np.asarray(values)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise UsageError(f"{flag} holds {array.dtype.name} values, not real numbers")
    return array


def _lengths(source: Path | Sequence[int] | None) -> Array | None:
    if source is None:
        return None
    array = load_arrays(source if isinstance(source, Path) else np.asarray(source), "--lengths")
    values = np.concatenate([np.empty(0), *(lengths.ravel() for lengths in array.values())])
    if not (np.abs(values) < 2**62).all() or (values != np.floor(values)).any():
        raise UsageError("--lengths must hold whole numbers")
    return values.astype(np.int64)


def _check_lengths(lengths: Array, x: Array, y: Array, batch_first: bool) -> None:
    # A row without any step has no final output.
    shortest, longest = (0, min(len(x), len(y))) if y.ndim == 3 else (1, len(x))
    fits_batch = lengths.shape == x.shape[1:2]
    if not (fits_batch and lengths.min() >= shortest and 0 < lengths.max() <= longest):
        raise UsageError(
            f"--lengths must hold {x.shape[1]} lengths of up to {longest} steps for inputs of "
            f"(time, batch, features) = {x.shape}{_layout_hint(batch_first)}"
        )


def _masked(array: Array, lengths: Array | None) -> Array:
    """Frameworks differ in what they leave past a sequence's end, so that is not compared."""
    if lengths is None:
        return array
    return np.where((np.arange(len(array))[:, None] < lengths)[:, :, None], array, 0.0)


def _layout_hint(batch_first: bool) -> str:
    return "; are they time-major?" if batch_first else "; do they need --batch-first?"
