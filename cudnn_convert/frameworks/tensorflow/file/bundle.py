"""The tensors of a V1 or V2 checkpoint. TensorFlow reads them, and checks their checksums."""

from __future__ import annotations

import functools
import math
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cudnn_convert.containers.binary import inside
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_expansion, check_limit
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.core.arrays import Array, contiguous
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import EnvironmentFault, Refused, UnreadableSource
from cudnn_convert.frameworks.tensorflow import parts_of
from cudnn_convert.frameworks.tensorflow.file.files import beside, companion
from cudnn_convert.frameworks.tensorflow.file.library import (
    DTYPES,
    STRING,
    BundleEntry,
    BundleHeader,
    SavedSlices,
    cpu_session,
    tf,
)
from cudnn_convert.frameworks.tensorflow.file.table import table_entries

_SHARD_BYTES = 256 << 20
_SHARD_TENSORS = 4096
"""TensorFlow's time for one operation grows with the square of the number of its inputs."""
_SMALL_BYTES = 64 << 10
_GLOB = re.compile(r"[*?\[\\]")


class Bundle:
    """An open checkpoint."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.files: dict[str, Path] = {}
        """By what each adds to the prefix."""
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, tuple[int, tuple[int, ...]]] = {}
        """Type and shape of what holds no plain numbers: strings, an iterator's state."""
        self._pattern = ""
        self._needs_op: set[str] = set()
        self._absolute = prefix.absolute()
        self._needs_links = bool(_GLOB.search(self._absolute.as_posix())) or ".." in prefix.parts
        self._links = Path(tempfile.gettempdir(), f"cudnn-convert-{secrets.token_hex(8)}")
        # Many tensors are cut from one, and each cut loads it.
        self.load = functools.lru_cache(maxsize=1)(self._load)
        suffixes = [part.name[len(prefix.name) :] for part in parts_of(prefix)]
        shards = [suffix for suffix in suffixes if suffix.startswith("-")]
        self.is_v1 = ".index" not in suffixes and bool(shards or prefix.is_file())
        if self.is_v1:
            self._describe_v1([""] if prefix.is_file() else _shards("", int(shards[-1][-5:])))
        else:
            self._describe_v2()
        with self._plain_prefix() as name:
            self._reader = tf.compat.v1.train.NewCheckpointReader(name)
        if self._reader.get_variable_to_shape_map().keys() != {*self.tensors, *self.others}:
            raise UnreadableSource(f"{prefix} is damaged: part of its index fails its checksum")

    def copy_to(self, prefix: Path) -> None:
        for suffix, path in self.files.items():
            shutil.copyfile(path, beside(prefix, suffix))

    def _file(self, suffix: str) -> Path:
        path = self.files[suffix] = beside(self.prefix, suffix)
        if suffix:
            return companion(path)
        refuse_mistake(path)
        return path

    def _describe_v2(self) -> None:
        entries = table_entries(self._file(".index"))
        first, value = next(entries, (None, memoryview(b"")))
        header = BundleHeader.FromString(value)
        if first != b"" or not 0 < header.num_shards < 100_000:
            raise UnreadableSource(f"{self.files['.index']} is damaged: it has no header")
        shards = [self._shard(suffix) for suffix in _shards(".data", header.num_shards)]
        sizes = [shard.stat().st_size for shard in shards]
        stored = sum(sizes)
        for key, value in entries:
            entry = BundleEntry.FromString(value)
            if not entry.slices:
                self._check_place(entry, shards, sizes)
            if not key.startswith(b"\0"):  # such keys are the slices of a partitioned variable
                self._add(key.decode(), entry.dtype, entry.shape, entry.slices, stored)

    def _shard(self, suffix: str) -> Path:
        """Raw numbers may start like anything, so a shard is judged only once it is too short."""
        self.files[suffix] = inside(self.prefix.parent, self.prefix.name + suffix)
        return self.files[suffix]

    def _check_place(self, entry: Any, shards: list[Path], sizes: list[int]) -> None:
        count, end = math.prod(_shape(entry.shape)), entry.offset + entry.size
        exact = entry.dtype not in DTYPES or entry.size == count * DTYPES[entry.dtype].itemsize
        placed = 0 <= entry.shard_id < len(shards) and entry.offset >= 0
        if not (exact and placed and count <= entry.size):
            raise UnreadableSource(f"{self.files['.index']} is damaged: an entry is impossible")
        shard, size = shards[entry.shard_id], sizes[entry.shard_id]
        if end > size:
            refuse_mistake(shard)
            raise UnreadableSource(f"{shard} is cut off: it has {size:,} of at least {end:,} bytes")

    def _describe_v1(self, suffixes: list[str]) -> None:
        self._pattern = suffixes[0].replace("00000", "?????", 1)
        stored = sum(self._file(suffix).stat().st_size for suffix in suffixes)
        for path in self.files.values():
            _, value = next(table_entries(path), (b"", memoryview(b"")))
            if bytes(value[:1]) == b"\x08":
                raise UnreadableSource(f"{path} is a checkpoint's index: name it PREFIX.index")
            for entry in SavedSlices.FromString(value).meta.tensor:
                self._add(entry.name, entry.type, entry.shape, entry.slice, stored)
                parted = any(e.HasField("length") for s in entry.slice for e in s.extent)
                if parted or entry.type == tf.float16.as_datatype_enum:
                    self._needs_op.add(entry.name)

    def _add(self, name: str, code: int, proto: Any, slices: Any, stored: int) -> None:
        shape = _shape(proto)
        check_limit(len(self.tensors), MAX_OBJECTS, "the number of tensors")
        check_expansion(8 * math.prod(shape), stored, name)
        for part in slices:
            if len(part.extent) != len(shape) or not all(
                0 <= extent.start <= extent.start + extent.length <= size
                for extent, size in zip(part.extent, shape, strict=True)
            ):
                raise UnreadableSource(f"{self.prefix} is damaged: a slice lies outside {name}")
        if code in DTYPES:
            self.tensors[name] = Tensor(DTYPES[code], shape, lambda: self.load(name))
        else:
            self.others[name] = (code, shape)

    def _load(self, name: str) -> Array:
        dtype = self.tensors[name].dtype if name in self.tensors else object
        with self._plain_prefix() as prefix:
            if name not in self._needs_op:
                return np.asarray(self._reader.get_tensor(name), dtype)
            with cpu_session() as session:
                (restored,) = tf.raw_ops.RestoreV2(
                    prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
                )
                return np.asarray(session.run(restored))

    def strings(self) -> dict[str, Tensor]:
        return {
            name: Tensor(np.dtype(object), shape, functools.partial(self.load, name))
            for name, (code, shape) in self.others.items()
            if code == STRING
        }

    def everything(self) -> dict[str, Tensor]:
        """Every entry, to be saved again."""
        strings = self.strings()
        if lost := [key for key in self.others if key not in strings]:
            raise Refused(
                f"a rewritten checkpoint cannot keep {listed(lost, 3)}, which holds neither "
                "numbers nor text; --stacks-only writes the recurrent weights alone"
            )
        return self.tensors | strings

    @contextmanager
    def _plain_prefix(self) -> Iterator[bytes]:
        """TensorFlow takes a path for a glob, and a relative one for a URL if it looks like one."""
        prefix = self._absolute
        try:
            if self._needs_links:
                self._links.mkdir(0o700)
                prefix = self._links / "model"
                for suffix, path in self.files.items():
                    beside(prefix, suffix).symlink_to(path.absolute())
            yield os.fsencode(prefix) + self._pattern.encode()
        except (tf.errors.OpError, RuntimeError) as error:
            cause = str(getattr(error, "message", error)).strip().partition("\n")[0][:200]
            raise UnreadableSource(f"{self.prefix} is damaged ({cause})") from None
        finally:
            if self._needs_links:
                shutil.rmtree(self._links, ignore_errors=True)


