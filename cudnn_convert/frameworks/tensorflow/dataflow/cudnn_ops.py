"""What a graph states about its cuDNN ops, and about our replacements for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from cudnn_convert.core.arrays import is_float
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.tensorflow.dataflow.constants import scalar, static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import CudnnSpec, Role
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES
from cudnn_convert.rnn.infer import complete
from cudnn_convert.rnn.packed import input_size_for, packed_size
from cudnn_convert.rnn.stack import GATES, BufferShape, Shape

_ROLES: dict[str, tuple[Role, int]] = {
    "CudnnRNN": ("run", 1),
    "CudnnRNNV2": ("run", 2),
    "CudnnRNNV3": ("run", 3),
    "CudnnRNNParamsSize": ("size", 1),
    **dict.fromkeys(("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2"), ("pack", 1)),
    **dict.fromkeys(("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2"), ("unpack", 1)),
    **{f"CudnnRNNBackprop{suffix}": ("gradient", 1) for suffix in ("", "V2", "V3")},
}
_SIZES = ("num_layers", "hidden_size", "input_size")
_MOST_LAYERS = 10_000


def needs_gpu(op: Op) -> bool:
    return op.kind in _ROLES


def is_gpu_training(kind: str) -> bool:
    """Ops that only training uses and only a GPU runs."""
    return kind.startswith(("CudnnRNNBackprop", "Nccl"))


def is_pinned(node: Any) -> bool:
    return "gpu" in node.device.lower().rpartition("/")[2]


def role_of(op: Op) -> Role | None:
    return op.lowered.role if op.lowered else _ROLES.get(op.kind, (None,))[0]


def is_time_major(op: Op) -> bool:
    return op.lowered.time_major if op.lowered else op.attribute("time_major", "b", True)


def stated_shape(op: Op) -> dict[str, Any]:
    """The fields of `Shape` that the op's attributes and inputs give."""
    if op.lowered:
        return {field.name: getattr(op.lowered.shape, field.name) for field in fields(Shape)}
    cell = op.attribute("rnn_mode", "s", b"lstm").decode()
    direction = op.attribute("direction", "s", b"unidirectional")
    if cell not in GATES or direction not in (b"unidirectional", b"bidirectional"):
        raise UnreadableSource(f"the graph is damaged: {op.name} has an unknown mode or direction")
    projection = op.attribute("num_proj", "i", 0)
    if projection < 0 or (projection and cell != "lstm"):
        raise Refused(f"{op.name} has num_proj={projection}, which no cuDNN {cell} can have")
    stated = {"cell": cell, "bidirectional": direction == b"bidirectional", "proj_size": projection}
    if role_of(op) == "run":
        sizes = _run_sizes(op, 2 if stated["bidirectional"] else 1)
    else:
        sizes = [scalar(op.source(index)) for index in range(3)]
    found = zip(_SIZES, sizes, strict=True)
    return stated | {key: size for key, size in found if isinstance(size, int) and size > 0}


