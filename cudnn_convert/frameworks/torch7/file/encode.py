"""Writes Lua values as Torch7 does, one storage at a time."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from cudnn_convert.core.arrays import Array, as_bytes, chunks
from cudnn_convert.frameworks.torch7.file import objects
from cudnn_convert.frameworks.torch7.file.objects import (
    AsciiNumber,
    Encoding,
    LuaFunction,
    LuaInstance,
    LuaNode,
    Storage,
    Table,
    TensorView,
)

_END = object()


def encode(root: Any, file: IO[bytes], encoding: Encoding) -> None:
    sink = _AsciiWriter(file, 8) if encoding.ascii else _BinaryWriter(file, encoding.long_bytes)
    indices: dict[LuaNode, int] = {}
    pending: list[Iterator[Any]] = [iter([root])]
    while pending:
        value: Any = next(pending[-1], _END)
        if value is _END:
            pending.pop()
        elif isinstance(value, str):
            sink.int32(objects.STRING)
            sink.string(value)
        elif isinstance(value, bool):
            sink.int32(objects.BOOLEAN)
            sink.int32(int(value))
        elif isinstance(value, int | float):
            sink.int32(objects.NUMBER)
            sink.number(value)
        elif value is None:
            sink.int32(objects.NIL)
        elif _announce(value, sink, indices):
            _write_head(value, sink)
            pending.append(objects.references(value))


def _announce(node: LuaNode, sink: _BinaryWriter, indices: dict[LuaNode, int]) -> bool:
    """Writes the tag and the index. Says whether the node itself has to follow."""
    if isinstance(node, LuaFunction):
        tag = node.tag
    else:
        tag = objects.TABLE if isinstance(node, Table) else objects.INSTANCE
    sink.int32(tag)
    if tag == objects.PLAIN_FUNCTION:
        return True
    is_new = node not in indices
    sink.int32(indices.setdefault(node, len(indices) + 1))
    return is_new


def _write_head(node: LuaNode, sink: _BinaryWriter) -> None:
    if isinstance(node, Table):
        sink.int32(len(node))
        return
    if isinstance(node, LuaFunction):
        sink.string(node.code)
        return
    if node.version is not None:
        sink.string(node.version)
    if isinstance(node, LuaInstance):
        sink.string(node.name)
        if node.name in objects.COUNTED_CLASSES:
            sink.longs([len(node.body) // objects.COUNTED_CLASSES[node.name]])
    elif isinstance(node, TensorView):
        sink.string(node.element.class_name("Tensor"))
        sink.int32(len(node.size))
        for values in (node.size, node.stride, [node.offset]):
            sink.longs(values)
    else:
        sink.string(node.element.class_name("Storage"))
        sink.longs([node.data.size])
        sink.elements(node)


class _BinaryWriter:
    def __init__(self, file: IO[bytes], long_bytes: int) -> None:
        self.write = file.write
        self.long = "q" if long_bytes == 8 else "i"

    def int32(self, value: int) -> None:
        self.write(struct.pack("<i", value))

    def number(self, value: float) -> None:
        self.write(struct.pack("<d", value))

    def longs(self, values: Sequence[int]) -> None:
        self.write(struct.pack(f"<{len(values)}{self.long}", *values))

    def raw(self, data: bytes | memoryview) -> None:
        self.write(data)

    def string(self, value: str | bytes) -> None:
        data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        self.int32(len(data))
        self.raw(data)

    def elements(self, storage: Storage) -> None:
        array = storage.data.load()
        dtype = np.dtype(self.long) if array.dtype == np.int64 else array.dtype
        self.raw(as_bytes(array.astype(dtype.newbyteorder("<"), copy=False)))


class _AsciiWriter(_BinaryWriter):
    def int32(self, value: int) -> None:
        self.write(b"%d\n" % value)

    def number(self, value: float) -> None:
        self.raw(value.text if isinstance(value, AsciiNumber) else b"%.17g" % value)

    def longs(self, values: Sequence[int]) -> None:
        self.raw(b" ".join(b"%d" % value for value in values))

    def raw(self, data: bytes | memoryview) -> None:
        if len(data):
            self.write(data)
            self.write(b"\n")

    def elements(self, storage: Storage) -> None:
        if storage.text is not None:
            self.raw(storage.text)
        elif storage.data.dtype.itemsize == 1 or not storage.data.size:
            super().elements(storage)
        else:
            for index, chunk in enumerate(chunks(storage.data.load())):
                self.write(b" " + _as_text(chunk) if index else _as_text(chunk))
            self.write(b"\n")


def _as_text(values: Array) -> bytes:
    real = b"%.17g" if values.dtype.itemsize == 8 else b"%.9g"
    pattern = real if values.dtype.kind == "f" else b"%d"
    return b" ".join([pattern] * len(values)) % tuple(values.tolist())
