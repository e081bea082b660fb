"""Finds stacks by their arrays' names, where no symbol says how they are run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import fields, replace

from cudnn_convert.checkpoint.buffers import USUAL_PACKING, read_buffer
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.read.arrays import (
    PARTS,
    VECTOR,
    MxnetSite,
    NamedArrays,
    name_of,
)
from cudnn_convert.frameworks.mxnet.read.cell_facts import (
    NamedCells,
    ask_activations,
    ask_gate_order,
    ask_one_stack,
    ask_standard_cell,
)
from cudnn_convert.rnn.infer import shapes_that_fit
from cudnn_convert.rnn.layout import Layout, Stored, undo_layout
from cudnn_convert.rnn.stack import Cell, CellWeights, Shape, Stack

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
_STRAY = re.compile(r"(h2h|h2r)(_[a-z]+)?[_.]weight\Z|i2h_[ifcorz]_weight\Z")
_VECTOR = re.compile(rf"(.*?)(?:{VECTOR}|rnn_param)", re.DOTALL)
_RECURRENT_WORD = re.compile("lstm|gru|rnn", re.IGNORECASE)
_OTHER_ROLE = re.compile(r"(bias|_b|gamma|beta|mean|var|alpha|scale)\Z|state|init|[hc]0")

_Grid = dict[tuple[int, int], str]
"""Prefixes of cells, by layer and direction."""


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
    checkpoint: Checkpoint, weights: NamedArrays, names: Iterable[str], taken: set[str]
) -> None:
    """Appends the stacks among these arrays, and a refusal for each that is not whole."""
    prefixes = dict.fromkeys(match[1] for match in map(_MEMBER.fullmatch, names) if match)
    for (prefix, form), grid in group_cells(prefixes).items():
        try:
            parts = [NamedCells(prefix, _layers(grid), form, weights)]
            if not _is_one_stack(checkpoint, parts[0], grid, unique_name(name_of(prefix), taken)):
                parts = [NamedCells(layer[0], [layer], "cell", weights) for layer in _layers(grid)]
            for named in parts:
                name = unique_name(name_of(named.prefix), taken)
                checkpoint.stacks.append(_stack(checkpoint, named, name))
                taken.add(name)
        except Refused as error:
            checkpoint.refusals.append(str(error))


def read_vectors(
    checkpoint: Checkpoint, names: Container[str], taken: set[str], *, any_name: bool
) -> None:
    """Takes the packed vectors among these arrays out of the other tensors."""
    tensors, facts = checkpoint.tensors, checkpoint.facts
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
    others = dict(tensors)
    for key, prefix in vectors.items():
        name, site = unique_name(name_of(prefix), taken), MxnetSite(prefix, (key,))
        taken.add(name)
        vector = others.pop(key)
        del tensors[key]
        stack = read_buffer(
            checkpoint, name, vector, facts, stated=USUAL_PACKING, neighbours=others, sites=site
        )
        others[key] = vector
        if stack:
            checkpoint.stacks[-1] = _with_given_clip(stack, facts.about(name))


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


def _layers(grid: _Grid) -> list[list[str]]:
    if lone := [cell for (n, way), cell in grid.items() if way and (n, 0) not in grid]:
        raise Refused(f"{name_of(lone[0])} is the backward half of a layer without a forward one")
    depths = sorted({layer for layer, _ in grid})
    return [[grid[n, way] for way in (0, 1) if (n, way) in grid] for n in depths]


def _is_one_stack(checkpoint: Checkpoint, named: NamedCells, grid: _Grid, name: str) -> bool:
    """Cells that a user numbered need not make one."""
    cells = named.weights.cells(named.layers)
    depths = sorted({layer for layer, _ in grid})
    try:
        if depths != list(range(len(depths))):
            raise Refused(f"{name} is not complete: it has the layers {depths}")
        shape = Stack.build(name, _cell_by_shape(name, cells[0][0]), cells).shape
    except Refused as error:
        if named.form != "numbered":
            raise
        message = f"read as one stack for each layer, because they make no single one ({error})"
        checkpoint.notes.append(Note("changed", name, message))
        return False
    return named.form != "numbered" or ask_one_stack(named, shape, checkpoint.facts.about(name))


def _stack(checkpoint: Checkpoint, named: NamedCells, name: str) -> Stack:
    about, cells = checkpoint.facts.about(name), named.weights.cells(named.layers)
    shape = Stack.build(name, _cell_by_shape(name, cells[0][0]), cells).shape
    cell, variant = ask_activations(named, shape, about)
    layout = Layout(lstm_gates=ask_gate_order(named, shape, about))
    if not ask_standard_cell(named, shape, about):
        checkpoint.refusals.append(
            f"{name} is not one of MXNet's own cells. With its symbol, the whole model may still "
            "convert to .onnx"
        )
    if layout != Layout():
        stored = [[Stored(c.w, c.r, c.bw, c.br, c.projection) for c in row] for row in cells]
        cells = [[undo_layout(layout, cell, own) for own in row] for row in stored]
    stack = replace(
        Stack.build(name, cell, cells),
        variant=variant,
        go_backwards=not shape.bidirectional and bool(about.given("go_backwards")),
        origins=about.origins,
        sites=MxnetSite(named.prefix, named.weights.names_in(named.cells)),
    )
    return _with_given_clip(stack, about)


def _with_given_clip(stack: Stack, about: StackFacts) -> Stack:
    """Without the user's word there is none, as on a CPU, where MXNet ignores the option."""
    clip = about.given("cell_clip") if stack.cell == "lstm" else None
    if clip is None or clip <= 0:
        return stack
    return replace(stack, variant=replace(stack.variant, cell_clip=clip))


def _cell_by_shape(name: str, first: CellWeights) -> Cell:
    cells: Mapping[float, Cell] = {4: "lstm", 3: "gru", 1: "rnn_tanh"}
    hidden = (first.projection or first.r).shape[-1:]
    gates = first.r.shape[0] / hidden[0] if first.r.ndim == 2 and any(hidden) else 0
    if gates not in cells:
        raise Refused(f"{name}: a recurrent matrix of shape {first.r.shape} fits no cuDNN cell")
    return cells[gates]
