"""Finds the stacks of a v2 graph: OptimizedRNNStack nodes, and loops grouped into layers."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.limits import check_limit
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.cntk.file.ops import DELAYS, PARAMETER, RECURRENT_OPS, STACK_OP
from cudnn_convert.frameworks.cntk.read.cells import CellLoop, match_loop
from cudnn_convert.frameworks.cntk.read.constants import Constants
from cudnn_convert.frameworks.cntk.read.graph import Block, CntkGraph, CntkNode
from cudnn_convert.rnn.packed import input_size_for, packed_size, unpack
from cudnn_convert.rnn.stack import Shape, Stack

_MAX_LAYERS = 5000
"""Each layer of a few bytes would become some hundred values in a rewrite."""
_CELL_NAME = re.compile(r"(.*)_(?:fw)?(\d{1,6})", re.S)


@dataclass(frozen=True)
class CntkSite:
    """Where a stack sits in the graph."""

    x: str
    last: CntkNode
    """The node that puts out the stack's output."""
    nodes: frozenset[CntkNode]
    layers: tuple[tuple[CellLoop, ...], ...] = ()
    """Empty for an OptimizedRNNStack."""

    @property
    def cells(self) -> list[CellLoop]:
        return [cell for layer in self.layers for cell in layer]


def site_of(stack: Stack) -> CntkSite:
    assert isinstance(stack.sites, CntkSite)
    return stack.sites


def cell_name(stack: Stack, layer: int, direction: int) -> str:
    """As CNTK's own converter names cells, and as the reader groups them."""
    way = ("fw", "bw")[direction] if stack.shape.bidirectional else ""
    return f"{stack.name}_{way}{layer}"


def unpack_node(name: str, weights: Tensor, shape: Shape) -> Stack:
    """The stack of an OptimizedRNNStack. An input size of 0 is one that the file leaves open."""
    if min(shape.hidden_size, shape.num_layers) < 1:
        raise UnreadableSource(f"{name} is damaged: it has no units or no layers")
    check_limit(shape.num_layers, _MAX_LAYERS, f"the number of layers of {name}")
    size = shape.input_size or input_size_for(weights.size, shape)
    if size is None:
        least = packed_size(replace(shape, input_size=1))
        cause = "were never initialised" if weights.size < least else "belong to another stack"
        raise Refused(
            f"the {weights.size:,} weights of {name} fit no input size; perhaps they {cause}"
        )
    stack = unpack(name, weights, replace(shape, input_size=size))
    return replace(stack, layout="cudnn", batch_first=True)


