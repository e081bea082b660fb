"""Gives an export torch.nn's names and shapes."""

from __future__ import annotations

from dataclasses import dataclass

from cudnn_convert.checkpoint.export import Export, Placed, Written, state_dict_notes
from cudnn_convert.checkpoint.scopes import stack_name
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.read.state_dict import PARTS, is_stack_member, member_name
from cudnn_convert.frameworks.pytorch.write.constructors import (
    constructor,
    for_report,
    missing_padding,
    stack_constructor,
    unknown_settings,
)
from cudnn_convert.rnn.layout import Layout, apply_layout
from cudnn_convert.rnn.stack import Layers, Stack


@dataclass
class TorchState:
    tensors: dict[str, Tensor]
    """A tensor that is shared stands under each of its names as one object."""
    stacks: dict[str, Stack]
    """By their prefixes."""
    written: Written

    @property
    def metadata(self) -> str:
        return metadata.encode(self.stacks)


def torch_state(export: Export, *, keeps_sharing: bool) -> TorchState:
    written = Written([])
    stacks: dict[str, Stack] = {}
    for stack in export.stacks:
        _require_torch_form(stack)
        stacks[unique_name(_dotted(stack.name), stacks)] = stack
    tensors: dict[str, Tensor] = {}
    converted: dict[Layers, dict[str, Tensor]] = {}
    for prefix, stack in stacks.items():
        if stack.layers not in converted:
            converted[stack.layers] = stack_tensors(stack)
        elif not keeps_sharing:
            message = "shares another stack's weights; this format holds a copy for each"
            written.notes.append(Note("changed", stack.name, message))
        tensors |= {_join(prefix, leaf): t for leaf, t in converted[stack.layers].items()}
        found_as = stack_name(prefix, stacks)
        written.stacks.append(
            Placed(prefix, for_report(stack_constructor(stack, stack.batch_first)), (found_as,))
        )
        written.notes += state_dict_notes(stack)
    named = [
        (_join(_dotted(layer.name), role), tensor)
        for layer in export.layers
        for role, tensor in layer.state.items()
    ]
    others: dict[str, Tensor] = {}
    for name, tensor in (*named, *export.tensors.items()):
        if name in tensors:
            raise Refused(f"two tensors would be called {name}; separate them with --rename")
        if is_stack_member(name):
            raise Refused(
                f"{name} is in no stack of the source, but torch.nn would take it for part of one; "
                "--rename it, or pass --stacks-only"
            )
        others[name] = tensors[name] = tensor
    written.tensors = others
    for layer in export.layers:
        written.modules[_dotted(layer.name)] = for_report(constructor(layer))
        if advice := missing_padding(layer):
            written.notes.append(Note("surroundings", layer.name, advice))
        if settings := unknown_settings(layer):
            message = (
                f"the source does not state its {', '.join(settings)}; "
                "fill in the dots from the code that built the model"
            )
            written.notes.append(Note("surroundings", layer.name, message))
    return TorchState(tensors, stacks, written)


def _require_torch_form(stack: Stack) -> None:
    stack.require_standard("torch.nn")
    if stack.shape.proj_size >= stack.shape.hidden_size:
        raise Refused(
            f"{stack.name} projects {stack.shape.hidden_size} units to {stack.shape.proj_size}, "
            "but nn.LSTM takes only a smaller projection. A .py file, ONNX and Keras can hold it"
        )


def stack_tensors(stack: Stack) -> dict[str, Tensor]:
    tensors = {}
    for layer, direction, weights in stack.cells():
        stored = apply_layout(Layout(), stack, weights)
        for leaf, tensor in zip(PARTS.values(), vars(stored).values(), strict=True):
            if tensor:
                tensors[member_name(leaf, layer, direction)] = tensor
    return tensors


def _dotted(path: str) -> str:
    """A path as torch.nn nests modules."""
    return path.strip("/").replace("/", ".")


def _join(prefix: str, leaf: str) -> str:
    return f"{prefix}.{leaf}" if prefix else leaf
