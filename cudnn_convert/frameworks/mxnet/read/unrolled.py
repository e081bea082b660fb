"""The stacks that a symbol unrolls into FullyConnected nodes, one set for each time step."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.symbol import (
    Ref,
    Symbol,
    SymbolNode,
    ordered,
    passed_on,
    passed_through,
)
from cudnn_convert.frameworks.mxnet.read.arrays import (
    MxnetSite,
    NamedArrays,
    UnrolledStep,
    name_of,
)
from cudnn_convert.frameworks.mxnet.read.by_name import group_cells
from cudnn_convert.frameworks.mxnet.read.steps import find_steps, prefix_of, show_facts, weights_of
from cudnn_convert.frameworks.mxnet.read.time_axis import route_back
from cudnn_convert.rnn.cells.equations import Equations
from cudnn_convert.rnn.stack import CellWeights, Stack

_Run = tuple[UnrolledStep, ...]
_CHANGED_STATE = (
    "{}: the symbol changes the cell's state between its steps, so it is no cuDNN cell. "
    "The whole model may still convert to .onnx"
)


@dataclass(frozen=True, eq=False)
class _UnrolledCell:
    prefix: str
    equations: Equations
    weights: CellWeights
    runs: tuple[_Run, ...]
    """Chains of steps in which each takes the state of the one before."""
    backwards: bool
    bit: int
    """Stands for these weights in `_Flow.cells`."""

    def inputs(self, order: int = 1) -> tuple[tuple[Ref, ...], ...]:
        return tuple(tuple(step.x for step in run[::order]) for run in self.runs)


_Layer = tuple[_UnrolledCell, ...]


class _Flow:
    """For each value, the cells that it depends on and the time step that it belongs to."""

    def __init__(self, symbol: Symbol, steps: Sequence[Sequence[UnrolledStep]]) -> None:
        made = {
            state.node: (1 << index, step)
            for index, own in enumerate(steps)
            for step in own
            for state in step.states
        }
        self.cells: dict[SymbolNode, int] = {}
        """One bit for each cell."""
        self._times: dict[SymbolNode, int | None] = {}
        for node in symbol.nodes:
            bits, step = made.get(node, (0, None))
            for ref in node.inputs:
                bits |= self.cells[ref.node]
            times = (self.time(ref) for ref in ([step.x] if step else node.inputs))
            self.cells[node] = bits
            self._times[node] = next((time for time in times if time is not None), None)

    def time(self, ref: Ref) -> int | None:
        node = ref.node
        if cut := _cut_from(ref):
            axis, index = cut
            whole = node.inputs[0]
            if node.flag("squeeze_axis") or self._times[passed_on(whole).node] is None:
                return -index if _is_reversed(whole, axis) else index
        return self._times.get(node)


def _cut_from(ref: Ref) -> tuple[int, int] | None:
    """The axis and the position, if the value is one part of its node's input."""
    node = ref.node
    if not node.inputs:
        return None
    if node.kind in ("SliceChannel", "_split_v2"):
        return node.integer("axis", 1), ref.output
    if node.kind == "slice_axis":
        return node.integer("axis", 0), node.integer("begin", 0)
    if node.kind == "slice":
        spans = enumerate(zip(node.bounds("begin"), node.bounds("end"), strict=False))
        cuts = [(axis, begin or 0) for axis, (begin, end) in spans if begin or end is not None]
        return cuts[0] if len(cuts) == 1 else None
    return None


def _is_reversed(ref: Ref, axis: int) -> bool:
    route, backwards = route_back(ref, (axis,)), False
    while route.reversal:
        route, backwards = route_back(route.end, route.axes), not backwards
    return backwards


def read_unrolled(
    checkpoint: Checkpoint, symbol: Symbol, weights: NamedArrays, taken: set[str]
) -> None:
    """A cell is taken only if every node that uses its recurrent matrix is part of a step."""
    found: dict[Equations, list[UnrolledStep]] = defaultdict(list)
    products: set[SymbolNode] = set()
    for equations, step, own in reversed(list(find_steps(symbol.nodes, weights))):
        found[equations].append(step)
        products.update(own)
    if not found:
        return
    used_otherwise = symbol.variables_used_outside(products)
    flow, cells = _Flow(symbol, list(found.values())), []
    for index, (equations, steps) in enumerate(found.items()):
        if used_otherwise.isdisjoint(gate.r.weight for gate in equations.gates):
            try:
                cells += _cells(equations, steps, weights, flow, 1 << index)
            except Refused as error:
                checkpoint.refusals.append(str(error))
    for prefix, layers in _stacked(_paired(cells, flow), flow):
        name = unique_name(name_of(prefix), taken)
        taken.add(name)
        members = [cell for layer in layers for cell in layer]
        arrays = dict.fromkeys(key for cell in members for key in cell.equations.weights)
        runs = tuple(zip(*(cell.runs for cell in members), strict=True))
        residual = any(adds_its_input(symbol, run) for cell in members for run in cell.runs)
        site = MxnetSite(prefix, tuple(arrays), runs=runs, is_residual=residual)
        about = checkpoint.facts.about(name)
        show_facts(members[0].equations, about)
        if any(_hides_its_next_state(symbol, cell) for cell in members):
            ask_about_state(checkpoint, about)
        checkpoint.stacks.append(replace(_stack(name, layers), origins=about.origins, sites=site))
        if len(layers[-1]) == 2 and not _joins_halves(symbol, layers[-1], flow):
            message = "the symbol does not simply join its two directions, forward half first"
            checkpoint.export_notes.append(Note("surroundings", name, message))


