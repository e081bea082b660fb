"""One call of one layer, as the functions in the table see it."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.legacy import frozen_layers
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, leaves
from cudnn_convert.frameworks.keras.model.recorded_shapes import RecordedOutput, recorded_outputs
from cudnn_convert.frameworks.keras.read.extra_weights import as_builtin
from cudnn_convert.frameworks.keras.read.records import Records, read_records
from cudnn_convert.graph.layers import Layer
from cudnn_convert.graph.nodes import BOOL, Dims, ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

_IDLE_OPTION = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|seed|autocast|dynamic"
    r"|batch_shape|batch_input_shape|input_shape|input_dim|input_length|lora_rank|lora_alpha"
)
"""Options that have no effect on inference, in any layer. Keras saves LoRA merged into a kernel."""
_FLOAT_POLICY = re.compile(r"(mixed_)?b?float(16|32|64)|_?infer")


class KerasTensor:
    """A tensor, and the mask that Keras attaches to it.

    A few layers change the mask on their input, which then holds for every later use of it.
    """

    def __init__(self, value: Value, mask: Value | None = None) -> None:
        self.value = value
        self._attached = {"mask": mask}

    @property
    def mask(self) -> Value | None:
        return self._attached["mask"]

    @mask.setter
    def mask(self, mask: Value | None) -> None:
        self._attached["mask"] = mask

    def alias(self, value: Value) -> KerasTensor:
        """For a layer that returns its input itself at inference: a change of mask hits both."""
        other = KerasTensor(value)
        other._attached = self._attached
        return other


@dataclass(frozen=True)
class PlaceholderChoices:
    """What a pass takes the placeholders' outputs to be, by their names."""

    ranks: Mapping[str, int] = field(default_factory=dict)
    any_rank: Container[str] = ()
    """Those whose rank does not change the code that follows."""
    widths: Mapping[str, int | None] = field(default_factory=dict)
    keeping_masks: Container[str] = ()

    def dims(self, name: str) -> Dims:
        """Those after the batch."""
        rank = self.ranks.get(name, 2)
        middle = ["..."] if name in self.any_rank else [None] * (rank - 2)
        return [*middle, self.widths.get(name)] if rank > 1 else []


@dataclass
class ModelContext:
    """One pass over a model."""

    builder: Builder
    document: KerasFile
    repeating: list[KerasLayer]
    """The Bidirectional layers that repeat an output at padded steps, although most give zeros."""
    choices: PlaceholderChoices
    on_trial: bool = False
    """Whether axes are free that the file fixes: a layer that needs their size must fail."""
    ids: list[Value] = field(default_factory=list)
    """The values that index an embedding."""
    placeholders: dict[KerasLayer, None] = field(default_factory=dict)
    """The layers that became one, in their order."""
    placeholder_outputs: dict[str, list[Value]] = field(default_factory=dict)
    """By name, with a value for each call."""
    masked_placeholders: set[str] = field(default_factory=set)
    """Those that a mask reaches, or that may make one."""
    calls: int = 0
    never_trains: bool = False
    """Whether the current layer, or a model around it, was called with `training=False`."""
    known_form: Callable[[KerasLayer], KerasLayer] = field(
        default_factory=lambda: cache(as_builtin)
    )
    """Cached, so that a shared layer keeps one copy of its weights."""

    @cached_property
    def records(self) -> Records:
        return read_records(self.document)

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return {stack.name: stack for stack in self.builder.source.stacks}

    @cached_property
    def _recorded(self) -> dict[KerasLayer, list[RecordedOutput | None]]:
        return recorded_outputs(self.document.model)

    def recorded_outputs(self, layer: KerasLayer) -> list[RecordedOutput | None]:
        return self._recorded.get(layer, [None])

    @cached_property
    def frozen(self) -> set[KerasLayer]:
        """The layers whose own weights do not train.

        In Keras 3 a layer's own flag decides, unless the whole model is frozen. In Keras 2 that
        of anything around it counts too.
        """
        root = self.document.model
        flagged = {layer for layer in root.walk() if layer.config.get("trainable") is False}
        if self.document.major == 2 or root in flagged:
            flagged = frozen_layers(root)
        return {layer for layer in flagged if not layer.layers}


