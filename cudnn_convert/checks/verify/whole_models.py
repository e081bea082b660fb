"""Runs two whole models on the same input. Equal weights do not show their settings or wiring."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import Model, NotRunnable, in_library
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checks.verify.report import Comparison
from cudnn_convert.checks.whole_model import runs_on_samples
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, is_float
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import CheckFailed, ConvertError, reading
from cudnn_convert.frameworks import FORMATS, REFERENCE
from cudnn_convert.graph.tracing import Graph
from cudnn_convert.rnn.compare import output_error, tolerance_for

_MARGIN, _LOOSEST = 10, 0.1
"""Each layer adds to the rounding."""
_LAYOUTS: list[Callable[[Array], Array]] = [
    lambda x: x,
    lambda x: x.swapaxes(0, 1) if x.ndim > 1 else x,
    lambda x: np.moveaxis(x, -1, 1) if x.ndim > 2 else x,
    lambda x: np.moveaxis(x, 1, -1) if x.ndim > 3 else x,
]
"""A port may put time before the batch, or have its channels at the other end."""


def compare_models(a: Checkpoint, b: Checkpoint, tolerance: float | None) -> Comparison:
    """Both run in onnxruntime. Raises a `ConvertError` if they cannot be compared."""
    # A graph knows which inputs are ids, so a side that has one chooses the samples.
    sides = sorted([a, b], key=lambda side: FORMATS[side.format] is REFERENCE)
    try:
        result = _compare(sides, tolerance)
    except ConvertError:  # a training graph does not say what its outputs are
        if part := _agreeing_part(sides, tolerance):
            return part
        raise
    return result if result.ok else _agreeing_part(sides, tolerance) or result


def _agreeing_part(sides: Sequence[Checkpoint], tolerance: float | None) -> Comparison | None:
    """A model that was made with --output-node has outputs with the names of those nodes."""
    source, port = (FORMATS[side.format] for side in sides)
    if "--output-node" not in source.source_flags or port is not REFERENCE:
        return None
    with suppress(ConvertError):
        with reading(sides[1].path):
            model = onnx.load_model(sides[1].path, "protobuf", load_external_data=False)
        names = [output.name for output in model.graph.output]
        if (part := _compare(sides, tolerance, names)).ok:
            return replace(part, partners=[f"B's model, as far as {listed(names)}"])
    return None


def _compare(
    sides: Sequence[Checkpoint], tolerance: float | None, output_nodes: Sequence[str] = ()
) -> Comparison:
    tolerance = _default_tolerance(sides) if tolerance is None else tolerance
    with tempfile.TemporaryDirectory(prefix="cudnn-convert-") as folder:
        one, graph = _as_onnx(sides[0], Path(folder, "first"), output_nodes)
        other, _ = _as_onnx(sides[1], Path(folder, "second"))
        with in_library("loading the models"):
            first, second = (REFERENCE.runner().load(side, False) for side in (one, other))
        graph = graph or _inputs_of(first)
        names = [port.name for port in first.inputs]
        inputs, _ = runs_on_samples(graph, lambda xs: list(_run(first, names, xs).values()))[0]
        expected = _run(first, names, inputs)
        error = np.inf
        for found in _runs(second, names, inputs):
            error = min(error, _largest_error(found, expected))
            if error <= tolerance:  # another layout may leave no steps, which aborts onnxruntime
                break
        sensitivity = _largest_error(_run(first, names, map(np.flip, inputs)), expected)
    if error == np.inf:
        raise NotRunnable("their inputs or outputs do not have the same shapes")
    if error <= tolerance and sensitivity < 4 * tolerance:  # as when a softmax is saturated
        raise NotRunnable("another seeded input barely changes their output")
    return Comparison.of([], ["B's model"], error, tolerance)


def _default_tolerance(sides: Sequence[Checkpoint]) -> float:
    dtypes = {FLOAT32, *(stack.dtype for side in sides for stack in side.stacks)}
    dtypes |= {t.dtype for side in sides for t in side.tensors.values() if is_float(t.dtype)}
    return min(_MARGIN * max(map(tolerance_for, dtypes)), _LOOSEST)


def _as_onnx(
    checkpoint: Checkpoint, path: Path, output_nodes: Sequence[str] = ()
) -> tuple[Checkpoint, Graph | None]:
    """The checkpoint itself, or its model written to this path with the graph of that."""
    format = FORMATS[checkpoint.format]
    if format is REFERENCE:
        return checkpoint, None
    options = Options(to=REFERENCE.name, output_nodes=output_nodes)
    with reading(checkpoint.path):
        graph = format.model_reader().build(checkpoint, options)
    graph.check_complete()
    if facts := checkpoint.facts.open:
        raise NotRunnable(f"{checkpoint.path} does not show its {facts[0].key}")
    REFERENCE.model_writer().write_model(graph, path, graph.options)
    return Checkpoint(path), graph


def _inputs_of(model: Model) -> Graph:
    graph = Graph(FLOAT32)
    for port in model.inputs:
        dims = [size or f"axis{axis}" for axis, size in enumerate(port.shape or ())]
        graph.add_input(port.name, dims, port.dtype)
    return graph


def _runs(
    model: Model, names: Sequence[str], inputs: Sequence[Array]
) -> Iterator[dict[str, Array]]:
    """The outputs for each layout of the other side's inputs that the model takes."""
    own_names = _in_order_of(names, [port.name for port in model.inputs])
    for layout in _LAYOUTS:
        with suppress(CheckFailed):
            yield _run(model, own_names, map(layout, inputs))


def _largest_error(found: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    if not found or len(found) != len(expected):
        return np.inf
    pairs = zip(_in_order_of(expected, found), expected.values(), strict=True)
    return max(_error(found[name], y) for name, y in pairs)


def _in_order_of(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """By name if both sides have the same ones, and otherwise by position."""
    return list(wanted if set(wanted) == set(names) else names)


def _run(model: Model, names: Sequence[str], inputs: Iterable[Array]) -> dict[str, Array]:
    dtypes = {port.name: port.dtype for port in model.inputs}
    with in_library("running the model"):
        return model.run({n: x.astype(dtypes[n]) for n, x in zip(names, inputs, strict=True)})


def _error(found: Array, expected: Array) -> float:
    """Relative to the largest expected value even below 1, since probabilities are small."""
    found, expected = found.astype(FLOAT64), expected.astype(FLOAT64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-6)
    # A NaN on one side must count as a difference, not as a shape that does not fit.
    found, expected = (
        np.nan_to_num(y / scale, nan=2, posinf=2, neginf=-2) for y in (found, expected)
    )
    return min(output_error(layout(found), expected) for layout in _LAYOUTS)