def ask_about_state(checkpoint: Checkpoint, about: StackFacts) -> None:
    """For a cell whose step the symbol shows, but not what the next step starts from."""
    found_in = (
        "the code between two steps: true says that each starts from the unchanged state of the "
        "one before, apart from padded steps"
    )
    if not about.ask("standard_cell", (True, False), found_in, has_default=False):
        checkpoint.refusals.append(_CHANGED_STATE.format(about.name))


def adds_its_input(symbol: Symbol, run: Sequence[UnrolledStep]) -> bool:
    """ResidualCell does so at each step, or after the steps were joined."""
    joins = ("expand_dims", "stack", "Concat")

    def joined_into(node: SymbolNode) -> list[Ref]:
        users = (user for user, _ in symbol.users[node])
        return [Ref(user) for user in users if user.kind in joins or passed_through(user)]

    x = run[0].x
    outputs = ordered(run[0].states[:1], joined_into)
    inputs = {x, passed_on(x.node.inputs[0])} if _cut_from(x) else {x}
    inputs |= {Ref(node) for node in ordered([x], joined_into) if node.kind in joins}
    return any(
        user.kind in ("elemwise_add", "broadcast_add") and inputs & set(map(passed_on, user.inputs))
        for node in outputs
        for user, _ in symbol.users[node]
    )


def _hides_its_next_state(symbol: Symbol, cell: _UnrolledCell) -> bool:
    """A symbol of one step, whose caller feeds it states other than those of the cell."""
    (step, *later), *other_runs = cell.runs
    starts = ordered(step.previous, _regrouped_values)
    if later or other_runs or not any(node.is_variable for node in starts):
        return False
    given_back = ordered(symbol.heads, _regrouped_values)
    return not all(state.node in given_back for state in step.states)


def _regrouped_values(node: SymbolNode) -> list[Ref]:
    if unchanged := passed_through(node):
        return [unchanged]
    kinds = ("stack", "Concat", "expand_dims", "Reshape", "squeeze", "SliceChannel", "slice_axis")
    return node.inputs if node.kind in kinds else []


def _cells(
    equations: Equations, steps: Sequence[UnrolledStep], weights: NamedArrays, flow: _Flow, bit: int
) -> list[_UnrolledCell]:
    """One for each direction in which the symbol runs these weights."""
    prefix, own = prefix_of(equations), weights_of(equations, weights)
    runs: dict[tuple[Ref, ...], list[UnrolledStep]] = {}
    altered = 0
    for step in steps:
        run = runs.pop(step.previous, [])
        if not run and any(flow.cells[ref.node] & bit for ref in step.previous):
            altered += 1  # it starts from something that was computed from the cell's own state
        run.append(step)
        runs[step.states] = run
    if altered > len(steps) - len(runs):
        raise Refused(_CHANGED_STATE.format(name_of(prefix)))
    reads_its_output = any(flow.cells[step.x.node] & bit for step in steps)  # as a decoder does
    chains: dict[bool, list[_Run]] = defaultdict(list)
    for run in runs.values():
        first, last = flow.time(run[0].x), flow.time(run[-1].x)
        backwards = first is not None and last is not None and first > last
        chains[backwards] += [(step,) for step in run] if reads_its_output else [tuple(run)]
    return [_UnrolledCell(prefix, equations, own, tuple(chains[way]), way, bit) for way in chains]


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

    def users_until_they_meet(node: SymbolNode) -> list[Ref]:
        return [] if flow.cells[node] & back else [Ref(user) for user, _ in symbol.users[node]]

    reached = ordered(layer[0].runs[0][0].states, users_until_they_meet)
    meetings = [node for node in reached if flow.cells[node] & back]
    return not meetings or any(
        [flow.cells[ref.node] & (ahead | back) for ref in node.inputs] == [ahead, back]
        for node in meetings
        if node.kind == "Concat"
    )


def _is_one_stack(layers: Sequence[_Layer], flow: _Flow) -> bool:
    """Whether the cells are alike and distinct, and none starts from another one's state."""
    cells = [cell for layer in layers for cell in layer]
    bits = sum({cell.bit for cell in cells})
    starts = (ref for cell in cells for run in cell.runs for ref in run[0].previous)
    if len({(cell.equations.cell, cell.equations.variant) for cell in cells}) > 1:
        return False
    if bits.bit_count() < len(cells) or len({layer[0].backwards for layer in layers}) > 1:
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


def _paired(cells: Sequence[_UnrolledCell], flow: _Flow) -> list[_Layer]:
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
        expected = [by_names.get(_row(grid, n)) for n in range(len({n for n, _ in grid}))]
        found = [layer for layer in expected if layer]
        chained = all(itertools.starmap(_feeds, itertools.pairwise(found)))
        if len(found) == len(expected) and chained and _is_one_stack(found, flow):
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
