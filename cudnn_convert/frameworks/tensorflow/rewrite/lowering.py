"""The one lowering: for each cuDNN op, a function of CPU ops with the op's inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import MIOPEN, CudnnSpec, Role
from cudnn_convert.frameworks.tensorflow.file.library import (
    BOOL,
    DTYPES,
    FLOAT32,
    INT8,
    INT32,
    STRING,
    tf,
)
from cudnn_convert.frameworks.tensorflow.rewrite.function_builder import (
    CountedLoop,
    Dimensions,
    FunctionBuilder,
    Wire,
)
from cudnn_convert.rnn.layout import Layout
from cudnn_convert.rnn.packed import packed_size, slots
from cudnn_convert.rnn.stack import GATES, BufferShape

_GRADIENT_ERROR = b"cudnn-convert removed the cuDNN gradient: this model can no longer be trained"


def output_shapes(spec: CudnnSpec) -> Sequence[Dimensions | None]:
    """Which TensorFlow inferred for the op, and does not for a function."""
    shape = spec.shape
    if spec.role == "run":
        cells = shape.num_layers * shape.directions
        state = [cells, -1] if spec.time_major else [-1, cells]
        h, c = [*state, shape.state_size], [*state, shape.hidden_size]
        scratch = [None] * min(spec.version, 2)
        return [[-1, -1, shape.output_size], h, c if shape.cell == "lstm" else [], *scratch]
    if spec.role == "unpack":
        return _pieces(shape)
    return [None] * 4 if spec.role == "gradient" else [[1 if spec.role == "size" else -1]]


def lower(spec: CudnnSpec, name: str) -> list[Any]:
    """The FunctionDefs, callees first. The last one has this name and replaces the op."""
    main = FunctionBuilder(name)
    loops = _BUILDERS[spec.role](main, spec) or []
    return [*(part.proto for loop in loops for part in (loop.condition, loop.body)), main.proto]


def _pieces(shape: BufferShape) -> list[tuple[int, ...]]:
    """The buffer gate by gate, as the canonical ops cut it."""
    gates, hidden = len(GATES[shape.cell]), shape.hidden_size
    matrices: list[tuple[int, ...]] = []
    for layer in range(shape.num_layers):
        for _ in range(shape.directions):
            matrices += [(hidden, shape.layer_input_size(layer))] * gates
            matrices += [(hidden, shape.state_size)] * gates
            if shape.proj_size:
                matrices.append((shape.proj_size, hidden))
    return matrices + [(hidden,)] * (2 * gates * shape.num_layers * shape.directions)


def _stored_pieces(shape: BufferShape) -> list[int]:
    """The numbers of the pieces that take room in the buffer."""
    gates = len(GATES[shape.cell])
    per_cell = 2 * gates + bool(shape.proj_size)
    first_inputs = {
        way * per_cell + gate for way in range(shape.directions) for gate in range(gates)
    }
    numbers = range(len(_pieces(shape)))
    return [n for n in numbers if shape.has_first_matrices or n not in first_inputs]


def _cells(f: FunctionBuilder, shape: BufferShape, params: Wire) -> list[dict[str, Wire]]:
    """Each cell's parts of the buffer, still flat."""
    sizes = {
        (layer * shape.directions + direction, part): math.prod(size)
        for layer, direction, part, _, size in slots(shape)
    }
    count = shape.num_layers * shape.directions
    cells: list[dict[str, Wire]] = [{} for _ in range(count)]
    pieces = f.split(f.reshape(params, -1), list(sizes.values()), 0)
    for (cell, part), piece in zip(sizes, pieces, strict=True):
        cells[cell][part] = piece
    return cells


