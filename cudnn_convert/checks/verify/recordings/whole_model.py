"""A whole model, in its real library, against recorded outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Recorded
from cudnn_convert.checks.runtime import run_model
from cudnn_convert.checks.verify.network import error_of
from cudnn_convert.checks.verify.recordings.recording import load_arrays, precision_of
from cudnn_convert.checks.verify.report import Comparison
from cudnn_convert.core.arrays import FLOAT64, Array, is_float
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.compare import tolerance_for


def compare_model(
    checkpoint: Checkpoint,
    inputs: Sequence[Recorded],
    expect: Sequence[Recorded],
    tolerance: float | None,
) -> list[Comparison]:
    """Each array is compared with the output of its name, else its position, else the closest."""
    given, recorded = _arrays(inputs, "--inputs"), _arrays(expect, "--expect")
    outputs = run_model(checkpoint, given, [name for name, _ in recorded])
    dtypes = {stack.dtype for stack in checkpoint.stacks}
    dtypes |= {y.dtype for y in outputs.values() if is_float(y.dtype)}
    results = []
    for index, (name, expected) in enumerate(recorded):
        in_order = [list(outputs)[index]] if len(outputs) == len(recorded) else list(outputs)
        errors = {
            key: error_of(outputs[key].astype(FLOAT64), expected.astype(FLOAT64))
            for key in ([name] if name in outputs else in_order)
        }
        key = min(errors, key=errors.__getitem__)
        usual = max(map(tolerance_for, [*dtypes, precision_of(expected)]))
        limit = usual if tolerance is None else tolerance
        result = Comparison.of([], [f"the recording of {key}"], errors[key], limit)
        if outputs[key].shape != expected.shape:
            result.remark = f"the model gives {outputs[key].shape}, the recording {expected.shape}"
        elif not result.ok:
            result.remark = "to name a mistake in a stack, verify this file against the original"
        results.append(result)
    return results


def _arrays(sources: Sequence[Recorded], flag: str) -> list[tuple[str, Array]]:
    found = [entry for source in sources for entry in load_arrays(source, flag).items()]
    if not found or not all(np.size(array) for _, array in found):
        raise UsageError(f"{flag} holds no values")
    return found
