"""An HDF5 file as a plain tree. h5py finds the datasets, and their values are then mapped."""

from __future__ import annotations

import functools
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t, h5z

from cudnn_convert.containers.archive import ViewFile
from cudnn_convert.containers.binary import Cursor, map_open_file
from cudnn_convert.containers.limits import (
    MAX_DEPTH,
    MAX_OBJECTS,
    MAX_TEXT_BYTES,
    check_expansion,
    check_limit,
)
from cudnn_convert.containers.watchdog import Allow, watched
from cudnn_convert.core.arrays import Array, DType, dtype_named, is_bfloat16
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource

_ATTRIBUTES = re.compile(
    r"(layer|weight)_names[0-9]*|(model|training)_config|keras_version|backend|name|nb_layers"
    r"|cudnn_convert_[a-z]+"
)
_OWN_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF)
STEP_SECONDS = 3.0
_SLOWEST_BYTES_PER_SECOND = 2 << 20


def seconds_for(size: int) -> float:
    """The processor time that the library gets to read this many bytes."""
    return STEP_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


class Dataset(NamedTuple):
    path: bytes
    dtype: DType | None
    """None for text and whatever else is no number."""
    shape: tuple[int, ...]
    offset: int | None
    """Where its values lie in one piece. None if only the library can read them."""
    attribute_names: tuple[str, ...] = ()
    problem: str = ""
    """Why its values cannot be read. That matters only once they are needed."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 0)


@dataclass
class Group:
    attributes: dict[str, list[str]] = field(default_factory=dict)
    """Those that Keras writes. A single text is a list of one."""
    attribute_names: tuple[str, ...] = ()
    """Of all its attributes."""
    groups: dict[str, Group] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)

    def text(self, name: str) -> str:
        return "".join(self.attributes.get(name, ()))

    def group(self, path: str) -> Group | None:
        check_limit(path.count("/"), MAX_DEPTH, "the nesting of an HDF5 path")
        found: Group | None = self
        for name in path.split("/"):
            found = found.groups.get(name) if found and name not in ("", ".") else found
        return found

    def dataset(self, path: str) -> Dataset | None:
        folder, _, name = path.rpartition("/")
        group = self.group(folder)
        return group.datasets.get(name) if group else None

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Group]]:
        """Each group with its path, which ends in a slash unless it is empty."""
        yield prefix, self
        for name, group in self.groups.items():
            yield from group.walk(f"{prefix}{name}/")


class WeightsFile(Protocol):
    """An HDF5 file, or several shards."""

    what: str
    root: Group

    def tensor(self, dataset: Dataset) -> Tensor: ...


class Hdf5:
    """`check` runs before any values are used."""

    def __init__(
        self, data: memoryview, what: str, check: Callable[[], None] = lambda: None
    ) -> None:
        self.data, self.what, self.check = data, what, check
        self._tensors: dict[Dataset, Tensor] = {}
        self.root, self._indirect = watched(what, lambda allow: _Survey(data, what, allow).run())

    def tensor(self, dataset: Dataset) -> Tensor:
        """The same object each time."""
        if dataset not in self._tensors:
            self._tensors[dataset] = self._tensor(dataset)
        return self._tensors[dataset]

    def _tensor(self, dataset: Dataset) -> Tensor:
        dtype = dataset.dtype
        if dataset.problem:
            raise UnreadableSource(dataset.problem)
        if dtype is None:
            raise UnreadableSource(f"{self.what}: {_text(dataset.path)} does not hold numbers")

        def load() -> Array:
            self.check()
            data, offset = self.data, dataset.offset
            if offset is None:
                data, offset = self._decoded[0], self._decoded[1][dataset.path]
            return Cursor(data, self.what, offset).array(dtype, dataset.shape)

        return Tensor(dtype if dtype.isnative else dtype.newbyteorder("="), dataset.shape, load)

    @functools.cached_property
    def _decoded(self) -> tuple[memoryview, dict[bytes, int]]:
        """Chunked and compressed datasets, which Keras itself never writes, in a scratch file."""

        def decode(allow: Allow) -> dict[bytes, int]:
            allow(STEP_SECONDS)
            offsets, file = {}, h5py.File(ViewFile(self.data), "r")
            for dataset in self._indirect:
                allow(seconds_for(dataset.nbytes))
                offsets[dataset.path] = scratch.tell()
                scratch.write(np.asarray(file[dataset.path][()], file[dataset.path].dtype).data)
            scratch.flush()
            return offsets

        with tempfile.TemporaryFile() as scratch:
            offsets = watched(self.what, decode)
            return map_open_file(scratch), offsets


class _Survey:
    """One pass over the file, through h5py's low-level calls, which follow no link unasked."""

    def __init__(self, data: memoryview, what: str, allow: Allow) -> None:
        self._data, self._what, self._allow = data, what, allow
        self._seen: dict[int, Dataset | None] = {}
        self._indirect: list[Dataset] = []
        self._claimed = 0

    def run(self) -> tuple[Group, list[Dataset]]:
        self._allow(STEP_SECONDS)
        try:
            file = h5py.File(ViewFile(self._data), "r")
        except OSError as error:
            raise UnreadableSource(f"{self._what} is cut off or damaged: {error}") from None
        return self._group(h5g.open(file.id, b"/"), b"", 0), self._indirect

    def _group(self, handle: Any, path: bytes, depth: int) -> Group:
        check_limit(depth, MAX_DEPTH, "the nesting of HDF5 groups")
        group = Group(self._attributes(handle), _attribute_names(handle))
        links: list[tuple[bytes, int, int]] = []
        handle.links.iterate(lambda name, info: links.append((name, info.type, info.u)), info=True)
        for name, kind, address in links:
            self._allow(STEP_SECONDS)
            below = path + b"/" + name
            if kind != h5l.TYPE_HARD or b"/" in name:
                raise self._refusal(below, "is a soft or external link")
            if address not in self._seen:
                check_limit(len(self._seen), MAX_OBJECTS, "the number of HDF5 objects")
                self._seen[address] = None
                child = h5o.open(handle, name)
                if isinstance(child, h5g.GroupID):
                    group.groups[_text(name)] = self._group(child, below, depth + 1)
                else:
                    self._seen[address] = self._leaf(child, below)
            elif self._seen[address] is None:
                raise self._refusal(below, "is a second link to a group")
            if dataset := self._seen[address]:
                self._claimed += dataset.nbytes
                check_expansion(self._claimed, len(self._data), self._what)
                group.datasets[_text(name)] = dataset
        return group

    def _attributes(self, handle: Any) -> dict[str, list[str]]:
        found = {}
        for name in filter(_ATTRIBUTES.fullmatch, _attribute_names(handle)):
            attribute = h5a.open(handle, name.encode())
            shape, dtype = attribute.shape or (), attribute.dtype
            check_limit(math.prod(shape) * dtype.itemsize, MAX_TEXT_BYTES, "an attribute's size")
            values = np.zeros(shape, dtype)
            if values.size and attribute.shape is not None:
                attribute.read(values, mtype=h5t.py_create(dtype))
            found[name] = [_text(value) for value in values.reshape(-1).tolist()]
        return found

    def _leaf(self, handle: Any, path: bytes) -> Dataset:
        """A named type counts as a dataset that holds no numbers."""
        dataset = Dataset(path, None, (), None)
        try:
            if isinstance(handle, h5d.DatasetID):
                dataset = self._dataset(handle, path)
        except UnreadableSource as error:
            dataset = dataset._replace(problem=str(error))
        return dataset._replace(attribute_names=_attribute_names(handle))

    def _dataset(self, handle: Any, path: bytes) -> Dataset:
        creation, stored_type, shape = handle.get_create_plist(), handle.get_type(), handle.shape
        if creation.get_external_count() or creation.get_layout() == h5d.VIRTUAL:
            raise self._refusal(path, "keeps its values in another file")
        if any(
            creation.get_filter(i)[0] not in _OWN_FILTERS for i in range(creation.get_nfilters())
        ):
            raise self._refusal(path, "needs an HDF5 filter plugin")
        dtype = stored_type.dtype
        if dtype.kind == "V" and dtype.itemsize == 2 and h5a.exists(handle, b"dtype"):
            dtype = dtype_named("bfloat16")
        elif dtype.kind not in "biuf" or shape is None:
            return Dataset(path, None, (), None)
        elif dtype.kind == "f" and not stored_type.equal(h5t.py_create(dtype)):
            raise self._refusal(path, "has a floating-point type of its own")
        dtype = dtype if is_bfloat16(dtype) else np.dtype(dtype.str)
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return Dataset(path, dtype, shape, 0)
        if creation.get_layout() == h5d.CONTIGUOUS:
            offset = handle.get_offset()
            whole = handle.get_storage_size() == size and offset is not None
            if whole and offset + size <= len(self._data):
                return Dataset(path, dtype, shape, offset)
        elif _all_written(handle, creation):
            self._indirect.append(Dataset(path, dtype, shape, None))
            return self._indirect[-1]
        raise UnreadableSource(
            f"{self._what} is cut off or damaged: it does not hold the {size:,} bytes "
            f"that {_text(path)} claims"
        )

    def _refusal(self, path: bytes, why: str) -> UnreadableSource:
        return UnreadableSource(f"{self._what}: {_text(path)} {why}, which no checkpoint needs")


def _attribute_names(handle: Any) -> tuple[str, ...]:
    names: list[bytes] = []
    h5a.iterate(handle, names.append)
    return tuple(map(_text, names))


def _all_written(handle: Any, creation: Any) -> bool:
    """The library would hand out fill values for a missing chunk."""
    if creation.get_layout() != h5d.CHUNKED:
        return True
    check_expansion(math.prod(creation.get_chunk()), handle.get_storage_size(), "an HDF5 chunk")
    sides = zip(handle.shape, creation.get_chunk(), strict=True)
    return bool(handle.get_num_chunks() == math.prod(-(-size // side) for size, side in sides))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
