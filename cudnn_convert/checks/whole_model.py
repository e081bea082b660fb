"""Runs a whole model before it is published: a graph that fails in its runtime must not exit 0."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.library import in_library
from cudnn_convert.checks.chunks import Run, can_be_split, whole_and_chunked
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, DType
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks import REFERENCE
from cudnn_convert.graph.layers import Placeholder
from cudnn_convert.graph.nodes import LayerCall, all_nodes
from cudnn_convert.graph.samples import samples
from cudnn_convert.graph.streaming import WITHOUT_STREAMING
from cudnn_convert.graph.tracing import Graph
from cudnn_convert.rnn.compare import output_error, tolerance_for

_RUNS = 2
_MARGIN = 20
"""Two runtimes sum in different orders, and a deep model adds that up."""
_Sample = tuple[list[Array], list[Array]]
"""Inputs and outputs."""


def check_whole_model(graph: Builder, target: Format, path: Path, checked: list[str]) -> None:
    """Runs the graph in onnxruntime, and any other target beside it. Adds to `checked`."""
    if target is REFERENCE:
        _check_reference(graph, path, checked)
        checked.append("runtime")
        return
    calls = (node for node in all_nodes(graph.nodes) if isinstance(node, LayerCall))
    if any(isinstance(call.layer, Placeholder) for call in calls):
        target.model_writer().run_samples(path, [])
        return
    with tempfile.TemporaryDirectory(prefix="cudnn-convert-") as folder:
        reference = graph.rebuilt(FLOAT32) if graph.dtype == FLOAT64 else graph
        copy = Path(folder, "reference" + REFERENCE.extension)
        REFERENCE.model_writer().write_model(reference, copy, reference.options)
        runs = _check_reference(reference, copy, checked)
    given = [
        [x.astype(v.dtype) for x, v in zip(inputs, graph.inputs, strict=True)] for inputs, _ in runs
    ]
    for found, (_, expected) in zip(
        target.model_writer().run_samples(path, given), runs, strict=True
    ):
        _compare_outputs(found, expected, reference.dtype, f"{target.name} and {REFERENCE.name}")
    checked.append("runtime")


def _compare_outputs(
    found: Sequence[Array], expected: Sequence[Array], dtype: DType, sides: str
) -> None:
    for index, (y, other) in enumerate(zip(found, expected, strict=True)):
        error = output_error(y.astype(FLOAT64), other.astype(FLOAT64))
        if error > min(_MARGIN * tolerance_for(dtype), 0.05):
            shapes = y.shape, other.shape
            how = f"by {error:.2g}" if y.shape == other.shape else f"in shape: {shapes}"
            raise CheckFailed(f"{sides} differ in the model's output {index + 1} {how}")


def _check_reference(graph: Builder, path: Path, checked: list[str]) -> list[_Sample]:
    with in_library("loading the model in onnxruntime"):
        model = REFERENCE.runner().load(Checkpoint(path), True)

    def run(inputs: Sequence[Array]) -> list[Array]:
        feeds = {value.name: x for value, x in zip(graph.inputs, inputs, strict=True)}
        with in_library(f"on inputs of the shapes {[x.shape for x in inputs]}, onnxruntime"):
            return list(model.run(feeds).values())

    runs, flow = runs_on_samples(graph, run), graph.time_flow
    inputs = runs[-1][0]
    if flow and can_be_split(flow, graph, inputs):
        try:
            whole, chunked = whole_and_chunked(flow, graph, run, inputs)
            _compare_outputs(chunked, whole, graph.dtype, "two chunks and one call")
        except CheckFailed as failure:
            if not graph.options.streaming:
                raise
            raise Refused(
                f"--streaming: something in the model looks across time: {failure}. "
                + WITHOUT_STREAMING
            ) from None
        checked.append("streaming")
    return runs


def runs_on_samples(graph: Graph, run: Run) -> list[_Sample]:
    """On inputs of two sizes, or of the one size that the model takes."""
    runs: list[_Sample] = []
    first_failure = None
    for inputs in samples(graph):
        try:
            outputs = run(inputs)
            if count := len(graph.states):  # go on from states that the model really reaches
                inputs[-count:] = outputs[-count:]
                outputs = run(inputs)
        except CheckFailed as failure:
            first_failure = first_failure or failure
            continue
        if all(y.size for y in outputs):
            runs.append((inputs, outputs))
        if len(runs) == _RUNS:
            break
    if runs:
        return runs
    if any(None in x.shape[1:] for x in graph.inputs):
        raise Refused(
            f"the model ran on none of the input sizes that were tried: {first_failure}. "
            "Give sizes that it takes with --input-shape"
        )
    raise first_failure or Refused("its input is too large to run; --no-verify leaves that out")
