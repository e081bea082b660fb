"""The stacks that RNN nodes run."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.arrays import FLOAT_NAMES
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.symbol import EVIDENCE, Ref, Symbol, SymbolNode, passed_on
from cudnn_convert.frameworks.mxnet.read.arrays import (
    PARTS,
    VECTOR,
    MxnetSite,
    NamedArrays,
    name_of,
    site_of,
)
from cudnn_convert.frameworks.mxnet.read.time_axis import route_back, route_on
from cudnn_convert.rnn.packed import input_size_for, unpack
from cudnn_convert.rnn.stack import GATES, CellWeights, Origin, Shape, Stack, Variant


def read_fused(
    checkpoint: Checkpoint, symbol: Symbol, weights: NamedArrays, taken: set[str]
) -> None:
    """Nodes of one name that run the same weights in the same way are one stack."""
    loaded: dict[object, Stack] = {}
    stacks: dict[object, Stack] = {}
    used = set()
    restoring: set[SymbolNode] = set()
    for node in (node for node in symbol.nodes if node.op == "RNN"):
        try:
            shape = _shape(node)
            names = _vector_parts(node)
            if (names, shape) not in loaded:
                loaded[names, shape] = _stack(node, shape, names, weights)
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        stack, reversals = loaded[names, shape], _reversals(node, symbol, restoring)
        restoring.update(reversals[1:])
        variant, backwards = _variant(node), bool(reversals)
        key = names, shape, _label(node), variant, backwards
        if key not in stacks:
            name = unique_name(_label(node) if names in used else stack.name, taken)
            taken.add(name)
            used.add(names)
            stacks[key] = replace(
                stack,
                name=name,
                variant=variant,
                go_backwards=backwards,
                batch_first=route_back(node.inputs[0]).first_move == (1, 0, 2),
                origins=_shown(stack, checkpoint.facts.about(name)),
            )
        site = site_of(stacks[key])
        site = replace(site, nodes=(*site.nodes, node), reversals=(*site.reversals, *reversals))
        stacks[key] = replace(stacks[key], sites=site)
    for stack in stacks.values():
        checkpoint.stacks.append(stack)
        _note_gpu_options(checkpoint, stack)


def vector_of(rnn: SymbolNode) -> Ref:
    """The variable that holds the node's packed vector, or the Concat that puts it together."""
    vector = passed_on(rnn.inputs[1], ("Reshape",))
    while vector.node.kind == "Cast" and vector.node.text("dtype") in FLOAT_NAMES:
        vector = passed_on(vector.node.inputs[0], ("Reshape",))
    return vector


def states_of(rnn: SymbolNode) -> list[Ref]:
    return rnn.inputs[2 : 4 if rnn.text("mode") == "lstm" else 3]


def ignored_on_cpu(rnn: SymbolNode) -> list[str]:
    """The options that only cuDNN honours. MXNet's CPU kernel drops them without an error."""
    limits = (rnn.text(f"lstm_state_clip_{end}") for end in ("min", "max"))
    clips = rnn.text("mode") == "lstm" and any(limits)
    options = {"use_sequence_length": rnn.flag("use_sequence_length"), "lstm_state_clip": clips}
    return [name for name, used in options.items() if used]


def _label(node: SymbolNode) -> str:
    return re.sub(r"(?<=.)_rnn[0-9]*\Z", "", node.name) or "rnn"


def _shape(node: SymbolNode) -> Shape:
    """With an input size of 1: the node does not state it."""
    cell = next((cell for cell in GATES if cell == node.text("mode")), None)
    sizes = node.integer("state_size", 0), node.integer("num_layers", 0)
    projection = node.integer("projection_size", 0)
    expected = 4 if cell == "lstm" else 3  # the data, the vector and the states
    if node.flag("use_sequence_length"):
        expected += 1
    if cell is None or min(sizes) < 1 or projection < 0 or len(node.inputs) != expected:
        raise UnreadableSource(
            f"the RNN node {node.name} is damaged: it has {len(node.inputs)} inputs, the mode "
            f"{node.text('mode')!r}, a state_size of {sizes[0]} and {sizes[1]} layers"
        )
    return Shape(cell, 1, *sizes, node.flag("bidirectional"), projection)


def _vector_parts(node: SymbolNode) -> tuple[str, ...]:
    """The variables whose values, one after the other, are the packed vector."""
    vector = vector_of(node).node
    joined = vector.kind == "Concat" and vector.inputs and vector.integer("dim", 1) == 0
    parts = [passed_on(ref, ("Reshape",)).node for ref in vector.inputs] if joined else [vector]
    if computed := [part for part in parts if not part.is_variable]:
        raise Refused(
            f"the weights of the RNN node {node.name} are not stored but computed, "
            f"by {computed[0].name} ({computed[0].op})"
        )
    return tuple(part.name for part in parts)


