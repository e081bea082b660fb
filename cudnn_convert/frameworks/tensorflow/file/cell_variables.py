"""TensorFlow 1's cells: their variables' names in 0.12, 1.1 and 1.15, to weights and back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from cudnn_convert.core.names import natural_order
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.layout import (
    Layout,
    Stored,
    apply_layout,
    join_gates,
    split_gates,
    undo_layout,
)
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack

Kind = Literal["lstm", "rnn", "gru", "cudnn_gru", "other"]

FUSED = Layout(lstm_gates="igfo", matrices="columns", fused=True, biases="sum")
OPAQUE = "opaque_kernel"
NAMELESS_LSTM = "cudnn_compatible_nameless_lstm"
"""Our scope for variables of an object that has a CudnnLSTM's shapes, and no name of its own."""

_KERNEL, _BIAS = "(?:kernel|weights|Linear/Matrix)", "(?:bias|biases|Linear/Bias)"
_ROLES = {
    "input_kernel": f"candidate/input_projection/{_KERNEL}",
    "input_bias": f"candidate/input_projection/{_BIAS}",
    "hidden_kernel": f"candidate/hidden_projection/{_KERNEL}",
    "hidden_bias": f"candidate/hidden_projection/{_BIAS}",
    "gates_kernel": f"[Gg]ates/{_KERNEL}|w_ru",
    "gates_bias": f"[Gg]ates/{_BIAS}|b_ru",
    "candidate_kernel": f"[Cc]andidate/{_KERNEL}|w_c",
    "candidate_bias": f"[Cc]andidate/{_BIAS}|b_c",
    "projection": f"projection/{_KERNEL}|W_P_[0-9]{{1,6}}",
    "peephole_i": "w_i_diag|W_I_diag|wci",
    "peephole_f": "w_f_diag|W_F_diag|wcf",
    "peephole_o": "w_o_diag|W_O_diag|wco",
    "stale": "bias_cudnn_[01]",
    "kernel": f"{_KERNEL}|W(?:_[0-9]{{1,6}})?",
    "bias": f"{_BIAS}|B|b",
}
_LEAF = re.compile(
    r"(?:\A|/)(?:"
    + "|".join(f"(?P<{role}>{leaf})" for role, leaf in _ROLES.items())
    + r")(?:/part_[0-9]{1,6})?\Z"  # a frozen graph keeps the parts of a partitioned variable
)
_KINDS: dict[Kind, str] = {
    "lstm": "(basic_|cudnn_compatible_)?lstm_(block_|fused_)?cell|lstm_block_wrapper"
    "|(Basic)?LSTM(Block|BlockFused|Fused)?Cell",
    "rnn": "basic_rnn_cell|BasicRNNCell",
    "gru": "gru_(block_)?cell|GRU(Block)?Cell(V2)?",
    "cudnn_gru": "cudnn_compatible_gru_cell",
}
_REQUIRED_ROLES: dict[Kind, set[str]] = {
    "lstm": {"kernel", "bias"},
    "rnn": {"kernel", "bias"},
    "gru": {"gates_kernel", "gates_bias", "candidate_kernel", "candidate_bias"},
    "cudnn_gru": {f"{p}_{r}" for p in ("gates", "input", "hidden") for r in ("kernel", "bias")},
}
_PEEPHOLES = ("peephole_i", "peephole_f", "peephole_o")
# Scopes that are no standard cell's own.
_CELL_CLASS = re.compile(r"(?i)(lstm|gru|rnn|sru|nas).*cell(_[0-9]+)?\Z")
_OTHER_CLASS = re.compile(r"(?i)norm|gru|sru|nas|rnn_?cell|conv|coupled|phased")
_LSTM_NAME = re.compile(
    r"(?i)((bi|fw|bw|forward|backward|encoder|decoder)_?)?lstm(_?(fw|bw|layer))?(_?[0-9]+)?"
)
_CELL_PLACE = re.compile(r"(rnn|/fw|/bw|multi_rnn_cell/cell_[0-9]+)\Z")
_OTHER_LAYER = re.compile(r"(?i)dense|logit|out|proj|fc|linear|soft|att|fully|wrapper|layer|embed")
_PLACE = re.compile(
    r"(?P<scope>.*?)"
    r"(?:(?:\A|/)cell_(?P<level>[0-9]{1,6})/(?:bidirectional_rnn|BiRNN)(?=/(?:fw|bw))"
    r"|(?<=stack_bidirectional_rnn)/cell_(?P<static_level>[0-9]{1,6})(?=/(?:fw|bw)))?"
    r"(?:(?:\A|/)(?P<way>fw|bw|FW|BW)(?:/\w+_wrapper)*|_(?P<old_way>FW|BW))?"
    r"(?:(?:\A|/)(?:multi_rnn_cell/cell_|MultiRNNCell/Cell)(?P<layer>[0-9]{1,6}))?",
    re.DOTALL,
)


