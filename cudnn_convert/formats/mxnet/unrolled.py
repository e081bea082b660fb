"""The stacks that a symbol unrolls into FullyConnected nodes, one set for each time step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cudnn_convert.checkpoint import Checkpoint, unique_name
from cudnn_convert.errors import Refused
from cudnn_convert.formats.mxnet.fused import note_states
from cudnn_convert.formats.mxnet.named import group_cells
from cudnn_convert.formats.mxnet.steps import Equations, find_steps
from cudnn_convert.formats.mxnet.symbol import Node, Ref, Symbol, ordered, passed_on
from cudnn_convert.formats.mxnet.weights import PARTS, Site, Step, Weights, name_of
from cudnn_convert.notes import Note, listed
from cudnn_convert.rnn.layout import Layout, Stored, undo_layout
from cudnn_convert.rnn.stack import CellWeights, Stack

_Run = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class _Cell:
    prefix: str
    equations: Equations
    weights: CellWeights
    runs: tuple[_Run, ...]
    """Chains of steps in which each takes the state of the one before."""
    backwards: bool
    bit: int

    def inputs(self, order: int = 1) -> tuple[tuple[Ref, ...], ...]:
        return tuple(tuple(step.x for step in run[::order]) for run in self.runs)


_Layer = tuple[_Cell, ...]


class _Flow:
    """For each value, the cells that it depends on and the time step that it belongs to."""

    def __init__(self, symbol: Symbol, steps: Sequence[Sequence[Step]]) -> None:
        made = {s.states[0].node: (1 << n, s) for n, own in enumerate(steps) for s in own}
        made |= {s.states[-1].node: (1 << n, s) for n, own in enumerate(steps) for s in own}
        self.cells: dict[Node, int] = {}
        """One bit for each cell."""
        self._times: dict[Node, int | None] = {}
        for node in symbol.nodes:
            bits, step = made.get(node, (0, None))
            for ref in node.inputs:
                bits |= self.cells[ref.node]
            times = (self.time(ref) for ref in ([step.x] if step else node.inputs))
            self.cells[node] = bits
            self._times[node] = next((time for time in times if time is not None), None)

    def time(self, ref: Ref) -> int | None:
        node = ref.node
        if node.kind == "SliceChannel" and node.inputs:
            whole = passed_on(node.inputs[0]).node
            if node.flag("squeeze_axis") or self._times[whole] is None:
                return -ref.output if whole.kind in ("reverse", "SequenceReverse") else ref.output
        if node.op == "slice_axis" and self._times.get(node) is None:
            return node.integer("begin", 0)
        return self._times.get(node)


def read_unrolled(
    checkpoint: Checkpoint, symbol: Symbol, weights: Weights, taken: set[str]
) -> None:
    """A cell is taken only if every node that uses its recurrent matrix is part of a step."""
    if not any(name.endswith(PARTS["r"]) for name in symbol.variables):
        return
    found: dict[Equations, list[Step]] = defaultdict(list)
    products: dict[Equations, set[Node]] = defaultdict(set)
    for equations, step, product in reversed(list(find_steps(symbol.nodes))):
        found[equations].append(step)
        products[equations].add(product)
    flow, cells = _Flow(symbol, list(found.values())), []
    for index, (equations, steps) in enumerate(found.items()):
        matrix = symbol.variables[dict(equations.variables)["r"]]
        if all(user in products[equations] for user, _ in symbol.users[matrix]):
            try:
                cells.append(_cell(equations, steps, weights, flow, 1 << index))
            except Refused as fault:
                checkpoint.refusals.append(str(fault))
    for prefix, layers in _stacked(_paired(cells, flow), flow):
        taken.add(name := unique_name(name_of(prefix), taken))
        members = [cell for layer in layers for cell in layer]
        arrays = dict.fromkeys(key for cell in members for _, key in cell.equations.variables)
        site = Site(prefix, tuple(arrays), runs=tuple(zip(*(c.runs for c in members), strict=True)))
        checkpoint.stacks.append(replace(_stack(name, layers), sites=site))
        starts = [ref for cell in members for run in cell.runs for ref in run[0].previous]
        note_states(checkpoint, name, starts)
        if len(layers[-1]) == 2 and not _joins_halves(symbol, layers[-1], flow):
            message = "the symbol does not simply join its two directions, forward half first"
            checkpoint.export_notes.append(Note("surroundings", name, message))


def _cell(
    equations: Equations, steps: Sequence[Step], weights: Weights, flow: _Flow, bit: int
) -> _Cell:
    names = dict(equations.variables)
    prefix = names["r"].removesuffix(PARTS["r"])
    if missing := [name for name in names.values() if name not in weights.tensors]:
        raise Refused(f"the symbol needs {listed(missing)}, which the .params file lacks")
    parts = (names.get(part) for part in ("w", "r", "bw", "br", "projection"))
    kernel, *rest = (weights.tensors[name] if name else None for name in parts)
    assert kernel
    layout = Layout(lstm_gates=equations.gates, gru_gates=equations.gates)
    own = undo_layout(layout, equations.cell, Stored(kernel, *rest))
    Stack.build(name_of(prefix), equations.cell, [[own]])

    runs: dict[tuple[Ref, ...], list[Step]] = {}
    altered = 0
    for step in steps:
        run = runs.pop(step.previous, [])
        altered += not run and any(flow.cells[ref.node] & bit for ref in step.previous)
        run.append(step)
        runs[step.states] = run
    if altered > len(steps) - len(runs):
        raise Refused(
            f"{name_of(prefix)}: the symbol changes the cell's state between its steps, so it is "
            "no cuDNN cell. The whole model may still convert to .onnx"
        )
    chains = [tuple(run) for run in runs.values()]
    first, last = flow.time(chains[0][0].x), flow.time(chains[0][-1].x)
    backwards = first is not None and last is not None and first > last
    if any(flow.cells[step.x.node] & bit for step in steps):  # a decoder that reads its output
        chains = [(step,) for step in steps]
    return _Cell(prefix, equations, own, tuple(chains), backwards, bit)


def _stack(name: str, layers: Sequence[_Layer]) -> Stack:
    first = layers[0][0]
    weights = [[cell.weights for cell in layer] for layer in layers]
    stack = Stack.build(name, first.equations.cell, weights)
    cut = passed_on(first.runs[0][0].x, ("Flatten", "squeeze")).node
    return replace(
        stack,
        variant=first.equations.variant,
        go_backwards=first.backwards,
        batch_first=cut.kind == "SliceChannel" and cut.integer("axis", 1) == 1,
    )


def _joins_halves(symbol: Symbol, layer: _Layer, flow: _Flow) -> bool:
    """Whether the two directions, if they meet at all, are concatenated as torch.nn's are."""
    ahead, back = (cell.bit for cell in layer)

    def users_until_they_meet(node: Node) -> list[Ref]:
        return [] if flow.cells[node] & back else [Ref(user) for user, _ in symbol.users[node]]

    reached = ordered(layer[0].runs[0][0].states, users_until_they_meet)
    meetings = [node for node in reached if flow.cells[node] & back]
    return not meetings or any(
        [flow.cells[ref.node] & (ahead | back) for ref in node.inputs] == [ahead, back]
        for node in meetings
        if node.kind == "Concat"
    )


