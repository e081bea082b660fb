"""What `verify` is asked to compare."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.options import Recorded
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.loading import load_checkpoint
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class Side:
    """A checkpoint, and what the user says about it."""

    path: Path
    format: str | None = None
    settings: Sequence[Setting] = ()
    architecture: Path | None = None
    assume_defaults: bool = False
    member: str | None = None

    def also_given(self, settings: Iterable[Setting]) -> Side:
        """These replace earlier ones for the same place and key, such as `cell=rnn`."""
        by_place = {(s.stack, s.key): s for s in (*self.settings, *settings)}
        return replace(self, settings=list(by_place.values()))

    def load(self) -> Checkpoint:
        facts = Facts(self.settings, self.architecture, self.assume_defaults)
        return load_checkpoint(self.path, self.format, facts)


@dataclass(frozen=True)
class Request:
    """Each field after the sides is the command's flag of the same name."""

    a: Side
    b: Side | None = None
    inputs: Sequence[Recorded] = ()
    expect: Sequence[Recorded] = ()
    stacks: Sequence[str] = ()
    batch_first: bool = False
    lengths: Path | Sequence[int] | None = None
    tolerance: float | None = None
    runtime: bool = False
    announce: Callable[[str], None] = lambda _: None
    """No flag. It gets the text of a mismatch before the long search for its cause."""


def check_usage(request: Request) -> None:
    if bool(request.inputs) != bool(request.expect):
        raise UsageError("--inputs and --expect go together")
    if request.b and request.inputs:
        raise UsageError("give a second checkpoint or --inputs and --expect, not both")
    if not (request.b or request.inputs or request.runtime):
        raise UsageError("give a second checkpoint, --inputs and --expect, or --runtime")
    if not request.inputs and (request.batch_first or request.lengths is not None):
        raise UsageError("--batch-first and --lengths describe --inputs and --expect")
    if not (request.b or request.inputs) and (request.stacks or request.tolerance is not None):
        raise UsageError("--stack and --tolerance need a second checkpoint or a recording")
    if request.tolerance is not None and not 0 <= request.tolerance < math.inf:
        raise UsageError("--tolerance must be a finite number, and not negative")


def chosen_stacks(checkpoint: Checkpoint, names: Sequence[str]) -> list[Stack]:
    """The stacks that --stack names, in that order, or all. It may also name a buffer."""
    known = {stack.name: stack for stack in checkpoint.stacks}
    others = [buffer.name for buffer in checkpoint.buffers]
    if unknown := [name for name in names if name not in known and name not in others]:
        has = listed([*dict.fromkeys([*known, *others])], 20) or "no stack"
        raise UsageError(f"--stack {unknown[0]}: {checkpoint.path} has {has}")
    return [known[name] for name in dict.fromkeys(names or known) if name in known]
