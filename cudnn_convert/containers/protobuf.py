"""Protobuf's outer framing, so that weights are mapped and streamed and not copied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cudnn_convert.containers.binary import Cursor
from cudnn_convert.errors import UnreadableSource

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    payload: memoryview | None
    """Of a string, of bytes or of a message."""
    whole: memoryview
    end: int
    """The offset in the data of the first byte after it."""


def fields(data: memoryview, what: str, offset: int = 0) -> Iterator[Field]:
    """Those of the message that lies between the offset and the end of the data."""
    cursor = Cursor(data, what, offset)
    while cursor.remaining:
        start, payload = cursor.position, None
        number, kind = divmod(cursor.varint(), 8)
        if kind == _VARINT:
            cursor.varint()
        elif kind == _DELIMITED:
            payload = cursor.take(cursor.varint())
        elif kind in _FIXED_BYTES:
            cursor.take(_FIXED_BYTES[kind])
        else:
            raise UnreadableSource(f"{what} is damaged: there is no field at offset {start:,}")
        yield Field(number, payload, data[start : cursor.position], cursor.position)


def field_header(number: int, length: int) -> bytes:
    """What precedes the payload of a field."""
    encoded = bytearray([number << 3 | _DELIMITED])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
