"""The nodes and arrays that we write for a stack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.file.params import type_flag
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, Symbol, SymbolNode
from cudnn_convert.frameworks.mxnet.read.arrays import (
    PARTS,
    VECTOR,
    UnrolledStep,
    site_of,
)
from cudnn_convert.rnn.layout import Layout, apply_layout
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import LayoutName, Stack, Variant


def stack_arrays(prefix: str, stack: Stack, layout: LayoutName, gluon: bool) -> dict[str, Tensor]:
    """In the packed vector's order. With `gluon`, under the names of Gluon's save_parameters."""
    if layout == "cudnn":
        return {prefix + VECTOR: pack(replace(stack, variant=Variant()))}
    matrices: dict[str, Tensor | None] = {}
    biases: dict[str, Tensor | None] = {}
    for layer, direction, weights in stack.cells():
        way, stored = "lr"[direction], apply_layout(Layout(), stack, weights)
        cell = f"{prefix}{way}{layer}_"
        if gluon:
            cell = f"{prefix}_unfused.{layer}." + (
                f"{way}_cell." if stack.shape.bidirectional else ""
            )
        matrices[cell + PARTS["w"]] = stored.kernel
        matrices[cell + PARTS["r"]] = stored.recurrent
        matrices[cell + PARTS["projection"]] = stored.projection
        biases |= {cell + PARTS["bw"]: stored.bias, cell + PARTS["br"]: stored.recurrent_bias}
    return {name: tensor for name, tensor in (matrices | biases).items() if tensor}


def operator(op: str, name: str, inputs: Iterable[Ref], outputs: int = 1, **attrs: object) -> Ref:
    """Attributes that are None are left out."""
    texts = {key: str(value) for key, value in attrs.items() if value is not None}
    return Ref(SymbolNode(op, name, texts, list(inputs), outputs))


def vector_from(prefix: str, arrays: dict[str, Tensor]) -> Ref:
    """The RNN operator takes only a packed vector, so the graph joins separate arrays."""
    variables = [
        operator("null", name, [], __shape__=tensor.shape, __dtype__=type_flag(tensor.dtype))
        for name, tensor in arrays.items()
    ]
    if len(variables) == 1:
        return variables[0]
    flat = [operator("Reshape", f"{ref.node.name}_flat", [ref], shape=(-1,)) for ref in variables]
    return operator("Concat", f"{prefix}packed", flat, dim=0, num_args=len(flat))


def _zeros(name: str, stack: Stack, size: int) -> Ref:
    """A batch size of 0 is left to shape inference."""
    return operator("_zeros", name, [], shape=(stack.cell_count, 0, size), dtype=stack.dtype.name)


def run_stack(
    stack: Stack, x: Ref, vector: Ref, states: Sequence[Ref | None] = (None, None)
) -> tuple[Ref, SymbolNode]:
    """The output, whose step t belongs to the input's step t, and the RNN node."""
    shape, name = stack.shape, stack.name
    sizes = (shape.state_size, shape.hidden_size)[: stack.state_count]
    initial = [
        states[index] or _zeros(f"{name}_begin_state_{index}", stack, size)
        for index, size in enumerate(sizes)
    ]
    if stack.go_backwards:
        x = operator("SequenceReverse", f"{name}_reversed", [x])
    y = operator(
        "RNN",
        f"{name}_rnn",
        [x, vector, *initial],
        1 + len(sizes),
        mode=stack.cell,
        state_size=shape.hidden_size,
        num_layers=shape.num_layers,
        bidirectional=shape.bidirectional,
        state_outputs=True,  # without it, the CPU kernel crashes on a projection
        projection_size=shape.proj_size or None,
    )
    rnn = y.node
    return (operator("SequenceReverse", f"{name}_restored", [y]) if stack.go_backwards else y), rnn


def with_rnn_nodes(
    symbol: Symbol, stacks: Iterable[Stack]
) -> tuple[Symbol, dict[SymbolNode, Stack]]:
    """A copy in which RNN nodes take the place of unrolled steps, and the stack of each such node.

    A new node's vector is a bare variable. Steps stay where something else needs their values.
    """
    changes: dict[Ref, Ref] = {}
    owners: dict[SymbolNode, Stack] = {}
    for stack in stacks:
        site = site_of(stack)
        owners |= dict.fromkeys(site.nodes, stack)
        vector = operator("null", site.prefix + VECTOR, [])
        for runs in site.runs:
            owners[_fuse(symbol, stack, runs, vector, changes)] = stack
    fused, copies = symbol.substituted(changes)
    return fused, {copies[node]: stack for node, stack in owners.items() if node in copies}


def _input_dropout(symbol: Symbol, stack: Stack, step: UnrolledStep) -> float:
    """The rate of the Dropout between a step's input and its cell."""
    arrays = site_of(stack).arrays
    for node in symbol.users_of(step.x):
        weights = (ref.node.name for user in symbol.users_of(Ref(node)) for ref in user.inputs)
        if node.op == "Dropout" and any(name in arrays for name in weights):
            return node.number("p", 0.5)
    return 0.0


def _fuse(
    symbol: Symbol,
    stack: Stack,
    runs: Sequence[Sequence[UnrolledStep]],
    vector: Ref,
    changes: dict[Ref, Ref],
) -> SymbolNode:
    def joined(label: str, parts: Sequence[Ref]) -> Ref:
        return operator("stack", f"{stack.name}_{label}", parts, axis=0, num_args=len(parts))

    def split(label: str, whole: Ref, count: int, axis: int = 0) -> list[Ref]:
        settings = {"num_outputs": count, "axis": axis, "squeeze_axis": not axis}
        node = operator("SliceChannel", f"{stack.name}_{label}", [whole], count, **settings).node
        return [Ref(node, index) for index in range(count)]

    def in_time(run: Sequence[UnrolledStep], direction: int) -> Sequence[UnrolledStep]:
        return run[::-1] if stack.runs_backwards(direction) else run

    steps = [
        operator("Flatten", f"{stack.name}_input_{time}", [step.x], __step__=time)
        for time, step in enumerate(in_time(runs[0], 0))
    ]
    initial = [
        None if all(ref.node.op == "_zeros" for ref in refs) else joined(f"initial_{index}", refs)
        for index, refs in enumerate(zip(*(run[0].previous for run in runs), strict=True))
    ]
    x = joined("steps", steps)
    if rate := _input_dropout(symbol, stack, runs[0][0]):
        x = operator("Dropout", f"{stack.name}_dropout", [x], p=rate)
    y, rnn = run_stack(stack, x, vector, initial)
    if stack.shape.num_layers > 1 and (rate := _input_dropout(symbol, stack, runs[-1][0])):
        rnn.attrs["p"] = str(rate)
    for index, refs in enumerate(zip(*(run[-1].states for run in runs), strict=True)):
        changes |= zip(refs, split(f"final_{index}", Ref(rnn, 1 + index), len(runs)), strict=True)
    halves = split("halves", y, 2, axis=2) if stack.shape.bidirectional else [y]
    for direction, (half, run) in enumerate(zip(halves, runs[-len(halves) :], strict=True)):
        outputs = [step.states[0] for step in in_time(run, direction)]
        changes |= zip(outputs, split(f"outputs_{direction}", half, len(run)), strict=True)
    return rnn
