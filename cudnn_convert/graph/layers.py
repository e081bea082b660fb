"""The typed layers, with their weights in torch.nn's shapes.

A reader makes each one once. The same record then serves an export of the weights and a call in a
whole model. `expansions.py` says what each computes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, field, fields, replace
from typing import Any, Literal, Self, TypeAlias

from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.stack import Stack

Pads: TypeAlias = Sequence[int | tuple[int, int]] | Literal["same"]
"""By axis, one number for both ends or (before, after). "same" is TensorFlow's rule."""


@record
class Layer:
    _: KW_ONLY
    name: str = ""
    """Its path in the source. Empty for a part of the layer that is being built."""
    sources: tuple[str, ...] = ()
    """The entries of `Checkpoint.tensors` that its weights stand for."""
    trainable: bool = True
    frozen: frozenset[str] = frozenset()
    """The weights that training leaves alone although the layer trains, statistics included."""
    unknown: frozenset[str] = frozenset()
    """The fields that the source does not state. They hold placeholders, so it cannot be run."""
    may_be: Layer | None = None
    """A layer of another class with the same weights, where the source does not say which it is."""

    @property
    def weights(self) -> dict[str, Tensor]:
        """By field, which is torch.nn's name for the weight."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in values if isinstance(value, Tensor)}

    @property
    def settings(self) -> dict[str, object]:
        """Its class, and all that is neither a weight nor a name."""
        skipped = {"name", "sources", *self.weights}
        return {"class": type(self)} | {k: v for k, v in vars(self).items() if k not in skipped}

    @property
    def state(self) -> dict[str, Tensor]:
        """As torch.nn holds the weights: a normalisation has a scale and an offset, or neither."""
        weights = self.weights
        if not weights or not isinstance(self, BatchNorm | LayerNorm | GroupNorm):
            return weights
        first = next(iter(weights.values()))
        fills = {"weight": 1.0, "bias": 0.0}
        return {
            key: Tensor.full(first.shape, fill, first.dtype) for key, fill in fills.items()
        } | weights

    def with_weights(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.weights.items()}
        return replace(self, **changed)


@record
class Linear(Layer):
    """Along the last axis."""

    weight: Tensor
    """(outputs, inputs)"""
    bias: Tensor | None = None


@record
class Embedding(Layer):
    """Ids start at 0, and floating-point ones are truncated."""

    weight: Tensor
    """(ids, features)"""
    padding_index: int | None = None
    """The row that training leaves alone."""
    max_norm: float | None = None
    """A longer row is scaled down to this length when it is looked up."""
    norm_type: float = 2.0


@record
class Conv(Layer):
    """On (batch, channels, *space). Empty settings mean 1, or no padding."""

    weight: Tensor
    """(outputs, inputs / groups, *kernel)"""
    bias: Tensor | None = None
    strides: Sequence[int] = ()
    pads: Pads = ()
    dilations: Sequence[int] = ()
    groups: int = 1


@record
class ConvTranspose(Layer):
    weight: Tensor
    """(inputs, outputs / groups, *kernel)"""
    bias: Tensor | None = None
    strides: Sequence[int] = ()
    pads: Sequence[int | tuple[int, int]] = ()
    """What is cropped from the output."""
    dilations: Sequence[int] = ()
    groups: int = 1
    extra: Sequence[int] = ()
    """What is added to the end of the output."""


@record
class Pool(Layer):
    """On (batch, channels, *space). Empty strides mean 1."""

    kind: Literal["max", "average"]
    window: Sequence[int]
    strides: Sequence[int] = ()
    pads: Pads = ()
    ceil: bool = False
    """Keeps a last window that overhangs, unless it starts in the padding."""
    count_pads: bool = False
    """Whether an average counts the padding. It never counts the overhang."""


@record
class BatchNorm(Layer):
    """All four weights are vectors."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    epsilon: float
    momentum: float = 0.1
    """As in torch.nn: the share that a new batch has in the running statistics."""
    axis: int = 1
    spatial_axes: int = 1
    """Which of torch.nn's classes an export names. A call goes by its input."""


@record
class LayerNorm(Layer):
    """The weights have the sizes of the axes, which are in ascending order."""

    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    axes: Sequence[int] = (-1,)


@record
class GroupNorm(Layer):
    """With a group for each channel it is instance normalisation."""

    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    groups: int
    axis: int = 1


@record
class PReLU(Layer):
    weight: Tensor
    """One slope, or one for each position on the axis."""
    axis: int = 1


@record
class Activation(Layer):
    function: str
    """A key of `functional.ACTIVATIONS`."""


@record
class Dropout(Layer):
    """Noise that only training adds, scaled so that inference changes nothing."""

    rate: float
    """For "noise", the standard deviation."""
    kind: Literal["plain", "alpha", "gaussian", "noise"] = "plain"
    """gaussian multiplies by normal noise; noise adds it."""
    shared_axes: Sequence[int] = ()
    """Along these, a value is dropped everywhere or nowhere."""


@record
class Recurrent(Layer):
    """A whole stack. Its call takes `RecurrentInputs`."""

    stack: Stack
    batch_first: bool = False
    dropout: float = 0.0
    """Between the layers."""
    recurrent_dropout: float = 0.0
    """Of the state that is fed back, with one mask for all steps."""
    frozen_directions: Sequence[int] = ()
    """Those that do not train, although the layer does."""
    stateful: bool = False
    """Whether the source starts each call from the final state of the call before."""
    needs_loop: bool = False
    """Whether ONNX's own recurrent nodes cannot stand for this call."""
    activations: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Those of the stack's that only the source's framework has, as functions of a value."""


@record
class PackSteps(Layer):
    """Moves each row's unmasked steps to its front, so that lengths can stand for a mask.

    Takes (batch, time, features) and the mask; gives the steps and the lengths.
    """


@record
class UnpackSteps(Layer):
    """Moves a recurrent layer's outputs back to the steps that `PackSteps` took its inputs from.

    Takes the outputs, the mask, and perhaps what to give before the first unmasked step.
    """

    backwards: bool
    """Whether the layer ran from the end."""
    repeat: bool
    """Whether a masked step repeats the latest output. If not, it gives zeros."""


@record
class Placeholder(Layer):
    """A layer of the user's own code, which they have to write again."""

    kind: str
    """Its class in the source."""
    config: Mapping[str, Any]
    own_weights: Mapping[str, Tensor]
    arguments: Sequence[str] = ()
    """The names of its inputs, if the source gives them any."""
    stacks: Sequence[str] = ()
    """The names of the stacks whose weights are among its own."""
