"""Parses a Torch7 file. Storages stay in the mapped file, and depth costs no recursion."""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np

from cudnn_convert.containers.binary import Cursor
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_limit
from cudnn_convert.core.arrays import Array, DType, is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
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

_INT, _DOUBLE = struct.Struct("<i"), struct.Struct("<d")
_LINE = re.compile(rb"([^\n]*)\n")


def decode(data: memoryview, what: str) -> tuple[Any, Encoding]:
    """The file's one object. Nothing states the width of a long, so both are tried."""
    if bytes(data[1:2]) == b"\n":
        return _Parser(_AsciiReader(data, what)).parse(), Encoding(ascii=True)
    failures = []
    for width in (8, 4):
        source = _BinaryReader(data, what, width)
        try:
            return _Parser(source).parse(), Encoding(long_bytes=width)
        except UnreadableSource as error:
            failures.append((source.position, error))
    raise max(failures, key=lambda failure: failure[0])[1]


class _BinaryReader(Cursor):
    def __init__(self, data: memoryview, what: str, long_bytes: int = 8) -> None:
        super().__init__(data, what)
        self.long = "q" if long_bytes == 8 else "i"

    def damaged(self, why: str) -> UnreadableSource:
        return UnreadableSource(
            f"{self.what} is cut off or damaged: {why} before offset {self.position:,}"
        )

    def int32(self) -> int:
        value: int = _INT.unpack(self.take(4))[0]
        return value

    def number(self) -> float:
        value: float = _DOUBLE.unpack(self.take(8))[0]
        return value

    def longs(self, count: int) -> tuple[int, ...]:
        return self.unpack(f"{count}{self.long}")

    def raw(self, count: int) -> memoryview:
        return self.take(count)

    def elements(self, dtype: DType, count: int) -> tuple[Tensor, memoryview | None]:
        if dtype == np.int64 and self.long == "i":
            narrow = self.array(np.dtype("<i4"), [count])
            return Tensor(dtype, (count,), lambda: narrow.astype(dtype)), None
        return Tensor.of(self.array(dtype.newbyteorder("<"), [count])), None


class _AsciiReader(_BinaryReader):
    def line(self) -> memoryview:
        match = _LINE.match(self.data, self.position)
        if not match:
            raise self.damaged("it ends inside a line")
        return self.take(match.end() - self.position)[:-1]

    def int32(self) -> int:
        return self.longs(1)[0]

    def number(self) -> float:
        text = bytes(self.line())
        try:
            value = AsciiNumber(text)
        except ValueError:
            raise self.damaged("expected a number") from None
        value.text = text
        return value

    def longs(self, count: int) -> tuple[int, ...]:
        try:
            values = tuple(map(int, bytes(self.line()).split())) if count else ()
        except ValueError:
            values = ()
        if len(values) != count:
            raise self.damaged("expected an integer")
        return values

    def raw(self, count: int) -> memoryview:
        data = self.take(count)
        if count and bytes(self.take(1)) != b"\n":
            raise self.damaged("a string does not end")
        return data

    def elements(self, dtype: DType, count: int) -> tuple[Tensor, memoryview | None]:
        if dtype.itemsize == 1 or not count:
            return Tensor.of(np.frombuffer(self.raw(count), dtype)), None
        text = self.line()
        if not 0 < count <= (len(text) + 1) // 2:
            raise self.damaged(f"expected {count:,} numbers")

        def parse() -> Array:
            wide = np.fromstring(bytes(text), "f8" if is_float(dtype) else "i8", sep=" ")
            with np.errstate(over="ignore"):
                return wide.astype(dtype)

        return Tensor(dtype, (count,), parse).once(), text


