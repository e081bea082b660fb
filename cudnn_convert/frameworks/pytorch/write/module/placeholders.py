"""A class for a layer of the user's own code: its weights and config, and a `forward` to write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.write.module.method_body import (
    MethodBody,
    fresh_weight,
    zeros_like,
)
from cudnn_convert.frameworks.pytorch.write.module.source import (
    ModuleSpec,
    attribute_name,
    class_name,
)
from cudnn_convert.frameworks.pytorch.write.syntax import (
    INDENT,
    RESERVED,
    Code,
    call,
    definition_lines,
    identifier,
    literal,
    statement_lines,
)
from cudnn_convert.graph.layers import Placeholder
from cudnn_convert.graph.nodes import LayerCall, Value


def placeholder_call(f: MethodBody, node: LayerCall, layer: Placeholder) -> Code:
    """Adds the layer's class to the file and a module of it to the model, and gives its call."""
    names = UniqueNames(["config"])
    weights = {
        names.claim(attribute_name(identifier(name, "weight"))): tensor
        for name, tensor in layer.own_weights.items()
    }
    kind = identifier(class_name(identifier(layer.kind, "Layer")), "Layer")
    lines = [
        "class {name}(nn.Module):",
        f'{INDENT}"""A placeholder for code of your own. Its weights have the source\'s shapes."""',
        "",
        *_constructor(layer, weights),
        *_forward(node, layer, kind),
    ]
    name = f.file.define(kind, "\n".join(lines))
    module = ModuleSpec(call(name), weights, () if node.scope.trainable else ("",))
    attribute = f.owner.attribute(layer.name or node.scope.path, "custom", module)
    path = f.owner.path_of(attribute)
    f.file.placeholders[path] = name
    f.file.stacks |= dict.fromkeys(layer.stacks, (path, False))
    return call(attribute.text, *map(f.tensor, node.used_values()))


def _constructor(layer: Placeholder, weights: Mapping[str, Tensor]) -> list[str]:
    if not (weights or layer.config):
        return []
    lines = [f"{INDENT}def __init__(self) -> None:", f"{INDENT * 2}super().__init__()"]
    if layer.config:
        lines += statement_lines("self.config = ", literal(layer.config).text, 2)
    for name, tensor in weights.items():
        if is_float(tensor.dtype):
            parameter = call("nn.Parameter", fresh_weight(name, tensor))
            lines += statement_lines(f"self.{name} = ", parameter.text, 2)
        else:
            buffer = call("self.register_buffer", name, zeros_like(tensor))
            lines += statement_lines("", buffer.text, 2)
    return [*lines, ""]


def _forward(node: LayerCall, layer: Placeholder, kind: str) -> list[str]:
    inputs, names = list(node.used_values()), UniqueNames(RESERVED)
    wanted = layer.arguments or ["mask" if x.dtype.kind == "b" else "x" for x in inputs]
    arguments = [names.claim(identifier(name, "x")) for name in wanted]
    result = "tuple[Tensor, ...]" if node.outputs[1:] else "Tensor"
    message = f"Write {kind}.forward: the checkpoint lacks its code."
    return [
        *definition_lines("forward", ["self", *(f"{x}: Tensor" for x in arguments)], result, 1),
        *shape_docstring(arguments, inputs, node.outputs),
        *statement_lines("raise ", call("NotImplementedError", message).text, 2),
    ]


def shape_docstring(
    names: Sequence[object], inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[str]:
    """Says what a forward method takes and gives."""

    def axis(dim: int | str | None) -> str:
        if isinstance(dim, str) and dim != "...":  # which stands for any number of axes
            return identifier(dim, "axis")
        return str(dim or "?")

    def described(value: Value) -> str:
        return f"{value.dtype.name} ({', '.join(map(axis, value.dims))})"

    lines = [
        '"""Takes',
        *(f"{INDENT}{name}: {described(x)}" for name, x in zip(names, inputs, strict=True)),
        "and gives",
        *(f"{INDENT}{described(y)}" for y in outputs),
        '"""',
    ]
    return [INDENT * 2 + line for line in lines]
