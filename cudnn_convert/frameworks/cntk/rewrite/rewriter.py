"""Replaces each OptimizedRNNStack by plain recurrences, or the reverse, and keeps all the rest."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.frameworks.cntk.rewrite.structure import check_structure

__all__ = ["check_structure", "rewrite"]

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UsageError, reading
from cudnn_convert.frameworks.cntk.file.encode import encode
from cudnn_convert.frameworks.cntk.file.legacy import TO_V2
from cudnn_convert.frameworks.cntk.file.ops import (
    CONSTANT,
    DELAYS,
    PARAMETER,
    PLACEHOLDER,
    STACK_OP,
)
from cudnn_convert.frameworks.cntk.file.schema import Dims, Record
from cudnn_convert.frameworks.cntk.read.graph import CUSTOM_ATTRIBUTES, custom_attributes, output_of
from cudnn_convert.frameworks.cntk.read.reader import CntkModel, read_document, without_cpu_kernel
from cudnn_convert.frameworks.cntk.read.stacks import outer_scope, site_of
from cudnn_convert.frameworks.cntk.rewrite.editing import nearest_uid, pruned, retyped
from cudnn_convert.frameworks.cntk.write.emit import Emitter
from cudnn_convert.frameworks.cntk.write.writer import FLOATS, bias_notes, placed
from cudnn_convert.rnn.stack import Stack


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    model = source.document
    if not isinstance(model, CntkModel):
        raise Refused(
            f"a CNTK v1 model cannot be rewritten, because only its weights can be read. {TO_V2}, "
            "also without a GPU; --stacks-only writes the stacks alone"
        )
    model.require_whole_stacks()
    if options.dtype is not None and options.dtype not in FLOATS:
        raise UsageError(f"--dtype {options.dtype.name}: CNTK has only float16, float32, float64")
    if options.layout == "cudnn" and source.refusals:
        raise Refused("; ".join(source.refusals))
    if options.layout == "gemm" and (stuck := without_cpu_kernel(model.graph, options.dtype)):
        raise Refused(
            f"CNTK runs {listed(stuck)} only on a GPU; write .onnx or, for float16, pass "
            "--dtype float32"
        )
    changing = [stack for stack in source.stacks if stack.layout != options.layout]
    with reading(source.path):
        document = _Edit(model, options).document(changing)
    encode(document, destination, split=model.split)

    written = Written([placed(stack, options) for stack in source.stacks])
    weights = {variable["uid"]: variable.get("value") for variable in document["inputs"]}
    written.tensors = {name: weights[uid] for uid, name in model.names.items() if uid in weights}
    written.notes = _notes(source, changing, options)
    kept = {function["uid"] for function in document["primitive_functions"]}
    for uid, function in model.graph.functions.items():
        if uid not in kept and custom_attributes(function):
            message = "its custom attributes: it was part of a stack that is now one node"
            written.notes.append(Note("dropped", function.get("name") or uid, message))
    if options.dtype is not None:
        # What a cell computes from its weights is now computed from the rounded ones.
        after = {stack.name: stack for stack in read_document(destination, document).stacks}
        for index, stack in enumerate(source.stacks):
            if stack.layout == options.layout:
                written.stacks[index] = replace(
                    written.stacks[index], expected=after.get(stack.name)
                )
    return written


def _notes(source: Checkpoint, changing: list[Stack], options: Options) -> list[Note]:
    if not changing:
        return [Note("hint", "", f"no stack had to change to reach the {options.layout} layout")]
    if options.layout == "gemm":
        notes = [note for stack in changing for note in bias_notes(stack)]
    else:
        notes = [note for note in source.export_notes if note.kind == "merged"]
    if (state := source.path.with_name(f"{source.path.name}.ckp")).exists():
        message = "holds learner state for the old parameters, and does not restore into the output"
        notes.append(Note("dropped", state.name, message))
    return notes


class _Edit:
    def __init__(self, model: CntkModel, options: Options) -> None:
        self.model, self.graph = model, model.graph
        self.variables, self.functions = retyped(model.graph, options.dtype)
        self.timeless = model.graph.timeless()
        self.emitter = Emitter({*self.variables, *self.functions})
        self.positions = {uid: index for index, uid in enumerate(self.functions)}

    def document(self, stacks: list[Stack]) -> Record:
        replacements: dict[str, list[Record]] = {}
        for stack in stacks:
            uid = self._to_gemm(stack) if stack.layout == "cudnn" else self._to_cudnn(stack)
            if custom := custom_attributes(self.functions[uid]):
                self.emitter.functions[-1]["attributes"][CUSTOM_ATTRIBUTES] = custom
            replacements[uid], self.emitter.functions = self.emitter.functions, []
        functions = (f for uid, old in self.functions.items() for f in replacements.get(uid, [old]))
        variables = [*self.variables.values(), *self.emitter.variables]
        document = pruned(self.graph.document, variables, functions)
        if plain := [stack for stack in stacks if stack.layout == "gemm"]:
            self._refuse_leftovers(document, plain)
        return document

    def _kind(self, stack: Stack) -> int:
        """Frozen weights stay frozen."""
        inputs = (value for node in site_of(stack).nodes for value in node.inputs)
        kinds = {self.variables[value]["kind"] for value in inputs if value in self.variables}
        return PARAMETER if PARAMETER in kinds else CONSTANT

    def _to_gemm(self, stack: Stack) -> str:
        sites = site_of(stack)
        node, source = sites.last, self.variables.get(sites.x)
        if sites.x in self.timeless:
            raise Refused(
                f"{stack.name} takes an input without a sequence axis, on which CNTK runs no "
                "recurrence; --stacks-only writes the stack with a sequence as its input"
            )
        if source and min(source["shape"], default=1) < 0 and not self.graph.producer(sites.x):
            self.variables[sites.x] = source | {"shape": Dims([stack.shape.input_size])}
        x = self.functions[node.uid]["inputs"][0]
        y = self.emitter.recurrences(stack, x, self._kind(stack))
        # With the node's uid and name, every user, Block and placeholder stays valid.
        self.emitter.function("NoOp", y, uid=node.uid, name=node.name)
        return node.uid

    def _to_cudnn(self, stack: Stack) -> str:
        sites, graph, emitter = site_of(stack), self.graph, self.emitter
        cells = [cell for layer in sites.layers for cell in layer]
        if not all(self.model.constants.is_zero(value) for cell in cells for value in cell.initial):
            raise _inexpressible(stack, "starts from a state that is not zero")
        if any(len(graph.stored_shapes.get(v, (1,))) != 1 for v in (sites.x, *cells[0].states)):
            raise _inexpressible(stack, "takes an input that is not a vector")
        old = self.functions[_outermost(stack)]
        uid, x = old["uid"], nearest_uid(graph, old, sites.x)
        if x is None or graph.resolve(output_of(uid)) != sites.last.output:
            raise _inexpressible(stack, "shares a Block with other layers")
        producer = graph.function_of(x)
        if (
            producer
            and x not in self.variables
            and self.positions[producer["uid"]] > self.positions[uid]
        ):
            emitter.variable(PLACEHOLDER, stack.dtype, [stack.shape.input_size], uid=x)
        # find_by_name wants each name once, and a Splice may have one that is worth keeping.
        name = "" if graph.aliases.get(sites.last.output) == stack.name else stack.name
        if sites.last.name in ("", stack.name):
            emitter.optimized(stack, x, self._kind(stack), uid=uid, name=name or sites.last.name)
        else:
            y = emitter.optimized(stack, x, self._kind(stack), name=stack.name)
            emitter.function("NoOp", y, uid=uid, name=sites.last.name)
        return str(uid)

    def _refuse_leftovers(self, document: Record, stacks: list[Stack]) -> None:
        """An OptimizedRNNStack has one output, so nothing else of a loop may be in use."""
        functions = document["primitive_functions"]
        used = {uid for f in functions for uid in (f["uid"], *f["inputs"])} | set(self.graph.ports)
        for stack in stacks:
            delays = {node.uid for node in site_of(stack).nodes if node.op in DELAYS}
            if not used.isdisjoint({*delays, *self.graph.ports_of(_outermost(stack))[1:]}):
                raise _inexpressible(stack, "has its cell state or one direction used elsewhere")


def _outermost(stack: Stack) -> str:
    """The function that puts out a plain stack's output, in the scope that holds all of it."""
    sites = site_of(stack)
    inner = sites.last.scope[len(outer_scope(sites)) :]
    return inner[0].uid if inner else sites.last.uid


def _inexpressible(stack: Stack, what: str) -> Refused:
    return Refused(f"{stack.name} {what}, which {STACK_OP} cannot express")
