"""Finds every stack in a file, and whatever looks recurrent but makes none."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, LuaNode
from cudnn_convert.frameworks.torch7.read.classes import (
    BIDIRECTIONAL_WRAPPERS,
    has_own_code,
    overwrites_its_input,
)
from cudnn_convert.frameworks.torch7.read.containers import WrongInput, descendants
from cudnn_convert.frameworks.torch7.read.cpu_cells import is_cpu_cell, read_cpu_cell
from cudnn_convert.frameworks.torch7.read.cudnn_cells import (
    is_cudnn_rnn,
    read_cudnn_rnn,
    skips_input,
)
from cudnn_convert.frameworks.torch7.read.data_flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.field_roles import (
    TRAINED_FIELDS,
    added_fields,
    extra_parts,
)
from cudnn_convert.frameworks.torch7.read.merge_cells import merged_stack
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.read.stack_site import site_of, with_site
from cudnn_convert.rnn.stack import Layers, Stack

_ROOT_NAME = "rnn"
_RECURRENT_NAME = re.compile(r"LSTM|GRU|RNN|MuFuRu|\.Recurrent$")


@dataclass
class RecurrentModules:
    stacks: dict[LuaInstance, Stack] = field(default_factory=dict)
    """By their sites, in the order of the data flow. Those in hidden copies come last."""
    refusals: dict[LuaInstance, str] = field(default_factory=dict)
    """Why a module that looks recurrent makes no stack."""
    parts: set[LuaNode] = field(default_factory=set)
    """The sites, and all that lies within them."""


def find_recurrent(flow: ModuleFlow, facts: Facts) -> RecurrentModules:
    found, object_map = RecurrentModules(), flow.object_map
    computed = _cells(flow, facts, found.refusals)
    # Children come after their containers, so going backwards groups from the inside out.
    for module in reversed(object_map.instances):
        if module not in computed and not has_own_code(module):
            stack = merged_stack(
                module, lambda m: computed.get(m) if object_map.uses[m] <= 1 else None
            )
            if stack:
                computed[module] = with_site(stack, module=module)
    names = UniqueNames()
    for node, place in object_map.places.items():
        if place.holder in found.parts and place.key not in added_fields(place.holder):
            found.parts.add(node)
        elif isinstance(node, LuaInstance) and node in computed and not _only_wraps(node):
            found.parts.add(node)
            stack = _named(computed[node], object_map)
            if not place.hidden:
                stack = replace(stack, name=names.claim(stack.name))
            found.stacks[node] = stack
    _refuse_unknown_classes(object_map, found)
    return found


def _only_wraps(module: LuaInstance) -> bool:
    return module.name == "nn.Sequential" and len(module.children()) == 1


def _cells(
    flow: ModuleFlow, facts: Facts, refusals: dict[LuaInstance, str]
) -> dict[LuaInstance, Stack]:
    cells: dict[LuaInstance, Stack] = {}
    shared: dict[object, Layers] = {}
    originals: dict[object, StackFacts] = {}
    object_map = flow.object_map
    overwritten = set(map(flow.memory_owner, filter(overwrites_its_input, object_map.instances)))
    for module in object_map.instances:
        on_gpu = is_cudnn_rnn(module)
        if not on_gpu and (not is_cpu_cell(module) or object_map.places[module].hidden):
            continue
        name = object_map.name(module) or _ROOT_NAME
        try:
            if has_own_code(module):
                raise WrongInput("it carries Lua code of its own")
            if parts := extra_parts(module):
                raise WrongInput(f"it has further parts ({listed(parts)})")
            about = facts.about(name)
            if on_gpu:  # the copies for other steps and GPUs share the facts of their original
                kind = module.name, module.get("inputMode"), module.tensor("weight").size
                original = originals.setdefault(kind, about)
                about = original if object_map.places[module].hidden else about
            stack = read_cudnn_rnn(module, about) if on_gpu else read_cpu_cell(module, name)
            if site_of(stack).stepwise and module in overwritten:  # its output is its state
                raise WrongInput("the layer after it changes its state in place")
        except (WrongInput, UnreadableSource) as cause:
            if on_gpu and isinstance(cause, UnreadableSource):
                raise
            # Other packages define classes of the same names, which a rewrite can still carry.
            refusals[module] = f"{object_map.label(module)} is no known cell: {cause}"
        except Refused as cause:
            refusals[module] = str(cause)
        else:
            skipping = on_gpu and skips_input(module), about.values.get("skip_input_bias")
            key = stack.layout, stack.shape, skipping, _weight_windows(module)
            cells[module] = replace(stack, layers=shared.setdefault(key, stack.layers))
    return cells


def _weight_windows(cell: LuaInstance) -> tuple[object, ...]:
    """Equal for cells that share all their weights."""
    windows: list[object] = []
    for module in descendants(cell, lambda m: [m.get("recurrentModule"), *m.entries("modules")]):
        views = map(module.view, TRAINED_FIELDS)
        windows += [module.name, *(view and view.window for view in views)]
    return tuple(windows[1:])  # the cell's own class does not matter


def _named(stack: Stack, object_map: ObjectMap) -> Stack:
    """Directions that nn.SeqBRNN or its like merge in another way still go by its name."""
    site = site_of(stack)
    module, batch_first = site.module, site.batch_first
    chain = object_map.owner(module) if site.halves else None
    wrapper = chain and object_map.owner(chain)
    if chain and wrapper and wrapper.name in BIDIRECTIONAL_WRAPPERS:
        module, batch_first = wrapper, any(m.name == "nn.Transpose" for m in chain.children())
    return replace(stack, name=object_map.name(module) or _ROOT_NAME, batch_first=batch_first)


def _sounds_recurrent(module: LuaInstance) -> bool:
    return bool(_RECURRENT_NAME.search(module.name)) and "output" in module.fields


def _refuse_unknown_classes(object_map: ObjectMap, found: RecurrentModules) -> None:
    """A class whose name sounds recurrent must at least contain a known stack."""
    explained: set[LuaNode] = {*found.stacks, *found.refusals}
    for node, place in reversed(object_map.places.items()):
        if place.hidden or (node in found.parts and node not in found.stacks):
            continue
        if isinstance(node, LuaInstance) and node not in explained and _sounds_recurrent(node):
            found.refusals[node] = f"{object_map.label(node)} is an unknown recurrent class"
            explained.add(node)
        if node in explained and place.parent:
            explained.add(place.parent.node)
