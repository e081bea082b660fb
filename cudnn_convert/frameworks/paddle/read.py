"""Finds paddle.nn's layers in a state dict."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.named_layers import find_layers
from cudnn_convert.checkpoint.scopes import Scopes, stack_name, unless_custom
from cudnn_convert.core.arrays import identical
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.paddle import names
from cudnn_convert.frameworks.paddle.file import StateDict, read_file
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack

_FLAT = re.compile(r"(?:weight|bias)_[ih]h_l(0|[1-9][0-9]{0,3})(_reverse)?")
_NESTED = re.compile(r"(0|[1-9][0-9]{0,3})\.cell(_fw|_bw)?\.\w+")
_OWN_NAME = re.compile(r"(\w+)_[0-9]+\.[wb]_[0-9]+")
_STANDARD_CELLS = (*names.CELL_CLASSES.values(), names.BACKWARD_CELL, names.UNKNOWN_DIRECTION_CELL)
_STRAY = re.compile(
    r"(weight|bias)_[ih]h|(lstm|gru|rnn)\w*_[0-9]+\.w_[0-9]+$|_(gate|candidate)_weight$"
)


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    state = read_file(checkpoint)
    finder = _PaddleStacks(state, facts)
    for scope, find in finder.places.items():
        try:
            checkpoint.stacks += find(scope)
        except Refused as error:
            checkpoint.refusals.append(str(error))
    checkpoint.tensors = finder.rest
    strays = list(filter(_STRAY.search, finder.rest))
    if strays and not checkpoint.refusals:
        checkpoint.refusals.append(
            f"{listed(strays)}: recurrent weights of a static program, of paddle.fluid or under "
            "weight norm, which are not read. Save the state_dict() of plain paddle.nn layers"
        )
    classes = {name: names.CLASSES.get(_class_of(state, name)) for name in finder.rest}
    stated = {name: kind for name, kind in classes.items() if kind}
    checkpoint.layers = find_layers(finder.rest, names.NAMING, stated)
    return checkpoint


def _class_of(state: StateDict, name: str) -> str:
    """Of the layer that made the tensor, in snake case; empty if the file does not say."""
    match = _OWN_NAME.match(state.own_names.get(name, ""))
    return match[1] if match else ""


class _PaddleStacks:
    """What no stack takes stays in `rest`."""

    def __init__(self, state: StateDict, facts: Facts) -> None:
        self._state, self._facts = state, facts
        self._scopes = Scopes(state.tensors, ".")
        self.rest = dict(state.tensors)
        self.places: dict[str, Callable[[str], list[Stack]]] = {}
        """The path of each recurrent layer, and the method that reads it."""
        split = [name.rpartition(".") for name in state.tensors]
        whole_layers = {path for path, _, leaf in split if _FLAT.fullmatch(leaf)}
        cells = {path for path, _, leaf in split if leaf in ("weight_ih", "weight_hh")}
        for path, _, _ in split:
            parent, _, attribute = path.rpartition(".")
            is_nested = _NESTED.fullmatch(f"{parent.rpartition('.')[2]}.{attribute}.weight")
            if path in whole_layers:
                self.places[path] = self._whole_layer
            elif path not in cells or (is_nested and parent.rpartition(".")[0] in whole_layers):
                continue
            elif attribute == "cell" and self._holds_only(parent, ["cell"]):
                self.places[parent] = self._one_direction
            elif attribute in ("cell_fw", "cell_bw") and self._is_pair(parent, cells):
                self.places[parent] = self._two_directions
            else:
                self.places[path] = self._bare_cell

    def _holds_only(self, path: str, children: Sequence[str]) -> bool:
        starts = tuple(self._scopes.join(path, child) + "." for child in children)
        return all(name.startswith(starts) for name in self._scopes.under(path))

    def _is_pair(self, path: str, cells: set[str]) -> bool:
        """Whether it is an nn.BiRNN of two like cells."""
        pair = [self._scopes.join(path, child) for child in ("cell_fw", "cell_bw")]
        if not cells.issuperset(pair) or not self._holds_only(path, ["cell_fw", "cell_bw"]):
            return False
        forward, backward = (self._state.tensors.get(f"{cell}.weight_hh") for cell in pair)
        return not (forward and backward) or forward.shape == backward.shape

    def _whole_layer(self, path: str) -> list[Stack]:
        """nn.LSTM, nn.GRU or nn.SimpleRNN."""
        inside = [name.removeprefix(f"{path}.") for name in self._scopes.under(path)]
        flat = list(filter(None, map(_FLAT.fullmatch, inside)))
        nested = list(filter(None, map(_NESTED.fullmatch, inside)))
        depth = 1 + max(int(match[1]) for match in flat + nested)
        bidirectional = any(match[2] for match in flat + nested)
        # People who port weights from PyTorch often fill in the flat names alone.
        if nested:
            cells = [f"{cell}.{{}}" for cell in names.cell_paths(depth, bidirectional)]
        else:
            cells = names.flat_names(depth, bidirectional, ["{}"])
        members = [self._members(path, cell) for cell in cells]
        if nested:
            parts = [p for p in names.FLAT_PARTS if any(m[0].startswith(p) for m in flat)]
            second_names = names.flat_names(depth, bidirectional, parts)
            first_names = [name for cell in members for name in cell.values()]
            for first, second in zip(first_names, second_names, strict=False):
                self._drop_copy(first, self._scopes.join(path, second))
        stack = self._stack(path, members, bidirectional)
        mark = _class_of(self._state, members[0]["w"])
        if mark == names.BACKWARD_CELL:
            return [replace(stack, go_backwards=True)]
        if mark == names.UNKNOWN_DIRECTION_CELL:
            return [self._ask_direction(stack, "go_backwards in the original layer")]
        return [stack]

    def _one_direction(self, path: str) -> list[Stack]:
        stack = self._stack(path, [self._members(path, "cell.{}")])
        return [self._ask_direction(stack, "the is_reverse argument of nn.RNN")]

    def _two_directions(self, path: str) -> list[Stack]:
        members = [self._members(path, f"{cell}.{{}}") for cell in ("cell_fw", "cell_bw")]
        return [self._stack(path, members, bidirectional=True)]

    def _bare_cell(self, path: str) -> list[Stack]:
        stack = self._stack(path, [self._members(path, "{}")])
        if path.endswith("cell_bw"):
            found_in = "how the cell is called: true for the second cell of an nn.BiRNN"
            return [self._ask_direction(stack, found_in, (True, False))]
        backwards = self._facts.about(stack.name).given("go_backwards")
        return [replace(stack, go_backwards=bool(backwards))]

    def _ask_direction(
        self, stack: Stack, found_in: str, choices: Sequence[bool] = (False, True)
    ) -> Stack:
        backwards = self._facts.about(stack.name).ask("go_backwards", choices, found_in)
        return replace(stack, go_backwards=backwards)

    def _members(self, path: str, pattern: str) -> dict[str, str]:
        """The names of one cell's tensors, by their fields in `CellWeights`."""
        every = {
            p: self._scopes.join(path, pattern.format(leaf)) for p, leaf in names.PARTS.items()
        }
        return {
            part: name for part, name in every.items() if part in ("w", "r") or name in self.rest
        }

    def _drop_copy(self, first: str, second: str) -> None:
        if first not in self.rest or second not in self.rest:
            return
        if not identical(self.rest[first].load(), self.rest.pop(second).load()):
            raise Refused(
                f"{first} and {second} are two names of one weight, but their values differ. "
                "Load the file into its model in Paddle, and save that model's state_dict()"
            )

    def _stack(
        self, path: str, members: Sequence[dict[str, str]], bidirectional: bool = False
    ) -> Stack:
        name = stack_name(path, self.places)
        facts = self._facts.about(name)
        if missing := [n for cell in members for n in cell.values() if n not in self.rest]:
            raise Refused(f"{name} is not a complete stack: the file lacks {listed(missing)}")
        # Paddle saves a bias that is switched off as zeros, so one that is absent was lost.
        has_one_bias = ("bw" in members[0]) != ("br" in members[0])
        if has_one_bias or any(cell.keys() != members[0].keys() for cell in members):
            raise Refused(f"{name} is not a complete stack: a bias or a projection is missing")
        cells = []
        for cell in members:
            weights = CellWeights(**{part: self.rest.pop(member) for part, member in cell.items()})
            projection = weights.projection and weights.projection.transpose()
            cells.append(replace(weights, projection=projection))
        step = 2 if bidirectional else 1
        layers = [cells[start : start + step] for start in range(0, len(cells), step)]
        stack = Stack.build(name, self._cell(name, cells[0]), layers)
        signs = [other for other in self._scopes.under(path) if other in self.rest]
        for cell in members:
            if _class_of(self._state, cell["w"]) not in ("", *_STANDARD_CELLS):
                signs.append(self._state.own_names[cell["w"]])
        return unless_custom(stack, facts, signs)

    def _cell(self, name: str, first: CellWeights) -> Cell:
        hidden = (first.projection or first.r).shape[-1:]
        gates = first.r.shape[0] / hidden[0] if first.r.ndim == 2 and any(hidden) else 0
        if gates == 1:
            found_in = "the activation argument of nn.SimpleRNN or nn.SimpleRNNCell"
            return self._facts.about(name).plain_cell("rnn_tanh", found_in)
        if gates not in (3, 4):
            raise Refused(f"{name}: a recurrent matrix of shape {first.r.shape} fits no cell")
        return "lstm" if gates == 4 else "gru"