class _Parser:
    def __init__(self, source: _BinaryReader) -> None:
        self.source = source
        self.seen: dict[int, LuaNode] = {}
        self.unknown_class = ""
        """The latest class that may have a format of its own."""

    def parse(self) -> Any:
        try:
            root = self._root()
            if self.source.remaining:
                raise self.source.damaged("the file goes on after its object, which ends")
        except UnreadableSource as error:
            if not self.unknown_class:
                raise
            hint = f"or else its class {self.unknown_class[:80]} has its own write method"
            raise UnreadableSource(f"{error}; {hint}") from error
        return root

    def _root(self) -> Any:
        # Each open node, with the values that it has so far and how many it needs.
        node: LuaNode | None = None
        values: list[Any] = []
        expected = 1
        outer = []
        while True:
            if len(values) < expected:
                value, count = self._next()
                values.append(value)
                if count:
                    outer.append((node, values, expected))
                    node, values, expected = value, [], count
            elif node is None:
                return values[0]
            else:
                self._close(node, values)
                node, values, expected = outer.pop()

    def _next(self) -> tuple[Any, int]:
        """A value, and how many of the values after it belong to it."""
        source = self.source
        tag = source.int32()
        if tag == objects.STRING:
            return self._string(), 0
        if tag == objects.NUMBER:
            return source.number(), 0
        if tag == objects.BOOLEAN:
            return source.int32() == 1, 0
        if tag == objects.NIL:
            return None, 0
        if tag == objects.PLAIN_FUNCTION:
            return LuaFunction(tag, bytes(source.raw(source.int32()))), 1
        if tag not in (objects.TABLE, objects.INSTANCE, *objects.FUNCTIONS):
            raise source.damaged(f"there is the unknown tag {tag}")
        index = source.int32()
        if index in self.seen:
            return self.seen[index], 0
        check_limit(len(self.seen), MAX_OBJECTS, "the number of objects")
        node: LuaNode
        if tag == objects.TABLE:
            node, count = Table(), 2 * source.int32()
        elif tag == objects.INSTANCE:
            node, count = self._instance()
        else:
            node, count = LuaFunction(tag, bytes(source.raw(source.int32()))), 1
        if not 0 <= count <= source.remaining // 2:
            raise source.damaged(f"{count:,} objects are announced")
        self.seen[index] = node
        return node, count

    def _string(self) -> str:
        return str(self.source.raw(self.source.int32()), "utf-8", "surrogateescape")

    def _instance(self) -> tuple[LuaNode, int]:
        source = self.source
        name, version = self._string(), None
        if name.startswith("V "):
            name, version = self._string(), name
        if element := objects.TENSOR_CLASSES.get(name):
            rank = source.int32()
            if not 0 <= rank <= MAX_RANK:
                raise source.damaged(f"a tensor has {rank:,} axes")
            size, stride, (offset,) = source.longs(rank), source.longs(rank), source.longs(1)
            return TensorView(element, size, stride, offset, None, version), 1
        if element := objects.STORAGE_CLASSES.get(name):
            data, text = source.elements(element.dtype, source.longs(1)[0])
            return Storage(element, data, version, text), 0
        if not name.startswith((*objects.STOCK_PACKAGES, "tds")):
            self.unknown_class = name
        instance = LuaInstance(name, [], version)
        if name in objects.COUNTED_CLASSES:
            return instance, source.longs(1)[0] * objects.COUNTED_CLASSES[name]
        if name == "torch.Timer":  # nn lets it be saved, as nothing
            return instance, 0
        has_header = name == "nn.GPU" or (
            name == "nn.DataParallelTable" and instance.version_number >= 2
        )
        return instance, 2 if has_header else 1

    def _close(self, node: LuaNode, values: list[Any]) -> None:
        if isinstance(node, Table):
            keys = ((key,) if type(key) is bool else key for key in values[::2])
            node.update(zip(keys, values[1::2], strict=True))
        elif isinstance(node, TensorView):
            storage = values[0]
            fits = isinstance(storage, Storage) and storage.element == node.element
            if storage is not None and not fits:
                raise self.source.damaged("a tensor has no storage of its type")
            node.storage = storage
        elif not isinstance(node, Storage):
            node.body = values
