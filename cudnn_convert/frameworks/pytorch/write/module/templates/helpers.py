"""Definitions that a generated module gets if it needs them. This file is never imported."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def freeze_at_zero(rnn: nn.RNNBase, prefix: str) -> None:
    """Switches off one of torch.nn's two biases, where the source had only one."""
    for name, bias in rnn.named_parameters():
        if name.startswith(prefix):
            nn.init.zeros_(bias).requires_grad_(False)


def pad_same(
    x: Tensor, spans: tuple[int, ...], strides: tuple[int, ...], value: float = 0.0
) -> Tensor:
    """Pads as TensorFlow's "same" does: any odd element goes to the end."""
    pads: list[int] = []
    for size, span, stride in zip(x.shape[2:], spans, strides, strict=True):
        total = max(span - 1 - (size - 1) % stride, 0)
        pads = [total // 2, total - total // 2, *pads]
    return F.pad(x, pads, value=value)


def pack_steps(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Moves each row's unmasked steps to its front, and counts them."""
    order = torch.argsort((~mask).int(), dim=1, stable=True)
    return x.take_along_dim(order.unsqueeze(2), dim=1), mask.sum(dim=1)


def unpack_steps(
    y: Tensor,
    mask: Tensor,
    backwards: bool = False,
    repeat: bool = False,
    before: Tensor | None = None,
) -> Tensor:
    """Moves outputs back to the steps that `pack_steps` took their inputs from.

    A masked step gives zeros or, with `repeat`, the latest output. `before` stands
    in where there is none.
    """
    seen = mask.cumsum(dim=1)
    index = seen - mask.long() if backwards else seen - 1
    started = (index >= 0) & (index < seen[:, -1:])
    y = y.take_along_dim((index * started).unsqueeze(2), dim=1)
    keep = (started if repeat else mask).unsqueeze(2)
    return torch.where(keep, y, 0.0 if before is None else before.unsqueeze(1))


def reverse_steps(x: Tensor, lengths: Tensor, time_dim: int) -> Tensor:
    """Reverses each sequence within its length, and leaves its padding in place."""
    steps = torch.arange(x.shape[time_dim], device=x.device).unsqueeze(1)
    index = torch.where(steps < lengths, lengths.long() - 1 - steps, steps)
    index = index.movedim(0, time_dim)
    return x.take_along_dim(index.reshape(index.shape + (1,) * (x.ndim - 2)), time_dim)


def run_packed(
    rnn: nn.RNNBase,
    x: Tensor,
    lengths: Tensor,
    state: Tensor | tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor | tuple[Tensor, ...]]:
    """Runs `rnn` up to each row's length. Past that, the output is zero."""
    first = rnn.batch_first
    counts = lengths.clamp(min=1).cpu()
    packed = nn.utils.rnn.pack_padded_sequence(x, counts, first, enforce_sorted=False)
    packed, final = rnn(packed, state)
    y, _ = nn.utils.rnn.pad_packed_sequence(packed, first, 0.0, x.shape[int(first)])
    # A row without any step was given one above, which is undone here.
    empty = (lengths == 0).reshape(1, -1, 1)
    y = y.masked_fill(empty.transpose(0, int(first)), 0.0)
    if isinstance(final, Tensor):
        return y, torch.where(empty, 0.0 if state is None else state, final)
    pairs = zip(state or (0.0, 0.0), final, strict=True)
    return y, tuple(torch.where(empty, start, end) for start, end in pairs)


class SharedDropout(nn.Module):
    """Dropout that drops a value everywhere or nowhere along some axes."""

    def __init__(self, p: float, shared_dims: tuple[int, ...]) -> None:
        super().__init__()
        self.p = p
        self.shared_dims = shared_dims

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = [1 if dim in self.shared_dims else n for dim, n in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.p)


class GaussianNoise(nn.Module):
    """In training, adds normal noise; with `relative`, in proportion to the value."""

    def __init__(self, stddev: float, relative: bool = False) -> None:
        super().__init__()
        self.stddev = stddev
        self.relative = relative

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        noise = self.stddev * torch.randn_like(x)
        return x + (noise * x if self.relative else noise)


class CustomRNN(nn.Module):
    """Runs cells that torch.nn lacks. It takes and gives what nn.LSTM and nn.GRU do."""

    def __init__(
        self,
        cells: list[nn.Module],
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.cells = nn.ModuleList(cells)  # by layer, then by direction
        self.directions = 2 if bidirectional else 1
        self.batch_first = batch_first
        self.dropout = dropout
        self.recurrent_dropout = recurrent_dropout

    def forward(
        self,
        x: Tensor,
        state: Tensor | tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | tuple[Tensor, ...]]:
        """Past `lengths` the output is zero. Where `reset` holds, so is the state."""
        if self.batch_first:
            x = x.transpose(0, 1)
            reset = None if reset is None else reset.transpose(0, 1)
        given = (state,) if isinstance(state, Tensor) else state
        finals, halves = [], []
        for index, cell in enumerate(self.cells):
            start = [x.new_zeros(x.shape[1], size) for size in cell.state_sizes]
            start = [part[index] for part in given] if given else start
            backwards = index % self.directions == 1
            y, final = self.run(cell, x, start, backwards, lengths, reset)
            halves.append(y)
            finals.append(final)
            if len(halves) == self.directions:
                is_last = index == len(self.cells) - 1
                x, halves = torch.cat(halves, dim=2), []
                x = F.dropout(x, self.dropout, self.training and not is_last)
        last = tuple(torch.stack(parts) for parts in zip(*finals, strict=True))
        y = x.transpose(0, 1) if self.batch_first else x
        return y, last if len(last) > 1 else last[0]

    def run(
        self,
        cell: nn.Module,
        x: Tensor,
        state: list[Tensor],
        backwards: bool,
        lengths: Tensor | None,
        reset: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        driven = cell.from_input(x).unbind(0)
        keep = None
        if self.training and self.recurrent_dropout:
            keep = F.dropout(torch.ones_like(state[0]), self.recurrent_dropout)
        outputs = []
        for step in reversed(range(len(driven))) if backwards else range(len(driven)):
            fed_back = state[0] if keep is None else state[0] * keep
            new = cell(driven[step], fed_back, state)
            if reset is not None:
                new = [part.masked_fill(reset[step].unsqueeze(1), 0.0) for part in new]
            outputs.append(new[0])
            if lengths is not None:
                live = (step < lengths).unsqueeze(1)
                outputs[-1] = torch.where(live, new[0], 0.0)
                new = [torch.where(live, a, b) for a, b in zip(new, state, strict=True)]
            state = new
        return torch.stack(outputs[::-1] if backwards else outputs), state
