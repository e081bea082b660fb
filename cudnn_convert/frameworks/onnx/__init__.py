"""ONNX models."""

from __future__ import annotations

import itertools

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.containers.probe import Probe
from cudnn_convert.containers.protobuf import field_header, fields
from cudnn_convert.errors import UnreadableSource

# The numbers of fields in onnx.proto.
MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
TENSOR_RAW_DATA = 9
_IR_VERSION = 1
_NUMBERS = {_IR_VERSION, 5}
_MESSAGES = {2, 3, 4, 6, MODEL_GRAPH, 8, 14, 20, 25, 26}
_MOST_FIELDS = 1000


def _recognise(probe: Probe) -> bool:
    """There is no magic number: the fields must be a model's, with a version and a graph."""
    seen, position = set(), 0
    try:
        for field in itertools.islice(fields(probe.data, "the ONNX model"), _MOST_FIELDS):
            if field.number not in (_NUMBERS if field.payload is None else _MESSAGES):
                return False
            seen.add(field.number)
            position = field.end
            if seen >= {_IR_VERSION, MODEL_GRAPH}:
                return True
    except UnreadableSource:
        # Claim a file that ends inside its graph, so that the reader can say so.
        return _IR_VERSION in seen and probe.data[position] == field_header(MODEL_GRAPH, 0)[0]
    return False


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    from cudnn_convert.frameworks.onnx.file.document import needs_upgrade

    return ".onnx" if needs_upgrade(checkpoint) else None


ONNX = Format(
    "onnx",
    "ONNX models",
    (".onnx",),
    _recognise,
    Parts(
        __name__,
        read="read.reader",
        rewrite="rewrite",
        write_model="write.model",
        run="run",
    ),
    layouts=("gemm",),
    runnable=True,
    folds_projections=True,
    regroups_calls=True,
    rewritten_ending=_rewritten_ending,
)
