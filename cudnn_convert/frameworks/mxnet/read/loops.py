"""The cells that run inside `_foreach` and the other operators with a graph of their own."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.symbol import (
    Ref,
    Symbol,
    SymbolNode,
    parse_symbol,
    passed_on,
)
from cudnn_convert.frameworks.mxnet.read.arrays import (
    MxnetSite,
    NamedArrays,
    UnrolledStep,
    name_of,
)
from cudnn_convert.frameworks.mxnet.read.steps import (
    find_steps,
    prefix_of,
    show_facts,
    weights_of,
)
from cudnn_convert.frameworks.mxnet.read.unrolled import adds_its_input, ask_about_state
from cudnn_convert.rnn.cells.equations import Equations
from cudnn_convert.rnn.stack import Stack


def read_loops(
    checkpoint: Checkpoint, symbol: Symbol, weights: NamedArrays, taken: set[str]
) -> None:
    """One stack for each cell. A cell is taken only if its steps are all that use its arrays."""
    uses: dict[Equations, list[tuple[SymbolNode, Symbol, UnrolledStep]]] = defaultdict(list)
    used_otherwise: set[str] = set()
    for loop in symbol.nodes:
        for graph in loop.subgraphs or ():
            body = parse_symbol(graph, f"the body of {loop.name}")
            found = find_steps(body.nodes, weights, _next_states(loop, body))
            steps = [(equations, step) for equations, step, _ in found]
            for equations, step in reversed(steps):
                uses[equations].append((loop, body, step))
            inside = {node for _, step in steps for node in step.nodes}
            used_otherwise |= body.variables_used_outside(inside)
    loops = {node for node in symbol.nodes if node.subgraphs}
    used_otherwise |= symbol.variables_used_outside(loops)
    for equations, places in uses.items():
        arrays = tuple(equations.weights)
        if used_otherwise.intersection(arrays):
            continue
        name = unique_name(name_of(prefix_of(equations)), taken)
        try:
            stack = Stack.build(name, equations.cell, [[weights_of(equations, weights)]])
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        taken.add(name)
        about = checkpoint.facts.about(name)
        show_facts(equations, about)
        if not all(_feeds_back(*place) for place in places):
            ask_about_state(checkpoint, about)
        residual = any(adds_its_input(body, [step]) for _, body, step in places)
        site = MxnetSite(prefix_of(equations), arrays, loop=places[0][0], is_residual=residual)
        checkpoint.stacks.append(
            replace(stack, variant=equations.variant, origins=about.origins, sites=site)
        )


def _feeds_back(loop: SymbolNode, body: Symbol, step: UnrolledStep) -> bool:
    """Whether each step of the loop starts from the very states that the one before it gave."""
    return tuple(map(_next_states(loop, body).get, step.previous)) == step.states


def _next_states(loop: SymbolNode, body: Symbol) -> dict[Ref, Ref]:
    if loop.op != "_foreach":
        return {}
    inputs = [Ref(node) for node in body.nodes if node.is_variable]
    states = [inputs[at] for at in loop.integers("in_state_locs") if 0 <= at < len(inputs)]
    next_states = map(passed_on, body.heads[loop.integer("num_out_data", 0) :])
    return dict(zip(states, next_states, strict=False))