def _run_sizes(op: Op, directions: int) -> list[Any]:
    x, state = (_rank_3(value) for value in op.inputs[:2])
    output, last = (_rank_3(Edge(op, port)) for port in (0, 1))
    axis = 0 if is_time_major(op) else 1
    cells = state[axis] or last[axis] or 0
    hidden = state[2] or last[2] or (output[2] or 0) // directions
    if op.attribute("num_proj", "i"):  # then only the cell state has a value for each unit
        hidden = _rank_3(op.source(2))[2] or _rank_3(Edge(op, 2))[2] or 0
    return [cells // directions or (1 if keras_pieces(op) else None), hidden, x[2]]


def _rank_3(value: Edge) -> list[int | None]:
    shape = static_shape(value)
    return shape if shape and len(shape) == 3 else [None] * 3


def keras_pieces(op: Op) -> list[Edge]:
    """Where the buffer is Keras's for one layer: the Split output behind each gate's matrix."""
    joined = op.source(3).op
    gates = len(GATES.get(op.attribute("rnn_mode", "s", b"lstm").decode(), ""))
    if joined.kind != "ConcatV2" or len(joined.inputs) != 4 * gates + 1:
        return []
    pieces = []
    for value in map(origin, joined.inputs[: 2 * gates]):
        for kind in ("Reshape", "Transpose"):
            value = value.op.source(0) if value.op.kind == kind else value
        pieces.append(value)
    return pieces


def is_miopen(op: Op) -> bool:
    """An AMD build has the same op. Only the order in which Keras joins the gates shows it."""
    if op.lowered:
        return op.lowered.miopen
    pieces = keras_pieces(op)
    order = [port for piece, port in pieces if piece.kind == "Split"]
    transposed = all(
        origin(value).op.source(0).op.kind == "Transpose"
        for value in op.source(3).op.inputs[: len(order)]
    )
    return transposed and order in ([0, 1, 3, 2] * 2, [0, 1, 2] * 2)


def skips_input(op: Op) -> bool | None:
    """None for `auto_select`, which skips the input matrix if it would be square."""
    if op.lowered:
        return op.lowered.shape.skip_input
    modes = {b"linear_input": False, b"skip_input": True, b"auto_select": None}
    mode = op.attribute("input_mode", "s", b"linear_input")
    if mode not in modes:
        raise UnreadableSource(f"the graph is damaged: {op.name} has an unknown input mode")
    return modes[mode]


def buffer_shape(op: Op, stated: Mapping[str, Any], length: int | None) -> BufferShape | None:
    """From the op's input mode, the known sizes and the buffer's length, if they determine it."""
    if op.lowered:
        return op.lowered.shape
    if not (sizes := complete({"input_size": stated.get("hidden_size"), **stated})):
        return None
    shape, skips = BufferShape.of(sizes), skips_input(op)
    if "input_size" not in stated and not skips:
        is_short = skips is None and length == packed_size(replace(shape, skip_input=True))
        inputs = shape.hidden_size if is_short else length and input_size_for(length, shape)
        if not inputs:
            return None
        shape = replace(shape, input_size=inputs)
    if skips is False or (skips is None and shape.input_size != shape.hidden_size):
        return shape
    # cuDNN 5 kept room for the matrices that it skipped. It had no projections.
    is_old = length == packed_size(shape) and not shape.proj_size
    return replace(shape, skip_input=True, keeps_unused_matrices=is_old)


def spec_of(op: Op, shape: BufferShape, adds_first_bias: bool) -> CudnnSpec:
    role, version = _ROLES[op.kind]
    dtype = op.attribute("T", "type", 0)
    per_cell = 4 * len(GATES[shape.cell]) + bool(shape.proj_size)
    pieces = per_cell * shape.num_layers * shape.directions
    inputs = {"run": 5 if version == 3 else 4, "size": 3, "pack": 3 + pieces, "unpack": 4}
    possible = shape.num_layers <= _MOST_LAYERS and packed_size(shape) < 1 << 31
    counted = len(op.inputs) == inputs.get(role, len(op.inputs))
    if not (dtype in DTYPES and is_float(DTYPES[dtype]) and counted and possible):
        raise UnreadableSource(f"the graph is damaged: {op.name} has impossible inputs or types")
    if role == "size":
        dtype = op.attribute("S", "type", 0)
        if dtype not in DTYPES or DTYPES[dtype].kind != "i":
            raise UnreadableSource(f"the graph is damaged: {op.name} has an impossible type")
    if role == "unpack" and op.home[1]:
        raise Refused(f"{op.name} is inside a function, where it cannot be replaced")
    if role != "run":
        return CudnnSpec(role, shape, dtype)
    return CudnnSpec(role, shape, dtype, version, is_time_major(op), is_miopen(op), adds_first_bias)
