"""Where a stack sits in a file, and what its modules do besides running the cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class Torch7Site:
    module: LuaInstance
    """The outermost module that computes just this stack."""
    batch_first: bool = False
    stepwise: bool = False
    """Takes one step a call, so that something around it has to loop."""
    sequencer: LuaInstance | None = None
    """The loop, where it is one that also takes a table of steps."""
    takes_table: bool = False
    """Takes only a table of steps."""
    halves: bool = False
    """Gives its two directions as a table, for another module to merge."""
    mask: Literal["zeros", "given"] | None = None
    """Output and state are cleared at all-zero inputs, or where `setZeroMask` says."""
    remembers: bool = False
    """A call starts from the last one's final state."""
    initial_h: Tensor | None = None
    """(layers * directions, batch, size)"""
    initial_c: Tensor | None = None
    last_h: Tensor | None = None
    """Likewise, the state that its last call left. It counts only if the module remembers."""
    last_c: Tensor | None = None
    dropout: float = 0.0
    """Between layers, in training only."""

    @property
    def has_state(self) -> bool:
        return bool(self.initial_h or self.initial_c)


def site_of(stack: Stack) -> Torch7Site:
    assert isinstance(stack.sites, Torch7Site)
    return stack.sites


def with_site(stack: Stack, **changes: Any) -> Stack:
    return replace(stack, sites=replace(site_of(stack), **changes))


def by_cell(state: Tensor | None) -> list[Tensor]:
    """One of a site's states as a (batch, size) for each layer and direction."""
    if state is None:
        return []
    return [state.slice(i, i + 1).reshape(*state.shape[1:]) for i in range(state.shape[0])]
