"""A class for a layer of the user's own code: its weights and config, and a `forward` to write."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.frameworks.pytorch.write.module.function import Function, fresh_weight
from cudnn_convert.frameworks.pytorch.write.module.source import Module, attribute_name
from cudnn_convert.frameworks.pytorch.write.syntax import (
    INDENT,
    Code,
    call,
    definition_lines,
    identifier,
    literal,
    statement_lines,
)
from cudnn_convert.graph.layers import Placeholder
from cudnn_convert.graph.nodes import LayerCall, Value


def placeholder_call(f: Function, node: LayerCall, layer: Placeholder) -> Code:
    names = UniqueNames(["config"])
    weights = {
        names.claim(attribute_name(identifier(name, "weight"))): tensor
        for name, tensor in layer.own_weights.items()
    }
    inputs = list(node.used_values())
    parameters = UniqueNames(["self"])
    arguments = [parameters.claim("mask" if x.dtype.kind == "b" else "x") for x in inputs]
    kind = identifier(layer.kind, "Layer")
    message = f"Write {kind}.forward: the file does not hold its code."
    result = "tuple[Tensor, ...]" if node.outputs[1:] else "Tensor"
    lines = [
        "class {name}(nn.Module):",
        f'{INDENT}"""A placeholder with the weights and config of a layer of your own."""',
        "",
        f"{INDENT}def __init__(self) -> None:",
        f"{INDENT * 2}super().__init__()",
        *statement_lines("self.config = ", literal(layer.config).text, 2),
        *(
            line
            for name, tensor in weights.items()
            for line in statement_lines(
                f"self.{name} = ", call("nn.Parameter", fresh_weight(name, tensor)).text, 2
            )
        ),
        "",
        *definition_lines("forward", ["self", *(f"{x}: Tensor" for x in arguments)], result, 1),
        *shape_docstring(arguments, inputs, node.outputs),
        *statement_lines("raise ", call("NotImplementedError", message).text, 2),
    ]
    name = f.file.define(kind[:1].upper() + kind[1:], "\n".join(lines))
    module = Module(call(name), weights, () if node.scope.trainable else ("",))
    attribute = f.owner.attribute(layer.name or node.scope.path, "custom", module)
    f.file.placeholders[f.owner.path_of(attribute)] = name
    return call(attribute.text, *map(f.tensor, inputs))


def shape_docstring(
    names: Sequence[object], inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[str]:
    """Says what a forward method takes and gives."""

    def described(value: Value) -> str:
        axes = (
            str(d) if isinstance(d, int) else identifier(d, "axis") if d else "?"
            for d in value.dims
        )
        return f"{value.dtype.name} ({', '.join(axes)})"

    lines = [
        '"""Takes',
        *(f"{INDENT}{name}: {described(x)}" for name, x in zip(names, inputs, strict=True)),
        "and gives",
        *(f"{INDENT}{described(y)}" for y in outputs),
        '"""',
    ]
    return [INDENT * 2 + line for line in lines]
