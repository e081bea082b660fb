"""Finds the stacks among tensors that have torch.nn's names."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from cudnn_convert.checkpoint.buffers import read_buffer
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.scopes import Scopes, stack_name
from cudnn_convert.checkpoint.settings import KEYS, set_flags
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch.file.metadata import Described
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.strays import paddle_refusal, stray_refusal
from cudnn_convert.frameworks.pytorch.read.wrappers import Unwrapper
from cudnn_convert.rnn.stack import PLAIN_CELL, Cell, CellWeights, Stack, Variant

PARTS = {
    "w": "weight_ih",
    "r": "weight_hh",
    "bw": "bias_ih",
    "br": "bias_hh",
    "projection": "weight_hr",
}

_MEMBER = re.compile(
    rf"(?:(?P<prefix>.*)\.)?(?P<part>{'|'.join(PARTS.values())})"
    r"(?:_l(?P<layer>0|[1-9][0-9]{0,5})(?P<reverse>_reverse)?)?",
    re.DOTALL,
)
_SLOT = re.compile(
    r"(^|\.)(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_inf|momentum_buffer|square_avg|acc_delta)(\.|$)"
)
_SLOT_OWNER = re.compile(r"opt|state\.|weight|bias")
_OUTER_PREFIX = re.compile(r"((state_dict|model_state_dict|model_state|module|_orig_mod)\.)+")

_Cells = dict[tuple[int, int], dict[str, Tensor]]


def read_state(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], facts: Facts, evidence: Evidence
) -> None:
    """Fills the checkpoint's stacks, other tensors, refusals and notes."""
    if refusal := paddle_refusal(tensors, checkpoint.metadata.get("format")):
        checkpoint.refusals.append(refusal)
        checkpoint.tensors = dict(tensors)
        return
    for path, kind in evidence.lone_matrices.items():
        facts.about(path).stated("layer", kind)
    described = evidence.described
    groups: dict[str, _Cells] = defaultdict(lambda: defaultdict(dict))
    single_cells = set()
    state = _without_slots(checkpoint, tensors)
    checkpoint.notes += Unwrapper(state, evidence, facts).unwrap_all()
    for name, tensor in state.items():
        member = _MEMBER.fullmatch(name)
        if not member:
            checkpoint.tensors[name] = tensor
            continue
        prefix = member["prefix"] or ""
        cell = groups[prefix][int(member["layer"] or 0), int(bool(member["reverse"]))]
        if cell.setdefault(member["part"], tensor) is not tensor:
            checkpoint.refusals.append(f"{name} stands beside a tensor of the same role")
        if member["layer"] is None:
            single_cells.add(prefix)
    if refusal := stray_refusal(checkpoint.tensors):
        checkpoint.refusals.append(refusal)
    # A single integer, such as a count of steps, is no part of a cell.
    weights = [name for name, t in checkpoint.tensors.items() if t.ndim or is_float(t.dtype)]
    scopes = Scopes({*weights, *groups, *evidence.modules} - {""}, ".")
    for prefix in dict.fromkeys([*(key for key in described if key in groups), *groups]):
        name = stack_name(prefix, groups)
        try:
            stack = _stack(name, groups[prefix], facts.about(name), described.get(prefix))
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        own_code = evidence.own_code.get(prefix)
        if own_code or prefix not in described:
            # What else lies in the stack's module, such as a custom cell's layer norms.
            extras = [other.removeprefix(f"{prefix}.") for other in scopes.under(prefix)]
            stack = _unless_custom(stack, facts.about(name), extras, own_code)
        checkpoint.stacks.append(stack)
        if prefix in single_cells:
            message = "a single cell, exported as a stack of one layer: its names gain _l0"
            checkpoint.export_notes.append(Note("changed", name, message))
    _read_buffers(checkpoint, facts, alone=len(tensors) == 1)
    _hint_at_prefixes(checkpoint)


def member_name(part: str, layer: int, direction: int) -> str:
    """As in `weight_ih_l0_reverse`."""
    return f"{part}_l{layer}_reverse" if direction else f"{part}_l{layer}"


def is_stack_member(name: str) -> bool:
    return bool(_MEMBER.fullmatch(name.removesuffix("_raw")))


