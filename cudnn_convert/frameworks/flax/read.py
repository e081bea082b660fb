"""Finds flax.linen's cells and layers in a tree of variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import ACTIVATIONS, Facts, StackFacts
from cudnn_convert.checkpoint.named_layers import Naming, find_layers
from cudnn_convert.checkpoint.scopes import Scopes, stack_name, unless_custom
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.flax import cells
from cudnn_convert.frameworks.flax.file import read_leaves
from cudnn_convert.graph.layers import Embedding, Linear
from cudnn_convert.rnn.layout import Stored, join_gates, undo_layout
from cudnn_convert.rnn.stack import GATES, Cell, CellWeights, Stack, Variant

# No convolutions: a kernel of more axes may be a ConvTranspose's or a DenseGeneral's.
_NAMING = Naming(
    "/",
    {
        "kernel": "weight",
        "embedding": "weight",
        "scale": "weight",
        "bias": "bias",
        "mean": "running_mean",
        "var": "running_var",
    },
    {"kernel": Linear, "embedding": Embedding},
    transposes_linear=True,
)
_COLLECTION = re.compile(r"^(params/)?(params|batch_stats)/")
_TRAINING_STATE = ("opt_state", "step")
_SIGNS: dict[Cell, tuple[str, str]] = {
    "lstm": ("ig/kernel", "hg/kernel"),
    "gru": ("iz/kernel", "hz/kernel"),
    "rnn_tanh": ("i/kernel", "h/kernel"),
}
_STRAY = re.compile(r"(^|/)(h[ifgorzn]|dense_h|hh)/kernel(/value)?$")


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    tensors = checkpoint.tensors = _variables(checkpoint)
    scopes = Scopes(tensors, "/")
    places = _places(tensors, scopes)
    for scope, (cell, paths) in places.items():
        about = facts.about(stack_name(scope, places))
        try:
            layer = [_take_cell(tensors, scopes, cell, each) for each in paths]
            stack = _with_options(Stack.build(about.name, cell, [layer]), about)
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        extras = [name for name in scopes.under(scope) if name in tensors]
        checkpoint.stacks.append(unless_custom(stack, about, extras))
    strays = list(filter(_STRAY.search, tensors))
    if strays and not checkpoint.refusals:
        checkpoint.refusals.append(
            f"{listed(strays)}: recurrent weights, but not of flax.linen's LSTMCell, "
            "OptimizedLSTMCell, GRUCell or SimpleCell, which alone are read"
        )
    checkpoint.layers = find_layers(tensors, _NAMING)
    return checkpoint


def _variables(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By their paths in the model: a layer's parameters and statistics stand together."""
    leaves = read_leaves(checkpoint.path)
    is_train_state = any(keys[0] == "params" for keys in leaves)
    tensors: dict[str, Tensor] = {}
    dropped = []
    for keys, tensor in leaves.items():
        if is_train_state and keys[0] in _TRAINING_STATE:
            dropped.append(keys[0])
        elif isinstance(tensor, int | float):  # a model may need a mean or a scale for its inputs
            dropped.append(f"{'/'.join(keys)}={tensor}")
        elif not isinstance(tensor, Tensor):
            dropped.append("/".join(keys))
        else:
            # A TrainState's params may be the whole dict of collections.
            name = _COLLECTION.sub("", "/".join(keys))
            if tensors.setdefault(name, tensor) is not tensor:
                raise Refused(f"{checkpoint.path} has two arrays that are called {name}")
    if dropped:
        message = f"not weights: {listed(list(dict.fromkeys(dropped)), 500)}"
        checkpoint.notes.append(Note("dropped", "", message))
    return tensors


def _places(tensors: Mapping[str, Tensor], scopes: Scopes) -> dict[str, tuple[Cell, list[str]]]:
    """For the path of each recurrent layer, its cell and the path of each direction's weights."""
    found = {
        name.removesuffix(sign).rstrip("/"): cell
        for name in tensors
        for cell, (sign, partner) in _SIGNS.items()
        if f"/{name}".endswith(f"/{sign}") and name.removesuffix(sign) + partner in tensors
    }

    def shapes(path: str) -> list[tuple[int, ...]]:
        return [tensors[name].shape for name in scopes.under(path)]

    places = {}
    for path, cell in found.items():
        wrapper, _, attribute = path.rpartition("/")
        parent = wrapper.rpartition("/")[0]
        pair = [scopes.join(parent, direction) for direction in cells.DIRECTIONS]
        is_pair = path in pair and shapes(pair[0]) == shapes(pair[1])
        if is_pair and len(scopes.under(parent)) == 2 * len(scopes.under(path)):
            places[parent] = cell, pair
        elif attribute == "cell" and scopes.under(wrapper) == scopes.under(path):
            places[wrapper] = cell, [path]
        else:
            places[path] = cell, [path]
    return places


def _take_cell(tensors: dict[str, Tensor], scopes: Scopes, cell: Cell, path: str) -> CellWeights:
    def take(leaf: str) -> Tensor:
        name = scopes.join(path, leaf)
        if name not in tensors:
            raise Refused(f"a recurrent cell is not complete: the file lacks {name}")
        return tensors.pop(name)

    by_gate = {gate: list(map(take, cells.leaves(cell, gate))) for gate in GATES[cell]}
    kernel, recurrent, bias = (
        join_gates(cells.LAYOUT, cell, {gate: parts[index] for gate, parts in by_gate.items()})
        for index in range(3)
    )
    candidate_bias = take(cells.CANDIDATE_BIAS) if cell == "gru" else None
    return undo_layout(cells.LAYOUT, cell, Stored(kernel, recurrent, bias, candidate_bias))


def _with_options(stack: Stack, facts: StackFacts) -> Stack:
    """A tree holds none of its modules' arguments."""
    if not stack.shape.bidirectional:
        found_in = "reverse=True in nn.RNN, or the cell's place in an nn.Bidirectional"
        choices = (True, False) if stack.name.endswith("backward_rnn") else (False, True)
        stack = replace(stack, go_backwards=facts.ask("go_backwards", choices, found_in))
    found_in = "the activation_fn argument of the cell"
    if stack.cell in ("lstm", "gru"):
        activation = facts.ask("activation", ACTIVATIONS, found_in)
        found_in = "the gate_fn argument of the cell"
        gates = facts.ask("recurrent_activation", ("sigmoid", "hard_sigmoid"), found_in)
        variant = Variant(recurrent_activation=gates)
    else:
        activation, variant = facts.plain_activation("tanh", found_in), Variant()
        if facts.ask("residual", (False, True), "the residual argument of SimpleCell"):
            variant = Variant(opaque=("a residual connection inside the cell",))
        if activation == "relu":
            stack = replace(stack, shape=replace(stack.shape, cell="rnn_relu"))
    if activation != stack.activation:
        variant = replace(variant, activation=activation)
    return replace(stack, variant=replace(variant, hard_sigmoid_slope=cells.HARD_SIGMOID_SLOPE))
