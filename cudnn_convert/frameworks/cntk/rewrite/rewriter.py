"""Replaces each OptimizedRNNStack by plain recurrences, or the reverse, and keeps all the rest."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UsageError, reading
from cudnn_convert.frameworks.cntk import TO_V2
from cudnn_convert.frameworks.cntk.file.encode import encode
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
from cudnn_convert.frameworks.cntk.rewrite.structure import check_structure as check_structure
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
        document = _DocumentEditor(model, options).document(changing)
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
                expected = after.get(stack.name)
                written.stacks[index] = replace(written.stacks[index], expected=expected)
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


class _DocumentEditor:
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
        site = site_of(stack)
        node, source = site.last, self.variables.get(site.x)
        if site.x in self.timeless:
            raise Refused(
                f"{stack.name} takes an input without a sequence axis, on which CNTK runs no "
                "recurrence; --stacks-only writes the stack with a sequence as its input"
            )
        if source and min(source["shape"], default=1) < 0 and not self.graph.producer(site.x):
            self.variables[site.x] = source | {"shape": Dims([stack.shape.input_size])}
        x = self.functions[node.uid]["inputs"][0]
        y = self.emitter.recurrences(stack, x, self._kind(stack))
        # With the node's uid and name, every user, Block and placeholder stays valid.
        self.emitter.function("NoOp", y, uid=node.uid, name=node.name)
        return node.uid

    def _to_cudnn(self, stack: Stack) -> str:
        site, graph, emitter = site_of(stack), self.graph, self.emitter
        cells = site.cells
        if not all(self.model.constants.is_zero(value) for cell in cells for value in cell.initial):
            raise _inexpressible(stack, "starts from a state that is not zero")
        if any(len(graph.stored_shapes.get(v, (1,))) != 1 for v in (site.x, *cells[0].states)):
            raise _inexpressible(stack, "takes an input that is not a vector")
        old = self.functions[_outermost(stack)]
        uid, x = old["uid"], nearest_uid(graph, old, site.x)
        if x is None or graph.resolve(output_of(uid)) != site.last.output:
            raise _inexpressible(stack, "shares a Block with other layers")
        producer = graph.function_of(x)
        comes_later = producer and self.positions[producer["uid"]] > self.positions[uid]
        if comes_later and x not in self.variables:  # the loader needs a placeholder for it
            emitter.variable(PLACEHOLDER, stack.dtype, [stack.shape.input_size], uid=x)
        # find_by_name wants each name once, and a Splice may have one that is worth keeping.
        name = "" if graph.aliases.get(site.last.output) == stack.name else stack.name
        if site.last.name in ("", stack.name):
            emitter.optimized(stack, x, self._kind(stack), uid=uid, name=name or site.last.name)
        else:
            y = emitter.optimized(stack, x, self._kind(stack), name=stack.name)
            emitter.function("NoOp", y, uid=uid, name=site.last.name)
        return str(uid)

    def _refuse_leftovers(self, document: Record, stacks: list[Stack]) -> None:
        """An OptimizedRNNStack has one output, so nothing else of a loop may be in use."""
        functions = document["primitive_functions"]
        used = {uid for f in functions for uid in (f["uid"], *f["inputs"])} | set(
            self.graph.output_uids
        )
        for stack in stacks:
            delays = {node.uid for node in site_of(stack).nodes if node.op in DELAYS}
            if not used.isdisjoint({*delays, *self.graph.outputs_of[_outermost(stack)][1:]}):
                raise _inexpressible(stack, "has its cell state or one direction used elsewhere")


def _outermost(stack: Stack) -> str:
    """The function that puts out a plain stack's output, in the scope that holds all of it."""
    site = site_of(stack)
    inner = site.last.scope[len(outer_scope(site)) :]
    return inner[0].uid if inner else site.last.uid


def _inexpressible(stack: Stack, what: str) -> Refused:
    return Refused(f"{stack.name} {what}, which {STACK_OP} cannot express")
