"""A small class for each cell that torch.nn lacks."""

from __future__ import annotations

from collections import Counter
from functools import partial

from cudnn_convert.frameworks.pytorch.write.module.layers import ACTIVATIONS
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.module.primitives import WRITERS, hard_sigmoid
from cudnn_convert.frameworks.pytorch.write.syntax import (
    INDENT,
    Code,
    binary,
    call,
    definition_lines,
    statement_lines,
)
from cudnn_convert.graph import functional
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.nodes import Primitive, Unsupported, all_nodes
from cudnn_convert.rnn.stack import GATES, CellWeights, Stack

_Lines = list[tuple[str, object]]
"""Statements, each as what precedes the expression, and the expression."""


def cell_constructor(f: MethodBody, layer: Recurrent, weights: CellWeights) -> Code:
    """Adds the class of one of the stack's cells to the file, and gives a call of it."""
    stack, step = layer.stack, _StepWriter(f, layer)
    sizes = {"inputs": weights.w.shape[1], "hidden": stack.shape.hidden_size}
    if weights.projection:
        sizes["projected"] = stack.shape.proj_size
    parameters = ["self", *(f"{name}: int" for name in sizes)]
    {"lstm": _lstm, "gru": _gru}.get(stack.cell, _plain)(step, weights)
    kind = stack.cell.partition("_")[0].upper()
    lines = [
        "class {name}(nn.Module):",
        f'{INDENT}"""One step. `driven` is the input\'s part of the gates, biases included."""',
        "",
        *definition_lines("__init__", parameters, "None", 1),
        *_lines([("", "super().__init__()"), *_attributes(stack, weights)]),
        "",
        f"{INDENT}def forward(self, driven: Tensor, fed_back: Tensor, state: list) -> list:",
        *_lines(step.lines),
    ]
    return call(f.file.define(f"Custom{kind}Cell", "\n".join(lines)), *sizes.values())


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


class _StepWriter:
    """Collects the statements of a cell's forward method."""

    def __init__(self, outer: MethodBody, layer: Recurrent) -> None:
        self.stack, self._activations = layer.stack, layer.activations
        self.lines: _Lines = []
        self._f = MethodBody(outer.graph, outer.owner, Counter())
        self._f.path = "part"

    def add(self, prefix: str, code: object) -> None:
        self.lines.append((prefix, code))

    def gate(self, x: str) -> Code:
        return self.activated(x, self.stack.variant.recurrent_activation)

    def activated(self, x: str, name: str = "") -> Code:
        """By default with the activation of the candidate and the output."""
        name = name or self.stack.activation
        left, _, right = x.partition(" + ")
        code = binary(Code(left), "+", Code(right)) if right else Code(x)
        if name == "hard_sigmoid":
            return hard_sigmoid(code, self.stack.variant.hard_sigmoid_slope)
        if name in ACTIVATIONS and name not in self._activations:
            return ACTIVATIONS[name](code)
        return self._traced(name, code)

    def _traced(self, name: str, x: Code) -> Code:
        """An activation that torch has no function for, written from its primitives."""
        f, function = self._f, self._activations.get(name, functional.ACTIVATIONS.get(name))
        if function is None:
            raise Unsupported(f"the activation {name}")
        given = f.graph.fresh("gate", f.graph.dtype, ["batch", self.stack.shape.hidden_size])
        with f.graph.recording() as recorded:
            result = function(given)
        nodes = [node for node in all_nodes(recorded) if isinstance(node, Primitive)]
        f.uses.update([result, *(value for node in nodes for value in node.used_values())])
        f.bind(given, x if f.uses[given] == 1 else f.assign(x))
        for node in nodes:
            f.define(node.outputs[0], partial(WRITERS[node.kind], f, node))
        code = f.variable(result)
        self.lines += [(each.prefix, each.expression) for each in f.statements]
        f.statements.clear()
        return code


def _plain(step: _StepWriter, _: CellWeights) -> None:
    step.add("return ", f"[{step.activated('driven + self.from_state(fed_back)')}]")


def _gru(step: _StepWriter, weights: CellWeights) -> None:
    if step.stack.variant.reset_before:
        driven = "(driven + self.from_state.bias)" if weights.br else "driven"
        step.add("x_r, x_z, x_n = ", f"{driven}.chunk(3, dim=1)")
        step.add("r_weight, z_weight, n_weight = ", "self.from_state.weight.chunk(3)")
        parts = "F.linear(fed_back, r_weight)", "F.linear(fed_back, z_weight)"
        candidate = "x_n + F.linear(r * fed_back, n_weight)"
    else:
        step.add("x_r, x_z, x_n = ", "driven.chunk(3, dim=1)")
        step.add("h_r, h_z, h_n = ", "self.from_state(fed_back).chunk(3, dim=1)")
        parts, candidate = ("h_r", "h_z"), "x_n + r * h_n"
    step.add("r = ", step.gate(f"x_r + {parts[0]}"))
    step.add("z = ", step.gate(f"x_z + {parts[1]}"))
    step.add("n = ", step.activated(candidate))
    step.add("return ", "[(1 - z) * n + z * state[0]]")


def _lstm(step: _StepWriter, weights: CellWeights) -> None:
    i, f, o = (
        f"{gate} + self.peepholes[{row}] * c" if weights.peepholes else gate
        for row, gate in enumerate("ifo")
    )
    step.add("c = ", "state[1]")
    step.add("i, f, g, o = ", "(driven + self.from_state(fed_back)).chunk(4, dim=1)")
    step.add("i = ", step.gate(i))
    step.add("f = ", step.gate(f))
    step.add("c = ", f"f * c + {binary(Code('i'), '*', step.activated('g'))}")
    if (bound := step.stack.variant.cell_clip) is not None:
        step.add("c = ", Code("c").method("clamp", -float(bound), float(bound)))
    step.add("o = ", step.gate(o))
    h = binary(Code("o"), "*", step.activated("c"))
    step.add("return ", f"[{call('self.projection', h) if weights.projection else h}, c]")