def _without_slots(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    kept = {name: tensor for name, tensor in tensors.items() if not _is_slot(name)}
    if slots := [name for name in tensors if name not in kept]:
        message = f"{counted(len(slots), 'optimizer slot')}: {listed(slots, 2)}"
        checkpoint.notes.append(Note("dropped", "", message))
    return kept


def _is_slot(name: str) -> bool:
    """A model may have a buffer of such a name too, but a slot's path names what it belongs to."""
    return bool(_SLOT.search(name) and _SLOT_OWNER.search(name))


def _unless_custom(
    stack: Stack, facts: StackFacts, extras: list[str], own_code: str | None
) -> Stack:
    """People write cells with torch.nn's names and their own equations. Those get a departure."""
    if extras and not facts.given("standard_cell"):
        flag = set_flags(stack.name, {"standard_cell": True})
        departure = (
            f"parts of its own ({listed(extras)}; if they leave the cell's equations alone, "
            f"pass {flag})"
        )
        return replace(stack, variant=Variant(opaque=(departure,)))
    found_in = f"what {own_code} computes: true only if that is torch.nn's cell"
    if own_code and not facts.ask("standard_cell", (True,), found_in, has_default=False):
        return replace(stack, variant=Variant(opaque=("equations of its own",)))
    return stack


def _stack(name: str, cells: _Cells, facts: StackFacts, described: Described | None) -> Stack:
    depth = 1 + max(layer for layer, _ in cells)
    directions = 1 + max(direction for _, direction in cells)
    present = {"weight_ih", "weight_hh"}.union(*cells.values())
    if present & {"bias_ih", "bias_hh"}:
        present |= {"bias_ih", "bias_hh"}
    layers: list[list[CellWeights]] = [[] for _ in range(depth)]
    for layer in range(depth):
        for direction in range(directions):
            found = cells.get((layer, direction), {})
            if missing := sorted(present - found.keys()):
                names = listed([member_name(part, layer, direction) for part in missing])
                raise Refused(f"{name} is not a complete stack: it lacks {names}")
            parts = {part: found[leaf] for part, leaf in PARTS.items() if leaf in found}
            layers[layer].append(CellWeights(**parts))
    stack = Stack.build(name, _cell(name, layers[0][0], facts, described), layers)
    backwards = described.go_backwards if described else None
    if described and described.direction_unknown:
        backwards = facts.ask("go_backwards", (False, True), "go_backwards in the original layer")
    elif backwards is None and not stack.shape.bidirectional:
        backwards = facts.given("go_backwards")
    return replace(
        stack,
        go_backwards=bool(backwards),
        batch_first=described.batch_first if described else None,
        origins=facts.origins,
    )


def _cell(name: str, first: CellWeights, facts: StackFacts, described: Described | None) -> Cell:
    hidden = (first.projection or first.r).shape[-1:]
    gates = first.r.shape[0] / hidden[0] if first.r.ndim == 2 and any(hidden) else 0
    if gates in (3, 4):
        return "lstm" if gates == 4 else "gru"
    if gates != 1:
        raise Refused(f"{name}: a recurrent matrix of shape {first.r.shape} fits no torch.nn cell")
    if not described:
        return facts.plain_cell("rnn_tanh", "the nonlinearity argument of nn.RNN or nn.RNNCell")
    cell: Cell = "rnn_relu" if described.cell == "rnn_relu" else "rnn_tanh"
    if described.cell_assumed or described.cell == PLAIN_CELL:
        found_in = "the activation of the original layer"
        return facts.plain_cell(cell, found_in, has_default=described.cell_assumed)
    return cell


def _read_buffers(checkpoint: Checkpoint, facts: Facts, *, alone: bool) -> None:
    """A vector is a packed buffer if --set names it, or describes the file's only tensor."""
    for name, tensor in list(checkpoint.tensors.items()):
        described = alone and any(facts.find(name, key) for key in KEYS)
        if is_float(tensor.dtype) and tensor.ndim == 1 and (described or facts.names(name)):
            del checkpoint.tensors[name]
            read_buffer(checkpoint, name, tensor, facts, neighbours=checkpoint.tensors)


def _hint_at_prefixes(checkpoint: Checkpoint) -> None:
    names = [*(stack.name for stack in checkpoint.stacks), *checkpoint.tensors]
    matches = (_OUTER_PREFIX.match(stack.name) for stack in checkpoint.stacks)
    for prefix in dict.fromkeys(match[0] for match in matches if match):
        flag = f"--rename {shlex.quote(prefix + '=')}"
        message = f"names keep the wrapper's prefix {prefix} unless you pass {flag}"
        if not all(name.startswith(prefix) for name in names):
            message += ". Other weights lie outside it, so load the export with strict=False"
        checkpoint.export_notes.append(Note("hint", prefix, message))
