"""What a graph does with each of TensorFlow 1's cells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cudnn_convert.frameworks.tensorflow.dataflow import sources
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import CellSettings, StepFinder
from cudnn_convert.frameworks.tensorflow.dataflow.constants import GraphWeights
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run, StepEnds, runs_of
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import SequenceFlow
from cudnn_convert.frameworks.tensorflow.file.cell_variables import NamedCell

_ORDERS = {"lstm": "igfo", "gru": "rz", "rnn": ""}
_UNKNOWN = "equations in the graph that are not those of a standard cell"


@dataclass(frozen=True)
class CellUse:
    runs: Sequence[Run] = ()
    equations: CellSettings | None = None
    """None where there is no graph, or it does not use the cell."""
    opaque: tuple[str, ...] = ()
    bypassed: bool = False
    """Whether a residual or highway connection goes round it."""


class CellUses:
    def __init__(
        self,
        cells: Iterable[NamedCell],
        keys: Mapping[str, str],
        steps: StepFinder,
        weights: GraphWeights,
    ) -> None:
        self.of = {cell: _use(cell, keys, steps) for cell in cells}
        self.flow = SequenceFlow((run for use in self.of.values() for run in use.runs), weights)
        self.below = self.flow.orient()
        """The runs that each run depends on."""


def _use(cell: NamedCell, keys: Mapping[str, str], all_steps: StepFinder) -> CellUse:
    first = {role: keys[names[0]] for role, names in cell.roles.items()}
    key = first.get("kernel") or first.get("gates_kernel") or ""
    if key not in all_steps.uses:
        return CellUse()
    kind = cell.kind.removeprefix("cudnn_")
    in_step = (names for role, names in cell.roles.items() if role not in ("projection", "stale"))
    own = {keys[name] for names in in_step for name in names}
    steps = [
        step
        for step in all_steps.of(key)
        if (step.equations.cell, step.equations.order) == (kind, _ORDERS.get(kind))
        and step.equations.reset_before == (cell.kind == "gru")
        and step.keys == own
        and len(set(step.operands)) == 2
    ]
    if len(steps) < len(all_steps.uses[key]):
        return CellUse((), CellSettings(kind), (_UNKNOWN,))
    projections = {op.source(0): op for op in all_steps.uses.get(first.get("projection", ""), [])}
    outputs = [sources.projected(step, projections) for step in steps]
    runs = runs_of([StepEnds(s, *s.operands, y) for s, y in zip(steps, outputs, strict=True)])
    opaque = []
    if len({step.equations for step in steps}) > 1:
        opaque.append("settings that differ from one use to the next")
    if sources.alters_state(steps, outputs) or not all(run.keeps_state for run in runs):
        opaque.append("a wrapper or a clipped projection that changes its state")
    bypassed = any(map(sources.is_bypassed, steps, outputs))
    return CellUse(runs, steps[0].equations, tuple(opaque), bypassed)
