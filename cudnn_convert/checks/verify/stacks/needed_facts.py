"""`verify A B` may not rest on a guess: finds the open facts that its verdict depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from cudnn_convert.checkpoint.buffers import shape_facts
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.checks.verify.network import Cells, stack_names
from cudnn_convert.checks.verify.open_facts import (
    facts_of_stacks,
    open_lines,
    other_values,
    read_again,
)
from cudnn_convert.checks.verify.request import Side
from cudnn_convert.checks.verify.stacks.pairing import Match, has_related_weights
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.rnn.stack import Stack


@dataclass
class SideFacts:
    """One side, and the open facts of it that matter."""

    name: str
    side: Side
    checkpoint: Checkpoint
    needed: dict[OpenFact, None] = field(default_factory=dict)
    agreeing: list[Setting] = field(default_factory=list)
    """Values that end a mismatch."""

    def lines(self) -> list[str]:
        label = f"{self.name} ({self.side.path})"
        return open_lines(list(self.needed), label, self.name, self.agreeing)


def note_needed_facts(a: SideFacts, b: SideFacts, match: Match, agrees: bool) -> None:
    """Records the open facts of these stacks, except the harmless ones."""
    for first, second in match.stack_pairs():
        for own, stack, other, partner in ((a, first, b, second), (b, second, a, first)):
            for fact in facts_of_stacks(own.checkpoint, [stack.name]):
                if not (agrees and _is_harmless(fact, stack, other.checkpoint, partner)):
                    own.needed[fact] = None


def can_agree(a: SideFacts, b: SideFacts, match: Match, agrees: Callable[[Match], bool]) -> bool:
    """Whether other values of one side's open facts end a mismatch. They are recorded."""
    if not has_related_weights(match):
        return False
    for own, cells in ((a, match.a), (b, match.b)):
        for settings, reread in _with_other_values(own, cells):
            try:
                found = agrees(replace(match, a=reread) if own is a else replace(match, b=reread))
            except Refused:  # a value that the forward pass does not know
                continue
            if found:
                own.agreeing += settings
                return True
    return False


def refuse_needed_facts(sides: Sequence[SideFacts]) -> None:
    if lines := [line for side in sides for line in side.lines()]:
        head = "whether they agree depends on open facts; they do with the values below"
        if all(fact.has_default for side in sides for fact in side.needed):
            lines.append("--assume-defaults takes the frameworks' defaults unchecked.")
        raise Refused("\n".join([head, *lines]))


def _with_other_values(own: SideFacts, cells: Cells) -> Iterator[tuple[Sequence[Setting], Cells]]:
    buffers = {buffer.name for buffer in own.checkpoint.buffers}
    side = own.side.also_given(
        Setting(stack.name, key, value)
        for stack in own.checkpoint.stacks
        if stack.name in buffers and stack.buffer_shape  # the partner gave it this shape
        for key, value in shape_facts(stack.buffer_shape).items()
    )
    for settings in other_values(facts_of_stacks(own.checkpoint, stack_names(cells))):
        if reread := read_again(side, cells, settings):
            yield settings, reread


def _is_harmless(fact: OpenFact, stack: Stack, other: Checkpoint, partner: Stack) -> bool:
    theirs = other.facts.about(partner.name if fact.where else "").open.get(fact.key)
    if theirs and theirs.choices[0] == fact.choices[0]:
        # Weights that were scaled for another slope agree only while the gates are hard.
        is_hard = "hard_sigmoid" in (stack.variant.activation, stack.variant.recurrent_activation)
        return not is_hard or stack.variant.hard_sigmoid_slope == partner.variant.hard_sigmoid_slope
    has_no_direction = "go_backwards" in FORMATS[other.format].can_stay_open
    return fact.key == "go_backwards" and has_no_direction and fact.key not in partner.origins