class StackFinder:
    def __init__(self, checkpoint: Checkpoint, graph: CntkGraph, constants: Constants) -> None:
        self.checkpoint, self.graph, self.constants = checkpoint, graph, constants
        self.broken_stacks: list[str] = []
        """Why a node makes no stack. Unlike an unknown loop, no conversion can keep it."""
        self._names = UniqueNames()
        self._unpacked: dict[tuple[Tensor, Shape], Stack] = {}
        self._outputs = set(graph.outputs)

    def find(self) -> None:
        cells: dict[str, CellLoop] = {}
        for loop in filter(self.graph.is_loop, self.graph.groups):
            if any(node.op == STACK_OP for node in loop):
                raise Refused(f"an {STACK_OP} lies inside a loop, which CNTK cannot run")
            if cell := match_loop(self.graph, self.constants, loop):
                cells[cell.states[0]] = cell
            else:
                self._refuse_loop(loop)
        found: dict[str, CntkSite] = {}
        for node in self.graph.nodes:
            if node.op == STACK_OP:
                x, weights = node.inputs
                nodes = frozenset({node, *self.constants.behind(weights)})
                found[node.output] = CntkSite(x, node, nodes)
            elif halves := self._bidirectional(node, cells):
                for half in halves:
                    found.pop(half.states[0], None)
                    del cells[half.states[0]]
                found[node.output] = _layer(node, halves)
            elif node.output in cells:
                found[node.output] = _layer(node, (cells[node.output],))
        for chain in self._chains(found):
            try:
                stack = self._plain(chain) if chain[0].layers else self._optimized(chain[0])
                self.checkpoint.stacks.append(stack)
            except Refused as error:
                self.broken_stacks.append(str(error))
        self.checkpoint.refusals += self.broken_stacks

    def _refuse_loop(self, loop: list[CntkNode]) -> None:
        """A loop without weights, such as a running sum, is not a recurrent layer."""
        used = [value for node in loop if node.op not in DELAYS for value in node.inputs]
        matrices = (node for node in loop if node.op in ("Times", "TransposeTimes", "Convolution"))
        weighted = any(self.graph.variables.get(v, {}).get("kind") == PARAMETER for v in used)
        weighted |= any((tensor := self.constants.get(v)) and tensor.size > 1 for v in used)
        if node := next(matrices, loop[0] if weighted else None):
            ops = listed(sorted({member.op for member in loop}), 8)
            self.checkpoint.refusals.append(
                f"the recurrence through {node.label} is no LSTM, GRU or plain RNN (its loop holds "
                f"{ops}), so only the whole model converts: write .cntk, .onnx or .py"
            )

    def _bidirectional(self, node: CntkNode, cells: dict[str, CellLoop]) -> tuple[CellLoop, ...]:
        if node.op != "Splice" or len(node.inputs) != 2 or node.attributes["axis"].number != 0:
            return ()
        ahead, behind = (cells.get(value) for value in node.inputs)
        if not ahead or not behind or ahead.stack.go_backwards or not behind.stack.go_backwards:
            return ()
        same = ahead.x == behind.x and ahead.stack.shape == behind.stack.shape
        return (ahead, behind) if same and _alike(ahead.stack, behind.stack) else ()

    def _chains(self, found: dict[str, CntkSite]) -> list[list[CntkSite]]:
        chains: list[list[CntkSite]] = []
        ends: dict[str, list[CntkSite]] = {}
        for output, layer in found.items():
            chain = ends.get(layer.x)
            if chain is None or not self._continues(chain, layer):
                chains.append(chain := [])
            chain.append(layer)
            ends[output] = chain
        return chains

    def _continues(self, chain: list[CntkSite], layer: CntkSite) -> bool:
        """Whether a layer is the next of a stack, with nothing else looking in between."""
        below = chain[-1]
        if not below.layers or not layer.layers or below.last.output != layer.x:
            return False
        lower, upper = below.layers[0], layer.layers[0]
        width = len(lower) * lower[0].stack.shape.state_size
        inner = [layer.x, *(state for cell in lower for state in cell.states)]
        prefix = _prefix(chain[0].layers[0][0], 0)
        return (
            len(lower) == len(upper)
            and upper[0].stack.shape == replace(lower[0].stack.shape, input_size=width)
            and upper[0].stack.go_backwards == lower[0].stack.go_backwards
            and _alike(lower[0].stack, upper[0].stack)
            and outer_scope(below) == outer_scope(layer)
            and prefix is not None
            and prefix == _prefix(upper[0], len(chain))
            and not (layer.x in self.graph.aliases or below.last.name)
            and self._outputs.isdisjoint(inner)
            and {user for v in inner for user in self.graph.users[v]} <= below.nodes | layer.nodes
        )

    def _name(self, *candidates: str | None) -> str:
        return self._names.claim(next(filter(None, candidates)))

    def _optimized(self, site: CntkSite) -> Stack:
        node, attributes = site.last, site.last.attributes
        name = self._name(node.name, self.graph.aliases.get(node.output), node.uid)
        self.checkpoint.gpu_only.append(name)
        weights = self.constants.get(node.inputs[1])
        if weights is None:
            raise Refused(f"{name} takes weights that are computed at run time")
        if attributes["recurrentOp"] not in RECURRENT_OPS:
            raise Refused(f"{name} has the unknown cell {attributes['recurrentOp']!r}")
        if site.nodes != {node}:
            message = "its weights are computed from other tensors, and stored as the result"
            self.checkpoint.notes.append(Note("merged", name, message))
        dims = self.graph.stored_shapes.get(site.x, (0,))
        if len(dims) > 1:
            raise Refused(f"{name} takes an input of shape {dims}, where CNTK needs a vector")
        shape = Shape(
            RECURRENT_OPS[attributes["recurrentOp"]],
            dims[0] if dims else 1,
            int(attributes["hiddenSize"]),
            int(attributes["numLayers"]),
            bool(attributes["bidirectional"]),
        )
        stack = unpack_node(name, weights, shape)
        stack = self._unpacked.setdefault((weights, stack.shape), stack)
        return replace(stack, name=name, sites=site)

    def _plain(self, chain: list[CntkSite]) -> Stack:
        layers = tuple(site.layers[0] for site in chain)
        first, last = layers[0][0], chain[-1].last
        outer = [self.graph.aliases.get(last.output), last.name]
        own = [first.block.name if first.block else "", self.graph.aliases.get(first.states[0])]
        name = self._name(
            _prefix(first, 0),
            *(outer + own if len(layers[0]) == 2 else own[:1] + outer),
            *(block.name for block in reversed(outer_scope(chain[0]))),
            first.block.uid if first.block else last.uid,
        )
        cells = [cell for layer in layers for cell in layer]
        if any(cell.folded for cell in cells):
            message = "the scalar factors of its stabilisers are multiplied into its matrices"
            self.checkpoint.export_notes.append(Note("merged", name, message))
        if not all(self.constants.is_zero(value) for cell in cells for value in cell.initial):
            message = "starts from a state that is not zero, which the weights alone do not hold"
            self.checkpoint.export_notes.append(Note("surroundings", name, message))
        weights = [[cell.weights for cell in layer] for layer in layers]
        nodes = frozenset(node for site in chain for node in site.nodes)
        return replace(
            Stack.build(name, first.stack.cell, weights),
            go_backwards=first.stack.go_backwards,
            variant=first.stack.variant,
            batch_first=True,
            sites=CntkSite(chain[0].x, last, nodes, layers),
        )


def outer_scope(site: CntkSite) -> tuple[Block, ...]:
    """The Blocks that hold all of a plain stack."""
    scopes = [site.last.scope, *(node.scope for node in site.nodes if node.op in DELAYS)]
    depth = sum(len(set(blocks)) == 1 for blocks in zip(*scopes, strict=False))
    return scopes[0][:depth]


def _layer(last: CntkNode, cells: tuple[CellLoop, ...]) -> CntkSite:
    return CntkSite(cells[0].x, last, frozenset({last}.union(*(c.nodes for c in cells))), (cells,))


def _alike(first: Stack, second: Stack) -> bool:
    slopes = first.variant.hard_sigmoid_slope == second.variant.hard_sigmoid_slope
    return slopes and (first.variant, first.has_peepholes) == (second.variant, second.has_peepholes)


def _prefix(cell: CellLoop, layer: int) -> str | None:
    """The stack's name within that of a forward cell; empty if the cell has none."""
    if cell.block is None or not cell.block.name:
        return ""
    parts = _CELL_NAME.fullmatch(cell.block.name)
    return parts[1] if parts and int(parts[2]) == layer else None
