"""The few lines of Python that run a streaming model, for the report."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.report import StateReport
from cudnn_convert.frameworks import REFERENCE
from cudnn_convert.graph.tracing import Graph


def state_reports(graph: Graph) -> list[StateReport]:
    return [
        StateReport(state.input.name, state.output.name, [n or "batch" for n in state.input.shape])
        for state in graph.states
    ]


def chunk_loop(graph: Graph, target: Format, path: Path) -> list[str]:
    """`batch` and `chunks` are the reader's to define."""
    states = state_reports(graph)
    inputs = _variables("x", len(graph.inputs) - len(states))
    outputs = ", ".join(_variables("y", len(graph.outputs) - len(states)))
    shapes = [f"({', '.join(map(str, state.shape))})" for state in states]
    loop = f"for {', '.join(inputs)} in chunks:"
    if target is not REFERENCE:
        return [
            f"model = runpy.run_path({str(path)!r})['load']()",
            f"shapes = [{', '.join(shapes)}]",
            f"states = [torch.zeros(shape, dtype=torch.{graph.dtype.name}) for shape in shapes]",
            loop,
            f"    {outputs}, *states = model({', '.join(inputs)}, *states)",
        ]
    named = (f"{state.input!r}: {shape}" for state, shape in zip(states, shapes, strict=True))
    feeds = (f"{value.name!r}: {x}" for value, x in zip(graph.inputs, inputs, strict=False))
    return [
        f"session = onnxruntime.InferenceSession({str(path)!r})",
        f"shapes = {{{', '.join(named)}}}",
        f"states = [numpy.zeros(shape, {graph.dtype.name!r}) for shape in shapes.values()]",
        loop,
        f"    feeds = {{{', '.join(feeds)}, **dict(zip(shapes, states))}}",
        f"    {outputs}, *states = session.run(None, feeds)",
    ]


def _variables(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{index + 1}" for index in range(count)]