def _cell_values(
    f: FunctionBuilder, spec: CudnnSpec, parts: dict[str, Wire], layer: int, dtype: int
) -> dict[str, Wire]:
    """One cell's weights as its loop takes them."""
    shape, bw, br = spec.shape, parts["bw"], parts["br"]
    heights = {"w": shape.gate_rows, "r": shape.gate_rows, "projection": shape.proj_size}
    values = {
        part: f.op("Transpose", f.reshape(parts[part], height, -1), [1, 0])
        for part, height in heights.items()
        if part in parts
    }
    if not layer and not spec.adds_first_bias:
        bw = f.constant(np.zeros(shape.gate_rows), dtype)
    return values | {"bias": bw if shape.cell == "gru" else f.op("AddV2", bw, br), "br": br}


def _size_arguments(f: FunctionBuilder) -> None:
    for name in ("num_layers", "num_units", "input_size"):
        f.argument(name, INT32)


def _size(f: FunctionBuilder, spec: CudnnSpec) -> None:
    _size_arguments(f)
    f.result("params_size", f.constant([packed_size(spec.shape)], spec.dtype))


def _pack(f: FunctionBuilder, spec: CudnnSpec) -> None:
    _size_arguments(f)
    pieces = [f.argument(f"piece_{n}", spec.dtype) for n, _ in enumerate(_pieces(spec.shape))]
    f.result("params", f.join([f.reshape(pieces[n], -1) for n in _stored_pieces(spec.shape)], 0))


def _unpack(f: FunctionBuilder, spec: CudnnSpec) -> None:
    _size_arguments(f)
    shapes, stored = _pieces(spec.shape), _stored_pieces(spec.shape)
    cuts = f.split(f.argument("params", spec.dtype), [math.prod(shapes[n]) for n in stored], 0)
    pieces = dict(zip(stored, cuts, strict=True))
    for number, shape in enumerate(shapes):
        # A skipped matrix passes the input on, as the identity does.
        piece = pieces.get(number) or f.constant(np.eye(shape[0]), spec.dtype)
        f.result(f"piece_{number}", f.reshape(piece, *shape))


def _gradient(f: FunctionBuilder, spec: CudnnSpec) -> None:
    """Inside a function, where callers depend on its results, a gradient fails if it is run."""
    inputs = {name: f.argument(name, spec.dtype) for name in ("input", "input_h", "input_c")}
    inputs["params"] = f.argument("params", spec.dtype)
    message = f.node("Const")
    message.attr["dtype"].type = STRING
    message.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(_GRADIENT_ERROR))
    check = f.node("Assert", [f.constant(False, BOOL), Wire(f"{message.name}:output:0", STRING)])
    check.attr["T"].list.type.append(STRING)
    f.proto.signature.is_stateful = True
    for name, wire in inputs.items():
        f.result(f"{name}_backprop", wire)
        f.proto.node_def[-1].input.append(f"^{check.name}")


