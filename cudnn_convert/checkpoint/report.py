"""The result of a job, and its JSON form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import ConvertError
from cudnn_convert.rnn.stack import Origin, Stack

SCHEMA = 1
Status: TypeAlias = Literal["done", "unchanged", "skipped", "failed"]
"""A source that needed nothing is unchanged. One of many that is no checkpoint is skipped."""


@dataclass
class FileReport:
    path: str
    format: str | None = None
    form: str | None = None
    files: list[str] = field(default_factory=list)
    """Of a source, the files of its checkpoint. Of a target, all that was written."""


@dataclass
class StackReport:
    name: str
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    proj_size: int
    layout: str
    dtype: str
    go_backwards: bool | None
    """None where it is unknown."""
    batch_first: bool | None
    departures: list[str]
    """How the cell differs from cuDNN's."""
    origins: dict[str, Origin]
    shares_weights_with: str | None
    target_name: str | None = None
    usage: str | None = None
    """The target framework's equivalent."""

    @staticmethod
    def of(stack: Stack, shares_weights_with: str | None) -> StackReport:
        shape = asdict(stack.shape)
        shape["cell"] = stack.known_cell
        stated: dict[str, Origin] = dict.fromkeys(shape, "stated")
        return StackReport(
            name=stack.name,
            **shape,
            layout=stack.layout,
            dtype=stack.dtype.name,
            go_backwards=None if stack.is_unknown("go_backwards") else stack.go_backwards,
            batch_first=stack.batch_first,
            departures=stack.known_departures(),
            origins=stated | dict(stack.origins),
            shares_weights_with=shares_weights_with,
        )


@dataclass
class StateReport:
    """An output of a streaming model, and the input that takes it in the next call."""

    input: str
    output: str
    shape: list[int | str]


@dataclass
class ErrorReport:
    kind: str
    exit_code: int
    message: str


@dataclass
class Report:
    """Every field is a key of the JSON object. `inspect` and `verify` add some of their own."""

    source: FileReport
    target: FileReport | None = None
    mode: str | None = None
    """Of a conversion: "rewrite", "export" or "model" (a whole model, to ONNX or PyTorch)."""
    stacks: list[StackReport] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    states: list[StateReport] = field(default_factory=list)
    chunk_loop: list[str] = field(default_factory=list)
    """Lines of Python that feed the states back."""
    gpu_only: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    open_facts: list[OpenFact] = field(default_factory=list)
    """What neither the file nor the user says. A job that succeeded does not depend on it."""
    notes: list[Note] = field(default_factory=list)
    status: Status = "done"
    error: ErrorReport | None = None

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else 0

    @property
    def warnings(self) -> list[Note]:
        return [note for note in self.notes if note.is_warning]

    def describe(self, checkpoint: Checkpoint) -> None:
        """Takes over what was read from the source."""
        self.source.format, self.source.form = checkpoint.format, checkpoint.form or None
        self.source.files = sorted(map(str, checkpoint.files))
        owners: dict[object, str] = {}
        for stack in checkpoint.stacks:
            self.stacks.append(StackReport.of(stack, owners.get(stack.layers)))
            owners.setdefault(stack.layers, stack.name)
        self.gpu_only = list(checkpoint.gpu_only)
        self.open_facts = checkpoint.facts.open
        self.notes += checkpoint.notes

    def fail(self, error: ConvertError) -> None:
        """Records an error, and lets whoever catches it find this report."""
        self.error = ErrorReport(error.kind, error.exit_code, str(error))
        self.status = "failed"
        error.report = self

    def reword(self, change: Callable[[str], str]) -> None:
        """Passes every message through a function that puts the user's paths into it."""
        self.notes = [
            replace(note, where=change(note.where), message=change(note.message))
            for note in self.notes
        ]
        self.source.files = list(map(change, self.source.files))
        if self.target:
            self.target.path = change(self.target.path)
        if self.error:
            self.error.message = change(self.error.message)

    @classmethod
    def skipped(cls, path: Path, why: str = "it is no checkpoint") -> Report:
        return cls(FileReport(str(path)), notes=[Note("hint", "", why)], status="skipped")

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["notes"] = [
            {"kind": n.kind, "where": n.where, "message": n.message, "warning": n.is_warning}
            for n in self.notes
        ]
        return {"schema": SCHEMA, "ok": self.ok, **fields}
