"""How a comparison ends: the mismatch is raised, or the file is run in its library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import NotRunnable
from cudnn_convert.checks.runtime import check_file
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.open_facts import facts_of_stacks, open_lines
from cudnn_convert.checks.verify.report import VerifyReport
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import CheckFailed, ConvertError, Refused
from cudnn_convert.frameworks import FORMATS

_MOST_WEIGHTS = 20


def raise_on_mismatch(
    report: VerifyReport,
    announce: Callable[[str], None],
    find_causes: Callable[[TimeLimit], None] = lambda _: None,
    context: Sequence[str] = (),
) -> None:
    """Raises `CheckFailed` on a mismatch, whatever becomes of the search for its causes."""
    if report.agrees:
        return
    announce("\n".join(_mismatches(report, with_causes=False)))
    time_limit, ending = TimeLimit(), []
    try:
        find_causes(time_limit)
    except (MemoryError, ConvertError) as error:
        reason = "out of memory" if isinstance(error, MemoryError) else error
        ending.append(f"the search for a cause was given up: {reason}")
    if time_limit.is_reached and any(not (c.ok or c.diagnoses) for c in report.comparisons):
        ending.append("the search for a cause was cut short, because it would take too long")
    raise CheckFailed("\n".join([*_mismatches(report, with_causes=True), *ending, *context]))


def _mismatches(report: VerifyReport, with_causes: bool) -> Iterator[str]:
    for result in report.comparisons:
        if not result.ok:
            by = "" if result.difference is None else f" by {result.difference:.2g}"
            head = f"{result.label} differs from {' + '.join(result.partners)}{by}"
            yield f"{head} (tolerance {result.tolerance:.2g})"
            yield from (f"  {finding}" for finding in result.findings() if with_causes)
    wrong = [weight for weight in report.weights if not weight.ok]
    yield from (f"{w.name} differs from {w.partner}: {w.remark}" for w in wrong[:_MOST_WEIGHTS])
    if len(wrong) > _MOST_WEIGHTS:
        yield f"and {len(wrong) - _MOST_WEIGHTS:,} more weights differ"
    yield from (f"no partner for {what}" for what in report.unpaired)


def check_in_library(checkpoint: Checkpoint) -> list[Note]:
    """Like `check_file`, but no verdict rests on a placeholder."""
    # torch.nn is built from what we read, so it agrees under every value that it can take.
    harmless = FORMATS[checkpoint.format].can_stay_open
    facts = facts_of_stacks(checkpoint, [stack.name for stack in checkpoint.stacks])
    lines = open_lines([fact for fact in facts if fact.key not in harmless], str(checkpoint.path))
    try:
        notes = check_file(checkpoint)
    except CheckFailed as error:
        raise CheckFailed("\n".join([str(error), *lines])) from error
    if lines:
        raise Refused("\n".join(["the result of the run depends on open facts", *lines]))
    return notes


def run_in_library(report: VerifyReport, *checkpoints: Checkpoint) -> None:
    """Runs the first that can be run. The comparison so far carries over to the other side."""
    for checkpoint in checkpoints:
        try:
            report.notes += check_file(checkpoint)
        except NotRunnable as reason:
            report.notes.append(Note("caution", str(checkpoint.path), str(reason)))
        else:
            report.checked.append("runtime")
            return
