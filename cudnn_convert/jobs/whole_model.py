"""Builds the graph of a whole model, or of bare stacks, and hands it to the target's writer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.builder import Builder, bare_stacks, dtype_notes
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, DType
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import reading
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.graph.nodes import Loop, all_nodes
from cudnn_convert.graph.streaming import keep_states, stream


def write_model(source: Checkpoint, target: Format, path: Path, options: Options) -> Written:
    build = FORMATS[source.format].model_reader().build
    graph, written = _write(build, source, target, path, options)
    own = slice(-len(graph.states) or None)
    takes, gives = (
        ", ".join(f"{value.name} {value.dtype.name}{value}" for value in side[own])
        for side in (graph.inputs, graph.outputs)
    )
    besides = ", besides its states" if graph.states else ""
    message = f"the model takes {takes or 'nothing'} and gives {gives}{besides}"
    written.notes.append(Note("hint", "", message))
    return written


def write_stacks(export: Export, target: Format, path: Path, options: Options) -> Written:
    if options.input_shapes:
        message = "--input-shape had no effect: it is for whole models"
        export.notes.append(Note("unused", "", message))
    source = replace(export.source, stacks=export.stacks, tensors={})
    return _write(bare_stacks, source, target, path, replace(options, input_shapes=()))[1]


def _write(
    build: Callable[[Checkpoint, Options], Builder],
    source: Checkpoint,
    target: Format,
    path: Path,
    options: Options,
) -> tuple[Builder, Written]:
    writer = target.model_writer()

    def built(dtype: DType) -> Builder:
        with reading(source.path):
            graph = build(source, replace(options, graph_dtype=dtype))
        graph.check_complete()
        if options.streaming:
            graph.time_flow = stream(graph, keep_length=bool(options.input_shapes))
        else:
            graph.time_flow = keep_states(graph)
        return graph

    graph = built(writer.graph_dtype(source, options))
    # In float16 a loop would round its state at every step.
    if graph.dtype == FLOAT16 and any(isinstance(node, Loop) for node in all_nodes(graph.nodes)):
        graph = built(FLOAT32)
    graph.rebuilt = built
    written = writer.write_model(graph, path, options)
    written.notes[:0] = [*dtype_notes(source, options, graph.dtype), *graph.notes]
    written.graph = graph
    return graph, written
