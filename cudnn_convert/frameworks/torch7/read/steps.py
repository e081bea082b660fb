"""Recognises a cell in a tree or graph of ordinary modules, by the equations that it computes.

The rnn package builds its cells so, and users change their parts; a class name proves nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.torch7.file.objects import Instance
from cudnn_convert.frameworks.torch7.read.wiring import (
    MAX_NESTING,
    WIRING,
    Misfit,
    as_list,
    has_own_code,
    is_inert_dropout,
)
from cudnn_convert.rnn.layout import Layout, join_gates
from cudnn_convert.rnn.stack import GATES, Cell, CellWeights, Variant

_MAX_MODULES = 300
_FUNCTIONS = {"nn.Sigmoid": "sigmoid", "nn.Tanh": "tanh", "nn.ReLU": "relu"}
_FUNCTIONS |= {name.replace("nn.", "cudnn."): function for name, function in _FUNCTIONS.items()}
_MERGES = {"nn.CAddTable": "add", "nn.CMulTable": "multiply", "nn.CSubTable": "subtract"}


@dataclass(frozen=True, eq=False)
class _Term:
    """A value inside one step, as the operation that made it."""

    operation: str
    operands: tuple[_Term, ...] = ()
    weight: Tensor | None = None
    bias: Tensor | None = None
    blocks: int = 0


_X, _H, _C = _Term("x"), _Term("h"), _Term("c")


def recognise_step(
    step: Instance, hidden: int, two_states: bool
) -> tuple[Cell, Variant, CellWeights]:
    """`step` maps {x, h} to h, or {x, h, c} to {h, c}. Raises `Misfit` for any other cell."""
    tracer = _Tracer(hidden)
    if two_states:
        return _lstm(*map(_term, as_list(tracer.apply(step, [_X, _H, _C]), 2)))
    h = _term(tracer.apply(step, [_X, _H]))
    return _gru(h) if h.operation == "add" else _plain(h)


def _term(value: Any) -> _Term:
    if not isinstance(value, _Term):
        raise Misfit("it passes a table where a tensor is due")
    return value


class _Tracer:
    def __init__(self, hidden: int) -> None:
        self.hidden, self.modules, self.depth = hidden, 0, 0

    def apply(self, module: Instance, x: Any) -> Any:
        self.modules, self.depth = self.modules + 1, self.depth + 1
        if self.modules > _MAX_MODULES or self.depth > MAX_NESTING:
            raise Misfit("it is far larger than a cell")
        if has_own_code(module):
            raise Misfit(f"its {module.name} carries Lua code of its own")
        wire = WIRING.get(module.name)
        y = wire(self.apply, module, x) if wire else self._compute(module, x)
        self.depth -= 1
        return y

    def _compute(self, module: Instance, x: Any) -> Any:
        name = module.name
        if is_inert_dropout(module):
            return x
        if name in _MERGES and not module.flag("inplace"):
            return _Term(_MERGES[name], tuple(map(_term, as_list(x))))
        if name == "nn.JoinTable" and _on_features(module):
            return _Term("join", tuple(map(_term, as_list(x))))
        x = _term(x)
        if name in _FUNCTIONS:
            return _Term(_FUNCTIONS[name], (x,))
        if name in ("nn.Linear", "nn.LinearNoBias"):
            bias = module.optional("bias") if name == "nn.Linear" else None
            return self._linear(x, module.tensor("weight", 2), bias)
        if name == "nn.CMul":
            return _Term("scale", (x,), module.tensor("weight").reshape(1, self.hidden))
        if name == "nn.SAdd" and module.number("addend") == -1 and module.flag("negate"):
            return _Term("complement", (x,))
        if name == "nn.Reshape" and module.sizes("size")[1:] == [self.hidden]:
            return _Term("blocks", (x,), blocks=module.sizes("size")[0])
        if name == "nn.SplitTable" and x.blocks in (2, 3, 4) and _on_blocks(module):
            return [self._block(x.operands[0], index, x.blocks) for index in range(x.blocks)]
        raise Misfit(f"it holds a {name}")

    def _linear(self, x: _Term, weight: Tensor, bias: Tensor | None) -> _Term:
        if bias and bias.shape != weight.shape[:1]:
            raise Misfit("a bias does not fit its matrix")
        if x.operation != "join" or x.operands not in ((_X, _H), (_H, _X)):
            return _Term("linear", (x,), weight, bias)
        columns = weight.shape[1]
        cut = self.hidden if x.operands[0] is _H else columns - self.hidden
        first = _Term("linear", x.operands[:1], weight.slice(0, cut, 1), bias)
        second = _Term("linear", x.operands[1:], weight.slice(cut, columns, 1))
        return _Term("add", (first, second))

    def _block(self, x: _Term, index: int, count: int) -> _Term:
        """One gate's part of a value that holds `count` gates side by side."""
        if x.operation == "join" and len(x.operands) == count:
            return x.operands[index]
        if x.operation == "add" and all(part.operation != "add" for part in x.operands):
            return _Term("add", tuple(self._block(part, index, count) for part in x.operands))
        if x.operation != "linear" or not x.weight or x.weight.shape[0] != count * self.hidden:
            raise Misfit("its gates are not cut from one product")
        rows = index * self.hidden, (index + 1) * self.hidden
        return replace(x, weight=x.weight.slice(*rows), bias=x.bias and x.bias.slice(*rows))