def _is_one_stack(layers: Sequence[_Layer], flow: _Flow) -> bool:
    """Whether the cells are alike, and none starts from a state that another one computes."""
    cells = [cell for layer in layers for cell in layer]
    bits = sum(cell.bit for cell in cells)
    starts = (ref for cell in cells for run in cell.runs for ref in run[0].previous)
    if len({(cell.equations.cell, cell.equations.variant) for cell in cells}) > 1:
        return False
    if any(flow.cells[ref.node] & bits for ref in starts):
        return False
    if any(flow.cells[x.node] & bits for run in cells[0].inputs() for x in run):
        return False
    try:
        _stack("", layers)
    except Refused:
        return False
    return True


def _paired(cells: Sequence[_Cell], flow: _Flow) -> list[_Layer]:
    """Two cells that read the same steps in opposite orders are one bidirectional layer."""
    layers: list[_Layer] = []
    single: dict[object, int] = {}
    for cell in cells:
        index = single.get(cell.inputs(-1)) if cell.inputs() != cell.inputs(-1) else None
        pair = () if index is None else (*layers[index], cell)
        pair = tuple(sorted(pair, key=lambda half: half.backwards))
        if index is not None and not pair[0].backwards and _is_one_stack([pair], flow):
            layers[index] = pair
            del single[cell.inputs(-1)]
        else:
            single.setdefault(cell.inputs(), len(layers))
            layers.append((cell,))
    return layers


def _stacked(layers: Sequence[_Layer], flow: _Flow) -> list[tuple[str, list[_Layer]]]:
    """Layers that are numbered as one stack's, and feed each other as they do."""
    by_names = {tuple(cell.prefix for cell in layer): layer for layer in layers}
    whole: dict[_Layer, tuple[str, list[_Layer]] | None] = {}
    prefixes = dict.fromkeys(cell.prefix for layer in layers for cell in layer)
    for (prefix, _), grid in group_cells(prefixes).items():
        due = [by_names.get(_row(grid, n)) for n in range(len({n for n, _ in grid}))]
        found = [layer for layer in due if layer]
        chained = all(itertools.starmap(_feeds, itertools.pairwise(found)))
        if len(found) == len(due) and chained and _is_one_stack(found, flow):
            whole |= {found[0]: (prefix, found)} | dict.fromkeys(found[1:])
    groups = (whole.get(layer, (layer[0].prefix, [layer])) for layer in layers)
    return [group for group in groups if group]


def _row(grid: Mapping[tuple[int, int], str], layer: int) -> tuple[str, ...]:
    return tuple(grid[layer, way] for way in (0, 1) if (layer, way) in grid)


def _feeds(lower: _Layer, upper: _Layer) -> bool:
    def parts(x: Ref) -> tuple[Ref, ...]:
        joined = len(lower) == 2 and x.node.kind == "Concat" and x.node.integer("dim", 1) == 1
        return tuple(map(passed_on, x.node.inputs)) if joined else (x,)

    def outputs(halves: Sequence[_Run]) -> list[tuple[Ref, ...]]:
        in_time = (run[::order] for run, order in zip(halves, (1, -1), strict=False))
        return [tuple(step.states[0] for step in steps) for steps in zip(*in_time, strict=True)]

    given = [outputs(halves) for halves in zip(*(cell.runs for cell in lower), strict=True)]
    return given == [[parts(x) for x in run] for run in upper[0].inputs()]