def _run(f: FunctionBuilder, spec: CudnnSpec) -> list[CountedLoop]:
    shape = spec.shape
    # As in cuDNN, half precision is only for storage.
    dtype = spec.dtype if DTYPES[spec.dtype].itemsize > 2 else FLOAT32
    names = ("input", "input_h", "input_c", "params")
    x, first_h, first_c, params = (f.cast(f.argument(name, spec.dtype), dtype) for name in names)
    extras = {"lengths": f.argument("sequence_lengths", INT32)} if spec.version == 3 else {}
    if not spec.time_major:
        x = f.op("Transpose", x, [1, 0, 2])
    steps, batch = f.size(x, 0), f.size(x, 1)
    span = f.op("AddV2", f.cast(f.op("Sqrt", f.cast(steps, FLOAT32)), INT32), 1)
    runs = f.op("FloorDiv", f.op("AddV2", steps, f.op("Sub", span, 1)), span)
    extras |= {"start": f.constant(0), "span": span, "steps": steps}
    cells, widths = shape.num_layers * shape.directions, _state_widths(shape)
    # Batch-major states reach cuDNN as they lie in memory: they are reshaped, not transposed.
    given = {"h": first_h, "c": first_c} if shape.cell == "lstm" else {"h": first_h}
    first = {n: f.split(f.reshape(s, -1, widths[n]), [1] * cells, 0) for n, s in given.items()}
    last: dict[str, list[Wire]] = {name: [] for name in given}
    parts = _cells(f, shape, params)
    # Each cell has loops of its own, because some converters can use a body only once.
    loops = [_loops(f.proto.signature.name, spec, dtype, cell) for cell in range(cells)]
    for layer in range(shape.num_layers):
        halves = []
        for cell in range(layer * shape.directions, (layer + 1) * shape.directions):
            _, outer = loops[cell]
            values = {name: first[name][cell] for name in given} | extras | {"x": x}
            values |= _cell_values(f, spec, parts[cell], layer, dtype)
            found = _collect(f, outer, runs, values, bool(cell % shape.directions))
            # The reshape restores a static length.
            halves.append(f.reshape(found["y"], steps, batch, widths["h"]))
            for name, states in last.items():
                states.append(found[name])
        x = f.join(halves, 2)
    if spec.version == 3:  # past its length a row puts out zeros
        live = _live(f, f.op("Range", 0, steps, 1), extras["lengths"])
        x = f.op("SelectV2", live, x, f.constant(0, dtype))
    if not spec.time_major:
        x = f.op("Transpose", x, [1, 0, 2])
    f.result("output", f.cast(x, spec.dtype))
    for name in ("h", "c"):
        order = (cells, batch) if spec.time_major else (batch, cells)
        state = f.reshape(f.join(last[name], 0), *order, widths[name]) if name in last else None
        f.result(f"output_{name}", f.cast(state or f.constant(0, dtype), spec.dtype))
    f.result("reserve_space", f.constant([0], spec.dtype))
    if spec.version > 1:
        f.result("host_reserved", f.constant([0], INT8))
    return [loop for pair in loops for loop in pair]


def _state_widths(shape: BufferShape) -> dict[str, int]:
    return {"h": shape.state_size} | ({"c": shape.hidden_size} if shape.cell == "lstm" else {})


def _collect(
    f: FunctionBuilder, loop: CountedLoop, count: Wire, values: dict[str, Wire], backwards: bool
) -> dict[str, Wire]:
    """Runs a loop that appends to `y`. That starts with a spare row: TFLite fails on no rows."""
    found = f.loop(loop, count, {**values, "y": f.op("ExpandDims", values["h"], 0)})
    bounds = {"begin_mask": 1} if backwards else {"end_mask": 1}
    return found | {"y": f.op("StridedSlice", found["y"], [1], [-1], [1], **bounds)}


