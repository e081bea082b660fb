"""Runs stacks on a recorded input, and compares the result with the recorded output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.network import (
    Cells,
    Network,
    error_of,
    is_narrow_miss,
    load_network,
    prefers_float32,
    run_network,
)
from cudnn_convert.checks.verify.recordings.recording import Recording
from cudnn_convert.checks.verify.report import Comparison
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array
from cudnn_convert.rnn.compare import StackCell, tolerance_for


class Replay:
    """One run. Its comparison is `result`."""

    def __init__(
        self, cells: Cells, recording: Recording, tolerance: float | None, flipped: bool = False
    ) -> None:
        """`flipped` leaves the output of a backward layer in the order of processing."""
        self.cells, self.flipped = cells, flipped
        stacks = list(dict.fromkeys(cell.stack for layer in cells for cell in layer))
        usual = max(map(tolerance_for, [recording.dtype, *(stack.dtype for stack in stacks)]))
        tolerance = usual if tolerance is None else tolerance
        self.limit = min(tolerance, usual)
        """How close a changed network must come to count as an explanation."""
        self.output: Array
        self.recording: Recording
        self.network = tuple(
            (replace(layer[0], flipped=True),) if flipped and _is_only_backward(own) else layer
            for layer, own in zip(load_network(cells), cells, strict=True)
        )
        if recording.dtype != FLOAT64 and prefers_float32(self.network, tolerance):
            error = self._run(replace(recording, x=recording.x.astype(FLOAT32)))
            if is_narrow_miss(error, tolerance):
                error = self._run(recording)
        else:
            error = self._run(recording)
        self.result = Comparison.of([s.name for s in stacks], ["recording"], error, tolerance)

    def view(self, output: Array, recording: Recording | None = None) -> Array:
        """What the recording kept of such an output."""
        layer = self.network[-1]
        is_whole = output.shape[2] == sum(cell.output_size for cell in layer)
        backwards = [cell.backwards for cell in layer] if is_whole else [False]
        return (recording or self.recording).view(output, backwards)

    def error(self, output: Array, recording: Recording | None = None) -> float:
        recording = recording or self.recording
        return error_of(self.view(output, recording), recording.y)

    def error_with(self, network: Network, recording: Recording | None = None) -> float:
        """Of another network in place of this one."""
        recording = recording or self.recording
        return self.error(run_network(network, recording.x, recording.lengths)[-1], recording)

    def _run(self, recording: Recording) -> float:
        """Keeps the output, and the interpretation of the recording that is closest to it."""
        outputs = run_network(self.network, recording.x, recording.lengths)
        self.output = outputs[-1]
        meanings = recording.interpretations([len(layer) for layer in self.network])
        self.recording = min(meanings, key=lambda meaning: self.error(self.output, meaning))
        return max(self.error(self.output), self._error_of_states(outputs))

    def _error_of_states(self, outputs: Sequence[Array]) -> float:
        """Of the lower layers, where the recording is the final state of every layer."""
        recording = self.recording
        if recording.states is None or len(recording.states) <= len(self.network[-1]):
            return 0.0
        layers = zip(outputs, self.network, strict=True)
        found = [recording.view(y, [cell.backwards for cell in layer]) for y, layer in layers]
        return error_of(np.hstack(found), np.hstack(list(recording.states)))


def replays(
    cells: Cells, recording: Recording, tolerance: float | None, may_be_flipped: bool
) -> Iterator[Replay]:
    """A plain run, and one in Keras's order of a backward layer's output where that may apply."""
    yield Replay(cells, recording, tolerance)
    if may_be_flipped and any(map(_is_only_backward, cells)):
        yield Replay(cells, recording, tolerance, flipped=True)


def _is_only_backward(layer: Sequence[StackCell]) -> bool:
    return len(layer) == 1 and layer[0].backwards
