"""Whether a loop's condition lets it reach the end of the sequence that it reads."""

from __future__ import annotations

from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    is_axis_size,
    scalar,
    static_shape,
)
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin, reach
from cudnn_convert.frameworks.tensorflow.dataflow.sources import is_loop_state


def takes_every_step(counter: Op, sequence: Edge) -> bool:
    """`counter` is the loop variable that indexes the time-major sequence."""
    conditions = reach(_conditions(counter), _joined_by_and)
    tests = [op for op in conditions if op.kind != "LogicalAnd"]
    return bool(tests) and all(_is_test_for_the_end(test, sequence) for test in tests)


def _conditions(counter: Op) -> list[Op]:
    if counter.caller:
        function = counter.caller.attribute("cond", "func")
        call = function and counter.caller.calls.get(function.name)
        return [origin(value).op for value in call.returned] if call else []
    choices = (user.source(1).op for user in counter.consumers if user.kind == "Switch")
    return [choice.source(0).op for choice in choices if choice.kind == "LoopCond"]


def _joined_by_and(op: Op) -> list[Op]:
    return [op.source(0).op, op.source(1).op] if op.kind == "LogicalAnd" else []


def _is_test_for_the_end(test: Op, sequence: Edge) -> bool:
    if test.kind != "Less" or not is_loop_state(test.source(0)):
        return False
    limits = (op for op in reach([test.source(1).op], _limits_behind) if not _limits_behind(op))
    return all(_is_length(limit, sequence) for limit in limits)


def _limits_behind(op: Op) -> list[Op]:
    """`dynamic_rnn` stops at min(steps, max(1, steps)), and a function gets that as an argument."""
    if op.kind == "Minimum":
        return [op.source(0).op, op.source(1).op]
    if op.kind == "Maximum" and scalar(op.source(0)) == 1:
        return [op.source(1).op]
    return [op.source(0).op] if op.kind == "LoopVariable" else []


def _is_length(limit: Op, sequence: Edge) -> bool:
    if (number := scalar(Edge(limit))) is not None:
        shape = static_shape(sequence)
        # Between two layers a graph may note no shape; the first layer's is then checked.
        return shape is None or shape[:1] == [number]
    return is_axis_size(limit)
