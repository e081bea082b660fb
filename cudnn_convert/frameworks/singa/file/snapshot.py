"""The Snapshot of SINGA 1 and 2: records of a name and a TensorProto.

The protobuf library would copy every value and stops at 2 GB, so the few fields are read here.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from cudnn_convert.containers.binary import Cursor, strided_view
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_limit
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.singa import SNAPSHOT_MAGIC

_SHAPE, _TYPE, _STRIDES = 1, 2, 3
_VALUES = {0: (4, "<f4"), 4: (5, "<f8"), 2: (6, "<i4")}
"""The field and the dtype of the values, by the tensor's type."""
_VARINT, _BYTES = 0, 2


def read_snapshot(data: memoryview, what: str) -> dict[str, Tensor]:
    cursor, tensors = Cursor(data, what), {}
    while cursor.remaining:
        if cursor.take(4) != SNAPSHOT_MAGIC:
            raise UnreadableSource(f"{what} is damaged: no record starts at {cursor.position - 4}")
        name = str(cursor.take(cursor.integer("Q")), "utf-8")
        if name in tensors:
            raise UnreadableSource(f"{what} is damaged: it holds {name} twice")
        message = Cursor(cursor.take(cursor.integer("Q")), f"{name} in {what}")
        tensors[name] = Tensor.of(_array(message))
        check_limit(len(tensors), MAX_OBJECTS, f"the number of tensors in {what}")
    return tensors


def _array(message: Cursor) -> Array:
    numbers: dict[int, list[int]] = defaultdict(list)
    payloads = {}
    while message.remaining:
        field, wire_type = divmod(message.varint(), 8)
        if wire_type == _VARINT and field in (_SHAPE, _TYPE, _STRIDES):
            numbers[field].append(message.varint())
            check_limit(len(numbers[field]), MAX_RANK, f"the rank of {message.what}")
        elif wire_type == _BYTES and field not in payloads and _STRIDES < field < 8:
            payloads[field] = message.take(message.varint())
        else:
            raise UnreadableSource(f"{message.what} is damaged: it has the unknown field {field}")
    kind, shape, strides = [0, *numbers[_TYPE]][-1], numbers[_SHAPE], numbers[_STRIDES]
    if kind not in _VALUES:
        raise UnreadableSource(f"{message.what} has the type {kind}, which is not supported")
    field, dtype = _VALUES[kind]
    payload = payloads.get(field, memoryview(b""))
    values = _integers(Cursor(payload, message.what)) if dtype == "<i4" else payload
    flat = np.frombuffer(values, dtype)
    if flat.size != np.prod(shape, dtype=object):
        raise UnreadableSource(f"{message.what} is damaged: {flat.size:,} values for {shape}")
    if len(strides) == len(shape) > 1:
        return strided_view(flat, 0, shape, strides)
    # Up to 1.1, the field of the strides said whether a matrix is transposed.
    return flat.reshape(shape, order="F" if strides == [1] else "C")


def _integers(cursor: Cursor) -> memoryview:
    check_limit(cursor.remaining, MAX_OBJECTS, f"the size of {cursor.what}")
    values = bytearray()
    while cursor.remaining:
        values += (cursor.varint() & 0xFFFFFFFF).to_bytes(4, "little")
    return memoryview(values)
