"""From Python values to a v2 file. Tensors are loaded only as they are written."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from cudnn_convert.containers.protobuf import field_header
from cudnn_convert.core.arrays import Array, as_bytes, chunks
from cudnn_convert.core.background import Background
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk import SPLIT_MAGIC
from cudnn_convert.frameworks.cntk.file.schema import (
    CLASSES,
    DTYPE_CODES,
    KINDS,
    MESSAGES,
    PAYLOADS,
    Record,
)

PROTOBUF_LIMIT = 2**31 - 1

_Pieces: TypeAlias = list[bytes | Tensor]
_TAGS = {kind: tag for tag, kind in enumerate(KINDS)}
_ARRAY_FIELDS = {name: number for name, number, _ in MESSAGES["Array"]}
_VERSION = 2
_BATCH_BYTES = 4 << 20


def encode(document: Record, path: Path, *, split: bool = False) -> None:
    """`split` asks for the form with the tensors after the message, which 2 GB need anyway."""
    pieces = _dictionary(document, inline=True)
    if split or _length(pieces) >= PROTOBUF_LIMIT:
        tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
        if tensors != [variable["value"] for variable in document["inputs"] if "value" in variable]:
            raise Refused("a model of 2 GB or more can hold no int16 and no tensor as an attribute")
        message = _dictionary(document, inline=False)
        pieces = [SPLIT_MAGIC, _length(message).to_bytes(4, "little"), *message, *tensors]
    with path.open("wb") as file:
        writing = None
        for batch in _loaded_batches(pieces):
            if writing:
                writing.wait()
            writing = Background(partial(_write, file, batch))
        if writing:
            writing.wait()


def _loaded_batches(pieces: _Pieces) -> Iterator[list[bytes | Array]]:
    """Each is large enough to be worth a thread, which writes it while the next one is loaded."""
    batch: list[bytes | Array] = []
    size = 0
    for piece in pieces:
        batch.append(piece if isinstance(piece, bytes) else piece.load())
        size += _length([piece])
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _write(file: BinaryIO, batch: list[bytes | Array]) -> None:
    for piece in batch:
        if isinstance(piece, bytes):
            file.write(piece)
            continue
        for chunk in chunks(piece):
            with np.errstate(invalid="ignore"):  # widening a NaN may signal
                file.write(as_bytes(chunk.astype(PAYLOADS[piece.dtype][1], copy=False)))


def _length(pieces: _Pieces) -> int:
    return sum(
        len(piece) if isinstance(piece, bytes) else piece.size * PAYLOADS[piece.dtype][1].itemsize
        for piece in pieces
    )


def _nested(number: int, pieces: _Pieces) -> _Pieces:
    return [field_header(number, _length(pieces)), *pieces]


def _serialised(name: str, **fields: Any) -> bytes:
    return bytes(CLASSES[name](**fields).SerializeToString())


def _dictionary(record: Record, inline: bool) -> _Pieces:
    pieces: _Pieces = []
    for has_tensor, run in itertools.groupby(record.items(), lambda item: _holds_tensor(item[1])):
        if not has_tensor:
            pieces.append(_serialised("Dictionary", entries=_entries(run)))
            continue
        for key, value in run:
            entry = [_serialised("Entry", key=key), *_nested(2, _value(value, inline))]
            pieces += _nested(2, entry)
    return [_serialised("Dictionary", version=_VERSION), *pieces]


def _value(value: Any, inline: bool) -> _Pieces:
    """Only what lies around a tensor is framed here; protobuf writes all the rest."""
    if not _holds_tensor(value):
        return [_serialised("Value", **_fields(value))]
    if isinstance(value, Tensor):
        body = _array(value, inline)
    elif isinstance(value, dict):
        body = _dictionary(value, inline)
    else:
        body = [piece for item in value for piece in _nested(1, _value(item, inline))]
    tag = _TAGS[type(value)]
    return [_serialised("Value", version=_VERSION, tag=tag), *_nested(tag + 2, body)]


def _array(tensor: Tensor, inline: bool) -> _Pieces:
    fields: Record = {"dtype": DTYPE_CODES[tensor.dtype], "shape": {"dims": tensor.shape[::-1]}}
    if tensor.dtype not in PAYLOADS:
        return [_serialised("Array", **fields, shorts={"values": tensor.load().ravel().tolist()})]
    payload = _nested(_ARRAY_FIELDS[PAYLOADS[tensor.dtype][0]], _nested(1, [tensor]))
    return [_serialised("Array", **fields), *(payload if inline else [])]


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def _entries(items: Iterable[tuple[str, Any]]) -> list[Record]:
    return [{"key": key, "value": _fields(value)} for key, value in items]


def _fields(value: Any) -> Record:
    kind, payload = KINDS[type(value)], value
    match kind:
        case "Dictionary":
            payload = {"version": _VERSION, "entries": _entries(value.items())}
        case "Vector":
            payload = {"values": [_fields(item) for item in value]}
        case "Shape":
            payload = {"dims": value}
        case "Axis":
            payload = value._asdict()
    return {"version": _VERSION, "tag": _TAGS[type(value)], **({kind: payload} if kind else {})}