class KerasCall:
    """Remembers which options, arguments and weights were looked at.

    Any other one makes the layer unsupported, unless it is switched off or empty.
    """

    def __init__(
        self, context: ModelContext, layer: KerasLayer, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self.records = context.records.get(layer, [])
        """Its typed form, if the reader made one."""
        layer = context.known_form(layer)
        self.context, self.layer, self.args = context, layer, args
        self.builder, self.release = context.builder, context.document.release
        self.kwargs = kwargs
        self._unread_options = dict(layer.config)
        self._unread_keywords = dict(kwargs)
        self._unread_weights = dict.fromkeys(layer.tensors)

    def option(self, key: str, default: Any = None) -> Any:
        self._unread_options.pop(key, None)
        return self.layer.config.get(key, default)

    def ignore(self, *keys: str) -> None:
        """For options and weights that only training uses, or that are read elsewhere."""
        for key in keys:
            self.option(key)
            self._unread_weights.pop(key, None)

    def keyword(self, key: str) -> Any:
        self._unread_keywords.pop(key, None)
        return self.kwargs.get(key)

    def refuse_constants(self) -> None:
        """Where tensors are expected, `flat` would skip anything else."""
        given = leaves([self.args, self.kwargs.get("initial_state"), self.kwargs.get("mask")])
        if not all(isinstance(leaf, KerasTensor) or _is_unset(leaf) for leaf in given):
            raise Unsupported("a constant among its inputs")

    def refuse_unread(self) -> None:
        policy = self.option("dtype")
        if isinstance(policy, dict):
            policy = policy.get("config", {}).get("name")
        if self.layer.kind == "Embedding" and policy == "int32":
            policy = None  # Keras 2.0 states the type of the ids here
        if policy and self.layer.weights and not _FLOAT_POLICY.fullmatch(str(policy)):
            raise Unsupported(f"the dtype policy {policy}")
        unread = [
            f"{key}={str(value)[:40]}"
            for key, value in (self._unread_options | self._unread_keywords).items()
            if not _is_unset(value) and not _IDLE_OPTION.fullmatch(key)
        ]
        unread += [f"the weight {role}" for role in self._unread_weights]
        if unread:
            raise Unsupported(f"{', '.join(unread)} is not supported")

    def weight(self, role: str) -> Tensor:
        self._unread_weights.pop(role, None)
        return self.layer.tensors[role]

    def take_records(self, *options: str) -> list[Layer]:
        """The records, which stand for all of its weights and for these options."""
        if not self.records:
            raise Unsupported("its weights do not have the shapes that its class creates")
        self.ignore(*options, *self.layer.tensors)
        return self.records

    def optional(self, role: str, flag: str) -> Tensor | None:
        """A weight that an option, which is on by default, switches off."""
        return self.weight(role) if self.option(flag, True) else None

    @property
    def inputs(self) -> list[KerasTensor]:
        return flat(self.args)

    @property
    def raw(self) -> Value:
        """The one input, in its own type."""
        if len(self.inputs) != 1:
            raise ShapeError(f"it takes one input, not {len(self.inputs)}")
        return self.inputs[0].value

    @property
    def x(self) -> Value:
        """The one input, as floating-point numbers."""
        return self.raw.cast(self.builder.dtype)

    @property
    def mask(self) -> Value | None:
        """What the layer works with: the one that was passed, or else the first input's."""
        if given := flat(self.keyword("mask")):
            return given[0].value.cast(BOOL)
        return None if self.is_mask_off else self.inputs[0].mask

    @property
    def is_mask_off(self) -> bool:
        """In Keras 2, `mask=None` switches the inputs' masks off. In Keras 3 it says nothing."""
        return self.release < (3,) and "mask" in self.kwargs and not flat(self.kwargs["mask"])

    @property
    def onward_follows_argument(self) -> bool:
        """Whether a `mask=` also decides the output's mask. Otherwise the input's own goes on."""
        return (2, 4) <= self.release < (3,) or self.release >= (3, 11)

    @property
    def onward_mask(self) -> Value | None:
        """What a layer that keeps masks puts on its output."""
        mask = self.mask
        return mask if self.onward_follows_argument else self.inputs[0].mask

    def require_sizes(self, x: Value, *axes: int) -> None:
        if self.context.on_trial and any(x.shape[axis] is None for axis in axes):
            raise ShapeError("it needs the size of a free axis")

    def needs_code(self, reason: str) -> Unsupported:
        """The refusal of something that --placeholders would stand in for."""
        if self.builder.options.to == "torch-module":
            reason += "; --placeholders leaves a class for you to fill in"
        return Unsupported(reason)

    def hint(self, message: str) -> None:
        self.builder.notes.append(Note("hint", self.layer.path, message))


LayerFunction = Callable[[KerasCall], Value | KerasTensor | list[KerasTensor]]
"""A bare value has no mask."""


def keeping_mask(function: Callable[[KerasCall], Value], since: int = 0) -> LayerFunction:
    """For a layer that hands its input's mask on, from that major release."""

    def apply(at: KerasCall) -> KerasTensor:
        y, mask = function(at), at.onward_mask if at.release[0] >= since else None
        # Keras 2's Dropout and Identity copy their input. The others return that very tensor.
        copies = at.release < (3,) and re.fullmatch(r"(Spatial)?Dropout.*|Identity", at.layer.kind)
        is_input = y.name == at.raw.name and not copies
        return at.inputs[0].alias(y) if is_input else KerasTensor(y, mask)

    return apply


def flat(nested: Any) -> list[KerasTensor]:
    """The tensors in nested lists and dicts."""
    return [leaf for leaf in leaves(nested) if isinstance(leaf, KerasTensor)]


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ([], {})