@dataclass(frozen=True, eq=False)
class NamedCell:
    """The variables under one cell's scope."""

    scope: str
    kind: Kind
    roles: Mapping[str, list[str]]
    """Several names are the row shards of one matrix."""
    extras: tuple[str, ...] = ()
    """Variables in the scope that no standard cell has."""
    by_name: bool = True
    """Whether the scope is a standard cell's own name, so that the kind is no guess."""

    @property
    def names(self) -> list[str]:
        return [*(name for names in self.roles.values() for name in names), *self.extras]

    @property
    def class_scope(self) -> str:
        return self.scope.rpartition("/")[2]

    @property
    def is_canonical(self) -> bool:
        return self.class_scope.startswith("cudnn_compatible_")

    @property
    def is_named_as_class(self) -> bool:
        return bool(_CELL_CLASS.search(self.class_scope))

    @property
    def options(self) -> frozenset[str]:
        """The arguments that change the result, of the classes that give their scope this name."""
        if self.is_canonical or self.kind == "cudnn_gru":
            return frozenset()
        is_block = self.by_name and re.search(r"(?i)block|fused", self.class_scope)
        options = set() if is_block else {"activation"}
        if self.kind == "lstm":
            options.add("forget_bias")
        if self.kind == "lstm" and not self.class_scope.lower().startswith("basic"):
            options.add("cell_clip")
        if "projection" in self.roles:
            options.add("proj_clip")
        return frozenset(options)

    @property
    def can_be_reused(self) -> bool:
        """Before TensorFlow 1.2 brought these names, each use of a cell got its own variables."""
        return any(re.search(r"/(kernel|w_ru)(/part_[0-9]+)?\Z", name) for name in self.names)

    @property
    def clips_by_default(self) -> bool:
        """Whether it is a block LSTM under the names of TensorFlow 0.12 or 1.1."""
        is_block = self.kind == "lstm" and re.search(r"(?i)block|fused", self.class_scope)
        return bool(is_block) and not any(name.endswith("/kernel") for name in self.names)


@dataclass
class CellGroup:
    """Cells whose scopes say that they belong together."""

    name: str
    cells: dict[tuple[int, int], NamedCell]
    """By layer and direction."""
    two_way: bool = False
    """Whether the scopes name directions."""
    towers: bool = False
    """Whether each direction is a stack by itself. cuDNN's layers read both directions."""
    numbered: bool = False
    """Whether the scopes number the layers."""

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells.values() for name in cell.names]

    @property
    def owner(self) -> str:
        """The scope of the cuDNN layer, if this is its canonical copy."""
        return re.sub(r"(\A|/)(rnn|stack_bidirectional_rnn)\Z", "", self.name)


def find_cells(
    tensors: Mapping[str, Tensor], is_lstm: Mapping[str, bool] | None = None
) -> list[NamedCell]:
    """`is_lstm` says of each matrix that a graph multiplies by whether it is an LSTM's."""
    scopes: dict[str, dict[str, list[str]]] = {}
    leaves = {name: leaf for name in tensors if (leaf := _LEAF.search(name))}
    for name in sorted(leaves, key=natural_order):
        roles = scopes.setdefault(name[: leaves[name].start()], {})
        roles.setdefault(str(leaves[name].lastgroup), []).append(name)
    found = (_classify(scope, roles, tensors, is_lstm or {}) for scope, roles in scopes.items())
    cells = {cell.scope: cell for cell in found if cell}
    known = {name for cell in cells.values() for name in cell.names}
    for name in tensors:
        steps = name.split("/")
        outer = ("/".join(steps[:depth]) for depth in range(len(steps) - 1, 0, -1))
        scope = next((scope for scope in outer if scope in cells), "")
        if scope and name not in known:
            cells[scope] = replace(cells[scope], extras=(*cells[scope].extras, name))
    return list(cells.values())


def cell_tail(name: str) -> str | None:
    """The end of a standard cell's variable name, from the cell's own scope on."""
    leaf = _LEAF.search(name)
    own = name[: leaf.start()].rpartition("/")[2] if leaf else ""
    return own + leaf[0] if leaf and _kind_named(own) else None


