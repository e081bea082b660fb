"""What the names and shapes of a cell's arrays do not show, where there is no symbol."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.notes import listed
from cudnn_convert.frameworks.mxnet.read.arrays import PARTS, NamedArrays
from cudnn_convert.rnn.stack import GATES, Cell, Shape, Variant

_SYMBOL = ", or put the model's -symbol.json beside the file"
_ACTIVATIONS = ("tanh", "relu", "sigmoid", "softsign", "softplus")
"""Those of MXNet's Activation operator, which calls the last one softrelu."""
_GATE_ACTIVATIONS = ("sigmoid", "tanh", "relu", "softsign", "softplus")
_EXAMPLES_GATES = "igfo"
_LIBRARY_PREFIX = re.compile(r"lstmp?[0-9]*_?([lr][0-9]+_)?\Z", re.IGNORECASE)
_STATE = re.compile(r"(begin_state|state|init).*|[hc]0")
_OTHER_CELL = re.compile(rf".+(parameters|{'|'.join(PARTS.values())})", re.DOTALL)


@dataclass(frozen=True)
class NamedCells:
    """A stack's cells, as their names show them."""

    prefix: str
    layers: Sequence[Sequence[str]]
    """The prefix of each cell, by layer and direction."""
    form: str
    """`gluon` and `numbered` are the names of MXNet's fused layers; `pair` and `cell` of cells."""
    weights: NamedArrays

    @property
    def cells(self) -> list[str]:
        return [cell for layer in self.layers for cell in layer]

    @property
    def is_fused(self) -> bool:
        return self.form in ("gluon", "numbered")

    @property
    def has_marks(self) -> bool:
        """`arg:`, which the symbol API and Gluon's export write."""
        return bool(self.weights.entries[self.cells[0] + PARTS["w"]][0].mark)

    @property
    def is_per_gate(self) -> bool:
        """Only the symbol API's own cells write one array for each gate."""
        return len(self.weights.entries[self.cells[0] + PARTS["w"]]) > 1

    def may_be_hand_written(self, shape: Shape) -> bool:
        """MXNet's examples write their own cells with the symbol API, under the library's names."""
        first = self.cells[0]
        by_library = self.is_per_gate or shape.bidirectional or "." in first
        if by_library or not self.has_marks or _LIBRARY_PREFIX.search(first):
            return False
        return shape.cell == "lstm" or self.has_examples_names

    @property
    def has_examples_names(self) -> bool:
        return bool(re.fullmatch(r"l\d+_", self.cells[0]))


def ask_activations(named: NamedCells, shape: Shape, about: StackFacts) -> tuple[Cell, Variant]:
    """The fused LSTM, the GRUs and LSTMPCell have no choice of activation."""
    if shape.cell == "rnn_tanh" and named.is_fused:
        return about.plain_cell(*_default_of_fused(named)), Variant()
    if shape.cell == "rnn_tanh":
        name = about.plain_activation("tanh", "the activation argument of RNNCell" + _SYMBOL)
        if name == "relu":
            return "rnn_relu", Variant()
        return "rnn_tanh", Variant(None if name == "tanh" else name)
    if shape.cell == "gru" or shape.proj_size or named.is_fused or named.is_per_gate:
        return shape.cell, Variant()
    found_in = "the argument of that name of gluon.rnn.LSTMCell" + _SYMBOL
    name = about.ask("activation", _ACTIVATIONS, found_in)
    gates = about.ask("recurrent_activation", _GATE_ACTIVATIONS, found_in)
    return "lstm", Variant(None if name == "tanh" else name, gates)


def ask_gate_order(named: NamedCells, shape: Shape, about: StackFacts) -> str:
    """The LSTM of MXNet's examples puts the candidate second."""
    usual = GATES["lstm"]
    if shape.cell != "lstm":
        return usual
    if not named.may_be_hand_written(shape):
        return str(about.given("gate_order") or usual)
    found_in = (
        f"the order in which the cell's code takes its four slices: {usual} in mx.rnn and Gluon, "
        f"{_EXAMPLES_GATES} in MXNet's hand-written LSTM examples{_SYMBOL}"
    )
    as_in_examples = named.has_examples_names
    orders = (_EXAMPLES_GATES, usual) if as_in_examples else (usual, _EXAMPLES_GATES)
    return about.ask("gate_order", (*orders, "ifog"), found_in, has_default=not as_in_examples)


def ask_one_stack(named: NamedCells, shape: Shape, about: StackFacts) -> bool:
    """One of MXNet's examples calls the two directions of a single layer l0_ and l1_."""
    if shape.num_layers == 1 or not named.may_be_hand_written(shape):
        return about.given("one_stack") is not False
    found_in = f"the model's code: true if {listed(named.cells)} feed each other directly{_SYMBOL}"
    return about.ask("one_stack", (True, False), found_in, has_default=not named.has_examples_names)


def ask_standard_cell(named: NamedCells, shape: Shape, about: StackFacts) -> bool:
    """Whether no extra part and no wrapper changes what the cells compute."""
    if extras := _extra_arrays(named):
        found_in = f"whether the cell's code uses {listed(extras)}: true says that it does not"
        return about.ask("standard_cell", (True, False), found_in + _SYMBOL, has_default=False)
    # A wrapper is a part of a path, but leaves no trace in a prefix.
    in_wrapper = any("base_cell." in cell for cell in named.cells)
    may_hide_one = not named.is_fused and named.prefix.endswith("_")
    if shape.input_size in (shape.state_size, shape.output_size) and (in_wrapper or may_hide_one):
        found_in = "a ResidualCell around the cell: true says that there is none" + _SYMBOL
        return about.ask("standard_cell", (True, False), found_in, has_default=not in_wrapper)
    return True


def _extra_arrays(named: NamedCells) -> list[str]:
    """The other arrays in the scope of the cells, except stored initial states."""
    own = set(named.weights.names_in(named.cells))
    is_path = named.prefix.endswith(".") or (not named.prefix and named.form != "numbered")
    scopes = (named.prefix,) if is_path else tuple(named.cells)
    rests = {
        name: name.removeprefix(scope)
        for scope in scopes
        for name in named.weights.by_prefix.under(scope)
        if name not in own
    }
    # Unlike a path, a prefix may be the start of another cell's: lstm_ and lstm_2_.
    return [
        name
        for name, rest in rests.items()
        if not _STATE.fullmatch(rest) and (is_path or not _OTHER_CELL.fullmatch(rest))
    ]


def _default_of_fused(named: NamedCells) -> tuple[Cell, str]:
    if match := re.search("rnn_(tanh|relu)", named.prefix):  # FusedRNNCell's default prefix
        cell: Cell = "rnn_relu" if match[1] == "relu" else "rnn_tanh"
        return cell, "the mode argument of FusedRNNCell" + _SYMBOL
    # Exports have marks as the symbol API's files do, but Gluon numbers its blocks.
    if named.form == "gluon" or not named.has_marks or re.search(r"rnn\d+_$", named.prefix):
        return "rnn_relu", "the activation argument of gluon.rnn.RNN" + _SYMBOL
    return "rnn_tanh", "the activation of RNNCell, or the mode of FusedRNNCell" + _SYMBOL
