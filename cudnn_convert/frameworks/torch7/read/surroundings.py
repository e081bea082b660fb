"""What a model computes besides its stacks, and what an export of the stacks therefore lacks."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.document import Torch7File
from cudnn_convert.frameworks.torch7.read.sites import site_of
from cudnn_convert.frameworks.torch7.read.wiring import (
    DEVICE_WRAPPERS,
    TRANSPARENT,
    has_own_code,
    is_inert_dropout,
)
from cudnn_convert.rnn.stack import Stack

_CHAINS = ("nn.Sequential", "nn.Sequencer", *TRANSPARENT)
_CHANGING_NOTHING = ("nn.Identity", "nn.Contiguous", "nn.ParallelTable", *DEVICE_WRAPPERS)


def around(stack: Stack, document: Torch7File) -> Iterator[str]:
    """What the modules of a stack do besides running its cells over a tensor, from zeros."""
    site = site_of(stack)
    if site.halves:
        yield "another module merges its directions (nn.SeqBRNN sums them); an export joins them"
    if site.mask:
        yield "masking: its output and state are cleared at padded steps"
    if site.remembers:
        yield "it carries its state from one call to the next"
    if site.module.flag("inputPacked"):
        yield "it takes packed sequences, each with its own length"
    if site.has_state:
        yield "it starts from a stored state, which an export lacks"
    elif site.module.flag("_return_grad_h0") or document.flow.gets_table(site.module):
        yield "it takes a table, which can hold its initial state"


def other_computation(document: Torch7File) -> list[str]:
    parts, label = document.recurrent.parts, document.object_map.label
    outside = [m for m in document.modules() if m not in parts and "Criterion" not in m.name]
    # Layers say more to a reader than the containers around them, so they come first.
    active = sorted(filter(_computes, outside), key=lambda module: "modules" in module.fields)
    extras = (f"{s.name} ({what})" for s in document.stacks() for what in around(s, document))
    return [*extras, *map(label, active)]


def _computes(module: LuaInstance) -> bool:
    if module.name in _CHAINS and not has_own_code(module):  # it feeds one layer to the next
        return sum(not _is_inert(layer) for layer in module.children()) > 1
    return not _is_inert(module) and (module.name not in _CHANGING_NOTHING or has_own_code(module))


def _is_inert(module: LuaInstance) -> bool:
    passes_on = module.name in ("nn.Identity", "nn.Contiguous") or is_inert_dropout(module)
    return passes_on and not has_own_code(module)
