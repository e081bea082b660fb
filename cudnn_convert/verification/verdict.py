"""How every kind of comparison ends."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import CheckFailed
from cudnn_convert.notes import Note
from cudnn_convert.runtime import NotRunnable, check_file
from cudnn_convert.verification.report import VerifyReport
from cudnn_convert.verification.search import Budget


def judge(report: VerifyReport, budget: Budget, context: Sequence[str] = ()) -> None:
    if report.comparisons:
        report.checked.insert(0, "outputs")
    lines = []
    for result in report.comparisons:
        if not result.ok:
            by = "" if result.difference is None else f" by {result.difference:.2g}"
            head = f"{result.label} differs from {' + '.join(result.partners)}{by}"
            lines += [f"{head} (tolerance {result.tolerance:.2g})"]
            lines += [f"  {finding}" for finding in result.findings()]
    if budget.spent and any(not (c.ok or c.diagnoses) for c in report.comparisons):
        lines.append("the search for a cause was cut short; a smaller recording lets it go further")
    lines += [f"no partner for {what}" for what in report.unpaired]
    if lines:
        raise CheckFailed("\n".join([*lines, *context]))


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
