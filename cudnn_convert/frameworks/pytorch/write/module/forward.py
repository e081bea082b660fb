"""Writes the forward method of a model, and of each model inside it, node by node."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch.write.module import indexing, sizes
from cudnn_convert.frameworks.pytorch.write.module.layers import path_of, write_layer
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.module.placeholders import (
    placeholder_call,
    shape_docstring,
)
from cudnn_convert.frameworks.pytorch.write.module.primitives import WRITERS
from cudnn_convert.frameworks.pytorch.write.module.recurrent import write_recurrent
from cudnn_convert.frameworks.pytorch.write.module.source import ModelClass
from cudnn_convert.frameworks.pytorch.write.syntax import Code, call, definition_lines, literal
from cudnn_convert.graph import layers, shaping
from cudnn_convert.graph.nodes import (
    LayerCall,
    Loop,
    ModelCall,
    Node,
    Primitive,
    Unsupported,
    Value,
)
from cudnn_convert.graph.tracing import Graph

_TUPLE_WRITERS = {"Split": indexing.split, "TopK": indexing.top_k}
_MOST_UNPACKED = 2
"""Further results are taken from their tuple by index, which keeps the line short."""


def write_forward(
    graph: Graph,
    owner: ModelClass,
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    nesting: int = 0,
    optional: Sequence[Value] = (),
) -> str:
    """Adds the method to its class, and gives its name. `optional` inputs default to zeros."""
    f = MethodBody(graph, owner, _count_uses(nodes, inputs, outputs))
    names = [f.add_parameter(x, _parameter_name(x, nesting)) for x in inputs]
    for x in optional:
        f.add("if ", Code(f"{f.tensor(x)} is None"), ":")
        with f.indented():
            shape = (f.size(x, axis) for axis in range(x.rank))
            f.add(f"{f.tensor(x)} = ", f.zeros(shape, x.dtype))
    _NodeWriter(f, nesting).write(nodes)

    def result() -> Code:
        return literal(tuple(map(f.tensor, outputs))) if outputs[1:] else f.tensor(outputs[0])

    code = f.fitted(result, len("return "))
    is_short_tuple = outputs[1:] and len(code.text) < 70
    f.add("return ", Code(code.text[1:-1]) if is_short_tuple else code)
    types = ("Tensor | None = None" if x in optional else "Tensor" for x in inputs)
    parameters = ["self", *(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))]
    gives = "tuple[Tensor, ...]" if outputs[1:] else "Tensor"
    lines = definition_lines("forward", parameters, gives, 1)
    if not nesting:
        lines += shape_docstring(names, inputs, outputs)
    return owner.method("\n".join([*lines, *f.lines()]))


def _parameter_name(value: Value, nesting: int) -> str:
    if not nesting or value.graph.is_state(value):
        return value.name
    return "mask" if value.dtype.kind == "b" else "inputs"


def _count_uses(
    nodes: Iterable[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Counter[Value]:
    """Asking for a size that is fixed, or that an input has too, is no use of a value."""
    known = {dim for x in inputs for dim in x.dims} - {None}
    uses = Counter(outputs)
    for node in nodes:
        if isinstance(node, Loop):
            uses += _count_uses(node.body, inputs, [*node.body_outputs, *filter(None, node.inputs)])
        elif isinstance(node, Primitive) and node.kind == "Shape":
            x = node.first_input
            dims = [x.dims[axis] for axis in shaping.measured_axes(node)]
            if not all(isinstance(dim, int) or dim in known for dim in dims):
                uses[x] += 1
        else:
            uses.update(node.used_values())
    return uses


class _NodeWriter:
    def __init__(self, f: MethodBody, nesting: int) -> None:
        self.f, self.nesting = f, nesting

    def write(self, nodes: Sequence[Node]) -> None:
        for model, group in itertools.groupby(nodes, self._model_of):
            if model:
                self._nested_model(model, list(group))
                continue
            for node in group:
                self.f.path = path_of(node) if isinstance(node, LayerCall) else node.scope.path
                try:
                    self._node(node)
                except Unsupported as cause:
                    raise Refused(
                        f"{node.scope.path} has no exact form in PyTorch: {cause}. ONNX can hold it"
                    ) from None

    def _model_of(self, node: Node) -> ModelCall | None:
        return next(iter(node.scope.models[self.nesting :]), None)

    def _node(self, node: Node) -> None:
        if isinstance(node, Loop):
            self._loop(node)
        elif isinstance(node, LayerCall):
            self._layer(node)
        elif isinstance(node, Primitive):
            self._primitive(node)

    def _primitive(self, node: Primitive) -> None:
        f = self.f
        if sizes.fold_constant(f, node) or sizes.write_sizes(f, node):
            return
        if node.kind in _TUPLE_WRITERS:
            code = f.fitted(lambda: _TUPLE_WRITERS[node.kind](f, node), 30)
            self._unpack(node.outputs, code, is_tuple=True)
        elif node.kind in WRITERS:
            f.define(node.outputs[0], functools.partial(WRITERS[node.kind], f, node))
        else:
            raise Unsupported(f"the operator {node.kind}")

    def _layer(self, node: LayerCall) -> None:
        f, layer = self.f, node.layer
        if isinstance(layer, layers.Recurrent):
            write_recurrent(f, node, layer)
        elif isinstance(layer, layers.PackSteps):
            code = f.fitted(lambda: f.file.helper("pack_steps", *map(f.tensor, node.inputs)), 24)
            self._unpack(node.outputs, code, names=["packed", "lengths"])
        elif isinstance(layer, layers.Placeholder):
            self._unpack(node.outputs, f.fitted(lambda: placeholder_call(f, node, layer), 30))
        else:
            # Two modules in one expression are harder to read than two lines.
            if not isinstance(layer, layers.Activation):
                f.finish_modules(node.used_values())
            f.define(node.outputs[0], functools.partial(write_layer, f, node))

    def _unpack(
        self,
        outputs: Sequence[Value],
        code: Code,
        is_tuple: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        f = self.f
        if len(outputs) == 1 and not is_tuple:
            f.bind(outputs[0], f.assign(code))
        elif len(outputs) == _MOST_UNPACKED:
            paths = zip(outputs, names or [f.path] * len(outputs), strict=True)
            variables = [f.new_variable(path) if f.uses[y] else Code("_") for y, path in paths]
            f.add(f"{', '.join(map(str, variables))} = ", code, result=variables[0])
            for value, variable in zip(outputs, variables, strict=True):
                f.bind(value, variable)
        else:
            results = f.assign(code)
            for index, value in enumerate(outputs):
                f.bind(value, results.at(index))

    def _nested_model(self, model: ModelCall, nodes: list[Node]) -> None:
        f = self.f
        made = [y for node in nodes for y in _made_by(node)]
        own, inner_uses = set(made), _count_uses(nodes, list(f.parameters), [])
        inputs = [
            x
            for x in dict.fromkeys(x for node in nodes for x in node.used_values())
            if x not in own and x not in f.graph.weights and x not in f.graph.literals
        ]
        inputs.sort(key=f.graph.is_state)
        outputs = [y for y in made if f.uses[y] > inner_uses[y] or self._is_only_result(y, nodes)]
        attribute, inner = f.owner.nested(model.path)
        method = write_forward(f.graph, inner, nodes, inputs, outputs, self.nesting + 1)
        function = attribute.text if method == "forward" else f"{attribute}.{method}"
        f.path = model.path
        f.finish_modules(inputs)
        self._unpack(outputs, f.fitted(lambda: call(function, *map(f.tensor, inputs)), 30))

    def _is_only_result(self, value: Value, nodes: list[Node]) -> bool:
        """A model that gives nothing else still has to give something."""
        return value is nodes[-1].outputs[0] and not any(self.f.uses[y] for y in nodes[-1].outputs)

    def _loop(self, loop: Loop) -> None:
        f, count = self.f, loop.state_count
        f.finish_waiting([x for node in loop.body for x in node.used_values()])
        states = [f.new_variable("state") for _ in range(count)]
        for variable, start in zip(states, loop.inputs, strict=False):
            f.add(f"{variable} = ", f.fitted(functools.partial(f.tensor, start), 20))
        sequences = [f.variable(x) for x in loop.inputs[count:]]
        collected = [f.new_variable("outputs") for _ in loop.outputs[count:]]
        for variable in collected:
            f.add(f"{variable} = ", Code("[]"))
        step, steps = f.new_variable("step"), call("range", sequences[0].size(0))
        f.add(f"for {step} in ", call("reversed", steps) if loop.backwards else steps, ":")
        current = [*states, *(x.at(step) for x in sequences)]
        for value, code in zip(loop.body_inputs, current, strict=True):
            f.bind(value, code)
        with f.indented():
            self.write(loop.body)
            for variable, y in zip(collected, loop.body_outputs[count:], strict=True):
                f.add("", variable.method("append", f.variable(y)))
            # Each new state is complete before any old one is replaced.
            new = [f.copy(f.variable(y), avoid=states) for y in loop.body_outputs[:count]]
            for variable, code in zip(states, new, strict=True):
                f.add(f"{variable} = ", code)
        f.path = loop.scope.path
        for value, variable in zip(loop.outputs, states, strict=False):
            f.bind(value, variable)
        for value, variable in zip(loop.outputs[count:], collected, strict=True):
            code = call("torch.stack", variable.at("::-1") if loop.backwards else variable)
            f.bind(value, f.assign(code))


def _made_by(node: Node) -> list[Value]:
    if not isinstance(node, Loop):
        return list(node.outputs)
    inside = [y for inner in node.body for y in _made_by(inner)]
    return [*node.body_inputs, *inside, *node.outputs]
