"""CNTK's v2 container: its protobuf messages, and the Python values that stand for them.

A Dictionary is a dict, a Vector a list and an Array a `Tensor`. CNTK tells `int` from `size_t`
and `float` from `double`, so the first of each pair has a class of its own.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, DType
from cudnn_convert.core.tensor import Tensor

Record: TypeAlias = dict[str, Any]


class Int32(int):
    pass


class Float32(float):
    pass


class Dims(tuple[int, ...]):
    """A shape as the file has it: the fastest axis first, the reverse of NumPy's order."""


class Axis(NamedTuple):
    number: int
    name: str
    ordered: bool


KINDS: dict[type, str] = {
    type(None): "",
    bool: "bool",
    Int32: "int32",
    int: "uint64",
    Float32: "float",
    float: "double",
    str: "string",
    Dims: "Shape",
    Axis: "Axis",
    list: "Vector",
    dict: "Dictionary",
    Tensor: "Array",
}
"""In the order of their tags. Each payload is a field named after its type, numbered tag + 2."""

DTYPES: dict[int, DType] = {
    1: FLOAT32,
    2: FLOAT64,
    4: FLOAT16,
    5: np.dtype(np.int8),
    6: np.dtype(np.int16),
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
PAYLOADS: dict[DType, tuple[str, DType]] = {
    FLOAT32: ("floats", np.dtype("<f4")),
    FLOAT16: ("floats", np.dtype("<f4")),
    FLOAT64: ("doubles", np.dtype("<f8")),
    DTYPES[5]: ("octets", DTYPES[5]),
}
"""The Array's field and the stored type, for all but int16, whose values are varints."""

# (name, number, type); * is repeated. Packed floats are declared as bytes, which is the same on
# the wire. `start` and `length` are ours: they say where a payload that stays in the file lies.
MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "Dictionary": [("version", 1, "uint64"), ("entries", 2, "*Entry")],
    "Entry": [("key", 1, "string"), ("value", 2, "Value")],
    "Value": [("version", 1, "uint64"), ("tag", 2, "uint32")]
    + [(kind, tag + 2, kind) for tag, kind in enumerate(KINDS.values()) if kind],
    "Vector": [("values", 1, "*Value")],
    "Shape": [("dims", 1, "*int64")],
    "Axis": [("number", 1, "int32"), ("name", 2, "string"), ("ordered", 3, "bool")],
    "Array": [
        ("dtype", 1, "uint32"),
        ("storage", 2, "uint32"),
        ("shape", 3, "Shape"),
        ("floats", 4, "Payload"),
        ("doubles", 5, "Payload"),
        ("octets", 6, "Payload"),
        ("shorts", 7, "Shorts"),
    ],
    "Payload": [("data", 1, "bytes"), ("start", 1000, "uint64"), ("length", 1001, "uint64")],
    "Shorts": [("values", 1, "*sint32")],
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="cntk.proto", package="cntk", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for label, number, kind in fields:
            field = message.field.add(name=label, number=number)
            field.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            if kind.lstrip("*") in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".cntk.{kind.lstrip('*')}"
            else:
                field.type = getattr(field, f"TYPE_{kind.lstrip('*').upper()}")
            if name == "Value" and number > 2:
                field.oneof_index = 0
        if name == "Value":
            message.oneof_decl.add(name="payload")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"cntk.{name}"))
        for name in MESSAGES
    }


CLASSES = _message_classes()