def _kind_named(scope: str) -> Kind | None:
    return next(
        (k for k, name in _KINDS.items() if re.fullmatch(f"({name})(_[0-9]+)?", scope)), None
    )


def has_lstm_shape(kernel: Tensor) -> bool:
    shape = kernel.shape
    return len(shape) == 2 and shape[1] % 4 == 0 and shape[0] > shape[1] // 4


def _classify(
    scope: str,
    roles: dict[str, list[str]],
    tensors: Mapping[str, Tensor],
    is_lstm: Mapping[str, bool],
) -> NamedCell | None:
    parent, _, last = scope.rpartition("/")
    if last == NAMELESS_LSTM:
        return NamedCell(scope, "lstm", roles, by_name=False)
    if kind := _kind_named(last):
        return NamedCell(scope, kind, roles)
    if "hidden_kernel" in roles or {"gates_kernel", "candidate_kernel"} <= roles.keys():
        return NamedCell(scope, "cudnn_gru" if "hidden_kernel" in roles else "gru", roles)
    kernel = roles.get("kernel", [""])[0]
    if is_lstm.get(kernel):
        return NamedCell(scope, "lstm", roles)
    fits = bool(kernel) and has_lstm_shape(tensors[kernel])
    if _CELL_CLASS.search(last):
        plain = fits and not _OTHER_CLASS.search(last)
        return NamedCell(scope, "lstm" if plain else "other", roles, by_name=False)
    in_place = _CELL_PLACE.search(parent) and not _OTHER_LAYER.search(last)
    is_likely = fits and "bias" in roles and (in_place or _LSTM_NAME.fullmatch(last))
    if is_likely and kernel not in is_lstm:
        return NamedCell(scope, "lstm", roles, by_name=False)
    return None


def group_cells(cells: list[NamedCell]) -> list[CellGroup]:
    groups: dict[tuple[object, ...], list[CellGroup]] = {}
    for cell in cells:
        parent = cell.scope.rpartition("/")[0]
        place = _PLACE.fullmatch(parent)
        assert place  # every part is optional
        name, level, layer = place["scope"], place["level"] or place["static_level"], place["layer"]
        way = (place["way"] or place["old_way"] or "").lower()
        if level and layer:
            name, level = f"{name}/cell_{level}", None
        if not (way or layer):
            own = cell.class_scope
            bare = re.search(r"(?i)rnn(_[0-9]+)?\Z", parent) and not re.search(r"[0-9]\Z", own)
            name = parent if bare else cell.scope
        key = (int(level or layer or 0), int(way == "bw"))
        numbered = bool(level or layer)
        alike = groups.setdefault((name, bool(way), bool(level), numbered), [])
        group = next((group for group in alike if key not in group.cells), None)
        if group is None:
            group = CellGroup(name or "rnn", {}, bool(way), bool(way and layer), numbered)
            alike.append(group)
        group.cells[key] = cell
    return [group for alike in groups.values() for group in alike]


def read_cell(cell: NamedCell, tensors: Mapping[str, Tensor], forget_bias: float) -> CellWeights:
    if cell.kind == "other":
        raise Refused(f"{cell.scope} is a kind of cell that has no cuDNN or torch.nn equivalent")
    required = _REQUIRED_ROLES[cell.kind]
    allowed = {*required, "projection", "stale", *_PEEPHOLES} if cell.kind == "lstm" else required
    odd = [name for role in cell.roles if role not in allowed for name in cell.roles[role]]
    if odd := [*odd, *cell.extras]:
        raise Refused(f"{cell.scope} is no standard cell: it also has {listed(odd, 3)}")
    expected = {*required, *_PEEPHOLES} if cell.roles.keys() & _PEEPHOLES else required
    if missing := sorted(expected - cell.roles.keys()):
        raise Refused(f"{cell.scope} is incomplete: it lacks its {missing[0].replace('_', ' ')}")
    parts = {role: _joined([tensors[name] for name in names]) for role, names in cell.roles.items()}
    for role, part in parts.items():
        if part.ndim != (2 if role.endswith(("kernel", "projection")) else 1):
            raise Refused(f"{cell.roles[role][0]} has the shape {part.shape}, which fits no cell")
    if cell.kind in ("gru", "cudnn_gru"):
        return undo_layout(FUSED, "gru", _stored_gru(cell, parts))
    kind: Cell = "lstm" if cell.kind == "lstm" else "rnn_tanh"
    stored = Stored(parts["kernel"], None, parts["bias"], None, parts.get("projection"))
    weights = undo_layout(replace(FUSED, forget_bias=forget_bias), kind, stored)
    if "peephole_i" not in parts:
        return weights
    rows = [parts[role].reshape(1, parts[role].size) for role in _PEEPHOLES]
    return replace(weights, peepholes=concatenate(rows))


