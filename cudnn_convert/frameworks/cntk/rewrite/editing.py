"""Changes to a v2 document. Each makes new records, and leaves the source's as they are."""

from __future__ import annotations

from collections.abc import Iterable

from cudnn_convert.core.arrays import FLOAT16, FLOAT32, DType, is_float
from cudnn_convert.core.ordering import dependency_order
from cudnn_convert.frameworks.cntk.file.schema import DTYPE_CODES, DTYPES, Record
from cudnn_convert.frameworks.cntk.read.graph import (
    BLOCK_BODY,
    BLOCK_KEYS,
    BLOCK_VALUES,
    CntkGraph,
    op_of,
    operands,
    producer_uid,
)


def pruned(document: Record, variables: Iterable[Record], functions: Iterable[Record]) -> Record:
    """The document with those of these records that its root needs, in the same order."""
    known = {function["uid"]: function for function in functions}
    stored = {variable["uid"]: variable for variable in variables}
    arguments = {
        key: value
        for function in known.values()
        if op_of(function) == "Block"
        for key, value in zip(function[BLOCK_KEYS], function[BLOCK_VALUES], strict=True)
    }

    def needs(uid: str) -> list[str]:
        if function := known.get(uid):
            return (
                [function[BLOCK_BODY]["root"]] if op_of(function) == "Block" else function["inputs"]
            )
        if producer_uid(uid) in known:
            return [producer_uid(uid)]
        return [arguments[uid]] if uid in arguments else []

    used = set(dependency_order([document["root"]], needs))
    kept = {uid: function for uid, function in known.items() if uid in used}
    for uid, function in kept.items():
        if op_of(function) == "Block":
            keys = [key for key in function[BLOCK_KEYS] if key in used]
            values = [arguments[key] for key in keys]
            weights = _weights_in(function[BLOCK_BODY]["root"], kept, stored)
            in_old_order = [uid for uid in function["inputs"] if uid in weights]
            inputs = dict.fromkeys([*in_old_order, *weights])
            changed = {"inputs": [*inputs, *values], BLOCK_KEYS: keys, BLOCK_VALUES: values}
            kept[uid] = function | changed
    return document | {
        "inputs": [variable for uid, variable in stored.items() if uid in used],
        "primitive_functions": list(kept.values()),
    }


def _weights_in(root: str, functions: Record, variables: Record) -> dict[str, None]:
    """Those of a Block's body. Blocks inside it come earlier, so theirs are already listed."""
    found: dict[str, None] = {}
    seen, pending = {root}, [root]
    while pending:
        for uid in functions[pending.pop()]["inputs"]:
            producer = producer_uid(uid)
            if "value" in variables.get(uid, ()):
                found[uid] = None
            elif producer in functions and producer not in seen:
                seen.add(producer)
                pending.append(producer)
    return found


def nearest_uid(graph: CntkGraph, function: Record, value: str) -> str | None:
    """The uid by which a value is known in a function's own scope, upstream of the function."""
    seen, pending = {function["uid"]}, [function]
    for current in pending:
        for uid in operands(current):
            if graph.resolve(uid) == value:
                return uid
            if (producer := graph.function_of(uid)) and producer["uid"] not in seen:
                seen.add(producer["uid"])
                pending.append(producer)
    return None


def retyped(graph: CntkGraph, dtype: DType | None) -> tuple[dict[str, Record], dict[str, Record]]:
    """The variables and the functions by uid, with every floating-point type replaced."""
    variables, functions = dict(graph.variables), dict(graph.functions)
    if dtype is None:
        return variables, functions
    # CNTK wants the statistics of a float16 batch normalisation in float32.
    statistics = {v for n in graph.nodes if n.op == "BatchNormalization" for v in n.inputs[1:]}
    for uid, variable in variables.items():
        if _is_float(variable.get("data_type")):
            new = FLOAT32 if dtype == FLOAT16 and uid in statistics else dtype
            value = {"value": variable["value"].astype(new)} if "value" in variable else {}
            variables[uid] = variable | {"data_type": DTYPE_CODES[new], **value}
    for uid, function in functions.items():
        code = function.get("attributes", {}).get("newDataType")
        if _is_float(code):
            changed = function["attributes"] | {"newDataType": type(code)(DTYPE_CODES[dtype])}
            functions[uid] = function | {"attributes": changed}
    return variables, functions


def _is_float(code: object) -> bool:
    return isinstance(code, int) and code in DTYPES and is_float(DTYPES[code])
