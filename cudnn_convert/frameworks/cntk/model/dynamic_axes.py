"""A CNTK variable as a value of the graph: its dynamic axes, batch and then time, come first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cudnn_convert.containers.limits import MAX_RANK, check_limit
from cudnn_convert.frameworks.cntk.file.schema import Axis
from cudnn_convert.frameworks.cntk.read.constants import numpy_axis
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Value

STATIC, BATCH, SEQUENCE = 0, 1, 2


@dataclass(frozen=True)
class CntkValue:
    value: Value
    dynamic: int
    """How many dynamic axes it has."""
    lengths: Value | None = None
    """Of each sequence, as int64, where the graph makes them differ. Later steps hold anything."""

    @property
    def rank(self) -> int:
        """Of one sample."""
        return self.value.rank - self.dynamic

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.value.shape[self.dynamic :]

    def holding(self, value: Value) -> CntkValue:
        """Another value with the same dynamic axes and lengths."""
        return replace(self, value=value)

    def axis(self, axis: Axis) -> int:
        """The value's axis for a static axis of CNTK's."""
        found = numpy_axis(axis, self.rank)
        if found is None:
            raise ShapeError(f"its input {self.value} has no static axis {axis.name}")
        return self.dynamic + found

    def widened(self, rank: int = 0, dynamic: int = STATIC) -> CntkValue:
        """With axes of size 1 added, as CNTK adds them to broadcast."""
        check_limit(rank, MAX_RANK, "a value's rank")
        dynamic = max(dynamic, self.dynamic)
        added = range(self.dynamic, dynamic + max(0, rank - self.rank))
        return CntkValue(shaping.unsqueeze(self.value, *added), dynamic, self.lengths)

    def flat(self) -> Value:
        """With each sample as one vector."""
        if self.rank == 1:
            return self.value
        return shaping.regroup(self.value, self.dynamic, self.value.rank)

    def per_sample(self, function: Callable[[Value], Value]) -> CntkValue:
        """Applies a layer that takes exactly one leading axis."""
        if self.dynamic == SEQUENCE:
            return self.holding(functional.per_step(self.value, function))
        y = function(self.widened(dynamic=BATCH).value)
        return self.holding(y if self.dynamic else shaping.squeeze(y, 0))

    def sequence(self) -> Value:
        if self.dynamic != SEQUENCE:
            raise ShapeError(f"its input {self.value} is no sequence")
        return self.value

    def step_counts(self) -> Value:
        """The length of each sequence."""
        x = self.sequence()
        return self.lengths or shaping.expand(x.op("Shape", start=1, end=2), shaping.sizes(x)[:1])

    def live(self, rank: int, shift: int = 0) -> Value:
        """Whether step t + shift lies within its sequence, to broadcast against this rank."""
        steps = functional.positions(self.sequence(), 1, rank) + shift
        return steps.op("Less", shaping.unsqueeze(self.step_counts(), *range(1, rank)))

    def padded(self, fill: float) -> Value:
        """With this value past the end of each sequence."""
        if self.lengths is None:
            return self.value
        return self.live(self.value.rank).op("Where", self.value, self.value.like(fill))

    def edge(self, last: bool) -> CntkValue:
        """The first or the last step of each sequence."""
        if last and self.lengths:
            index = shaping.unsqueeze((self.lengths - 1).op("Max", 0), 1)
            return CntkValue(shaping.squeeze(self.steps(index), 1), BATCH)
        return CntkValue(shaping.select(self.sequence(), 1, -1 if last else 0), BATCH)

    def steps(self, index: Value) -> Value:
        """For each sequence, the steps that its row of a matrix lists."""
        x = self.sequence()
        listed = shaping.unsqueeze(index.cast(INT64), 2)
        return x.op("GatherND", listed, batch_dims=1, dims=[x.dims[0], index.dims[1], *x.dims[2:]])


def aligned(items: Sequence[CntkValue], rank: int = 0) -> list[CntkValue]:
    """With equal ranks and dynamic axes, so that they broadcast as in CNTK."""
    rank, dynamic = max(rank, *(item.rank for item in items)), max(i.dynamic for i in items)
    lengths = next((item.lengths for item in items if item.lengths), None)
    return [replace(item.widened(rank, dynamic), lengths=lengths) for item in items]


def spread(x: CntkValue, like: CntkValue) -> CntkValue:
    """Repeated along the dynamic axes of another item."""
    if x.dynamic < like.dynamic:
        wide = x.widened(dynamic=like.dynamic).value
        sizes = [*shaping.sizes(like.value)[: like.dynamic], *shaping.sizes(wide)[like.dynamic :]]
        return like.holding(shaping.expand(wide, sizes))
    return replace(x, lengths=x.lengths or like.lengths)