def _joined(shards: list[Tensor]) -> Tensor:
    return concatenate(shards) if shards[1:] else shards[0]


def _stored_gru(cell: NamedCell, parts: Mapping[str, Tensor]) -> Stored:
    """A GRU's reset and update gates are one variable, and its candidate is one or two more."""
    if cell.kind == "gru":
        kernel, bias = parts["candidate_kernel"], parts["candidate_bias"]
    else:
        kernel = concatenate([parts["input_kernel"], parts["hidden_kernel"]])
        bias = parts["input_bias"]
    hidden = bias.size
    if parts["gates_kernel"].shape != (kernel.shape[0], 2 * hidden):
        raise Refused(f"{cell.scope}: its gates and its candidate differ in size")

    def whole(gates: Tensor, candidate: Tensor) -> Tensor:
        axis = gates.ndim - 1
        reset, update = gates.slice(0, hidden, axis), gates.slice(hidden, gates.shape[axis], axis)
        return join_gates(FUSED, "gru", {"r": reset, "z": update, "n": candidate})

    biases = whole(parts["gates_bias"], bias), parts.get("hidden_bias")
    return Stored(whole(parts["gates_kernel"], kernel), None, *biases)


def store_stack(stack: Stack, scope: str, forget_bias: float | None = None) -> dict[str, Tensor]:
    """The variables of `dynamic_rnn` over a MultiRNNCell, or of `stack_bidirectional_dynamic_rnn`.

    Without a forget bias, the cells have the names that a cuDNN layer's Saver gives them.
    """
    tensors: dict[str, Tensor] = {}
    for layer, direction, weights in stack.cells():
        place = f"rnn/multi_rnn_cell/cell_{layer}"
        if stack.shape.bidirectional:
            way = "bw" if direction else "fw"
            place = f"stack_bidirectional_rnn/cell_{layer}/bidirectional_rnn/{way}"
        prefix = "/".join(filter(None, (scope, place, cell_scope(stack, forget_bias))))
        leaves = _store_cell(stack, weights, forget_bias or 0.0)
        tensors |= {f"{prefix}/{leaf}": tensor for leaf, tensor in leaves.items()}
    return tensors


def cell_scope(stack: Stack, forget_bias: float | None) -> str:
    if stack.cell == "gru":
        return "gru_cell" if stack.variant.reset_before else "cudnn_compatible_gru_cell"
    if stack.cell != "lstm":
        return "basic_rnn_cell"
    if forget_bias is None:
        return "cudnn_compatible_lstm_cell"
    return "lstm_cell" if stack.shape.proj_size or stack.has_peepholes else "basic_lstm_cell"


def _store_cell(stack: Stack, weights: CellWeights, forget_bias: float) -> dict[str, Tensor]:
    stored = apply_layout(replace(FUSED, forget_bias=forget_bias), stack, weights)
    assert stored.bias
    if stack.cell != "gru":
        leaves = {"kernel": stored.kernel, "bias": stored.bias}
        if stored.projection:
            leaves["projection/kernel"] = stored.projection
        if weights.peepholes:
            for row, gate in enumerate("ifo"):
                peephole = weights.peepholes.slice(row, row + 1).astype(stack.dtype)
                leaves[f"w_{gate}_diag"] = peephole.reshape(peephole.size)
        return leaves
    kernel, bias = (split_gates(FUSED, "gru", part) for part in (stored.kernel, stored.bias))
    leaves = {
        "gates/kernel": concatenate([kernel["r"], kernel["z"]], 1),
        "gates/bias": concatenate([bias["r"], bias["z"]]),
    }
    if stored.recurrent_bias is None:
        return leaves | {"candidate/kernel": kernel["n"], "candidate/bias": bias["n"]}
    inputs, rows = weights.w.shape[1], stored.kernel.shape[0]
    return leaves | {
        "candidate/input_projection/kernel": kernel["n"].slice(0, inputs),
        "candidate/input_projection/bias": bias["n"],
        "candidate/hidden_projection/kernel": kernel["n"].slice(inputs, rows),
        "candidate/hidden_projection/bias": stored.recurrent_bias,
    }