def _on_features(join: Instance) -> bool:
    return (join.get("dimension"), join.get("nInputDims")) in ((2, None), (1, 1), (-1, None))


def _on_blocks(split: Instance) -> bool:
    return (split.get("dimension"), split.get("nInputDims")) in ((2, None), (1, 2))


def _operands(term: _Term, operation: str, count: int) -> tuple[_Term, ...]:
    if term.operation != operation or len(term.operands) != count:
        raise Misfit("its equations are not those of a known cell")
    return term.operands


def _pair(term: _Term, operation: str, is_first: Callable[[_Term], bool]) -> tuple[_Term, _Term]:
    """The operands of a sum or product, in whichever order they stand."""
    first, second = _operands(term, operation, 2)
    if not is_first(first) and not is_first(second):
        raise Misfit("its equations are not those of a known cell")
    return (first, second) if is_first(first) else (second, first)


def _is(operation: str) -> Callable[[_Term], bool]:
    return lambda term: term.operation == operation


def _gate(term: _Term, function: str, *inputs: _Term) -> list[_Term]:
    """The weighted terms, one for each of `inputs`, whose sum goes into `function`."""
    (total,) = _operands(term, function, 1)
    parts = _operands(total, "add", len(inputs))
    by_input = {part.operands[0]: part for part in parts if part.weight}
    kinds = [by_input[x].operation if x in by_input else None for x in inputs]
    if kinds != ["linear", "linear", "scale"][: len(inputs)]:
        raise Misfit("a gate has other inputs than a known cell's")
    return [by_input[x] for x in inputs]


def _weights(cell: Cell, gates: list[list[_Term]]) -> CellWeights:
    """From the input and the recurrent term of each gate, in cuDNN's order."""
    parts: list[Tensor | None] = []
    for side in (0, 1):
        terms = dict(zip(GATES[cell], (gate[side] for gate in gates), strict=True))
        matrix = join_gates(Layout(), cell, {k: t.weight for k, t in terms.items() if t.weight})
        zeros = Tensor.full((matrix.shape[0] // len(gates),), 0.0, matrix.dtype)
        bias = join_gates(Layout(), cell, {k: t.bias or zeros for k, t in terms.items()})
        parts += [matrix, bias if any(term.bias for term in terms.values()) else None]
    w, bw, r, br = parts
    assert w and r
    return CellWeights(w, r, bw, br)


def _plain(h: _Term) -> tuple[Cell, Variant, CellWeights]:
    if h.operation not in _FUNCTIONS.values():
        raise Misfit("its equations are not those of a known cell")
    cell: Cell = "rnn_relu" if h.operation == "relu" else "rnn_tanh"
    variant = Variant(activation="sigmoid" if h.operation == "sigmoid" else None)
    return cell, variant, _weights(cell, [_gate(h, h.operation, _X, _H)])


def _lstm(h: _Term, c: _Term) -> tuple[Cell, Variant, CellWeights]:
    output, squashed = _pair(h, "multiply", _is("sigmoid"))
    kept, added = _pair(c, "add", lambda term: _C in term.operands)
    _, forget = _pair(kept, "multiply", lambda term: term is _C)
    admit, candidate = _pair(added, "multiply", _is("sigmoid"))
    if _operands(squashed, "tanh", 1) != (c,):
        raise Misfit("its output does not come from its cell state")
    peeping = len(output.operands[0].operands) == 3
    i, f, o = (
        _gate(gate, "sigmoid", _X, _H, *[state] * peeping)
        for gate, state in ((admit, _C), (forget, _C), (output, c))
    )
    weights = _weights("lstm", [i, f, _gate(candidate, "tanh", _X, _H), o])
    if peeping:
        rows = [row for gate in (i, f, o) if (row := gate[2].weight)]
        weights = replace(weights, peepholes=concatenate(rows))
    return "lstm", Variant(), weights


def _gru(h: _Term) -> tuple[Cell, Variant, CellWeights]:
    if any(term.operation == "tanh" for term in h.operands):  # n + z * (h - n)
        candidate, change = _pair(h, "add", _is("tanh"))
        update, difference = _pair(change, "multiply", _is("sigmoid"))
        fits = _operands(difference, "subtract", 2) == (_H, candidate)
    else:  # z * h + (1 - z) * n
        kept, added = _pair(h, "add", lambda term: _H in term.operands)
        _, update = _pair(kept, "multiply", lambda term: term is _H)
        candidate, rest = _pair(added, "multiply", _is("tanh"))
        fits = _operands(rest, "complement", 1) == (update,)
    driven, fed_back = _pair(
        candidate.operands[0], "add", lambda t: t.operation == "linear" and t.operands == (_X,)
    )
    reset_before = fed_back.operation == "linear"
    gated = fed_back.operands[0] if reset_before else fed_back
    reset, other = _pair(gated, "multiply", _is("sigmoid"))
    state = other if reset_before else _operands(other, "linear", 1)[0]
    if not fits or state is not _H:
        raise Misfit("its equations are not those of a known cell")
    gates = [_gate(gate, "sigmoid", _X, _H) for gate in (reset, update)]
    gates.append([driven, fed_back if reset_before else other])
    return "gru", Variant(reset_before=reset_before), _weights("gru", gates)
