"""Reads a file with other values for its open facts, to see whether a result depends on them."""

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


def facts_of_stacks(checkpoint: Checkpoint, names: Collection[str]) -> list[OpenFact]:
    """Those that are open for these stacks or the whole file. Other layers are not run."""
    return [fact for fact in checkpoint.facts.open if not fact.where or fact.where in names]


def other_values(facts: Sequence[OpenFact], most: int = 48) -> list[tuple[Setting, ...]]:
    """Ways to depart from the placeholders, likeliest first. Each costs a read of the file.

    The layers of a model are usually alike, and most of their values are the defaults.
    """
    by_key: dict[str, list[OpenFact]] = {}
    for fact in facts:
        by_key.setdefault(fact.key, []).append(fact)
    in_all_layers = [
        [[fact.setting(value) for fact in group] for value in group[0].choices[1:]]
        for group in by_key.values()
    ]
    in_one_layer = [[[fact.setting(value)] for value in fact.choices[1:]] for fact in facts]
    ways = itertools.chain(
        _combinations(in_all_layers, [1]),
        _combinations([changes[:2] for changes in in_one_layer], [1]),
        _combinations(in_all_layers, range(2, len(by_key) + 1)),
        _combinations(in_one_layer, range(1, len(facts) + 1)),
    )
    found: dict[frozenset[Setting], tuple[Setting, ...]] = {}
    for settings in ways:
        found.setdefault(frozenset(settings), settings)
        if len(found) == most:
            break
    return list(found.values())


def read_again(side: Side, cells: Cells, settings: Iterable[Setting]) -> Cells | None:
    """These cells with further settings; None if the file rules those out, or loses the cells."""
    try:
        stacks = {stack.name: stack for stack in side.also_given(settings).load().stacks}
    except (Refused, UsageError):
        return None
    for old in {cell.stack for layer in cells for cell in layer}:
        new = stacks.get(old.name)
        if not new or replace(new.shape, cell=old.cell) != old.shape:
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


def _combinations(
    options: Sequence[Sequence[Sequence[Setting]]], counts: Iterable[int]
) -> Iterator[tuple[Setting, ...]]:
    """Every way to take one change each from so many of the options."""
    for count in counts:
        for taken in itertools.combinations(options, count):
            for changes in itertools.product(*taken):
                yield tuple(itertools.chain(*changes))
