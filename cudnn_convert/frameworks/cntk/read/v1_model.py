"""The stacks and parameters of a v1 model.

Its nodes carry no lengths, so walking them would take a parser for every operation. The two
kinds that matter are found by their headers instead; the table of inputs at the end is complete.
"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.binary import Cursor
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_limit
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.ordering import strong_components
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.cntk import TO_V2
from cudnn_convert.frameworks.cntk.file.ops import RECURRENT_OPS
from cudnn_convert.frameworks.cntk.read.stacks import unpack_node
from cudnn_convert.rnn.stack import Cell, Shape, Stack

_CELLS: dict[str, Cell] = {
    **RECURRENT_OPS,
    "LSTM": "lstm",
    "GRU": "gru",
    "RNN_TANH": "rnn_tanh",
    "RNN_RELU": "rnn_relu",
}
_DTYPES = {2: FLOAT16, 4: FLOAT32, 8: FLOAT64}
_STATISTICS = ("Mean", "InvStdDev")
_FIRST_VERSION_WITH_AXIS = 14


def _text(word: str) -> bytes:
    return f"{word}\0".encode("utf-16le")


_STRING = re.compile(rb"((?:[^\0].|.[^\0]){0,4096})\0\0", re.S)
_HEADER = re.compile(
    b"(?:%b)(%b)|(%b)"
    % (
        b"|".join(map(_text, ("float", "double", "half"))),
        b"|".join(map(_text, ("LearnableParameter", "OptimizedRNNStack", "RNN", *_STATISTICS))),
        _text("ENodeList"),
    )
)
_V2_NAME = re.compile(r"__v2libuid__(.*?)__v2libname__(.*)", re.S)


class _Stream(Cursor):
    def string(self) -> str:
        found = _STRING.match(self.data, self.position)
        if found is None:
            raise self.damaged()
        self.position = found.end()
        return found[1].decode("utf-16le")

    def expect(self, *markers: str) -> None:
        if any(self.string() != marker for marker in markers):
            raise self.damaged()

    def count(self) -> int:
        count = self.integer("Q")
        check_limit(count, MAX_OBJECTS, "the number of nodes")
        return count

    def damaged(self) -> UnreadableSource:
        return UnreadableSource(f"{self.what} is cut off or damaged at offset {self.position:,}")


def read_v1_model(path: Path, data: memoryview) -> Checkpoint:
    checkpoint, stream = Checkpoint(path, form="v1 model"), _Stream(data, str(path))
    if data[-8:] != _text("ECN"):
        raise UnreadableSource(f"{path} is a CNTK v1 model that is cut off")
    stream.expect("BCN", "BVersion")
    version = stream.integer("Q")
    stream.expect("EVersion")
    count = stream.count()
    stream.expect("BNodeList")
    parameters, shapes = _read_nodes(stream, version, checkpoint.export_notes)
    stream.expect("BRelation")
    inputs = {
        stream.string(): [stream.string() for _ in range(stream.count())] for _ in range(count)
    }
    stream.expect("ERelation")
    known = {*parameters, *shapes, *(name for names in inputs.values() for name in names)}
    if not known <= inputs.keys():
        raise stream.damaged()

    unpacked: dict[tuple[str, Shape], Stack] = {}
    names: set[str] = set()
    for group in strong_components(inputs, inputs.__getitem__):
        node = group[0]
        used = (parameters.get(value) for member in group for value in inputs[member])
        if len(group) > 1 and any(tensor and tensor.size > 1 for tensor in used):
            checkpoint.refusals.append(
                f"{_plain(node)} is a recurrence, whose steps a v1 file does not show; {TO_V2}"
            )
        elif node in shapes:
            name = unique_name(node if _plain(node) in names else _plain(node), names)
            names.add(name)
            checkpoint.gpu_only.append(name)
            # The first files with this node had its two inputs the other way round.
            weights = next((value for value in inputs[node] if value in parameters), None)
            if weights is None:
                raise Refused(f"{name} takes weights that are computed; {TO_V2}")
            key = weights, shapes[node]
            unpacked[key] = unpacked.get(key) or unpack_node(name, parameters[weights], key[1])
            checkpoint.stacks.append(replace(unpacked[key], name=name))
    computed = (node for node, values in inputs.items() if values and node not in shapes)
    checkpoint.other_computation = list(dict.fromkeys(map(_plain, computed)))
    packed = {weights for weights, _ in unpacked}
    for node, tensor in parameters.items():
        if node not in packed:
            name = _plain(node)
            checkpoint.tensors[node if name in checkpoint.tensors else name] = tensor
    checkpoint.notes.append(Note("hint", "", f"of a v1 model only the weights are read; {TO_V2}"))
    return checkpoint


def _read_nodes(
    stream: _Stream, version: int, notes: list[Note]
) -> tuple[dict[str, Tensor], dict[str, Shape]]:
    parameters: dict[str, Tensor] = {}
    shapes: dict[str, Shape] = {}
    while header := _HEADER.search(stream.data, stream.position):
        stream.position = header.end()
        if header[2]:
            return parameters, shapes
        name = stream.string()
        if header[1] == _text("LearnableParameter"):
            parameters[name] = _parameter(stream, version)
            continue
        if header[1] in map(_text, _STATISTICS):
            notes.append(Note("left_out", _plain(name), f"holds statistics of the input; {TO_V2}"))
            continue
        bidirectional, layers, hidden = stream.unpack("QQQ")
        op = stream.string()
        if op not in _CELLS or bidirectional > 1:
            raise stream.damaged()
        if version >= _FIRST_VERSION_WITH_AXIS:
            stream.integer("i")  # time or a static axis: the cell is the same along either
        shapes[name] = Shape(_CELLS[op], 0, hidden, layers, bool(bidirectional))
    raise stream.damaged()


def _parameter(stream: _Stream, version: int) -> Tensor:
    if version < 3:
        raise UnreadableSource(f"{stream.what} is a CNTK model of version {version}; {TO_V2}")
    _, rank = stream.unpack("fI")
    check_limit(rank, MAX_RANK, "a tensor's rank")
    dims = stream.unpack(f"{rank}I")
    if stream.unpack("c") != (b"d",):
        raise stream.damaged()
    stream.expect("BMAT")
    dtype = _DTYPES.get(stream.integer("Q"))
    stream.string()
    _, rows, columns = stream.unpack("iQQ")
    if dtype is None:
        raise stream.damaged()
    values = stream.array(dtype.newbyteorder("<"), (columns, rows))
    stream.expect("EMAT")
    return Tensor.of(values).reshape(*dims[::-1])


def _plain(node: str) -> str:
    """A node's name, out of the long form in which v2 saves it."""
    parts = _V2_NAME.fullmatch(node)
    return (parts[2] or parts[1] if parts else node) or "node"
