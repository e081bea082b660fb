"""`convert --inputs X --expect Y`: finds the values of open facts that reproduce a recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from cudnn_convert.checkpoint.buffers import shape_facts
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.checks.verify import candidate_stacks
from cudnn_convert.checks.verify.network import Cells, stack_names
from cudnn_convert.checks.verify.open_facts import facts_of_stacks, flags, other_values
from cudnn_convert.checks.verify.recordings.recording import Recording, load_recording
from cudnn_convert.checks.verify.recordings.replay import replays
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.rnn.compare import rows_of
from cudnn_convert.rnn.forward import can_run

Evidence: TypeAlias = Mapping[Setting, str]
"""Settings that were worked out, each with what shows it."""

_MOST_GUESSES = 1500


@np.errstate(all="ignore")  # wrong guesses overflow
def identify(read: Callable[[Evidence], Checkpoint], options: Options) -> Evidence:
    """What the recordings prove. Raises `CheckFailed` if no values reproduce one of them."""
    if len(options.inputs) != len(options.expect):
        raise UsageError("--inputs and --expect go together: a pair for each recorded stack")
    evidence: Evidence = {}
    for x, y in zip(options.inputs, options.expect, strict=True):
        recording = load_recording(x, y, options.lengths, options.batch_first)
        label = f"the recording {y}" if isinstance(y, Path) else "the recording"
        evidence = _FactSearch(read, evidence, recording, label).run()
    return evidence


@dataclass
class _FactSearch:
    read: Callable[[Evidence], Checkpoint]
    known: Evidence
    recording: Recording
    label: str

    def run(self) -> Evidence:
        source = self.read(self.known)
        if shape := self._buffer_shape(source):
            self.known = self._with(shape)
            source = self.read(self.known)
        facts = facts_of_stacks(source, self._stacks_in_reach(source))
        defaults = [fact.setting(fact.choices[0]) for fact in facts]
        changes = [(), *other_values(facts, _MOST_GUESSES - 1)]
        guesses = (_changed(defaults, change) for change in changes)
        found = next(filter(self._reproduces, guesses), None)
        if found is None:
            raise CheckFailed(self._failure(source, facts, len(changes)))
        # A value is proved only if no other one reproduces the recording as well.
        proved = [
            own
            for fact, own in zip(facts, found, strict=True)
            if not any(
                self._reproduces(_changed(found, [fact.setting(other)]))
                for other in fact.choices
                if other != own.value
            )
        ]
        return self._with(proved)

    def _with(self, settings: Iterable[Setting]) -> Evidence:
        return {**self.known, **dict.fromkeys(settings, self.label)}

    def _buffer_shape(self, source: Checkpoint) -> list[Setting]:
        """Of the undescribed buffer that the recording belongs to, without what --set gave."""
        inputs, facts = self.recording.x.shape[2], source.facts
        found: dict[tuple[Setting, ...], None] = {}
        for buffer, outputs in itertools.product(source.buffers, self.recording.output_sizes):
            for shape in candidate_stacks.buffer_shapes(buffer, facts, inputs, outputs):
                if self._agrees(rows_of(candidate_stacks.buffer_stack(buffer, shape, facts))):
                    values = shape_facts(shape).items()
                    found[tuple(Setting(buffer.name, *value) for value in values)] = None
        if len(found) > 1:
            lines = "".join(f"\n  {flags(settings)}" for settings in found)
            raise Refused(f"{self.label} fits several shapes; record more steps, or pass:{lines}")
        return [setting for setting in next(iter(found), ()) if not _is_given(source, setting)]

    def _stacks_in_reach(self, source: Checkpoint) -> set[str]:
        """Those that the recording's input can get to, judging by the widths."""
        inputs = self.recording.x.shape[2]
        chains = candidate_stacks.chains(source.stacks, inputs)
        if names := {name for cells in chains for name in stack_names(cells)}:
            return names
        if source.buffers:
            lines = [f"no shape of a buffer reproduces {self.label}"]
            raise CheckFailed("\n".join(lines + [buffer.problem for buffer in source.buffers]))
        problem = candidate_stacks.wrong_width(source.stacks, inputs)
        raise UsageError(f"{problem}. Record a stack's own input and output")

    def _reproduces(self, guess: Sequence[Setting]) -> bool:
        try:
            stacks = self.read(self._with(guess)).stacks
        except (Refused, UsageError):  # the file rules this guess out
            return False
        runnable = [stack for stack in stacks if can_run(stack.variant)]
        return any(
            self._agrees(cells)
            for cells in candidate_stacks.chains(runnable, self.recording.x.shape[2])
            if candidate_stacks.output_size(cells) in self.recording.output_sizes
        )

    def _agrees(self, cells: Cells) -> bool:
        runs = replays(cells, self.recording, None, may_be_flipped=True)
        return any(replay.result.ok for replay in runs)

    def _failure(self, source: Checkpoint, facts: Sequence[OpenFact], tried: int) -> str:
        text = f"no stack of {source.path} reproduces {self.label}"
        if facts:
            keys = listed(list(dict.fromkeys(fact.key for fact in facts)), 10)
            text += f", with any of {counted(tried, 'combination')} of the usual values of {keys}"
        if tried == _MOST_GUESSES:
            text += ". There are more: record one layer at a time, or give some with --set"
        return text + ". `cudnn-convert verify` with the same recording looks for the cause"


def _changed(settings: Sequence[Setting], changes: Iterable[Setting]) -> list[Setting]:
    return list({(s.stack, s.key): s for s in (*settings, *changes)}.values())


def _is_given(source: Checkpoint, setting: Setting) -> bool:
    given = source.facts.find(setting.stack or "", setting.key)
    return given is not None and given.value == setting.value
