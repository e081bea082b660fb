"""Stacks as recurrent layers, and any other loop step by step."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.core.ordering import strong_components
from cudnn_convert.frameworks.cntk.file.ops import DELAYS
from cudnn_convert.frameworks.cntk.model.dynamic_axes import BATCH, SEQUENCE, CntkValue
from cudnn_convert.frameworks.cntk.model.sequences import start_state
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode
from cudnn_convert.frameworks.cntk.read.reader import CntkModel
from cudnn_convert.frameworks.cntk.read.stacks import site_of
from cudnn_convert.graph import loops, shaping
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

_ALONG_TIME = ("Where", "UnpackSequence", "ToSequence", "ToSequenceLike", "GatherPacked")


def final(state: str) -> str:
    """The key of the value that a state has when its recurrence ends."""
    return f"final state {state}"


def stack_inputs(stack: Stack) -> list[str]:
    site = site_of(stack)
    return [site.x, *(value for cell in site.cells for value in cell.initial)]


def stack_outputs(stack: Stack) -> list[str]:
    """The output, its halves, and the final states by cell: the order of `convert_stack`."""
    site = site_of(stack)
    has_halves = site.layers and stack.shape.bidirectional
    halves = [cell.states[0] for cell in site.layers[-1]] if has_halves else []
    states = (state for cell in site.cells for state in cell.states)
    return [site.last.output, *halves, *map(final, states)]


def convert_stack(
    builder: Builder, stack: Stack, items: Mapping[str, CntkValue], frozen_directions: list[int]
) -> list[CntkValue]:
    site, size = site_of(stack), stack.shape.state_size
    cells, is_zero = site.cells, builder.source.parsed(CntkModel).constants.is_zero
    rows = _Rows(x := items[site.x].widened(1))
    starts = [
        [
            None if is_zero(value) else rows.of(start_state(items[value], cell.stack.go_backwards))
            for cell in cells
            for value in cell.initial[index : index + 1]
        ]
        for index in (0, 1)
    ]
    batch_first = x.rank == 1
    result = builder.stack(
        stack,
        x.sequence() if batch_first else rows.join(shaping.swap(x.sequence(), 0, 1), 1),
        batch_first=batch_first,
        initial_h=starts[0],
        initial_c=starts[1],
        frozen_directions=frozen_directions,
        lengths=x.lengths and shaping.squeeze(rows.of(CntkValue(x.lengths, BATCH)), 1),
    )
    y = result.y if batch_first else shaping.swap(rows.split(result.y, 1), 0, 1)
    wholes = [y]
    if cells and stack.shape.bidirectional:
        wholes += [shaping.cut(y, -1, start, start + size) for start in (0, size)]
    finals = [state for at in range(len(cells)) for state in (result.h[at], *result.c[at : at + 1])]
    return [*map(x.holding, wholes), *(CntkValue(rows.split(state, 0), BATCH) for state in finals)]


def _per_sequence(item: CntkValue, rank: int) -> Value:
    """With the batch axis and this many others: leading axes of size 1 are added or removed."""
    value = item.widened(rank, BATCH).value
    return shaping.regroup(value, 1, value.rank - rank, ()) if item.rank > rank else value


class _Rows:
    """Where a step holds a matrix, a cell takes each row by itself: they join the batch."""

    def __init__(self, x: CntkValue) -> None:
        batch, _, *outer, _ = shaping.sizes(x.sequence())
        self.sizes = [batch, *outer]

    def join(self, value: Value, axis: int) -> Value:
        return shaping.regroup(value, axis, value.rank - 1) if self.sizes[1:] else value

    def split(self, value: Value, axis: int) -> Value:
        own = shaping.sizes(value)
        whole = [*own[:axis], *self.sizes, own[-1]]
        return shaping.reshape(value, whole) if self.sizes[1:] else value

    def of(self, item: CntkValue) -> Value:
        """What is given for each sequence, as one vector for each row."""
        value = _per_sequence(item, len(self.sizes))
        if self.sizes[1:]:
            value = shaping.expand(value, [*self.sizes, shaping.sizes(value)[-1]])
        return self.join(value, 0)


class CntkLoop:
    """Inside the loop a sequence keeps its time axis, of size 1, so that the table applies."""

    def __init__(
        self,
        graph: CntkGraph,
        nodes: list[CntkNode],
        convert_node: Callable[[CntkNode, MutableMapping[str, CntkValue]], None],
    ) -> None:
        self.graph, self.nodes, self.convert_node = graph, nodes, convert_node
        self.delays = [node for node in nodes if node.op in DELAYS]
        self._members = set(nodes)

    def convert(self, items: MutableMapping[str, CntkValue], wanted: list[str]) -> list[CntkValue]:
        steps = {(delay.op, delay.attributes["offset"]) for delay in self.delays}
        if steps not in [{(op, 1)} for op in DELAYS]:
            raise Unsupported("a loop that does not go one step at a time in one direction")
        if odd := [node.op for node in self.nodes if node.op in _ALONG_TIME]:
            raise Unsupported(f"{odd[0]} inside a loop")
        backwards = self.delays[0].op == "FutureValue"
        used = (value for node in self.nodes if node not in self.delays for value in node.inputs)
        outer = [v for v in dict.fromkeys(used) if self.graph.producer(v) not in self._members]
        scanned = {value: items[value] for value in outer if items[value].dynamic == SEQUENCE}
        if not scanned:
            raise ShapeError("no sequence drives its loop")
        driver = next((x for x in scanned.values() if x.lengths), next(iter(scanned.values())))
        sequences = [shaping.swap(item.value, 0, 1) for item in scanned.values()]
        if driver.lengths:
            sequences.append(shaping.swap(driver.live(2), 0, 1))
        batch = shaping.sizes(driver.value)[0]
        states = [self._state(delay, items, batch, backwards) for delay in self.delays]

        def step(before: list[Value], now: list[Value]) -> tuple[list[Value], list[Value]]:
            keys = [*(delay.output for delay in self.delays), *scanned]
            given = zip(keys, [*before, *now], strict=False)
            steps = {key: CntkValue(shaping.unsqueeze(v, 1), SEQUENCE) for key, v in given}
            inner = ChainMap(steps, items)
            for node in self._in_order():
                self.convert_node(node, inner)
            after = [shaping.squeeze(inner[delay.inputs[0]].value, 1) for delay in self.delays]
            if driver.lengths:
                after = [
                    shaping.unsqueeze(now[-1], *range(1, new.rank)).op("Where", new, old)
                    for new, old in zip(after, before, strict=True)
                ]
            return after, [shaping.squeeze(inner[value].value, 1) for value in wanted]

        _, outputs = loops.scan(step, states, sequences, backwards)
        return [driver.holding(shaping.swap(y, 0, 1)) for y in outputs]

    def _in_order(self) -> list[CntkNode]:
        body = self._members.difference(self.delays)

        def upstream(node: CntkNode) -> list[CntkNode]:
            return [other for other in self.graph.upstream(node) if other in body]

        groups = list(strong_components([n for n in self.nodes if n in body], upstream))
        if any(map(self.graph.is_loop, groups)):
            raise ShapeError("it depends on itself within one step")
        return [node for (node,) in groups]

    def _state(
        self, delay: CntkNode, items: Mapping[str, CntkValue], batch: shaping.Size, backwards: bool
    ) -> Value:
        start = start_state(items[delay.inputs[1]], backwards)
        stored = self.graph.stored_shapes
        shape = stored.get(delay.inputs[0], stored.get(delay.output))
        value = _per_sequence(start, start.rank if shape is None else len(shape))
        sizes = shaping.sizes(value)[1:] if shape is None else shape
        return shaping.expand(value, [batch, *sizes])