def save(prefix: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes a V2 checkpoint; a large one in shards, since TensorFlow takes a shard at once."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name in sorted(tensors):
        too_large = filled and filled + tensors[name].nbytes > _SHARD_BYTES
        if too_large or len(shards[-1]) == _SHARD_TENSORS:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += tensors[name].nbytes
    whole = os.fsencode(prefix.parent.resolve() / prefix.name)
    parts = [whole + b"_%d" % index for index in range(len(shards))] if shards[1:] else [whole]
    try:
        for part, names in zip(parts, shards, strict=True):
            _save_shard(part, {name: tensors[name] for name in names})
        if shards[1:]:
            with cpu_session() as session:
                merge = tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=parts, destination_prefix=whole, delete_old_dirs=False
                )
                session.run(merge)
    except tf.errors.OpError as error:
        causes = re.findall(r"; ([^;\n]+)$", error.message, re.MULTILINE) or [error.message[-200:]]
        raise EnvironmentFault(f"cannot write {prefix.name}: {causes[-1]}") from error


def stale_parts(final: Path, staged: Path) -> list[str]:
    """The files of an older checkpoint of that name that the new one does not replace."""
    old = [*parts_of(final), *filter(Path.is_file, [final])]
    return [path.name for path in old if not (staged.parent / path.name).exists()]


def _save_shard(prefix: bytes, tensors: Mapping[str, Tensor]) -> None:
    """Small tensors of one shape are fed together: a placeholder costs more than their values."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        is_small = tensor.dtype != object and 0 < tensor.nbytes <= _SMALL_BYTES
        groups.setdefault((tensor.dtype, tensor.shape) if is_small else name, []).append(name)
    with cpu_session(optimize=False) as session:
        feeds, inputs = {}, dict[str, Any]()
        for names in groups.values():
            arrays = [contiguous(tensors[name].load()) for name in names]
            fed = tf.compat.v1.placeholder(arrays[0].dtype)
            feeds[fed] = np.stack(arrays) if names[1:] else arrays[0]
            parts = tf.raw_ops.Unpack(value=fed, num=len(names)) if names[1:] else [fed]
            inputs |= zip(names, parts, strict=True)
        step = tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[inputs[name] for name in tensors],
        )
        session.run(step, feeds)


def _shards(stem: str, count: int) -> list[str]:
    return [f"{stem}-{index:05}-of-{count:05}" for index in range(max(count, 1))]


def _shape(proto: Any) -> tuple[int, ...]:
    shape = tuple(dim.size for dim in proto.dim)
    check_limit(len(shape), MAX_RANK, "a tensor's rank")
    if proto.unknown_rank or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 62:
        raise UnreadableSource(f"the checkpoint is damaged: a tensor has the shape {list(shape)}")
    return shape
