"""Reads an output with its format's own reader, and holds it to the source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.facts import Facts, facts_of
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.arrays import identical
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import CheckFailed, Refused, UnreadableSource
from cudnn_convert.rnn.compare import cell_difference, cells_of
from cudnn_convert.rnn.stack import Stack

_SIZES = ("input_size", "hidden_size", "num_layers", "bidirectional", "proj_size")


def read_back(
    target: Format,
    path: Path,
    stacks: Sequence[Stack],
    written: Written,
    settings: Iterable[Setting] = (),
) -> Checkpoint:
    """The output, told what its format cannot state. Whatever it does state, it keeps."""
    told = {(setting.stack, setting.key): setting for setting in settings}
    for stack, placed in zip(stacks, written.stacks, strict=True):
        told |= {(s.stack, s.key): s for s in _settings_for(placed.expected or stack, placed)}
    try:
        return target.read(path, Facts(told.values()))
    except (UnreadableSource, Refused) as error:
        raise CheckFailed(f"the output cannot be read back: {error}") from error


def check_parameters(stacks: Sequence[Stack], written: Written, output: Checkpoint) -> None:
    if output.buffers:
        raise CheckFailed(f"the output cannot be read back: {output.buffers[0].problem}")
    compared = set()
    for expected, found in pair_stacks(stacks, written, output):
        due, present = cells_of(expected), cells_of(found)
        if len(due) != len(present):
            names = listed([stack.name for stack in expected]) or "the source"
            raise CheckFailed(f"the output has {len(present)} cells for the {len(due)} of {names}")
        for source, copy in zip(due, present, strict=True):
            difference = cell_difference(source, copy, (source.weights, copy.weights) in compared)
            if difference:
                raise CheckFailed(f"the output differs from the source in {source}: {difference}")
            compared.add((source.weights, copy.weights))
    _check_tensors(written.tensors, output.tensors)


def pair_stacks(
    stacks: Sequence[Stack], written: Written, output: Checkpoint
) -> list[tuple[list[Stack], list[Stack]]]:
    """Groups of the source's and the output's stacks whose cells correspond in order."""
    expected = [p.expected or stack for stack, p in zip(stacks, written.stacks, strict=True)]
    if any(placed.parts is None for placed in written.stacks):
        return [(expected, output.stacks)]
    found = {stack.name: stack for stack in output.stacks}
    due = {name for placed in written.stacks for name in placed.parts or ()}
    if odd := sorted(due ^ found.keys()):
        causes = "".join(f"; {cause}" for cause in output.refusals)
        raise CheckFailed(f"the output's stacks are not those written: {listed(odd)}{causes}")
    return [
        ([stack], [found[name] for name in placed.parts or ()])
        for stack, placed in zip(expected, written.stacks, strict=True)
    ]


def _settings_for(stack: Stack, placed: Placed) -> list[Setting]:
    names = placed.parts or (placed.target_name,)
    values = facts_of(stack)
    if len(names) > 1:
        values = {key: value for key, value in values.items() if key not in _SIZES}
    by_direction = len(names) == stack.shape.num_layers * 2 and stack.shape.bidirectional
    settings = []
    for index, name in enumerate(names):
        backwards = {"go_backwards": bool(index % 2)} if by_direction else {}
        settings += [
            Setting(name, *fact) for fact in {**values, **backwards, **placed.facts}.items()
        ]
    return settings


def _check_tensors(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    if missing := [name for name in expected if name not in found]:
        raise CheckFailed(f"the output lacks {listed(missing)}")
    for name, tensor in expected.items():
        if tensor.dtype != found[name].dtype or not identical(tensor.load(), found[name].load()):
            raise CheckFailed(f"the output differs from the source in {name}")
