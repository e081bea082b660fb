"""From a v2 file to Python values. Large payloads stay in the mapped file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from cudnn_convert.containers.binary import Cursor
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, MAX_RANK, check_limit
from cudnn_convert.containers.protobuf import field_header, fields
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.cntk import SPLIT_MAGIC
from cudnn_convert.frameworks.cntk.file.schema import (
    CLASSES,
    DTYPES,
    KINDS,
    MESSAGES,
    PAYLOADS,
    Axis,
    Dims,
    Record,
)

_LARGE = 4096
_TYPES = list(KINDS.items())
_NESTED = {
    (name, number): kind.lstrip("*")
    for name, declared in MESSAGES.items()
    for _, number, kind in declared
    if kind.lstrip("*") in MESSAGES
}


def decode(data: memoryview, what: str) -> Record:
    return _Decoder(data, what).document()


class _Decoder:
    def __init__(self, data: memoryview, what: str) -> None:
        self.data, self.what = data, what
        self.tail: Cursor | None = None
        """The tensors that follow the message, in the form for 2 GB and more."""
        self.field_count = self.value_count = 0

    def document(self) -> Record:
        start, stop = 0, len(self.data)
        if self.data[:4] == SPLIT_MAGIC:
            self.tail = Cursor(self.data, self.what, 4)
            self.tail.take(self.tail.integer("I"))
            start, stop = 8, self.tail.position
        try:
            message = CLASSES["Dictionary"].FromString(self._skeleton("Dictionary", start, stop, 0))
        except DecodeError as error:
            raise UnreadableSource(f"{self.what} is cut off or damaged ({error})") from None
        document = self._dictionary(message)
        if self.tail and self.tail.remaining:
            raise self._damaged(f"{self.tail.remaining:,} bytes follow its last tensor")
        return document

    def _damaged(self, cause: str) -> UnreadableSource:
        return UnreadableSource(f"{self.what} is damaged: {cause}")

    def _skeleton(self, kind: str, start: int, stop: int, depth: int) -> bytes:
        """The message with each large payload replaced by its place: protobuf would copy it."""
        check_limit(depth, MAX_DEPTH, "the nesting of messages")
        parts: list[bytes | memoryview] = []
        for number, payload, whole, end in fields(self.data[:stop], self.what, start):
            self.field_count += 1
            check_limit(self.field_count, MAX_OBJECTS, "the number of fields")
            if payload is None or len(payload) < _LARGE:
                continue
            before = self.data[start : end - len(whole)]
            if (kind, number) == ("Payload", 1):
                place = CLASSES["Payload"](start=end - len(payload), length=len(payload))
                parts += [before, place.SerializeToString()]
            elif nested := _NESTED.get((kind, number)):
                body = self._skeleton(nested, end - len(payload), end, depth + 1)
                parts += [before, field_header(number, len(body)), body]
            else:
                continue
            start = end
        return b"".join([*parts, self.data[start:stop]])

    def _dictionary(self, message: Any) -> Record:
        return {entry.key: self._value(entry.value) for entry in message.entries}

    def _value(self, message: Any) -> Any:
        self.value_count += 1
        check_limit(self.value_count, MAX_OBJECTS, "the number of values")
        if message.tag >= len(_TYPES):
            raise self._damaged(f"a value has the unknown type {message.tag}")
        make, kind = _TYPES[message.tag]
        if not kind:
            return None
        payload = getattr(message, kind)
        match kind:
            case "Dictionary":
                return self._dictionary(payload)
            case "Vector":
                return [self._value(item) for item in payload.values]
            case "Shape":
                return Dims(payload.dims)
            case "Axis":
                return Axis(payload.number, payload.name, payload.ordered)
            case "Array":
                return self._tensor(payload)
        return make(payload)

    def _tensor(self, message: Any) -> Tensor:
        dtype, shape = DTYPES.get(message.dtype), tuple(message.shape.dims)[::-1]
        check_limit(len(shape), MAX_RANK, "a tensor's rank")
        if dtype is None or message.storage or (self.tail and dtype not in PAYLOADS):
            raise self._damaged(
                f"a tensor has the type {message.dtype} and storage {message.storage}"
            )
        if dtype not in PAYLOADS:
            return Tensor.of(np.array(message.shorts.values, dtype)).reshape(*shape)
        field, stored = PAYLOADS[dtype]
        cursor = self.tail
        if cursor is None:
            payload = getattr(message, field)
            data = memoryview(payload.data)
            if payload.length:
                data = Cursor(self.data, self.what, payload.start).take(payload.length)
            if len(data) != math.prod(shape) * stored.itemsize:
                raise self._damaged(f"a tensor of shape {list(shape)} holds {len(data):,} bytes")
            cursor = Cursor(data, self.what)
        return Tensor.of(cursor.array(stored, shape)).astype(dtype)
