"""A small class for each cell that torch.nn lacks."""

from __future__ import annotations

from cudnn_convert.frameworks.pytorch.write.module.layers import ACTIVATIONS
from cudnn_convert.frameworks.pytorch.write.module.primitives import hard_sigmoid
from cudnn_convert.frameworks.pytorch.write.module.source import SourceFile
from cudnn_convert.frameworks.pytorch.write.syntax import (
    INDENT,
    Code,
    call,
    definition_lines,
    statement_lines,
)
from cudnn_convert.graph.nodes import Unsupported
from cudnn_convert.rnn.stack import GATES, CellWeights, Stack

_Lines = list[tuple[str, object]]
"""Statements, each as what precedes the expression, and the expression."""


def cell_constructor(file: SourceFile, stack: Stack, weights: CellWeights) -> Code:
    """Adds the class of one of the stack's cells to the file, and gives a call of it."""
    sizes = {"inputs": weights.w.shape[1], "hidden": stack.shape.hidden_size}
    if weights.projection:
        sizes["projected"] = stack.shape.proj_size
    parameters = ["self", *(f"{name}: int" for name in sizes)]
    step = {"lstm": _lstm, "gru": _gru}.get(stack.cell, _plain)(stack, weights)
    kind = stack.cell.partition("_")[0].upper()
    lines = [
        "class {name}(nn.Module):",
        f'{INDENT}"""One step. `driven` is the input\'s part of the gates, biases included."""',
        "",
        *definition_lines("__init__", parameters, "None", 1),
        *_lines([("", "super().__init__()"), *_attributes(stack, weights)]),
        "",
        f"{INDENT}def forward(self, driven: Tensor, fed_back: Tensor, state: list) -> list:",
        *_lines(step),
    ]
    return call(file.define(f"Custom{kind}Cell", "\n".join(lines)), *sizes.values())


def _lines(statements: _Lines) -> list[str]:
    return [line for prefix, code in statements for line in statement_lines(prefix, str(code), 2)]


def _attributes(stack: Stack, weights: CellWeights) -> _Lines:
    gates = len(GATES[stack.cell])
    rows = Code(f"{gates} * hidden" if gates > 1 else "hidden")
    output = "projected" if weights.projection else "hidden"

    def linear(inputs: str, outputs: object, has_bias: object) -> Code:
        return call("nn.Linear", Code(inputs), outputs, bias=None if has_bias else False)

    lines: _Lines = [
        ("self.state_sizes = ", f"[{', '.join([output, 'hidden'][: stack.state_count])}]"),
        ("self.from_input = ", linear("inputs", rows, weights.bw)),
        ("self.from_state = ", linear(output, rows, weights.br)),
    ]
    if weights.projection:
        lines.append(("self.projection = ", linear("hidden", Code(output), False)))
    if weights.peepholes:
        lines.append(("self.peepholes = ", "nn.Parameter(torch.zeros(3, hidden))"))
    return lines


def _activated(stack: Stack, name: str, x: str) -> Code:
    code = Code(x, 6) if " " in x else Code(x)
    if name == "hard_sigmoid":
        return hard_sigmoid(code, stack.variant.hard_sigmoid_slope)
    if name not in ACTIVATIONS:
        raise Unsupported(f"the activation {name}")
    return ACTIVATIONS[name](code)


def _gate(stack: Stack, x: str) -> Code:
    return _activated(stack, stack.variant.recurrent_activation, x)


def _plain(stack: Stack, _: CellWeights) -> _Lines:
    return [
        (
            "return ",
            f"[{_activated(stack, stack.activation, 'driven + self.from_state(fed_back)')}]",
        )
    ]


def _gru(stack: Stack, weights: CellWeights) -> _Lines:
    lines: _Lines = [("x_r, x_z, x_n = ", "driven.chunk(3, dim=1)")]
    if stack.variant.reset_before:
        lines.append(("r_weight, z_weight, n_weight = ", "self.from_state.weight.chunk(3)"))
        if weights.br:
            lines.append(("x_r, x_z, x_n = ", "(driven + self.from_state.bias).chunk(3, dim=1)"))
            del lines[0]
        parts = "F.linear(fed_back, r_weight)", "F.linear(fed_back, z_weight)"
        candidate = "x_n + F.linear(r * fed_back, n_weight)"
    else:
        lines.append(("h_r, h_z, h_n = ", "self.from_state(fed_back).chunk(3, dim=1)"))
        parts, candidate = ("h_r", "h_z"), "x_n + r * h_n"
    return [
        *lines,
        ("r = ", _gate(stack, f"x_r + {parts[0]}")),
        ("z = ", _gate(stack, f"x_z + {parts[1]}")),
        ("n = ", _activated(stack, stack.activation, candidate)),
        ("return ", "[(1 - z) * n + z * state[0]]"),
    ]


def _lstm(stack: Stack, weights: CellWeights) -> _Lines:
    i, f, o = (
        f"{gate} + self.peepholes[{row}] * c" if weights.peepholes else gate
        for row, gate in enumerate("ifo")
    )
    lines: _Lines = [
        ("c = ", "state[1]"),
        ("i, f, g, o = ", "(driven + self.from_state(fed_back)).chunk(4, dim=1)"),
        ("i = ", _gate(stack, i)),
        ("f = ", _gate(stack, f)),
        ("c = ", f"f * c + i * {_activated(stack, stack.activation, 'g')}"),
    ]
    if (bound := stack.variant.cell_clip) is not None:
        lines.append(("c = ", Code("c").method("clamp", -float(bound), float(bound))))
    h = f"o * {_activated(stack, stack.activation, 'c')}"
    h = f"self.projection({h})" if weights.projection else h
    return [*lines, ("o = ", _gate(stack, o)), ("return ", f"[{h}, c]")]
