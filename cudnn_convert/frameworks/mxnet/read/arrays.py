"""The arrays of a .params file by name, and which of them and of the nodes a stack consists of."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from cudnn_convert.checkpoint.scopes import Scopes
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.params import Entry
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, SymbolNode
from cudnn_convert.rnn.layout import Layout, join_gates
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack

PARTS = {
    "w": "i2h_weight",
    "r": "h2h_weight",
    "projection": "h2r_weight",
    "bw": "i2h_bias",
    "br": "h2h_bias",
}
VECTOR = "parameters"

_PER_GATE = re.compile(r"(.*(?:i2h|h2h))_([ifcorz])_(weight|bias)", re.DOTALL)
_GATE_LETTERS: dict[Cell, dict[str, str]] = {
    "lstm": {"i": "i", "f": "f", "g": "c", "o": "o"},
    "gru": {"r": "r", "z": "z", "n": "o"},
}


@dataclass(frozen=True)
class UnrolledStep:
    """One time step of an unrolled cell."""

    x: Ref
    previous: tuple[Ref, ...]
    """h, and for an LSTM c."""
    states: tuple[Ref, ...]
    nodes: frozenset[SymbolNode]
    """Those that compute the states from x, the previous states and the weights."""


@dataclass(frozen=True)
class MxnetSite:
    """Where a stack sits in its checkpoint."""

    prefix: str
    """What the names of its arrays start with, in either layout."""
    arrays: tuple[str, ...]
    """Keys of `NamedArrays.tensors`."""
    nodes: tuple[SymbolNode, ...] = ()
    """The RNN nodes that run it."""
    runs: tuple[tuple[tuple[UnrolledStep, ...], ...], ...] = ()
    """If it is unrolled instead: by use and then by cell, the steps in the order of processing."""
    loop: SymbolNode | None = None
    """If it runs inside a loop operator instead."""
    reversals: tuple[SymbolNode, ...] = ()
    """The nodes around its RNN nodes that `go_backwards` stands for."""
    is_residual: bool = False
    """Whether the symbol adds a cell's input to its output, as ResidualCell does."""


def site_of(stack: Stack) -> MxnetSite:
    assert isinstance(stack.sites, MxnetSite)
    return stack.sites


def arrays_of(stacks: Iterable[Stack]) -> set[str]:
    return {name for stack in stacks for name in site_of(stack).arrays}


class NamedArrays:
    """Without `arg:` and `aux:`. Arrays of single gates stand joined under their cell's name."""

    def __init__(self, entries: Sequence[Entry], variables: Container[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.entries: dict[str, list[Entry]] = {}
        """What each tensor is in the file."""
        for index, entry in enumerate(entries):
            if entry.tensor:
                name = unique_name(entry.name or str(index), self.tensors)
                self.tensors[name], self.entries[name] = entry.tensor, [entry]
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.tensors:
            if (match := _PER_GATE.fullmatch(name)) and name not in variables:
                groups[f"{match[1]}_{match[3]}"][match[2]] = name
        for joined, names in groups.items():
            self._join(joined, names)
        self.by_prefix = Scopes(self.tensors, separator="")

    def _join(self, joined: str, names: dict[str, str]) -> None:
        shapes = {self.tensors[name].shape for name in names.values()}
        for cell, letters in _GATE_LETTERS.items():
            complete = names.keys() == set(letters.values())
            if complete and joined not in self.tensors and len(shapes) == 1 and all(shapes):
                blocks = {gate: self.tensors.pop(names[letter]) for gate, letter in letters.items()}
                self.tensors[joined] = join_gates(Layout(), cell, blocks)
                self.entries[joined] = [self.entries.pop(name)[0] for name in names.values()]

    def cells(self, prefixes: Sequence[Sequence[str]]) -> list[list[CellWeights]]:
        """By layer and direction."""
        return [[self._cell(prefix) for prefix in layer] for layer in prefixes]

    def _cell(self, prefix: str) -> CellWeights:
        found = {p: t for p, end in PARTS.items() if (t := self.tensors.get(prefix + end))}
        expected = ["w", "r", *(["bw", "br"] if found.keys() & {"bw", "br"} else [])]
        if missing := [prefix + PARTS[part] for part in expected if part not in found]:
            raise Refused(f"a recurrent cell is not complete: the file lacks {listed(missing)}")
        return CellWeights(**found)

    def names_in(self, prefixes: Iterable[str]) -> tuple[str, ...]:
        """The arrays of these cells."""
        names = (prefix + end for prefix in prefixes for end in PARTS.values())
        return tuple(name for name in names if name in self.tensors)


def name_of(prefix: str) -> str:
    return (prefix[:-1] if prefix.endswith(("_", ".")) else prefix) or "rnn"
