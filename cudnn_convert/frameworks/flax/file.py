"""Nested dicts of arrays in MessagePack, as `flax.serialization.to_bytes` writes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgpack
import numpy as np

from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.limits import MAX_DEPTH, check_limit
from cudnn_convert.core.arrays import Array, as_bytes, dtype_named
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource

Tree: TypeAlias = dict[str, "Tree | Tensor"]

_ARRAY, _SCALAR = 1, 3
"""Flax's codes of MessagePack extension types."""
_CHUNKED = "__msgpack_chunked_array__"
CHUNK_BYTES = 1 << 30
"""Flax cuts larger arrays up, since MessagePack limits the size of a value."""


def read_leaves(path: Path) -> dict[tuple[str, ...], object]:
    """By their keys. An array is a `Tensor`."""
    try:
        root = msgpack.unpackb(map_file(path), ext_hook=_extension, strict_map_key=False)
        if not isinstance(root, dict):
            raise ValueError("it is no dict")
        return dict(_leaves(root, ()))
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise UnreadableSource(f"{path} is cut off or damaged ({error})") from None


def _extension(code: int, data: bytes) -> Array | None:
    if code not in (_ARRAY, _SCALAR):
        return None
    shape, type_name, values = msgpack.unpackb(data)
    return np.frombuffer(values, dtype_named(str(type_name))).reshape(shape)


def _leaves(node: object, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    check_limit(len(keys), MAX_DEPTH, "the nesting of a Flax tree")
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield keys, Tensor.of(node) if isinstance(node, np.ndarray) else node
    elif _CHUNKED in node:
        flat = np.concatenate(_in_order(node["chunks"]))
        yield keys, Tensor.of(flat.reshape(_in_order(node["shape"])))
    else:
        for key, child in node.items():
            yield from _leaves(child, (*keys, str(key)))


def _in_order(numbered: Mapping[str, Any]) -> list[Any]:
    return [numbered[str(index)] for index in range(len(numbered))]


def write_tree(tree: Tree, path: Path) -> None:
    """Loads one tensor at a time."""
    with path.open("wb") as file:
        file.writelines(_packed(tree, msgpack.Packer(default=_array_extension)))


def _packed(node: Tree | Tensor, packer: Any) -> Iterator[bytes]:
    if isinstance(node, Tensor):
        array = node.load()
        yield packer.pack(_chunked(array) if array.nbytes > CHUNK_BYTES else array)
        return
    yield packer.pack_map_header(len(node))
    for key, child in node.items():
        yield packer.pack(key)
        yield from _packed(child, packer)


def _array_extension(array: Array) -> Any:
    return msgpack.ExtType(_ARRAY, msgpack.packb((array.shape, array.dtype.name, as_bytes(array))))


def _chunked(array: Array) -> dict[str, object]:
    flat, step = array.reshape(-1), CHUNK_BYTES // array.itemsize
    chunks = (flat[start : start + step] for start in range(0, flat.size, step))
    return {
        _CHUNKED: True,
        "shape": {str(axis): size for axis, size in enumerate(array.shape)},
        "chunks": {str(index): chunk for index, chunk in enumerate(chunks)},
    }
