"""`convert --inputs X --expect Y`: finds the values of open facts that reproduce a recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from cudnn_convert.checkpoint.buffers import shape_facts
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.checks.verify import choices
from cudnn_convert.checks.verify.network import Cells
from cudnn_convert.checks.verify.recording import Recording, load_recording
from cudnn_convert.checks.verify.replay import Replay, runs_only_backwards
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.rnn.compare import rows_of
from cudnn_convert.rnn.forward import can_run
from cudnn_convert.rnn.stack import Stack

Evidence: TypeAlias = Mapping[Setting, str]
"""Settings that were worked out, each with what shows it."""
_Guess: TypeAlias = tuple[Setting, ...]
"""A value for each open fact."""

_MOST_GUESSES = 1500
"""Each one reads the source again."""


def identify(read: Callable[[Evidence], Checkpoint], options: Options) -> Evidence:
    """What the recordings prove. Raises `CheckFailed` if no values reproduce one of them."""
    if len(options.inputs) != len(options.expect):
        raise UsageError("--inputs and --expect go together: a pair for each recorded stack")
    evidence: Evidence = {}
    for x, y in zip(options.inputs, options.expect, strict=True):
        recording = load_recording(x, y, options.lengths, options.batch_first)
        label = f"the recording {y}" if isinstance(y, Path) else "the recording"
        evidence = _Search(read, evidence, recording, label).run()
    return evidence


@dataclass
class _Search:
    read: Callable[[Evidence], Checkpoint]
    known: Evidence
    recording: Recording
    label: str

    def run(self) -> Evidence:
        source = self.read(self.known)
        if shape := self._buffer_shape(source):
            self.known = self._with(shape)
            source = self.read(self.known)
        names = self._stacks_in_reach(source)
        facts = [fact for fact in source.facts.open if fact.where in names or not fact.where]
        guesses = list(itertools.islice(_guesses(facts), _MOST_GUESSES))
        found = next(filter(self._reproduces, guesses), None)
        if found is None:
            raise CheckFailed(self._failure(source, facts, len(guesses)))
        # A value is proved only if no other one reproduces the recording as well.
        proved = [
            own
            for index, (fact, own) in enumerate(zip(facts, found, strict=True))
            if not any(
                self._reproduces((*found[:index], fact.setting(other), *found[index + 1 :]))
                for other in fact.choices
                if other != own.value
            )
        ]
        return self._with(proved)

    def _with(self, settings: Sequence[Setting]) -> Evidence:
        return {**self.known, **dict.fromkeys(settings, self.label)}

    def _buffer_shape(self, source: Checkpoint) -> list[Setting]:
        """Of the undescribed buffer that the recording belongs to."""
        inputs = self.recording.x.shape[2]
        found: dict[_Guess, None] = {}
        for buffer, outputs in itertools.product(source.buffers, self.recording.output_sizes):
            for shape in choices.buffer_shapes(buffer, source.facts, inputs, outputs):
                stack = choices.buffer_stack(buffer, shape, source.facts)
                if self._agrees(rows_of(stack)):
                    values = shape_facts(shape).items()
                    found[tuple(Setting(buffer.name, *value) for value in values)] = None
        if len(found) > 1:
            lines = "".join("\n  " + " ".join(map(str, guess)) for guess in found)
            raise Refused(f"{self.label} fits several shapes; record more steps, or pass:{lines}")
        settings = next(iter(found), ())
        return [s for s in settings if not self._is_given(source, s)]

    def _is_given(self, source: Checkpoint, setting: Setting) -> bool:
        given = source.facts.find(setting.stack or "", setting.key)
        return given is not None and given.value == setting.value

    def _stacks_in_reach(self, source: Checkpoint) -> set[str]:
        """Those that the recording's input can get to, judging by the widths."""
        chains = choices.chains(source.stacks, self.recording.x.shape[2])
        names = {cell.stack.name for _, cells in chains for row in cells for cell in row}
        if not names and source.buffers:
            lines = [f"no shape of a buffer reproduces {self.label}"]
            raise CheckFailed("\n".join(lines + [buffer.problem for buffer in source.buffers]))
        if not names:
            takes = listed([f"{s.name} takes {s.shape.input_size}" for s in source.stacks])
            raise UsageError(
                f"--inputs has {self.recording.x.shape[2]} features a step, but "
                f"{takes or 'the source has no stack'}. Record a stack's own input and output"
            )
        return names

    def _reproduces(self, guess: _Guess) -> bool:
        try:
            stacks = self.read(self._with(guess)).stacks
        except (Refused, UsageError):  # the file rules this guess out
            return False
        return any(map(self._agrees, self._chains(stacks)))

    def _chains(self, stacks: Sequence[Stack]) -> Iterator[Cells]:
        runnable = [stack for stack in stacks if can_run(stack.variant)]
        for _, cells in choices.chains(runnable, self.recording.x.shape[2]):
            if choices.output_size(cells) in self.recording.output_sizes:
                yield cells

    def _agrees(self, cells: Cells) -> bool:
        # Keras leaves a backward layer's output in the order of processing.
        orders = (False, True) if any(map(runs_only_backwards, cells)) else (False,)
        with np.errstate(all="ignore"):
            return any(Replay(cells, self.recording, None, flip).result.ok for flip in orders)

    def _failure(self, source: Checkpoint, facts: Sequence[OpenFact], tried: int) -> str:
        text = f"no stack of {source.path} reproduces {self.label}"
        if facts:
            keys = listed(list(dict.fromkeys(fact.key for fact in facts)), 10)
            text += f", with any of {counted(tried, 'combination')} of the usual values of {keys}"
        if tried == _MOST_GUESSES:
            text += ". There are more: record one layer at a time, or give some with --set"
        return text + ". `cudnn-convert verify` with the same recording looks for the cause"


def _guesses(facts: Sequence[OpenFact]) -> Iterator[_Guess]:
    """Likeliest first: the layers of a model are usually alike, and most values are defaults."""
    seen: set[_Guess] = set()
    by_key = {fact.key: fact.choices for fact in facts}
    alike = (
        [dict(zip(by_key, values, strict=True))[fact.key] for fact in facts]
        for values in _fewest_changes_first(list(by_key.values()))
    )
    for values in itertools.chain(alike, _fewest_changes_first([f.choices for f in facts])):
        guess = tuple(fact.setting(value) for fact, value in zip(facts, values, strict=True))
        if guess not in seen:
            seen.add(guess)
            yield guess


def _fewest_changes_first(columns: Sequence[Sequence[object]]) -> Iterator[list[object]]:
    """Every way to take one value from each column, by how many are not its first."""
    for count in range(len(columns) + 1):
        for changed in itertools.combinations(range(len(columns)), count):
            for others in itertools.product(*(columns[index][1:] for index in changed)):
                chosen = dict(zip(changed, others, strict=True))
                yield [chosen.get(index, column[0]) for index, column in enumerate(columns)]
