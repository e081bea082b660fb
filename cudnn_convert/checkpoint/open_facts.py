"""The one gate for open facts: a job may succeed only if its result does not depend on them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.checkpoint.settings import Setting, value_text
from cudnn_convert.core.notes import counted, listed
from cudnn_convert.errors import Refused

WEIGHT_NEUTRAL = frozenset({"cell", "go_backwards"})
"""tanh or ReLU, and the direction: neither changes a weight, and torch.nn has every value."""


def needed_facts(
    source: Checkpoint, can_stay_open: Collection[str] = (), stacks: Collection[str] = ()
) -> list[OpenFact]:
    """The open facts that a result depends on. With `stacks`, other stacks' facts do not count."""
    left_out = {s.name for s in source.stacks if s.name not in stacks} if stacks else set()
    return [f for f in source.facts.open if f.key not in can_stay_open and f.where not in left_out]


def refuse_open(
    source: Checkpoint, facts: Sequence[OpenFact], command: Callable[[list[Setting]], str]
) -> None:
    """Raises one error for these facts and for every buffer of unknown shape.

    `command` gives the user's command line with further settings.
    """
    lines = [buffer.problem for buffer in source.buffers]
    if facts:
        lines += [
            f"{source.path} does not show {counted(len(facts), 'fact')} that the result needs:",
            *describe_open(facts),
            "Correct each value in this command, and run it:",
            "  " + command([fact.setting(fact.choices[0]) for fact in facts]),
            _other_ways(source, facts),
        ]
    if lines:
        raise Refused("\n".join(filter(None, lines)))


def describe_open(facts: Sequence[OpenFact]) -> Iterator[str]:
    """A line for each fact, with all the places that lack it."""
    places: dict[tuple[str, str], list[str]] = {}
    for fact in facts:
        first, *others = map(value_text, fact.choices)
        values = listed([first + " by default" * fact.has_default, *others], 3)
        places.setdefault((f"{fact.key} ({values})", fact.found_in), []).append(fact.where)
    for (question, found_in), names in places.items():
        of_places = f" of {listed(names, 20)}" if any(names) else ""
        yield f"  {question}{of_places}: look for {found_in}"


def _other_ways(source: Checkpoint, facts: Sequence[OpenFact]) -> str:
    stacks = {stack.name for stack in source.stacks}
    ways = []
    if any(fact.where in stacks for fact in facts):
        ways.append("`convert --inputs X --expect Y` finds a stack's values from its recorded run.")
    if all(fact.has_default for fact in facts):
        ways.append("--assume-defaults takes the framework's defaults unchecked.")
    return " ".join(ways)
