"""Writes stacks as a model with one time-major input and one output for each."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.onnx.write.saving import save
from cudnn_convert.graph.native import NativeStacks, obstacles, runnable_dtype
from cudnn_convert.graph.tracing import Dims, Graph


def write(export: Export, destination: Path, options: Options) -> Written:
    stacks, notes = export.stacks, export.notes
    if problems := [f"{s.name} has {' and '.join(obstacles(s))}" for s in stacks if obstacles(s)]:
        raise Refused(f"{'; '.join(problems)}, which ONNX's recurrent nodes cannot express")
    if options.input_shapes:
        notes.append(Note("unused", "", "--input-shape had no effect: it is for whole models"))
    graph = Graph(runnable_dtype({stack.dtype for stack in stacks}, notes))
    native = NativeStacks(graph)
    for index, stack in enumerate(stacks):
        prefix, suffix = (f"{stack.name}/", f"_{index}") if stacks[1:] else ("", "")
        dims: Dims = [f"time{suffix}", f"batch{suffix}", stack.shape.input_size]
        with graph.scope(stack.name):
            x = graph.add_input(f"{prefix}input", dims)
            graph.output(f"{prefix}output", native.add(stack, x).y)
        if stack.shape.proj_size:
            message = "the projection is folded into the recurrent matrix, and follows as a MatMul"
            notes.append(Note("merged", stack.name, message))
    return save(native, stacks, destination)
