"""A file read with other values for its open facts, to see whether a verdict depends on them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import OpenFact
from cudnn_convert.checkpoint.open_facts import describe_open
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.checks.verify.network import Cells
from cudnn_convert.checks.verify.request import Side
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.rnn.compare import StackCell

_MOST_READINGS = 48


def facts_of_stacks(checkpoint: Checkpoint, names: Collection[str]) -> list[OpenFact]:
    """Those that are open for these stacks or the whole file. Other layers are not run."""
    return [fact for fact in checkpoint.facts.open if not fact.where or fact.where in names]


def stack_names(cells: Cells) -> list[str]:
    return list(dict.fromkeys(cell.stack.name for row in cells for cell in row))


def other_values(facts: Sequence[OpenFact]) -> Iterator[list[Setting]]:
    """Departures from the placeholders, the fewest first.

    A key changes in all its places at once or in one alone, since all combinations are too many.
    """
    by_key: dict[str, list[OpenFact]] = {}
    for fact in facts:
        by_key.setdefault(fact.key, []).append(fact)
    everywhere = [
        [[fact.setting(value) for fact in group] for value in group[0].choices[1:]]
        for group in by_key.values()
    ]

    def departures(count: int) -> Iterator[list[Setting]]:
        for keys in itertools.combinations(everywhere, count):
            for values in itertools.product(*keys):
                yield [setting for settings in values for setting in settings]

    several = (fact for group in by_key.values() if len(group) > 1 for fact in group)
    alone = ([fact.setting(value)] for fact in several for value in fact.choices[1:3])
    every = itertools.chain(departures(1), alone, departures(2), departures(3))
    return itertools.islice(every, _MOST_READINGS)


def read_with(side: Side, settings: Sequence[Setting]) -> Checkpoint | None:
    """None if the file cannot have these values."""
    try:
        return side.also_given(settings).load()
    except (Refused, UsageError):
        return None


def same_cells(cells: Cells, checkpoint: Checkpoint | None) -> Cells | None:
    """These cells in another reading of their file, if it still has them."""
    stacks = {stack.name: stack for stack in checkpoint.stacks} if checkpoint else {}
    for cell in (cell for row in cells for cell in row):
        other = stacks.get(cell.stack.name)
        if not other or replace(other.shape, cell=cell.stack.cell) != cell.stack.shape:
            return None
    return [[StackCell(stacks[c.stack.name], c.layer, c.direction) for c in row] for row in cells]


def flags(settings: Iterable[Setting], side: str = "A") -> str:
    option = "--set-b" if side == "B" else "--set"
    return " ".join(option + str(setting).removeprefix("--set") for setting in settings)


def open_lines(
    facts: Sequence[OpenFact], name: str, side: str = "A", instead: Sequence[Setting] = ()
) -> list[str]:
    """Where each fact is found, and its flag: with the placeholder, or the value of `instead`."""
    if not facts:
        return []
    values = {(setting.stack or "", setting.key): setting.value for setting in instead}
    settings = (fact.setting(values.get((fact.where, fact.key), fact.choices[0])) for fact in facts)
    return [
        f"{name} does not show:",
        *describe_open(facts),
        f"Correct each value, and add: {flags(settings, side)}",
    ]
