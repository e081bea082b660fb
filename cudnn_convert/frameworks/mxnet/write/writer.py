"""Writes stacks as a .params file and a symbol that runs each of them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, DType
from cudnn_convert.core.calls import DOTS, Verbatim, call_text
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file import paths
from cudnn_convert.frameworks.mxnet.file.params import TYPE_NAMES, Entry, type_flag, write_params
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, Symbol
from cudnn_convert.frameworks.mxnet.read.arrays import VECTOR
from cudnn_convert.frameworks.mxnet.write.rnn_nodes import (
    operator,
    run_stack,
    stack_arrays,
    vector_from,
)
from cudnn_convert.rnn.stack import Layers, LayoutName, Stack

FLOATS = (FLOAT16, FLOAT32, FLOAT64)


def write(export: Export, destination: Path, options: Options) -> Written:
    export = export.limited_to(FLOATS, "MXNet", options)
    layout = options.layout or "gemm"
    written = Written([], {name: _storable(name, t) for name, t in export.tensors.items()})
    arrays: dict[str, Tensor] = {}
    vectors: dict[Layers, Ref] = {}
    heads, inputs = [], []
    for index, stack in enumerate(export.stacks):
        stack.require_standard("MXNet")
        prefix = f"{stack.name}_"
        if stack.layers not in vectors:
            own = stack_arrays(prefix, stack, layout, gluon=False)
            vectors[stack.layers] = vector_from(prefix, own)
            arrays |= own
        input_name = f"data{index}" if len(export.stacks) > 1 else "data"
        inputs.append(unique_name(input_name, export.tensors))
        x = operator("null", inputs[-1], [], __dtype__=type_flag(stack.dtype))
        heads.append(run_stack(stack, x, vectors[stack.layers])[0])
        written.stacks.append(Placed(stack.name, constructor(stack, prefix, layout), (stack.name,)))
    if clashes := [name for name in arrays if name in export.tensors]:
        raise Refused(f"two tensors would be called {clashes[0]}; separate them with --rename")

    params_path, symbol_path = output_paths(destination, "0000", is_prefix=not destination.suffix)
    everything = arrays | dict(written.tensors)
    write_params(params_path, [Entry(f"arg:{name}", t) for name, t in everything.items()])
    if heads:
        symbol_path.write_bytes(Symbol(heads).encode())
        written.notes.append(_loading_hint(params_path, symbol_path, inputs, bool(export.tensors)))
    else:
        written.obsolete = stale_symbol(params_path, symbol_path)
    if scalars := [name for name, tensor in export.tensors.items() if not tensor.ndim]:
        message = "MXNet has no arrays without an axis: written with the shape (1,)"
        written.notes.append(Note("changed", listed(scalars), message))
    written.notes += half_precision_note(stack.dtype for stack in export.stacks)
    return written


def output_paths(destination: Path, epoch: str, *, is_prefix: bool) -> tuple[Path, Path]:
    """The .params file and its symbol, whichever of the two, or their prefix, the user named."""
    prefix = paths.prefix_of_symbol(destination.name)
    if prefix != destination.name:
        return destination.with_name(f"{prefix}-{epoch}.params"), destination
    if is_prefix and destination.suffix.lower() != ".params":
        destination = destination.with_name(f"{prefix}-{epoch}.params")
    prefix, _ = paths.prefix_and_epoch(destination.name)
    return destination, destination.with_name(f"{prefix}-symbol.json")


def stale_symbol(params_path: Path, symbol_path: Path) -> list[str]:
    """A symbol that `load_checkpoint` would take for that of a file written without one."""
    return [symbol_path.name] if paths.prefix_and_epoch(params_path.name)[1] else []


def constructor(stack: Stack, prefix: str, layout: LayoutName) -> str:
    """The Gluon layer, or for a packed vector the symbol API's cell, that has these arrays."""
    shape = stack.shape
    is_known = stack.known_cell == stack.cell
    kind, _, activation = stack.cell.partition("_")
    options: dict[str, object] = {
        "num_layers": shape.num_layers if shape.num_layers > 1 else None,
        "bidirectional": shape.bidirectional or None,
        "projection_size": shape.proj_size or None,
    }
    if layout == "gemm":
        if activation:
            options["activation"] = activation if is_known else DOTS
        options |= {
            "input_size": shape.input_size,
            "prefix": None if prefix.endswith(".") else prefix,
        }
        return call_text(f"mx.gluon.rnn.{kind.upper()}", shape.hidden_size, **options)
    if shape.proj_size:  # which FusedRNNCell does not know
        inputs = Verbatim(f"x, mx.sym.var({prefix + VECTOR!r}), h, c")
        options |= {"num_layers": shape.num_layers, "state_size": shape.hidden_size}
        return call_text("mx.sym.RNN", inputs, mode="lstm", **options, state_outputs=True)
    mode = stack.cell if is_known else DOTS
    return call_text("mx.rnn.FusedRNNCell", shape.hidden_size, mode=mode, **options, prefix=prefix)


def half_precision_note(dtypes: Iterable[DType]) -> list[Note]:
    message = "MXNet runs float16 only on a GPU; for a CPU, pass --dtype float32"
    return [Note("caution", "", message)] if FLOAT16 in set(dtypes) else []


def _storable(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype.name not in TYPE_NAMES or not name:
        raise Refused(
            f"MXNet cannot hold {name!r} ({tensor.dtype.name}); --stacks-only leaves it out"
        )
    return tensor if tensor.ndim else tensor.reshape(1)


def _loading_hint(params: Path, symbol: Path, inputs: list[str], has_others: bool) -> Note:
    others = ", ignore_extra=True" if has_others else ""
    call = f"mx.gluon.SymbolBlock.imports({symbol.name!r}, {inputs!r}, {params.name!r}{others})"
    return Note("hint", "", f"inputs and outputs are (time, batch, features); load with {call}")
