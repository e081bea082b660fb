"""One LSTM, GRU or RNN node as a stack."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
    FIRST_RUNNABLE_OPSET,
    WEIGHT_SLOTS,
    text,
)
from cudnn_convert.frameworks.onnx.read.data_flow import Visit
from cudnn_convert.graph.onnx_cells import ACTIVATIONS, LAYOUT, PEEPHOLE_ORDER
from cudnn_convert.rnn.layout import Stored, undo_layout
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack, Variant

_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}
_PARAMETERS = {
    **{name.lower(): len(defaults) for name, defaults in ACTIVATIONS.values()},
    "leakyrelu": 1,
    "thresholdedrelu": 1,
    "scaledtanh": 2,
}
_COMMON_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "direction", "hidden_size", "layout"),
    *("clip", "output_sequence"),
}
_OWN_ATTRIBUTE = {"LSTM": "input_forget", "GRU": "linear_before_reset"}

SharedCells = dict[object, list[CellWeights]]


def read_node(name: str, visit: Visit, shared: SharedCells) -> Stack:
    attributes = visit.attributes
    direction = text(attributes.get("direction", "forward"))
    if direction not in ("forward", "reverse", "bidirectional"):
        raise Refused(f"{name} has the unknown direction {direction!r}")
    if attributes.get("layout", 0) not in (0, 1):
        raise Refused(f"{name} has the unknown layout {attributes['layout']!r}")
    if any(visit.inputs[8 if visit.kind == "LSTM" else 6 :]):
        raise Refused(f"{name} has more inputs than ONNX's {visit.kind} takes")
    directions = 2 if direction == "bidirectional" else 1
    tensors = _weights(name, visit, directions)
    key = visit.kind, *tensors.items()
    if key not in shared:
        shared[key] = _cells(CELLS[visit.kind], tensors, directions)
    cell, variant = _equations(visit.kind, attributes, directions)
    stack = Stack.build(name, cell, [shared[key]])
    if attributes.get("hidden_size", stack.shape.hidden_size) != stack.shape.hidden_size:
        raise Refused(f"{name}: its hidden_size does not fit its weights")
    return replace(
        stack,
        variant=variant,
        go_backwards=direction == "reverse",
        batch_first=attributes.get("layout") == 1,
    )


def why_not_runnable(visit: Visit, opset: int) -> str | None:
    """What ONNX allows in a recurrent node, but onnxruntime does not run."""
    w = visit.input(1)
    if visit.attributes.get("layout"):
        return "layout=1"
    if "hidden_size" not in visit.attributes:
        return "no hidden_size"
    if w and w.tensor and w.tensor.dtype.name not in ("float16", "float32"):
        return f"{w.tensor.dtype.name} weights"
    return f"opset {opset}" if opset < FIRST_RUNNABLE_OPSET else None


def _weights(name: str, visit: Visit, directions: int) -> dict[str, Tensor]:
    found = {}
    for slot, label in WEIGHT_SLOTS.items():
        edge = visit.input(slot)
        if edge is None and label in "BP":
            continue
        if edge is None or edge.tensor is None:
            raise Refused(f"{name}: its {label} is not a constant that the file holds")
        shape = edge.tensor.shape
        if len(shape) != (3 if label in "WR" else 2) or shape[0] != directions:
            raise Refused(f"{name}: its {label} of shape {shape} does not fit its direction")
        found[label] = edge.tensor
    if (p := found.get("P")) and p.shape[1] != 3 * found["R"].shape[2]:
        raise Refused(f"{name}: its P of shape {p.shape} holds no LSTM's peepholes")
    return found


def _cells(cell: Cell, tensors: Mapping[str, Tensor], directions: int) -> list[CellWeights]:
    has_peepholes = "P" in tensors and bool(tensors["P"].load().any())
    cells = []
    for at in range(directions):
        row = {key: t.slice(at, at + 1).reshape(*t.shape[1:]) for key, t in tensors.items()}
        weights = undo_layout(LAYOUT, cell, Stored(row["W"], row["R"], row.get("B")))
        if has_peepholes:
            gates = row["P"].reshape(3, row["P"].size // 3)
            peepholes = gates.derive(lambda rows: rows[PEEPHOLE_ORDER], gates.shape)
            weights = replace(weights, peepholes=peepholes)
        cells.append(weights)
    return cells


def _equations(kind: str, attributes: Mapping[str, Any], directions: int) -> tuple[Cell, Variant]:
    known = {*_COMMON_ATTRIBUTES, _OWN_ATTRIBUTE.get(kind)}
    opaque = [f"the attribute {key}" for key in attributes if key not in known]
    if "clip" in attributes:
        opaque.append("a clip on what enters its activations")
    if attributes.get("input_forget"):
        opaque.append("a forget gate tied to its input gate")
    defaults = _DEFAULT_ACTIVATIONS.get(kind, ["Tanh"])
    functions = _activations(kind, attributes, defaults * directions)
    first, slopes = functions[: len(defaults)], {slope for _, slope in functions if slope}
    names = [name for name, _ in first]
    if kind == "RNN" and directions == 1:  # the operator's default lists two all the same
        functions = first
    if functions != first * directions or len(first) < len(defaults):
        opaque.append("activations that are not the same list for each direction")
        names = [name.lower() for name in defaults]
    if (kind == "LSTM" and names[1] != names[2]) or len(slopes) > 1:
        opaque.append("different activations for its candidate and its output, or its gates")
    opaque += [f"the activation {name}" for name in dict.fromkeys(names) if name not in ACTIVATIONS]
    names = [n if n in ACTIVATIONS else d.lower() for n, d in zip(names, defaults, strict=True)]
    cell: Cell = "rnn_relu" if (kind, names) == ("RNN", ["relu"]) else CELLS[kind]
    return cell, Variant(
        activation=None if names[-1] == "tanh" or cell == "rnn_relu" else names[-1],
        recurrent_activation="sigmoid" if kind == "RNN" else names[0],
        hard_sigmoid_slope=min(slopes, default=0.2),
        reset_before=kind == "GRU" and not attributes.get("linear_before_reset"),
        opaque=tuple(opaque),
    )


def _activations(
    kind: str, attributes: Mapping[str, Any], defaults: list[str]
) -> list[tuple[str, float | None]]:
    """Each by its name in `Variant`, or else as ONNX spells it; with a hard sigmoid's slope."""
    supplies = [iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")]
    known = {name.lower(): (ours, usual) for ours, (name, usual) in ACTIVATIONS.items()}
    found: list[tuple[str, float | None]] = []
    for name in map(text, attributes.get("activations") or defaults):
        ours, usual = known.get(name.lower(), ("", ()))
        given = [next(supply, None) for supply in supplies[: _PARAMETERS.get(name.lower(), 0)]]
        # Elsewhere onnxruntime and the specification disagree on the defaults.
        if kind != "RNN" and ours in ("hard_sigmoid", "elu"):
            given = [b if a is None else a for a, b in zip(given, usual, strict=True)]
        if ours == "hard_sigmoid" and given[0] and given[0] > 0 and given[1] == 0.5:
            exact = (slope for slope in (0.2, 1 / 6) if np.float32(slope) == np.float32(given[0]))
            found.append((ours, next(exact, given[0])))
        elif ours and tuple(given) == usual:
            found.append((ours, None))
        else:
            found.append((f"{name}({', '.join(f'{n:g}' for n in given if n is not None)})", None))
    return found
