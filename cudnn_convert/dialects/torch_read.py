"""Finds the stacks among tensors that have torch.nn's names."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cudnn_convert.arrays import is_float
from cudnn_convert.checkpoint import Checkpoint, unique_name
from cudnn_convert.dialects.flat import read_buffer
from cudnn_convert.dialects.torch_metadata import Described
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts, StackFacts
from cudnn_convert.notes import Note, counted, listed
from cudnn_convert.rnn.stack import PLAIN_CELL, Cell, CellWeights, Stack
from cudnn_convert.settings import KEYS
from cudnn_convert.tensor import Tensor

PARTS = {
    "w": "weight_ih",
    "r": "weight_hh",
    "bw": "bias_ih",
    "br": "bias_hh",
    "projection": "weight_hr",
}
ROOT_NAME = "rnn"
"""For a stack whose tensors have no prefix."""

_MEMBER = re.compile(
    rf"(?:(?P<prefix>.*)\.)?(?P<part>{'|'.join(PARTS.values())})"
    r"(?:_l(?P<layer>0|[1-9][0-9]{0,5})(?P<reverse>_reverse)?)?",
    re.DOTALL,
)
_SLOT = re.compile(
    r"(^|\.)(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_inf|momentum_buffer|square_avg|acc_delta)(\.|$)"
)
_REPARAMETRISED = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?(_g|_v|_orig|_mask|\.original)")
_RECURRENT = re.compile(
    r"weight_(ih|hh)_l\d|_all_weight_values|recurrent_kernel|opaque_kernel|h2h_weight"
    r"|(lstm|gru|rnn)_cell/(gates/)?(kernel|weights)"
)
_WRAPPERS = re.compile(r"((state_dict|model_state_dict|model_state|module|_orig_mod)\.)+")
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.\w+$")

_Cells = dict[tuple[int, int], dict[str, Tensor]]


def read_state(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    facts: Facts,
    described: Mapping[str, Described],
) -> None:
    """Fills the checkpoint's stacks, other tensors, refusals and notes."""
    groups: dict[str, _Cells] = defaultdict(lambda: defaultdict(dict))
    single_cells = set()
    for name, tensor in _true_weights(checkpoint, tensors).items():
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
    _refuse_strays(checkpoint)
    extras = _by_prefix(checkpoint.tensors, groups)
    for prefix in dict.fromkeys([*(key for key in described if key in groups), *groups]):
        name = prefix or unique_name(ROOT_NAME, groups)
        try:
            stack = _stack(name, groups[prefix], facts.about(name), described.get(prefix))
        except Refused as fault:
            checkpoint.refusals.append(str(fault))
            continue
        checkpoint.stacks.append(stack)
        if prefix in single_cells:
            message = "a single cell, exported as a stack of one layer: its names gain _l0"
            checkpoint.export_notes.append(Note("changed", name, message))
        if extras[prefix] and prefix not in described:
            message = f"assumed torch.nn's equations, although it also has {listed(extras[prefix])}"
            checkpoint.notes.append(Note("assumed", name, message))
    _read_buffers(checkpoint, facts, alone=len(tensors) == 1)
    _hint_at_wrappers(checkpoint)


def note_lone_shard(checkpoint: Checkpoint, file: Path, remedy: str) -> None:
    """Shards are cut by size, so a stack's upper layers or reverse half may lie in the next."""
    if shard := _SHARD.search(file.name):
        message = f"{file.name} is one of {shard[1]} shards, and others may hold more of this stack"
        checkpoint.notes += [
            Note("left_out", stack.name, f"{message}: {remedy}") for stack in checkpoint.stacks
        ]


def is_stack_member(name: str) -> bool:
    return bool(_MEMBER.fullmatch(name.removesuffix("_raw")))


def _true_weights(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without optimizer slots, and with weight drop's `_raw` matrices in their places."""
    kept = {name: tensor for name, tensor in tensors.items() if not _SLOT.search(name)}
    if dropped := len(tensors) - len(kept):
        checkpoint.notes.append(Note("dropped", "", f"{counted(dropped, 'optimizer slot')}"))
    for raw in [name for name in kept if name.endswith("_raw") and is_stack_member(name)]:
        prefix, dot, leaf = raw[:-4].rpartition(".")
        # fastai keeps the true matrix on the wrapper, one level above the stack.
        wrapped = any(f"{prefix}{dot}module.weight_ih_l0{end}" in kept for end in ("", "_raw"))
        name = f"{prefix}{dot}{'module.' * wrapped}{leaf}"
        stale = "; the dropped-out copy is discarded" * (name in kept)
        checkpoint.notes.append(Note("merged", name, f"weight drop: taken from {raw}{stale}"))
        kept[name] = kept.pop(raw)
    return kept


def _refuse_strays(checkpoint: Checkpoint) -> None:
    if names := list(filter(_REPARAMETRISED.search, checkpoint.tensors)):
        checkpoint.refusals.append(
            f"{listed(names)}: a recurrent matrix is computed from these by weight norm, pruning "
            "or a parametrization. Remove that wrapper in PyTorch (remove_weight_norm, "
            "prune.remove, remove_parametrizations) and save again"
        )
    elif names := list(filter(_RECURRENT.search, checkpoint.tensors)):
        checkpoint.refusals.append(
            f"{listed(names)}: recurrent weights, but quantized or not under torch.nn's names. "
            "Convert the checkpoint that they came from"
        )


def _by_prefix(tensors: Mapping[str, Tensor], groups: Mapping[str, _Cells]) -> dict[str, list[str]]:
    """Other tensors inside each stack's own module, such as a custom cell's layer norms."""
    found: dict[str, list[str]] = {prefix: [] for prefix in groups}
    for name in tensors:
        prefix = name
        while prefix := prefix.rpartition(".")[0]:
            if prefix in found:
                found[prefix].append(name[len(prefix) + 1 :])
    return found


def _stack(name: str, cells: _Cells, facts: StackFacts, described: Described | None) -> Stack:
    depth, directions = (1 + max(key[axis] for key in cells) for axis in (0, 1))
    present = {"weight_ih", "weight_hh"}.union(*cells.values())
    if present & {"bias_ih", "bias_hh"}:
        present |= {"bias_ih", "bias_hh"}
    layers: list[list[CellWeights]] = [[] for _ in range(depth)]
    for layer in range(depth):
        for direction in range(directions):
            found = cells.get((layer, direction), {})
            if missing := sorted(present - found.keys()):
                names = listed([f"{part}_l{layer}{'_reverse' * direction}" for part in missing])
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


def _hint_at_wrappers(checkpoint: Checkpoint) -> None:
    matches = (_WRAPPERS.match(stack.name) for stack in checkpoint.stacks)
    for prefix in dict.fromkeys(match[0] for match in matches if match):
        flag = f"--rename {shlex.quote(prefix + '=')}"
        message = f"names keep the wrapper's prefix {prefix} unless you pass {flag}"
        checkpoint.export_notes.append(Note("hint", prefix, message))
