"""Reads one step of a cell that is written out in elementary nodes, as torch exports LSTMCell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.onnx.read.data_flow import DataFlow, OnnxValue, Visit
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.recogniser import CellStep, Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import Stack

_KINDS = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_KINDS |= {"Min": "minimum", "Max": "maximum"} | {name.title(): name for name in terms.ACTIVATIONS}
_REGROUPING = ("Concat", "Split", "Slice", "Gather", "Squeeze", "Unsqueeze", "Reshape")
_RECURRENT_MATRIX = re.compile(r"[._/]?(weight_hh|h2h[._]weight|recurrent_kernel)\Z")


@dataclass(frozen=True)
class WrittenOutCell:
    stack: Stack
    slots: dict[Visit, list[int]]
    """The inputs of its nodes that are its weights."""


def written_out_cells(flow: DataFlow, refusals: list[str]) -> list[WrittenOutCell]:
    """The cells that take their states from the model's inputs and give them to its outputs."""
    recogniser = Recogniser(_term)
    returned = _regrouped(flow.outputs)
    readings: dict[frozenset[Visit], list[tuple[CellStep, Stack]]] = defaultdict(list)
    for output in returned:
        for step in recogniser.steps(output):
            if _carries_state(step, returned) and (stack := _stack(step)):
                readings[frozenset(step.products)].append((step, stack))
    cells = []
    for products in sorted(readings, key=lambda nodes: min(map(flow.visits.index, nodes))):
        group = readings[products]
        group = [pair for pair in group if not pair[0].equations.projection] or group
        group = [pair for pair in group if _has_name(pair[0])] or group
        step, stack = group[0]
        if len(group) == 1:
            cells.append(WrittenOutCell(stack, _weight_slots(step)))
        elif stack.cell == "lstm":
            refusals.append(
                f"{listed(sorted(visit.name for visit in products))}: an LSTM step whose input and "
                "state have one size, and whose weights have lost their names, so the file does "
                "not show which is which: convert the file it came from"
            )
    return cells


def _carries_state(step: CellStep, returned: dict[OnnxValue, None]) -> bool:
    starts = _regrouped(step.previous)
    is_given = all(_regroups(edge) or not (edge.producer or edge.tensor) for edge in starts)
    # Any layer with two inputs has a plain cell's arithmetic, so that one needs a name as well.
    is_cell = len(step.equations.gates) > 1 or _has_name(step)
    return is_given and is_cell and all(state in returned for state in step.states)


def _regroups(edge: OnnxValue) -> bool:
    return bool(edge.producer and edge.producer.kind in _REGROUPING)


def _regrouped(edges: Iterable[OnnxValue | None]) -> dict[OnnxValue, None]:
    """These values, and those that they are only stacked or cut from."""
    found: dict[OnnxValue, None] = {}
    pending = list(edges)
    while pending:
        if (edge := pending.pop()) and edge not in found:
            found[edge] = None
            if (visit := edge.producer) and _regroups(edge):
                pending += visit.inputs if visit.kind == "Concat" else visit.inputs[:1]
    return found


def _matrix_name(step: CellStep) -> str:
    return str(next(iter(step.equations.gates[0].r.weight.stored), ""))


def _has_name(step: CellStep) -> bool:
    return bool(_RECURRENT_MATRIX.search(_matrix_name(step)))


def _stack(step: CellStep) -> Stack | None:
    equations = step.equations
    try:
        weights = equations.build(lambda edge: edge.tensor)
    except Refused:
        return None
    name, count = _RECURRENT_MATRIX.subn("", _matrix_name(step))
    stack = Stack.build(name if name and count else "rnn", equations.cell, [[weights]])
    return replace(stack, variant=equations.variant)


def _weight_slots(step: CellStep) -> dict[Visit, list[int]]:
    slots: dict[Visit, list[int]] = {}
    pending = list(step.states)
    while pending:
        edge = pending.pop()
        if edge not in (step.x, *step.previous) and (visit := edge.producer) and visit not in slots:
            slots[visit] = [at for at, given in enumerate(visit.inputs) if given and given.tensor]
            pending += filter(None, visit.inputs)
    return slots


def _term(edge: OnnxValue) -> Term:
    if (tensor := edge.tensor) and is_float(tensor.dtype):
        return terms.vector(edge, float(tensor.load().flat[0]) if tensor.size == 1 else None)
    visit = edge.producer
    if not visit or not visit.main_node or not visit.input(0):
        return Term()
    kind, attributes = visit.kind, visit.attributes
    inputs = tuple(filter(None, visit.inputs))
    if kind in _KINDS and not attributes:
        return Term(_KINDS[kind], inputs)
    if kind in ("Gemm", "MatMul") and len(inputs) in (2, 3) and inputs[1].tensor:
        usual = {"alpha": 1, "beta": 1, "transA": 0}
        if all(attributes.get(key, value) == value for key, value in usual.items()):
            matrix = Part(inputs[1], transposed=not attributes.get("transB"))
            return terms.linear(inputs[0], matrix, *inputs[2:], node=visit)
    if kind == "HardSigmoid":
        slope, offset = attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
        return terms.hard_sigmoid(inputs[0], slope, offset)
    if kind == "Clip" and len(inputs) == 3:
        return terms.clip(*inputs)
    if kind == "Clip" and attributes.keys() == {"min", "max"}:
        low, high = terms.number(attributes["min"]), terms.number(attributes["max"])
        return terms.clip(inputs[0], low, high)
    if kind == "Concat" and attributes.get("axis") in (1, -1):
        return Term("join", inputs)
    cut = _cut(visit, edge.slot, len(visit.main_node.output))
    return Term("slice", inputs[:1], cut=cut) if cut else Term()


def _cut(visit: Visit, slot: int, outputs: int) -> Cut | None:
    attributes = visit.attributes
    if visit.kind == "Split" and attributes.get("axis") in (1, -1):
        if sizes := attributes.get("split") or visit.integers(1):
            return Cut(sum(sizes[:slot]), sum(sizes[: slot + 1]))
        return None if visit.input(1) else Cut(slot, parts=outputs)
    if visit.kind == "Slice" and (not visit.input(4) or visit.integers(4) == [1]):
        keys = enumerate(("starts", "ends", "axes"), 1)
        starts, ends, axes = (attributes.get(key) or visit.integers(at) for at, key in keys)
        if starts and ends and axes in ([1], [-1]):
            return Cut(starts[0], ends[0])
    return None
