"""Writes one bidirectional LSTM layer as the pickle that crosstalk loads."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import IO

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import as_bytes
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk.read.crosstalk import CLASS, LAYOUT, MODULE, watched_name
from cudnn_convert.frameworks.cntk.write.writer import FLOATS, bias_notes
from cudnn_convert.rnn.layout import apply_layout
from cudnn_convert.rnn.packed import describe

_PROTOCOL = 3


def write(export: Export, destination: Path, options: Options) -> Written:
    stack, *others = export.limited_to(FLOATS, "crosstalk", options).stacks
    if others:
        names = listed([other.name for other in export.stacks])
        raise Refused(
            f"crosstalk holds one stack, but the source has {names}; pick one with --stack NAME"
        )
    shape = stack.shape
    if (shape.cell, shape.num_layers, shape.bidirectional) != ("lstm", 1, True):
        raise Refused(
            f"crosstalk holds one bidirectional LSTM layer, but {stack.name} is {describe(shape)}; "
            "a .cntk file can hold it"
        )
    stack.require_standard("crosstalk", projection=False)
    if stack.go_backwards:
        raise Refused(
            f"{stack.name} has its backward direction first, which crosstalk cannot express; "
            "a .cntk file can hold it"
        )
    with destination.open("wb") as file:
        file.write(pickle.PROTO + bytes([_PROTOCOL]) + _global(MODULE, CLASS) + pickle.MARK)
        for _, _, weights in stack.cells():
            stored = apply_layout(LAYOUT, stack, weights)
            for tensor in filter(None, (stored.kernel, stored.recurrent, stored.bias)):
                _write_array(file, tensor)
        file.write(pickle.TUPLE + pickle.NEWOBJ + pickle.STOP)

    name = watched_name(destination)
    usage = f"RnnAttr(True, 'lstm', {shape.input_size}, {shape.hidden_size}, forget_bias=0)"
    written = Written([Placed(name, usage, (name,))], notes=bias_notes(stack))
    if name == destination.stem or destination.suffix != ".pkl":
        message = "crosstalk loads only files that are called PASS_NAME.pkl, such as 0_birnn.pkl"
        written.notes.append(Note("caution", "", message))
    return written


def _write_array(file: IO[bytes], tensor: Tensor) -> None:
    """By hand: NumPy 2 pickles name `numpy._core`, which CNTK's NumPy cannot import."""
    if tensor.nbytes >= 2**32:
        raise Refused("a crosstalk pickle cannot hold an array of 4 GB")
    dtype = tensor.dtype.newbyteorder("<")
    for piece in (
        _global("numpy.core.multiarray", "_reconstruct") + _global("numpy", "ndarray"),
        _literal((0,)) + _literal(b"b") + pickle.TUPLE3 + pickle.REDUCE,
        pickle.MARK + _literal(1) + _literal(tensor.shape),
        _global("numpy", "dtype") + _literal((dtype.str[1:], False, True)) + pickle.REDUCE,
        _literal((3, "<", None, None, None, -1, -1, 0)) + pickle.BUILD + _literal(False),
        pickle.BINBYTES + tensor.nbytes.to_bytes(4, "little"),
        as_bytes(tensor.load().astype(dtype, copy=False)),
        pickle.TUPLE + pickle.BUILD,
    ):
        file.write(piece)


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _literal(value: object) -> bytes:
    """The opcodes for a plain value, without the pickle's header and its STOP."""
    return pickle.dumps(value, _PROTOCOL)[2:-1]
