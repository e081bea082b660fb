"""Reports as lines of text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from cudnn_convert.checkpoint.open_facts import describe_open
from cudnn_convert.checkpoint.report import FileReport, Report, StackReport
from cudnn_convert.core.notes import Note, listed

_LOG_COMMAND = re.compile(r"(?<!\S):(?=:)|#(?=#(vso)?\[)")
"""How commands to GitHub Actions and Azure Pipelines start."""
_DIRECTIONS = {False: "forward", True: "backward", None: "unknown"}
_CHECKS = {
    "outputs": "outputs (the source reproduces the recording)",
    "parameters": "parameters (read back, compared and run on seeded input)",
    "structure": "structure (all else is as it was)",
    "streaming": "streaming (two chunks give what one call gives)",
    "runtime": "runtime (ran in its real library)",
}
_NOTHING_RUN = "parameters (read back and compared; there is no stack to run)"


def plain(text: str) -> str:
    """Escapes whatever in a file's text could steer a terminal or a CI log."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return _LOG_COMMAND.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True))
        yield "  " + "  ".join(padded).rstrip()


def file_label(file: FileReport) -> str:
    kind = ", ".join(filter(None, (file.format, file.form)))
    return f"{file.path} ({kind})" if kind else file.path


def stack_table(stacks: Sequence[StackReport]) -> Iterator[str]:
    if not stacks:
        yield "  no recurrent stacks"
        return
    header = ["stack", "cell", "input", "hidden", "layers", "direction", "dtype", "layout"]
    yield from table([header, *map(_stack_row, stacks)])


def note_lines(notes: Iterable[Note]) -> Iterator[str]:
    """One line for each message, with all the places that it is about."""
    places: dict[str, list[str]] = {}
    for note in notes:
        places.setdefault(note.message, []).extend(filter(None, [note.where]))
    for message, names in places.items():
        yield f"{listed(names, 20)}: {message}" if names else message


def remark_lines(report: Report) -> Iterator[str]:
    """The notes that are no warnings, by kind."""
    remarks = [note for note in report.notes if not note.is_warning]
    for kind in dict.fromkeys(note.kind for note in remarks):
        yield from (f"{kind}: {line}" for line in note_lines(n for n in remarks if n.kind == kind))


def report_lines(report: Report) -> Iterator[str]:
    """A conversion that succeeded. Of one that failed, the error says all."""
    if not report.ok or not report.target:
        return
    yield f"{file_label(report.source)} -> {file_label(report.target)}"
    if report.status == "unchanged":
        yield "unchanged: it needs nothing, and was copied"
        return
    yield ""
    yield from stack_table(report.stacks)
    yield ""
    usages = {s.target_name or "": s.usage for s in report.stacks if s.usage} | report.modules
    if usages:
        yield from table([[name, usage] for name, usage in usages.items()])
        yield ""
    if report.chunk_loop:
        yield "It runs chunk by chunk. Start each sequence from zeros, and feed the states back:"
        yield ""
        yield from (f"  {line}" for line in report.chunk_loop)
        yield ""
    for stack in report.stacks:
        if stack.shares_weights_with:
            yield f"shared: {stack.name} has the weights of {stack.shares_weights_with}"
    if report.open_facts:
        yield "unknown, but the output is the same for every value:"
        yield from describe_open(report.open_facts)
    yield from remark_lines(report)
    if report.target.files != [report.target.path]:
        yield f"wrote: {', '.join(report.target.files)}"
    checks = _CHECKS if report.stacks else _CHECKS | {"parameters": _NOTHING_RUN}
    yield "checked: " + (", ".join(checks[check] for check in report.checked) or "nothing")


def _stack_row(stack: StackReport) -> list[str]:
    hidden = (
        f"{stack.hidden_size} -> {stack.proj_size}" if stack.proj_size else str(stack.hidden_size)
    )
    direction = "both" if stack.bidirectional else _DIRECTIONS[stack.go_backwards]
    sizes = [str(stack.input_size), hidden, str(stack.num_layers)]
    return [stack.name, stack.cell, *sizes, direction, stack.dtype, stack.layout]


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
