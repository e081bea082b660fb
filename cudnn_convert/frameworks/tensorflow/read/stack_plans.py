"""Which cells make one stack. The graph and the variables' names each lead to such a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.file.cell_variables import NamedCell
from cudnn_convert.rnn.stack import CellWeights

Cells = tuple[NamedCell, ...]
Runs = tuple[Run, ...]
"""One layer: a cell or a run for each direction."""

BYPASSED = "a residual or highway connection bypasses its cells"


class StackPlan(NamedTuple):
    name: str
    layers: Sequence[Cells]
    backwards: bool | None
    """None where nothing shows it."""
    uses: Sequence[Sequence[Runs]] = ()
    """The layers of each place where the graph runs this stack."""

    @property
    def cells(self) -> list[NamedCell]:
        return [cell for row in self.layers for cell in row]


class CellFit(NamedTuple):
    """Says which cells can be in one stack."""

    weights: Mapping[NamedCell, CellWeights]
    forms: Mapping[NamedCell, object]
    """Equal for cells that compute alike."""

    def is_layer(self, row: Cells) -> bool:
        return len({(self.forms[cell], self.weights[cell].w.shape) for cell in row}) == 1

    def can_feed(self, lower: Cells, upper: Cells) -> bool:
        width = len(lower) * self.weights[lower[0]].r.shape[1]
        fits = all(self.weights[cell].w.shape[1] == width for cell in upper)
        alike = len({self.forms[cell] for cell in (*lower, *upper)}) == 1
        return fits and alike and len(lower) == len(upper)
