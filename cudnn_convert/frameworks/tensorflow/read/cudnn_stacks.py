"""Stacks in cuDNN's buffer: those that an op reads, and those that only a checkpoint holds."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any

from cudnn_convert.checkpoint.buffers import read_buffer, unpack_with_facts
from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import natural_order
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import MIOPEN
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin, without_calls
from cudnn_convert.frameworks.tensorflow.dataflow.runs import cudnn_run
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import SequenceView, upstream
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    OPAQUE,
    CellGroup,
    read_cell,
)
from cudnn_convert.frameworks.tensorflow.file.document import variable_name
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext, StackSites, sites_of
from cudnn_convert.frameworks.tensorflow.read.graph_stacks import GraphStacks
from cudnn_convert.frameworks.tensorflow.read.named_stacks import read_named_cells
from cudnn_convert.rnn.compare import cell_difference, cells_of
from cudnn_convert.rnn.layout import Stored, undo_layout
from cudnn_convert.rnn.packed import pack, packed_size, unpack
from cudnn_convert.rnn.stack import BufferShape, Layers, Stack

_PIECE = re.compile(r".*CudnnRNNParamsToCanonical(_[0-9]+)?:[0-9]+")
_BUFFER_NAME = re.compile(r"(?i)(cudnn|opaque|lstm|gru|rnn)[^/]*(param|weight|kernel|buf)[^/]*\Z")
_COMPARED_VALUES = 8


class CudnnStacks:
    def __init__(self, context: ReadContext, cells: GraphStacks) -> None:
        self.context, self.document, self.cells = context, context.document, cells
        self.groups = {key: g for g in cells.groups for key in context.keys_of(g.names)}
        self.shapes: dict[Op, BufferShape] = {}
        """Of each op that runs a stack, where it is known."""
        self.without_first_bias: set[Op] = set()
        """Those that skip their first input matrix, and its bias with it."""
        self._pieces: dict[str, list[str]] = {}
        for name in sorted(filter(_PIECE.fullmatch, context.named), key=natural_order):
            self._pieces.setdefault(name.rpartition(":")[0], []).append(self.document.keys[name])

    def read_ops(self) -> None:
        """One stack for each buffer and direction, however many ops read it."""
        readers: dict[tuple[Tensor | Edge, bool], list[Op]] = {}
        for op in self.document.graph.ops:
            if cudnn_ops.role_of(op) == "run":
                buffer = self.document.weights.fold(op.source(3)) or op.source(3)
                readers.setdefault((buffer, _input_of(op).reversed), []).append(op)
        stacks = self.context.checkpoint.stacks
        first = len(stacks)
        shared: dict[object, Layers] = {}
        for (buffer, backwards), ops in readers.items():
            with self.context.claiming(self.document.weights.roots(ops[0].source(3)) or ()):
                if stack := self._read_op(ops, buffer if isinstance(buffer, Tensor) else None):
                    layers = shared.setdefault((buffer, stack.shape), stack.layers)
                    reverse = backwards and not stack.shape.bidirectional
                    uses = [[[cudnn_run(op, reverse)]] for op in ops]
                    own = replace(sites_of(stack), uses=uses)
                    stacks.append(replace(stack, layers=layers, go_backwards=reverse, sites=own))
        stacks[first:] = self._paired(stacks[first:])
        for stack in stacks[first:]:
            self._note_surroundings(stack)

    def _read_op(self, ops: list[Op], buffer: Tensor | None) -> Stack | None:
        op, weights = ops[0], self.document.weights
        holder = op.source(3).op
        stated = self._stated(ops, holder)
        keys = weights.roots(op.source(3)) or []
        if buffer and (pieces := cudnn_ops.keras_pieces(op)):
            kernel, recurrent = (weights.fold(piece) for piece in (pieces[0], pieces[-1]))
            if kernel and recurrent and kernel.ndim == recurrent.ndim == 2:
                stated["hidden_size"] = recurrent.shape[0]
                stated["input_size"] = kernel.size // max(recurrent.shape[0], 1)
        if shape := cudnn_ops.buffer_shape(op, stated, buffer.size if buffer else None):
            self.shapes |= dict.fromkeys(ops, shape)
        restored = self._restored(holder)
        self.document.claimed.update(restored)
        group = next((self.groups[key] for key in restored if key in self.groups), None)
        variable = holder.name if holder in weights.keys or restored else ""
        name = without_calls(_stack_name(variable) or op.scope)
        name = name or posixpath.dirname(self.context.names.get(keys[0], "") if keys else "")
        stack: Stack | None
        if group:
            stack = self._with_canonical(group, name, buffer, op)
        elif buffer or restored:
            stack = self._unpacked(name, buffer or self._joined(restored), stated, op)
        else:
            raise Refused(
                f"{op.name} reads weights that are not in this file, or that the graph computes. "
                "For a graph that is not frozen, pass its checkpoint"
            )
        if stack is None:
            return None
        self.shapes |= dict.fromkeys(ops, stack.buffer_shape or BufferShape.of(stack.shape))
        if self.shapes[op].skip_input and stack.layers[0][0].bw is None:
            self.without_first_bias.update(ops)
        if any(asdict(stack.shape)[key] != size for key, size in stated.items()):
            raise Refused(f"{name}: the graph and the checkpoint disagree about its sizes")
        modes = {(cudnn_ops.skips_input(o), cudnn_ops.stated_shape(o)["cell"]) for o in ops}
        if len(modes) > 1:
            raise Refused(f"{name}: the ops that read its buffer differ in their modes")
        if cudnn_ops.is_miopen(op):
            stack = self._from_miopen(stack)
        is_transposed_by_keras = not variable and _input_of(op).time_axis == 1
        return replace(
            stack,
            layout="cudnn" if any(map(cudnn_ops.needs_gpu, ops)) else "gemm",
            batch_first=is_transposed_by_keras or not cudnn_ops.is_time_major(op),
            sites=StackSites((*keys, *restored), tuple(ops)),
        )

    def _stated(self, ops: list[Op], holder: Op) -> dict[str, Any]:
        """The ops that size, fill and save a buffer state what the one that runs it does not."""
        readers = [holder, *(op for op in holder.consumers if op.kind != "Assign")]
        related = [user for op in readers for user in op.consumers]
        related += [step.source(1).op for step in self.document.weights.assigned.get(holder, ())]
        stated: dict[str, Any] = {}
        for op in (*related, holder, *ops):
            if op in ops or cudnn_ops.role_of(op) in ("pack", "unpack"):
                stated |= cudnn_ops.stated_shape(op)
        return stated

    def _restored(self, variable: Op) -> list[str]:
        """The keys of the canonical copy from which a Saver rebuilds the variable."""
        weights, found = self.document.weights, {}
        for step in weights.assigned.get(variable, ()):
            packing = step.source(1)
            seen, pending = set(), [packing] if cudnn_ops.role_of(packing.op) == "pack" else []
            while pending:
                value = origin(pending.pop())
                if key := weights.restored_key(value):
                    found[key] = key in weights.tensors
                elif value.op not in seen:
                    seen.add(value.op)
                    pending += reversed(value.op.inputs)
        return [key for key, stored in found.items() if stored]

    def _with_canonical(
        self, group: CellGroup, name: str, buffer: Tensor | None, op: Op | None
    ) -> Stack:
        """One stack from both copies. If they agree, the buffer is taken: it keeps both biases."""
        self.document.claimed.update(self.context.keys_of(group.names))
        cell = cudnn_ops.stated_shape(op)["cell"] if op else None
        stack, *others = read_named_cells(self.context, group, name, of_cudnn=True, cell=cell)
        if others:
            raise Refused(f"{name}: the layers of its canonical copy make no single stack")
        about, length = self.context.facts.about(stack.name), buffer.size if buffer else None
        shape = BufferShape.of(stack.shape)
        if op:
            shape = cudnn_ops.buffer_shape(op, asdict(stack.shape), length) or shape
        elif length == packed_size(replace(shape, skip_input=True)):
            shape = replace(shape, skip_input=True)
        if shape.skip_input:  # the canonical copy has room for the unused matrices all the same
            stack = replace(stack, layers=unpack(name, pack(stack, shape), shape).layers)
        stack = replace(stack, buffer_shape=shape)
        if buffer is None:
            return stack
        problem: str | None = f"{buffer.size:,} values, not {packed_size(shape):,}"
        if buffer.size == packed_size(shape):
            opaque = unpack(stack.name, buffer, shape)
            canonical = replace(stack, go_backwards=False)
            pairs = zip(cells_of([opaque]), cells_of([canonical]), strict=True)
            problem = next(filter(None, (cell_difference(*pair) for pair in pairs)), None)
        if not problem:
            message = "its opaque buffer and its canonical copy agree, and are one stack"
            self.context.checkpoint.notes.append(Note("merged", stack.name, message))
        elif op:
            evidence = f"the graph's Saver, which rebuilds the differing buffer ({problem})"
            about.shown("cudnn_copy", "canonical", evidence)
            return stack
        else:
            found_in = (
                f"how the model is restored, as its two copies differ ({problem}): a default Saver "
                "takes the canonical one, and a Saver of the trainable variables the opaque one"
            )
            if about.ask("cudnn_copy", ("canonical", "opaque"), found_in) == "canonical":
                return stack
        return replace(stack, layers=self._unpack(about, buffer, shape, op).layers)

    def _unpack(
        self, about: StackFacts, buffer: Tensor, shape: BufferShape, op: Op | None
    ) -> Stack:
        if not (op and op.lowered):
            return replace(unpack_with_facts(buffer, shape, about), origins=about.origins)
        stack = unpack(about.name, buffer, shape)
        if about.stated("skip_input_bias", op.lowered.adds_first_bias):
            return stack
        first = tuple(replace(cell, bw=None) for cell in stack.layers[0])
        return replace(stack, layers=(first, *stack.layers[1:]))

    def _unpacked(
        self, name: str, buffer: Tensor, stated: Mapping[str, Any], op: Op | None = None
    ) -> Stack | None:
        context = self.context
        name = context.free_name(name)
        shape = op and cudnn_ops.buffer_shape(op, stated, buffer.size)
        if shape and is_float(buffer.dtype):
            return self._unpack(context.facts.about(name), buffer, shape, op)
        others = {key: tensor for key, tensor in context.named.items() if tensor is not buffer}
        stated = {"biases": "both", **stated}
        if op and (skips := cudnn_ops.skips_input(op)) is not None:
            stated["skip_input"] = skips
        found = read_buffer(
            context.checkpoint, name, buffer, context.facts, stated=stated, neighbours=others
        )
        if not found:
            return None
        context.checkpoint.stacks.pop()
        # With the sizes known, `auto_select` says whether the input is skipped.
        if op and (shape := cudnn_ops.buffer_shape(op, asdict(found.shape), buffer.size)):
            return self._unpack(context.facts.about(name), buffer, shape, op)
        return found

    def _joined(self, keys: list[str]) -> Tensor:
        pieces = [self.document.weights.tensors[key] for key in keys]
        return concatenate([piece.reshape(piece.size) for piece in pieces])

    def _from_miopen(self, stack: Stack) -> Stack:
        message = "was exported by an AMD build of TensorFlow, so its gates are in MIOpen's order"
        self.context.checkpoint.notes.append(Note("changed", stack.name, message))
        layers = tuple(
            tuple(undo_layout(MIOPEN, stack.cell, Stored(c.w, c.r, c.bw, c.br)) for c in layer)
            for layer in stack.layers
        )
        return replace(stack, layers=layers)

    def _paired(self, stacks: list[Stack]) -> list[Stack]:
        """Keras's Bidirectional is two one-way ops in one scope."""
        result: list[Stack] = []
        waiting: dict[object, int] = {}
        for stack in stacks:
            op = sites_of(stack).ops[0]
            named = re.fullmatch(r"(.*)/(forward|backward)_[^/]*", op.scope)
            same_input = (op.scope, _input_of(op).values)
            key = (op.home, named[1] if named else same_input, stack.shape, stack.layout)
            if (place := waiting.pop((key, not stack.go_backwards), None)) is not None:
                halves = sorted((stack, result[place]), key=lambda half: half.go_backwards)
                result[place] = self._bidirectional(*halves)
                continue
            if stack.cell_count == 1:
                waiting[key, stack.go_backwards] = len(result)
            result.append(stack)
        return result

    def _bidirectional(self, ahead: Stack, behind: Stack) -> Stack:
        self.context.release_name(ahead.name)
        self.context.release_name(behind.name)
        shorter = min(ahead.name, behind.name, key=len)
        common = os.path.commonprefix([ahead.name, behind.name])  # noqa: RUF071
        name = shorter if common == shorter else posixpath.dirname(common) or shorter
        forward, backward = sites_of(ahead), sites_of(behind)
        ops = (forward.ops[0], backward.ops[0], *forward.ops[1:], *backward.ops[1:])
        halves = ([run for (row,) in half.uses for run in row] for half in (forward, backward))
        uses = [[list(filter(None, pair))] for pair in zip_longest(*halves)]
        return replace(
            ahead,
            name=self.context.free_name(name),
            shape=replace(ahead.shape, bidirectional=True),
            layers=((ahead.layers[0][0], behind.layers[0][0]),),
            sites=StackSites(forward.keys + backward.keys, ops, uses=uses),
        )

    def _note_surroundings(self, stack: Stack) -> None:
        runs = [run for (row,) in sites_of(stack).uses for run in row]
        if not all(run.starts_from_zero for run in runs):
            self.context.note_surroundings(stack.name, "the graph gives it an initial state")
        if any(run.has_mask for run in runs):
            message = "the graph gives it sequence lengths, past which its output is zero"
            self.context.note_surroundings(stack.name, message)

    def read_stored(self) -> None:
        """The buffers and cells that no op reads, as in a checkpoint without its graph."""
        context, keys = self.context, self.document.keys
        stacks, claimed = context.checkpoint.stacks, self.document.claimed
        groups = [g for g in self.cells.groups if claimed.isdisjoint(context.keys_of(g.names))]
        for group, opaque in zip(groups, self._opaque_copies(groups), strict=True):
            own = [keys[name] for name in (*group.names, opaque) if name]
            with context.claiming(own):
                if opaque:
                    name, buffer = _stack_name(opaque), context.named[opaque]
                    stack = self._with_canonical(group, name, buffer, None)
                    stacks.append(replace(stack, layout="cudnn", sites=StackSites(tuple(own))))
                else:
                    stacks += self.cells.read(group)
        for scope, pieces in self._pieces.items():
            if claimed.isdisjoint(pieces):
                first = self.document.weights.tensors[pieces[0]]
                sizes = dict(zip(("hidden_size", "input_size"), first.shape, strict=False))
                self._read_lone(posixpath.dirname(scope), pieces, self._joined(pieces), sizes)
        for name, tensor in self._lone_buffers().items():
            self._read_lone(_stack_name(name), [keys[name]], tensor, {})

    def _opaque_copies(self, groups: list[CellGroup]) -> list[str | None]:
        """The name of each group's buffer: in its scope, or else the one that starts as it does.

        The scopes differ where the layer's `build` was called before the layer itself.
        """
        named = self.context.named
        beside = [f"{g.owner}/{OPAQUE}".lstrip("/") if g.numbered else "" for g in groups]
        strays = self.document.unclaimed().keys() - beside
        by_start = {
            named[name].load()[:_COMPARED_VALUES].tobytes(): name
            for name in sorted(strays)
            if groups and name.endswith(OPAQUE) and named[name].ndim == 1
        }

        def stray(group: CellGroup) -> str | None:
            with suppress(Refused):  # reading the group will say so
                if by_start and group.numbered and (0, 0) in group.cells:
                    first = read_cell(group.cells[0, 0], named, 0.0).w.load()
                    return by_start.pop(first.flat[:_COMPARED_VALUES].tobytes(), None)
            return None

        return [n if n in named else stray(g) for g, n in zip(groups, beside, strict=True)]

    def _lone_buffers(self) -> dict[str, Tensor]:
        """By name or, where the user describes a stack and there is none, the longest vector."""
        facts, checkpoint = self.context.facts, self.context.checkpoint
        unclaimed = self.document.unclaimed().items()
        vectors = {name: t for name, t in unclaimed if t.ndim == 1 and is_float(t.dtype)}
        found = {
            name: tensor
            for name, tensor in vectors.items()
            if name.endswith(OPAQUE)
            or facts.names(name)
            or (_BUFFER_NAME.search(name) and not self.document.graph.ops and "bias" not in name)
        }
        described = facts.find("", "cell") or facts.find("", "hidden_size")
        nothing = not (found or checkpoint.stacks or checkpoint.buffers or checkpoint.refusals)
        if vectors and described and nothing:
            return dict([max(vectors.items(), key=lambda item: item[1].size)])
        return found

    def _read_lone(self, name: str, keys: list[str], buffer: Tensor, sizes: dict[str, int]) -> None:
        with self.context.claiming(keys):
            stack = self._unpacked(name, buffer, sizes)
            if stack is None:
                return
            shape = stack.buffer_shape or BufferShape.of(stack.shape)
            # The layers that write an `opaque_kernel` came after cuDNN 5.
            may_be_cudnn_5 = not keys[0].endswith(OPAQUE) and not shape.proj_size
            if may_be_cudnn_5 and shape.input_size == shape.hidden_size and not shape.skip_input:
                found_in = (
                    "the layer's input_mode: true for skip_input and auto_select, whose buffer "
                    "has the same length in cuDNN 5"
                )
                self.context.facts.about(stack.name).ask("skip_input", (False, True), found_in)
            self.context.checkpoint.stacks.append(replace(stack, sites=StackSites(tuple(keys))))


def _input_of(op: Op) -> SequenceView:
    return upstream(op.source(0), 0 if cudnn_ops.is_time_major(op) else 1)


def _stack_name(variable: str) -> str:
    return variable_name(variable).removesuffix(OPAQUE).rstrip("/")
