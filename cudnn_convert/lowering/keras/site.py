"""One call of one layer, as the functions in the table see it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cudnn_convert.formats.keras.model import Document, KerasLayer
from cudnn_convert.formats.onnx.graph import BOOL, Misfit, Unsupported, Value
from cudnn_convert.lowering.builder import Builder
from cudnn_convert.notes import Note
from cudnn_convert.rnn.stack import Stack
from cudnn_convert.tensor import Tensor

_IDLE_OPTION = re.compile(
    r".*_(initializer|regularizer|constraint)|name|trainable|seed|autocast|dynamic"
    r"|batch_shape|batch_input_shape|input_shape|input_dim|input_length"
)
"""Options that have no effect on inference, in any layer."""
_FLOAT_POLICY = re.compile(r"(mixed_)?b?float(16|32|64)|_?infer")


class Flow(NamedTuple):
    """A tensor, and the mask that Keras attaches to it."""

    value: Value
    mask: Value | None = None


@dataclass
class Context:
    """One pass over a model."""

    builder: Builder
    document: Document
    on_trial: bool = False
    """Whether axes are free that the file fixes: a layer that needs their size must fail."""
    ids: list[str] = field(default_factory=list)
    """The values that index an embedding."""
    calls: int = 0

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return {stack.name: stack for stack in self.builder.source.stacks}


class Site:
    """Remembers which options were looked at: any other that is set makes a layer unsupported."""

    def __init__(
        self, context: Context, layer: KerasLayer, args: list[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.context, self.layer, self.args = context, layer, args
        self.builder, self.release = context.builder, context.document.release
        self.kwargs = kwargs
        self._unread_options = dict(layer.config)
        self._unread_keywords = dict(kwargs)

    def option(self, key: str, default: Any = None) -> Any:
        self._unread_options.pop(key, None)
        return self.layer.config.get(key, default)

    def ignore(self, *keys: str) -> None:
        """For options that only training uses, or that the weights' shapes repeat."""
        for key in keys:
            self.option(key)

    def keyword(self, key: str) -> Any:
        self._unread_keywords.pop(key, None)
        return self.kwargs.get(key)

    def refuse_constants(self) -> None:
        """Where tensors are due, `flat` would pass over anything else."""
        if not _only_tensors(
            [self.args, self.kwargs.get("initial_state"), self.kwargs.get("mask")]
        ):
            raise Unsupported("a constant among its inputs")

    def refuse_unread(self) -> None:
        policy = self.option("dtype")
        if isinstance(policy, dict):
            policy = policy.get("config", {}).get("name")
        if policy and self.layer.weights and not _FLOAT_POLICY.fullmatch(str(policy)):
            raise Unsupported(f"the dtype policy {policy}")
        unread = [
            f"{key}={str(value)[:40]}"
            for key, value in (self._unread_options | self._unread_keywords).items()
            if not _is_unset(value) and not _IDLE_OPTION.fullmatch(key)
        ]
        if unread:
            raise Unsupported(f"{', '.join(unread)} is not supported")

    def weight(self, role: str) -> Tensor:
        return self.layer.tensors[role]

    def optional(self, role: str, flag: str) -> Tensor | None:
        """A weight that an option, which is on by default, switches off."""
        return self.weight(role) if self.option(flag, True) else None

    @property
    def flows(self) -> list[Flow]:
        return flat(self.args)

    @property
    def raw(self) -> Value:
        """The one input, in its own type."""
        if len(self.flows) != 1:
            raise Misfit(f"it takes one input, not {len(self.flows)}")
        return self.flows[0].value

    @property
    def x(self) -> Value:
        """The one input, as floating-point numbers."""
        return self.raw.cast(self.builder.dtype)

    @property
    def mask(self) -> Value | None:
        """The one that was passed, or else the first input's."""
        given = flat(self.keyword("mask"))
        return given[0].value.cast(BOOL) if given else self.flows[0].mask

    def require_sizes(self, x: Value, *axes: int) -> None:
        if self.context.on_trial and any(x.shape[axis] is None for axis in axes):
            raise Misfit("it needs the size of a free axis")

    def caution(self, message: str) -> None:
        self.builder.notes.append(Note("caution", self.layer.path, message))


LayerFunction = Callable[[Site], Value | Flow | list[Flow]]
"""A bare value has no mask."""


def keeping_mask(function: Callable[[Site], Value], since: int = 0) -> LayerFunction:
    """For a layer that hands its input's mask on, from that major release."""
    return lambda at: Flow(function(at), at.mask if at.release[0] >= since else None)


def flat(nested: Any) -> list[Flow]:
    """In the order in which Keras flattens lists and dicts. Anything else is no tensor."""
    if isinstance(nested, Flow):
        return [nested]
    if isinstance(nested, dict):
        nested = [nested[key] for key in sorted(nested)]
    return [flow for item in nested for flow in flat(item)] if isinstance(nested, list) else []


def _only_tensors(nested: Any) -> bool:
    if isinstance(nested, dict | list):
        return all(map(_only_tensors, nested.values() if isinstance(nested, dict) else nested))
    return isinstance(nested, Flow) or _is_unset(nested)


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ([], {})