def _loops(owner: str, spec: CudnnSpec, dtype: int, cell: int) -> tuple[CountedLoop, CountedLoop]:
    """An inner loop over the steps of one run, and an outer loop over the runs.

    TFLite's built-in ops have no list of free size, so each output is appended to a tensor, which
    copies it. With runs of about the square root of the length, that copying stays small.
    """
    shape = spec.shape
    hidden, rows = shape.hidden_size, shape.gate_rows
    states = {name: (dtype, (-1, width)) for name, width in _state_widths(shape).items()}
    common = {
        **states,
        "y": (dtype, (-1, -1, shape.state_size)),
        "r": (dtype, (shape.state_size, rows)),
        **({"br": (dtype, (rows,))} if shape.cell == "gru" else {}),
        **({"projection": (dtype, (hidden, shape.proj_size))} if shape.proj_size else {}),
    }
    skips = shape.skip_input and cell < shape.directions
    masked = spec.version == 3
    backwards = bool(cell % shape.directions)
    width = shape.layer_input_size(cell // shape.directions)
    of_run: dict[str, tuple[int, Dimensions]] = {"driven": (dtype, (-1, -1, rows))}
    of_sequence: dict[str, tuple[int, Dimensions]] = {
        "x": (dtype, (-1, -1, width)),
        **({} if skips else {"w": (dtype, (width, rows))}),
        "bias": (dtype, (rows,)),
        **dict.fromkeys(("start", "span", "steps"), (INT32, ())),
    }
    if masked:
        of_run["live"], of_sequence["lengths"] = (BOOL, (-1, -1, 1)), (INT32, (-1,))
    inner = CountedLoop(owner, f"cell{cell}_step", common | of_run)
    outer = CountedLoop(owner, f"cell{cell}_run", common | of_sequence)
    order = -1 if backwards else 1

    f, now = inner.body, inner.wires
    new = _step(f, spec, f.item(now["driven"], now["counter"]), now)
    if masked:  # past its length a row keeps its state
        live = f.item(now["live"], now["counter"])
        new = {key: f.op("SelectV2", live, state, now[key]) for key, state in new.items()}
    inner.close({**new, "y": f.join([now["y"], f.op("ExpandDims", new["h"], 0)][::order], 0)})

    f, now = outer.body, outer.wires
    start = now["start"]  # not from the counter, whose type some converters change
    stop = f.op("Minimum", f.op("AddV2", start, now["span"]), now["steps"])
    times = f.op("Range", start, stop, 1)
    if backwards:
        times = f.op("Sub", f.op("Sub", now["steps"], 1), times)
    # The input's share of the gates, for one run at a time, so that it stays in the cache.
    count, inputs = f.op("Sub", stop, start), f.reshape(f.item(now["x"], times), -1, width)
    driven = f.join([inputs] * (rows // hidden), 1) if skips else f.op("MatMul", inputs, now["w"])
    driven = f.op("BiasAdd", driven, now["bias"])
    values = {**now, "driven": f.reshape(driven, count, -1, rows)}
    if masked:
        values["live"] = _live(f, times, now["lengths"])
    found = _collect(f, inner, count, values, backwards)
    y = f.join([now["y"], found["y"]][::order], 0)
    outer.close({**{key: found[key] for key in states}, "y": y, "start": stop})
    return inner, outer


def _live(f: FunctionBuilder, times: Wire, lengths: Wire) -> Wire:
    """(time, batch, 1): whether a step lies within its row's length."""
    return f.op("Less", f.reshape(times, -1, 1, 1), f.reshape(lengths, 1, -1, 1))


def _step(
    f: FunctionBuilder, spec: CudnnSpec, driven: Wire, now: dict[str, Wire]
) -> dict[str, Wire]:
    cell = spec.shape.cell
    letters = (MIOPEN if spec.miopen else Layout()).gates(cell)

    def by_gate(wire: Wire) -> dict[str, Wire]:
        return dict(zip(letters, f.split(wire, [1] * len(letters), 1), strict=True))

    recurrent = f.op("MatMul", now["h"], now["r"])
    if cell == "gru":
        a, u = by_gate(driven), by_gate(f.op("BiasAdd", recurrent, now["br"]))
        reset, update = (f.op("Sigmoid", f.op("AddV2", a[gate], u[gate])) for gate in "rz")
        candidate = f.op("Tanh", f.op("AddV2", a["n"], f.op("Mul", reset, u["n"])))
        change = f.op("Mul", update, f.op("Sub", now["h"], candidate))
        return {"h": f.op("AddV2", candidate, change)}
    total = f.op("AddV2", driven, recurrent)
    if cell != "lstm":
        return {"h": f.op("Relu" if cell == "rnn_relu" else "Tanh", total)}
    gates = {g: f.op("Tanh" if g == "g" else "Sigmoid", sum_) for g, sum_ in by_gate(total).items()}
    c = f.op("AddV2", f.op("Mul", gates["f"], now["c"]), f.op("Mul", gates["i"], gates["g"]))
    h = f.op("Mul", gates["o"], f.op("Tanh", c))
    return {"h": f.op("MatMul", h, now["projection"]) if "projection" in now else h, "c": c}


_BUILDERS: dict[Role, Callable[[FunctionBuilder, CudnnSpec], list[CountedLoop] | None]] = {
    "run": _run,
    "size": _size,
    "pack": _pack,
    "unpack": _unpack,
    "gradient": _gradient,
}
