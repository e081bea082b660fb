"""TensorFlow graphs. The format's runner executes only the nodes that an output needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import NotRunnable, Part, Port
from cudnn_convert.core.arrays import Array
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.run import runner

NEEDS_CPU_FORM = True


class TensorFlowModel:
    library = "TensorFlow"

    def __init__(self, checkpoint: Checkpoint, exported: bool) -> None:
        if not checkpoint.has_graph:
            raise NotRunnable(
                "not run: the checkpoint holds variables, and no graph that uses them"
            )
        self._checkpoint = checkpoint
        inputs, self._outputs = _unless_refused(runner.ports, checkpoint)
        self.inputs = [Port(name, dtype, shape) for name, (dtype, shape) in inputs.items()]

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        named = [name for name in wanted if name in self._outputs or ":" in name]
        fetches = named if named and len(named) == len(wanted) else self._outputs
        outputs = _unless_refused(runner.run_model, self._checkpoint, feeds, fetches)
        return dict(zip(fetches, outputs, strict=True))

    def parts(self) -> Iterator[Part]:
        sizes = {stack.name: stack.shape.input_size for stack in self._checkpoint.stacks}
        for name, run in runner.stack_runners(self._checkpoint).items():
            yield Part(name, sizes[name], functools.partial(_unless_refused, run))


def _unless_refused(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Refused as reason:
        raise NotRunnable(str(reason)) from reason


load = TensorFlowModel
