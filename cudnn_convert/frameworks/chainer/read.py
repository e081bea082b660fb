"""Finds Chainer's links among a file's arrays."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.named_layers import Naming, find_layers
from cudnn_convert.checkpoint.scopes import Scopes, stack_name, unless_custom
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.chainer import recurrent_links
from cudnn_convert.frameworks.chainer.file import read_arrays
from cudnn_convert.rnn.layout import Layout, Stored, join_gates, undo_layout
from cudnn_convert.rnn.stack import GATES, Cell, CellWeights, Stack, Variant

_NAMING = Naming(
    "/",
    {
        "W": "weight",
        "b": "bias",
        "gamma": "weight",
        "beta": "bias",
        "avg_mean": "running_mean",
        "avg_var": "running_var",
        "N": "num_batches_tracked",
    },
)
_N_STEP_ARRAY = re.compile(r"(0|[1-9][0-9]{0,5})/[wb]([0-7])")
_STRAY = re.compile(r"(^|/)([0-9]+/w[0-7]|upward/W|U_[rz]/W)$")
_GRU_SUFFIXES = {"r": "_r", "z": "_z", "n": ""}


class _Link:
    """The arrays under one path. What a cell does not take stays in `rest`."""

    def __init__(self, arrays: dict[str, Tensor], facts: StackFacts) -> None:
        self.rest, self.facts, self.name = arrays, facts, facts.name

    def take(self, name: str) -> Tensor:
        if name not in self.rest:
            raise Refused(f"{self.name} is not a complete recurrent link: it lacks {name}")
        return self.rest.pop(name)


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    arrays = read_arrays(checkpoint)
    scopes = Scopes(arrays, "/")
    links = recurrent_links(arrays)
    checkpoint.tensors = dict(arrays)
    for scope, kind in links.items():
        names = {name.removeprefix(f"{scope}/"): name for name in scopes.under(scope)}
        about = facts.about(stack_name(scope, links))
        link = _Link({short: arrays[name] for short, name in names.items()}, about)
        try:
            if kind not in _READERS:
                raise Refused(f"{link.name} is Chainer's {kind}, a cell that no other format has")
            stack = _READERS[kind](link)
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        for short in names.keys() - link.rest.keys():
            checkpoint.tensors.pop(names[short], None)
        backwards = not stack.shape.bidirectional and bool(about.given("go_backwards"))
        stack = replace(stack, go_backwards=backwards)
        checkpoint.stacks.append(unless_custom(stack, about, list(link.rest)))
    strays = list(filter(_STRAY.search, checkpoint.tensors))
    if strays and not checkpoint.refusals:
        checkpoint.refusals.append(f"{listed(strays)}: part of a recurrent link that is incomplete")
    checkpoint.layers = find_layers(checkpoint.tensors, _NAMING)
    return checkpoint


def _n_step(link: _Link) -> Stack:
    """A child for each layer and direction holds cuDNN's matrices: w0, w1 and so on."""
    members = list(filter(None, map(_N_STEP_ARRAY.fullmatch, link.rest)))
    count, last = (max(int(member[group]) for member in members) for group in (1, 2))
    cell: Cell = "lstm" if last > 5 else "gru"
    if last < 2:
        found_in = "the link's class: NStepRNNTanh or NStepRNNReLU, perhaps with Bi"
        cell = link.facts.plain_cell("rnn_tanh", found_in, has_default=False)
    gates = GATES[cell]

    def joined(stem: str, first: int) -> Tensor:
        blocks = {gate: link.take(f"{stem}{first + index}") for index, gate in enumerate(gates)}
        return join_gates(Layout(), cell, blocks)

    cells = [
        CellWeights(*(joined(f"{child}/{kind}", at) for kind in "wb" for at in (0, len(gates))))
        for child in range(count + 1)
    ]
    step = 2 if _is_bidirectional(cells, link.facts) else 1
    layers = [cells[start : start + step] for start in range(0, len(cells), step)]
    return Stack.build(link.name, cell, layers)


def _is_bidirectional(cells: list[CellWeights], facts: StackFacts) -> bool:
    inputs, hidden = [cell.w.shape[-1] for cell in cells], cells[0].r.shape[-1]
    if inputs != [hidden, hidden]:
        return any(size != hidden for size in inputs[1:])
    # Two layers, or the two directions of one: the arrays are the same.
    if not facts.source.find(facts.name, "bidirectional") and (
        depth := facts.given("num_layers", lambda depth: depth in (1, 2))
    ):
        return bool(depth == 1)
    found_in = "Bi in the link's class: one layer of two directions has the shapes of two layers"
    return facts.ask("bidirectional", (False, True), found_in, has_default=False)


def _lstm(link: _Link) -> Stack:
    """Also StatelessLSTM, and StatefulZoneoutLSTM, which drops nothing outside training."""
    if "peep_i/W" in link.rest:
        raise Refused(
            f"{link.name} is a StatefulPeepholeLSTM. Its peepholes are whole matrices, "
            "which no other format has"
        )
    stored = [_by_gate(link, name) for name in ("upward/W", "lateral/W", "upward/b")]
    weights = undo_layout(Layout(lstm_gates="gifo"), "lstm", Stored(*stored))
    return Stack.build(link.name, "lstm", [[weights]])


def _by_gate(link: _Link, name: str) -> Tensor:
    """The link keeps the four gates of each unit together."""
    tensor = link.take(name)
    if not tensor.ndim or tensor.shape[0] % 4:
        raise Refused(f"{link.name}: {name} of shape {tensor.shape} cannot hold four gates")
    rows, *columns = tensor.shape
    return tensor.reshape(rows // 4, 4, *columns).derive(
        lambda array: array.swapaxes(0, 1).reshape(tensor.shape), tensor.shape
    )


def _gru(link: _Link) -> Stack:
    def joined(side: str, leaf: str) -> Tensor:
        blocks = {gate: link.take(f"{side}{end}/{leaf}") for gate, end in _GRU_SUFFIXES.items()}
        # Chainer's z weighs the candidate, and cuDNN's the old state: 1 - s(a) = s(-a).
        blocks["z"] = blocks["z"].derive(np.negative, blocks["z"].shape)
        return join_gates(Layout(), "gru", blocks)

    w, r, bw, br = (joined(side, leaf) for leaf in "Wb" for side in "WU")
    stack = Stack.build(link.name, "gru", [[CellWeights(w, r, bw, br)]])
    variant = Variant(reset_before=True)
    found_in = (
        "the link's class: true for StatelessGRU, and for L.GRU only if set_state is called "
        "before each sequence"
    )
    # Without a state, L.GRU skips its U layers, and so their biases. That of r is then unused.
    has_skipped_biases = br.load()[stack.shape.hidden_size :].any()
    if has_skipped_biases and not link.facts.ask("starts_with_state", (False, True), found_in):
        first_step = "a first step without the recurrent biases (L.GRU after reset_state)"
        variant = replace(variant, opaque=(first_step,))
    return replace(stack, variant=variant)


_READERS: dict[str, Callable[[_Link], Stack]] = {"NStep": _n_step, "LSTM": _lstm, "GRU": _gru}
