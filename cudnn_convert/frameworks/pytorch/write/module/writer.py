"""Writes a graph as model.py and model.safetensors."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.builder import Builder, widest_float
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.safetensors import save
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, DType
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.read.module import weights_file
from cudnn_convert.frameworks.pytorch.write.module.forward import write_forward
from cudnn_convert.frameworks.pytorch.write.module.layers import has_torch_form
from cudnn_convert.frameworks.pytorch.write.module.run import run_samples
from cudnn_convert.frameworks.pytorch.write.module.source import SourceFile
from cudnn_convert.graph.nodes import Value
from cudnn_convert.graph.simplify import simplified

__all__ = ["graph_dtype", "run_samples", "write_model"]


def graph_dtype(source: Checkpoint, options: Options) -> DType:
    """float16 does not train well, so it is kept only on request."""
    if options.dtype == FLOAT16:
        return FLOAT16
    return FLOAT64 if widest_float(source, options) == FLOAT64 else FLOAT32


def write_model(graph: Builder, destination: Path, options: Options) -> Written:
    _refuse_clashes(graph.source.path, options.destination)
    file = SourceFile(graph.dtype, graph.readable_names)
    nodes, outputs = simplified(graph, has_torch_form)
    write_forward(graph, file.root, nodes, graph.inputs, outputs, optional=_optional_states(graph))
    destination.write_text(file.text(), "ascii", newline="\n")
    state = {name: tensor.astype(graph.dtype) for name, tensor in file.state.items()}
    written = Written([], state, modules=dict(file.constructors))
    described = {}
    for stack in graph.source.stacks:
        path, is_torchs = file.stacks.get(stack.name, ("", False))
        usage = written.modules.pop(path, "")
        # Reading back compares the tensors as they were written; running compares the stacks.
        written.stacks.append(Placed(path or stack.name, usage, (), replace(stack, layers=())))
        if is_torchs:
            described[path] = stack
        elif not path and stack.name not in graph.inlined_stacks:
            written.notes.append(Note("dropped", stack.name, "no output depends on it"))
    save(state, weights_file(destination), {metadata.KEY: metadata.encode(described)})
    for path, name in file.placeholders.items():
        message = f"is a placeholder: write {name}.forward before you run the model"
        written.notes.append(Note("placeholder", path, message))
    return written


def _optional_states(graph: Builder) -> list[Value]:
    """A stateful source takes no states, so they may be left out if the inputs show their sizes."""
    states = [state.input for state in graph.states]
    given = {dim for x in graph.inputs if x not in states for dim in x.dims if dim}
    are_sized = all(isinstance(dim, int) or dim in given for x in states for dim in x.dims)
    return states if are_sized and not graph.options.streaming else []


def _refuse_clashes(source: Path, destination: Path) -> None:
    weights = weights_file(destination)
    if weights == destination:
        raise UsageError(f"{destination} is the name of the module's weights; end it in .py")
    if weights.exists() and source.exists() and weights.samefile(source):
        raise UsageError(
            f"the module's weights would replace the source {source}; rename the output"
        )
