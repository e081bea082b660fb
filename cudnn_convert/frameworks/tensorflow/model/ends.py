"""Chooses the model's inputs and outputs: by a signature, by flags, or as the graph leaves them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.names import natural_order
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin, producers, reach
from cudnn_convert.frameworks.tensorflow.file.document import DEFAULT_SIGNATURE, TensorFlowFile
from cudnn_convert.frameworks.tensorflow.model.loops import hidden_inputs
from cudnn_convert.frameworks.tensorflow.read.endpoints import (
    bare_endpoints,
    is_named_as_output,
    last_of,
    results_after,
    stack_ops,
)
from cudnn_convert.rnn.stack import Stack

_MOST_SUGGESTIONS = 8


class ModelEnds(NamedTuple):
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    constants: dict[Edge, str]
    needed: set[Op]
    """The ops from the inputs to the outputs."""


def chosen_ends(document: TensorFlowFile, stacks: Sequence[Stack], options: Options) -> ModelEnds:
    number, signature = _signature(document, options.signature)
    stated_inputs = _tensors(document, number, signature.inputs) if signature else {}
    stated_outputs = _tensors(document, number, signature.outputs) if signature else {}
    inputs = _named(document, number, stated_inputs, options.input_nodes, "--input-node")
    outputs = _named(document, number, stated_outputs, options.output_nodes, "--output-node")
    outputs = outputs or stated_outputs or _unambiguous_outputs(document, stacks)
    needed = _needed(outputs.values(), {*inputs.values()})
    constants: dict[Edge, str] = {}
    for name, text in options.constants:
        inner = [Edge(op) for op in needed if op.name == name and op.home[1]]
        edges = inner or _named(document, number, stated_inputs, [name], "--constant").values()
        constants |= dict.fromkeys(edges, text)
    if both := [name for name, edge in inputs.items() if edge in constants]:
        raise UsageError(f"{both[0]} cannot be both an --input-node and a --constant")
    if not inputs:
        needed = _needed(outputs.values(), constants)
        if options.output_nodes:
            stated_inputs = {name: e for name, e in stated_inputs.items() if e.op in needed}
        inputs = _in_call_order(stated_inputs, needed) or _placeholders(needed)
        inputs = {name: edge for name, edge in inputs.items() if edge not in constants}
    needed = _needed(outputs.values(), {*inputs.values(), *constants})
    return ModelEnds(inputs, outputs, constants, needed)


def _needed(outputs: Iterable[Edge], given: Container[Edge]) -> set[Op]:
    def sources(op: Op) -> list[Op]:
        return [] if Edge(op) in given else [*producers(op), *hidden_inputs(op)]

    return reach((edge.op for edge in outputs), sources)


def _placeholders(ops: Iterable[Op]) -> dict[str, Edge]:
    found = sorted((op for op in ops if op.kind == "Placeholder"), key=lambda op: op.number)
    return {op.name: Edge(op) for op in found}


def _signature(document: TensorFlowFile, name: str | None) -> tuple[int, Any]:
    """The number of the graph, and its signature if it has one."""
    number, signatures = document.signatures()
    if name is not None and not signatures:
        raise UsageError(f"--signature {name}: this {document.files.form} has no signatures")
    if name is not None and name not in signatures:
        raise UsageError(f"--signature {name}: the model has {listed(sorted(signatures), 20)}")
    if name is None and len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
        flags = "".join(f"\n  --signature {shlex.quote(key)}" for key in signatures)
        raise Refused(f"the model has several signatures. Choose one:{flags}")
    return number, signatures[name] if name else next(iter(signatures.values()), None)


def _tensors(document: TensorFlowFile, number: int, ports: Mapping[str, Any]) -> dict[str, Edge]:
    if odd := [key for key, port in ports.items() if not port.name]:
        raise Refused(
            f"the signature's {odd[0]} is a ragged or sparse tensor. "
            "Pass --stacks-only to write the recurrent stacks alone"
        )
    keys = sorted(ports, key=natural_order)
    return {key: document.graph.tensor(number, ports[key].name) for key in keys}


def _named(
    document: TensorFlowFile,
    number: int,
    stated: Mapping[str, Edge],
    names: Sequence[str],
    flag: str,
) -> dict[str, Edge]:
    """Each name is a key of the signature, a node, or `node:port`."""
    found = {}
    for name in names:
        edge = stated.get(name) or document.graph.find(number, name)
        if edge is None:
            known = f"; its signature has {listed(list(stated), 20)}" if stated else ""
            raise UsageError(f"{flag} {name}: the graph has no such tensor{known}")
        if name.removesuffix(":0") in found:
            raise UsageError(f"{flag} {name} is given twice")
        found[name.removesuffix(":0")] = edge
    return found


def _in_call_order(inputs: dict[str, Edge], needed: set[Op]) -> dict[str, Edge]:
    """A signature has no order, but the function that the model's code traced has."""
    edges = set(inputs.values())
    calls = {op.caller for op in needed if op.caller and op.caller.kind.endswith("Call")}
    for call in sorted(calls, key=lambda op: -op.number):
        arguments = [origin(edge) for edge in call.inputs[: len(edges)]]
        if set(arguments) == edges:
            return dict(sorted(inputs.items(), key=lambda item: arguments.index(item[1])))
    return inputs


def _unambiguous_outputs(document: TensorFlowFile, stacks: Sequence[Stack]) -> dict[str, Edge]:
    """The one result that follows the stacks, or those that TensorFlow 2's freezing marks."""
    ops = document.graph.ops
    starts = stack_ops(stacks) or [op for op in ops if op.kind == "Placeholder"]
    results = [op for op in results_after(document, starts) if not _is_left_over(op)]
    last = sorted(last_of(results), key=lambda op: op.number)
    named = {op for op in results if is_named_as_output(op.name.rpartition("/")[2])}
    marked = [op for op in last if re.fullmatch(r"Identity(_[0-9]+)?", op.name)]
    is_plain = len(last) == 1
    if document.bundle:
        # In a training graph the last result may be a part of the loss, or take labels.
        is_training = any(op.name.startswith("gradients") or "Apply" in op.kind for op in ops)
        inputs = _placeholders(reach(starts, producers))
        takes_labels = not _placeholders(reach(last, producers)).keys() <= inputs.keys()
        is_plain = is_plain and not takes_labels and (not is_training or last[0] in named)
    elif marked and all(op in marked or "/while/" in op.name for op in last):
        last, is_plain = marked, True  # freezing also keeps the unused variables of a loop
    if is_plain:
        return {op.name: Edge(op) for op in last}
    named = {op for op in named if "while/" not in op.name}
    guessed = bare_endpoints(document, stacks)[1]
    likely = sorted(
        {*guessed, *last, *named}, key=lambda op: (op not in guessed, op not in named, -op.rank)
    )
    lines = []
    for op in likely[:_MOST_SUGGESTIONS]:
        needed = _placeholders(_needed([Edge(op)], ()))
        flags = "".join(f"--input-node {shlex.quote(name)} " for name in needed)
        lines.append(f"\n  {flags}--output-node {shlex.quote(op.name)}")
    raise Refused(
        "the graph does not say which of its tensors are the model's outputs. Name each with "
        f"--output-node{', for example:' if lines else ''}{''.join(lines)}\n"
        "Or pass --stacks-only to write the recurrent stacks alone"
    )


def _is_left_over(op: Op) -> bool:
    """A loop puts out its final states whether or not anybody wants them."""
    if op.kind.endswith(("While", "Call")):
        return True
    return not op.consumers and origin(Edge(op)).op.kind == "Exit" and "while/" in op.name
