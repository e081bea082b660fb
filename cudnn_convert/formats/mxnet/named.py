"""Finds stacks by their arrays' names, where no symbol says how they are run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import fields, replace

from cudnn_convert.arrays import is_float
from cudnn_convert.checkpoint import Checkpoint, unique_name
from cudnn_convert.dialects.flat import USUAL_PACKING, read_buffer
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts, StackFacts
from cudnn_convert.formats.mxnet.weights import PARTS, VECTOR, Site, Weights, name_of
from cudnn_convert.notes import Note, listed
from cudnn_convert.rnn.infer import shapes_that_fit
from cudnn_convert.rnn.stack import Cell, CellWeights, Shape, Stack, Variant

_NUMBER = "(?P<layer>0|[1-9][0-9]{0,5})"
_PLACES = {
    "gluon": rf"(?P<prefix>|.*\.)_unfused\.{_NUMBER}\.(?:(?P<way>[lr])_cell\.)?",
    "pair": r"(?P<prefix>|.*\.)(?P<way>[lr])_cell\.",
    "numbered": rf"(?P<prefix>.*)(?P<way>[lr]){_NUMBER}_",
    "cell": r"(?P<prefix>.*)",
}
"""The forms of a cell's prefix."""
_WHOLE_WORDS = re.compile(r"|.*([_./0-9]|lstm|gru|rnn)", re.DOTALL | re.IGNORECASE)
"""What may stand before l0_ or r0_, which are also how cell0_ and layer0_ end."""
_MEMBER = re.compile(rf"(.*)(?:{'|'.join(PARTS.values())})", re.DOTALL)
_STRAY = re.compile(r"(h2h|h2r)(_[a-z])?[_.]weight\Z|i2h_[ifcorz]_weight\Z")
_VECTOR = re.compile(rf"(.*?)(?:{VECTOR}|rnn_param)", re.DOTALL)
_RECURRENT_WORD = re.compile("lstm|gru|rnn", re.IGNORECASE)
_OTHER_ROLE = re.compile(r"(bias|_b|gamma|beta|mean|var|alpha|scale)\Z|state|init|[hc]0")

_Grid = dict[tuple[int, int], str]
"""Prefixes of cells, by layer and direction."""


def cell_prefixes(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for match in map(_MEMBER.fullmatch, names) if match))


def group_cells(prefixes: Collection[str]) -> dict[tuple[str, str], _Grid]:
    """The cells of each stack, by the stack's prefix and the form of its names."""
    grids: dict[tuple[str, str], _Grid] = defaultdict(dict)
    for cell in prefixes:
        for form, pattern in _PLACES.items():
            if not (match := re.fullmatch(pattern, cell, re.DOTALL)):
                continue
            prefix, place = match["prefix"], match.groupdict()
            glued = form == "numbered" and not _WHOLE_WORDS.fullmatch(prefix)
            if not glued or all(f"{prefix}{way}0_" in prefixes for way in "lr"):
                position = int(place.get("layer") or 0), int(place.get("way") == "r")
                grids[prefix, form].setdefault(position, cell)
                break
    return grids


def read_cells(
    checkpoint: Checkpoint, weights: Weights, names: Iterable[str], facts: Facts, taken: set[str]
) -> None:
    """Appends the stacks among these arrays, and a refusal for each that is not whole."""
    for (prefix, form), grid in group_cells(dict.fromkeys(cell_prefixes(names))).items():
        try:
            for own_prefix, layers in _stacks_in(checkpoint, weights, prefix, form, grid):
                name = unique_name(name_of(own_prefix), taken)
                stack = _stack(name, weights, own_prefix, form, layers, facts.about(name))
                checkpoint.notes += _doubts_on_gate_order(stack, weights, layers[0][0])
                checkpoint.stacks.append(stack)
                taken.add(name)
        except Refused as fault:
            checkpoint.refusals.append(str(fault))


def read_vectors(
    checkpoint: Checkpoint, names: Container[str], facts: Facts, taken: set[str], *, any_name: bool
) -> None:
    """Takes the packed vectors among these arrays out of the other tensors."""
    tensors = checkpoint.tensors
    axes = {size for tensor in tensors.values() if tensor.ndim > 1 for size in tensor.shape}
    vectors = {}
    for key, tensor in tensors.items():
        if key not in names or tensor.ndim != 1 or tensor.size < 4 or not is_float(tensor.dtype):
            continue
        match = _VECTOR.fullmatch(key)
        prefix = match[1] if match and not facts.names(key) else key + "_"
        unexplained = any_name and tensor.size not in axes and not _OTHER_ROLE.search(key)
        likely = unexplained and (
            (len(tensors) == 1 and not checkpoint.stacks)
            or _RECURRENT_WORD.search(key)
            or _fits_given_sizes(key, tensor.size, facts)
        )
        if match or likely or facts.names(key):
            usable = prefix and _WHOLE_WORDS.fullmatch(prefix)
            vectors[key] = prefix if usable else f"{name_of(prefix)}_"
    neighbours = dict(tensors)
    for key, prefix in vectors.items():
        taken.add(name := unique_name(name_of(prefix), taken))
        site, vector = Site(prefix, (key,)), neighbours.pop(key)
        read_buffer(
            checkpoint,
            name,
            tensors.pop(key),
            facts,
            stated=USUAL_PACKING,
            neighbours=neighbours,
            sites=site,
        )
        neighbours[key] = vector