def _stack(node: SymbolNode, shape: Shape, names: tuple[str, ...], weights: NamedArrays) -> Stack:
    endings = (end for end in (VECTOR, "rnn_param", "l0_" + PARTS["w"]) if names[0].endswith(end))
    prefix = next((names[0].removesuffix(end) for end in endings), "")
    name = name_of(prefix) if prefix else _label(node)
    missing = [part for part in names if part not in weights.tensors]
    if missing and len(names) == 1 and f"{prefix}l0_{PARTS['w']}" in weights.tensors:
        # After `save_rnn_checkpoint` the symbol names a vector, and the file holds its pieces.
        ways = "lr" if shape.bidirectional else "l"
        depth = min(shape.num_layers, len(weights.tensors))  # a damaged symbol may claim billions
        layers = [[f"{prefix}{way}{n}_" for way in ways] for n in range(depth)]
        stack = Stack.build(name, shape.cell, weights.cells(layers))
        names = weights.names_in(cell for layer in layers for cell in layer)
    elif missing:
        raise Refused(
            f"the RNN node {node.name} needs {listed(missing)}, which the .params file lacks: "
            "are the two files from one model?"
        )
    else:
        stack = _by_arrays(name, shape, names, weights) or _packed(name, shape, names, weights)
    if replace(stack.shape, input_size=1) != shape:
        raise Refused(f"the arrays of {name} do not have the sizes that its RNN node states")
    return replace(stack, sites=MxnetSite(prefix or f"{name}_", names))


def _by_arrays(name: str, shape: Shape, names: Sequence[str], weights: NamedArrays) -> Stack | None:
    """Gluon joins one array for each matrix and bias, which need not be copied."""
    matrices = ("w", "r", "projection") if shape.proj_size else ("w", "r")
    groups = matrices, ("bw", "br")
    count = shape.num_layers * shape.directions
    if len(names) != count * sum(map(len, groups)):
        return None
    places = ((cell, part) for group in groups for cell in range(count) for part in group)
    parts: list[dict[str, Tensor]] = [{} for _ in range(count)]
    for (cell, part), key in zip(places, names, strict=True):
        parts[cell][part] = weights.tensors[key]
    cells = [CellWeights(**own) for own in parts]
    if any(cell.w.ndim != 2 for cell in cells):
        return None
    step = shape.directions
    return Stack.build(name, shape.cell, [cells[i : i + step] for i in range(0, count, step)])


def _packed(name: str, shape: Shape, names: Sequence[str], weights: NamedArrays) -> Stack:
    parts = [(tensor := weights.tensors[key]).reshape(tensor.size) for key in names]
    vector = parts[0] if len(parts) == 1 else concatenate(parts)
    input_size = input_size_for(vector.size, shape)
    if input_size is None:
        raise Refused(
            f"{listed(names)} holds {vector.size:,} values, which fits no input size for the "
            f"symbol's {shape.num_layers}-layer {shape.cell} of {shape.hidden_size} units: "
            "are the two files from one model?"
        )
    stack = unpack(name, vector, replace(shape, input_size=input_size))
    return replace(stack, layout="cudnn" if len(parts) == 1 else "gemm")


def _reversals(
    rnn: SymbolNode, symbol: Symbol, restoring: Container[SymbolNode]
) -> tuple[SymbolNode, ...]:
    """The nodes that reverse its input and restore its output, if it runs backwards.

    A node that restores an earlier stack's output is part of that stack.
    """
    before, after = route_back(rnn.inputs[0]), route_on(Ref(rnn), symbol)
    if rnn.flag("bidirectional") or not before.reversal or before.reversal in restoring:
        return ()
    if after.reversal and before.lengths == after.lengths:
        return before.reversal, after.reversal
    only_states_are_used = Ref(rnn) not in symbol.heads and not symbol.users_of(Ref(rnn))
    return (before.reversal,) if only_states_are_used else ()


def _shown(stack: Stack, about: StackFacts) -> Mapping[str, Origin]:
    """Records what would be open without the symbol."""
    if stack.layout == "cudnn":
        for key in ("cell", "hidden_size", "num_layers", "bidirectional"):
            about.shown(key, getattr(stack.shape, key), EVIDENCE)
    elif stack.cell.startswith("rnn"):
        about.shown("cell", stack.cell, EVIDENCE)
    return about.origins


def _variant(node: SymbolNode) -> Variant:
    opaque = [f"the attribute {key}" for key in unknown_attributes(node)]
    clip = None
    if "lstm_state_clip" in ignored_on_cpu(node):
        low = node.number("lstm_state_clip_min", -math.inf)
        clip = node.number("lstm_state_clip_max", math.inf)
        if low != -clip:
            opaque.append(f"a cell state clipped between {low:g} and {clip:g}")
            clip = None
    return Variant(cell_clip=clip, opaque=tuple(opaque))


def _note_gpu_options(checkpoint: Checkpoint, stack: Stack) -> None:
    nodes = site_of(stack).nodes
    if options := list(dict.fromkeys(name for node in nodes for name in ignored_on_cpu(node))):
        checkpoint.gpu_only.append(stack.name)
        message = f"MXNet on a CPU ignores {' and '.join(options)} without an error"
        checkpoint.notes.append(Note("caution", stack.name, message))
