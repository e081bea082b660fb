"""Translates a tree or graph of ordinary modules for the cell recogniser.

The rnn package builds its cells so, and users change their parts; a class name proves nothing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.classes import has_own_code, is_inert_dropout
from cudnn_convert.frameworks.torch7.read.containers import MAX_NESTING, ROUTES, WrongInput, as_list
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.recogniser import Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import Cell, CellWeights, Variant

_MAX_MODULES = 300
_FUNCTIONS = {"nn.Sigmoid": "sigmoid", "nn.Tanh": "tanh", "nn.ReLU": "relu"}
_FUNCTIONS |= {name.replace("nn.", "cudnn."): function for name, function in _FUNCTIONS.items()}
_FUNCTIONS["nn.SoftSign"] = "softsign"
_MERGES = {"nn.CAddTable": "add", "nn.CMulTable": "multiply", "nn.CSubTable": "subtract"}
_WITH_NUMBER = {"nn.AddConstant": "add", "nn.MulConstant": "multiply"}


def recognise_step(
    module: LuaInstance, hidden: int, two_states: bool
) -> tuple[Cell, Variant, CellWeights]:
    """`module` maps {x, h} to h, or {x, h, c} to {h, c}. Raises `WrongInput` for any other cell."""
    x, previous = Term(), (Term(), Term()) if two_states else (Term(),)
    result = _Tracer(hidden).apply(module, [x, *previous])
    states = tuple(map(_term, as_list(result, 2) if two_states else [result]))
    for step in Recogniser(_term).steps(states[0]):
        if (step.x, step.previous, step.states) == (x, previous, states):
            try:
                weights = step.equations.build()
            except Refused as cause:
                raise WrongInput(str(cause)) from None
            if weights.r.shape[1] == hidden:
                return step.equations.cell, step.equations.variant, weights
    raise WrongInput("its equations are not those of a known cell")


def _term(value: Any) -> Term:
    if not isinstance(value, Term):
        raise WrongInput("it passes a table where a tensor is expected")
    return value


class _Tracer:
    def __init__(self, hidden: int) -> None:
        self.hidden, self.modules, self.depth = hidden, 0, 0

    def apply(self, module: LuaInstance, x: Any) -> Any:
        self.modules, self.depth = self.modules + 1, self.depth + 1
        if self.modules > _MAX_MODULES or self.depth > MAX_NESTING:
            raise WrongInput("it is far larger than a cell")
        if has_own_code(module):
            raise WrongInput(f"its {module.name} carries Lua code of its own")
        wire = ROUTES.get(module.name)
        y = wire(self.apply, module, x) if wire else self._compute(module, x)
        self.depth -= 1
        return y

    def _compute(self, module: LuaInstance, x: Any) -> Any:
        name = module.name
        if is_inert_dropout(module):
            return x
        if name in _MERGES and not module.flag("inplace"):
            return Term(_MERGES[name], tuple(map(_term, as_list(x))))
        if name == "nn.JoinTable" and _on_features(module):
            return Term("join", tuple(map(_term, as_list(x))))
        x = _term(x)
        if name in _FUNCTIONS:
            return Term(_FUNCTIONS[name], (x,))
        if name in ("nn.Linear", "nn.LinearNoBias"):
            bias = module.optional("bias") if name == "nn.Linear" else None
            biases = [terms.vector(bias)] if bias else []
            return terms.linear(x, Part(module.tensor("weight", 2)), *biases)
        if name == "nn.CMul":
            return Term("multiply", (x, terms.vector(module.tensor("weight"))))
        if name == "nn.SAdd":
            total = Term("add", (x, terms.number(module.number("addend"))))
            return Term("multiply", (total, terms.number(-1))) if module.flag("negate") else total
        is_copy = not module.flag("inplace")
        if name in _WITH_NUMBER and is_copy and isinstance(module.get("constant_scalar"), float):
            return Term(_WITH_NUMBER[name], (x, terms.number(module.number("constant_scalar"))))
        if name in ("nn.HardTanh", "nn.Clamp") and is_copy:
            return terms.clip(x, *(terms.number(module.number(k)) for k in ("min_val", "max_val")))
        if name == "nn.Narrow" and module.get("dimension") == 2 and x.kind != "blocks":
            start, length = module.integer("index", least=1) - 1, module.integer("length", least=1)
            return Term("slice", (x,), cut=Cut(start, start + length))
        if name == "nn.Reshape" and module.sizes("size")[1:] == [self.hidden]:
            count = module.sizes("size")[0]
            if count in (2, 3, 4):
                return Term("blocks", tuple(_block(x, Cut(at, parts=count)) for at in range(count)))
        if name == "nn.SplitTable" and x.kind == "blocks" and _on_blocks(module):
            return list(x.operands)
        raise WrongInput(f"it holds a {name}")


def _block(x: Term, cut: Cut, may_be_sum: bool = True) -> Term:
    """One gate's part. With dropout, the rnn package computes the gates apart and joins them."""
    if x.kind == "join" and len(x.operands) == cut.parts:
        return _term(x.operands[cut.start])
    if x.kind == "add" and may_be_sum:
        return replace(x, operands=tuple(_block(operand, cut, False) for operand in x.operands))
    return Term("slice", (x,), cut=cut)


def _on_features(join: LuaInstance) -> bool:
    return (join.get("dimension"), join.get("nInputDims")) in ((2, None), (1, 1), (-1, None))


def _on_blocks(split: LuaInstance) -> bool:
    return (split.get("dimension"), split.get("nInputDims")) in ((2, None), (1, 2))