def refuse_strays(checkpoint: Checkpoint) -> None:
    strays = list(filter(_STRAY.search, checkpoint.tensors))
    if strays and not checkpoint.refusals:
        checkpoint.refusals.append(
            f"{listed(strays)}: recurrent weights, but of none of MXNet's own cells, or not "
            "complete. With its symbol, the whole model may still convert to .onnx"
        )


def _fits_given_sizes(name: str, length: int, facts: Facts) -> bool:
    settings = (facts.find(name, field.name) for field in fields(Shape))
    known = {setting.key: setting.value for setting in settings if setting}
    return "hidden_size" in known and bool(shapes_that_fit(length, known))


def _stacks_in(
    checkpoint: Checkpoint, weights: Weights, prefix: str, form: str, grid: _Grid
) -> list[tuple[str, list[list[str]]]]:
    """One stack; or one a layer, where cells that a user numbered make no uniform stack."""
    depths = sorted({layer for layer, _ in grid})
    layers = [[grid[n, way] for way in (0, 1) if (n, way) in grid] for n in depths]
    if lone := [cell for (n, way), cell in grid.items() if way and (n, 0) not in grid]:
        raise Refused(f"{name_of(lone[0])} is the backward half of a layer without a forward one")
    cells = [[weights.cell(cell) for cell in layer] for layer in layers]
    try:
        if depths != list(range(len(depths))):
            raise Refused(f"{name_of(prefix)} is not complete: it has the layers {depths}")
        Stack.build(name_of(prefix), _cell_by_shape(name_of(prefix), cells[0][0]), cells)
    except Refused as fault:
        if form != "numbered":
            raise
        message = f"read as one stack for each layer, because they make no single one ({fault})"
        checkpoint.notes.append(Note("caution", name_of(prefix), message))
        return [(layer[0], [layer]) for layer in layers]
    return [(prefix, layers)]


def _stack(
    name: str,
    weights: Weights,
    prefix: str,
    form: str,
    layers: Sequence[Sequence[str]],
    facts: StackFacts,
) -> Stack:
    cells = [[weights.cell(cell) for cell in layer] for layer in layers]
    arrays = weights.names_in(cell for layer in layers for cell in layer)
    marked = bool(weights.entries[arrays[0]][0].mark)
    cell = _cell_by_shape(name, cells[0][0])
    if cell == "rnn_tanh":
        cell = facts.plain_cell(*_default_activation(prefix, form, marked))
    stack = Stack.build(name, cell, cells)
    own_cell = form in ("cell", "pair") and cell == "lstm"
    return replace(
        stack,
        variant=_given_activations(facts) if own_cell else Variant(),
        go_backwards=not stack.shape.bidirectional and bool(facts.given("go_backwards")),
        origins=facts.origins,
        sites=Site(prefix, arrays),
    )


def _doubts_on_gate_order(stack: Stack, weights: Weights, first_cell: str) -> list[Note]:
    """MXNet's examples write their own LSTM with the symbol API, and put the candidate second."""
    name = first_cell + PARTS["w"]
    first, *other_gates = weights.entries[name]
    if stack.cell != "lstm" or not first.mark or other_gates or "lstm" in first_cell.lower():
        return []
    advice = "Only the symbol tells: put PREFIX-symbol.json beside the file"
    if re.fullmatch(r"l\d+_", first_cell):
        raise Refused(
            f"{name} is named as in MXNet's hand-written LSTM examples, whose gates have another "
            f"order than its library's. {advice}"
        )
    message = f"assumed the gate order of MXNet's library, not that of its examples. {advice}"
    return [Note("assumed", stack.name, message)]


def _cell_by_shape(name: str, first: CellWeights) -> Cell:
    cells: Mapping[float, Cell] = {4: "lstm", 3: "gru", 1: "rnn_tanh"}
    hidden = (first.projection or first.r).shape[-1:]
    gates = first.r.shape[0] / hidden[0] if first.r.ndim == 2 and any(hidden) else 0
    if gates not in cells:
        raise Refused(f"{name}: a recurrent matrix of shape {first.r.shape} fits no cuDNN cell")
    return cells[gates]


def _default_activation(prefix: str, form: str, marked: bool) -> tuple[Cell, str]:
    unstated = "only a symbol states it, and"
    if match := re.search("rnn_(tanh|relu)", prefix):
        return "rnn_relu" if match[
            1
        ] == "relu" else "rnn_tanh", f"{unstated} FusedRNNCell's default prefix is its mode"
    # Exports have marks as the symbol API's files do, but Gluon numbers its blocks.
    if form == "gluon" or (form == "numbered" and (not marked or re.search(r"rnn\d+_$", prefix))):
        return "rnn_relu", f"{unstated} ReLU is gluon.rnn.RNN's default"
    return "rnn_tanh", f"{unstated} tanh is RNNCell's default"


def _given_activations(facts: StackFacts) -> Variant:
    """Gluon's LSTMCell, unlike its LSTM layer, takes other activations."""
    activation = facts.given("activation", lambda name: name != "tanh")
    gates = facts.given("recurrent_activation", lambda name: name != "sigmoid")
    return Variant(activation, gates or "sigmoid")
