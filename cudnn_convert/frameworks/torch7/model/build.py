"""A whole Torch7 model. `walk` follows the modules, and `table` has a function for each class."""

from __future__ import annotations

import shlex
from typing import Any

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.ranks import Ranks
from cudnn_convert.core.names import short_kind
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table
from cudnn_convert.frameworks.torch7.model.inputs import input_nest, solve_ranks
from cudnn_convert.frameworks.torch7.model.recurrent import LOOPS, each_step, has_cells
from cudnn_convert.frameworks.torch7.model.table import LAYERS
from cudnn_convert.frameworks.torch7.model.walk import ModuleWalk, mapped
from cudnn_convert.frameworks.torch7.read.classes import is_module
from cudnn_convert.frameworks.torch7.read.containers import flattened
from cudnn_convert.frameworks.torch7.read.object_map import key_text
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.graph.nodes import INT64, Value


def build(source: Checkpoint, options: Options) -> Builder:
    model = _chosen_model(source.parsed(Torch7File), options.model_key)
    first_look = ModuleWalk(source, options, LAYERS)
    first_look.list_unsupported(model)
    called = set(first_look.within(model))
    for module, stack in first_look.stacks.items():
        if module not in called:
            source.facts.about(stack.name).dismiss()
    if first_look.builder.failures:
        return first_look.builder
    given = tuple(len(shape) for shape in options.input_shapes)
    nest = input_nest(model, len(given))

    def attempt(needs_batch: bool, ranks: Ranks, ids: frozenset[int] = frozenset()) -> ModuleWalk:
        walk = ModuleWalk(source, options, LAYERS, needs_batch)
        _run(walk, model, nest, (*given, *ranks), ids)
        return walk

    ranks: Ranks = ()
    needs_batch = False
    if (unknown := len(flattened(nest)) - len(given)) > 0:
        ranks, needs_batch = solve_ranks(unknown, lambda *trial: attempt(*trial).builder)
    walk = attempt(needs_batch, ranks)
    if ids := walk.id_inputs():
        walk = attempt(False, ranks, ids)
    walk.axes.leave_open()
    walk.builder.readable_names = _readable_names(walk, model)
    return walk.builder


def _readable_names(walk: ModuleWalk, model: LuaInstance) -> dict[str, str]:
    """Few modules have a name. An nn.Linear that is the model's third layer is `linear_3`."""
    names, position = {}, 0
    for module in walk.within(model):
        stack, own = walk.stacks.get(module), module.get("name")
        name = stack.cell.partition("_")[0] if stack else short_kind(module.name)
        if stack or not module.children():
            position += 1
            name = f"{name}_{position}"
        for path in (
            (walk.document.name(module), stack.name) if stack else (walk.document.name(module),)
        ):
            names[path] = own if own and isinstance(own, str) else name
    return names


def _run(
    walk: ModuleWalk, model: LuaInstance, nest: Any, ranks: Ranks, ids: frozenset[int]
) -> None:
    builder = walk.builder

    def new_input(_: object) -> Value:
        index = len(builder.inputs)
        name = f"input{index + 1}" if isinstance(nest, list) else "input"
        return builder.input(name, [None] * ranks[index], INT64 if index in ids else None)

    def whole(x: Any) -> None:
        y = each_step(walk, model, x) if _is_stepwise(walk, model) else walk.apply(model, x)
        outputs = flattened(walk.current(y))
        for index, value in enumerate(outputs, 1):
            builder.output(f"output{index}" if len(outputs) > 1 else "output", value)

    builder.layer(walk.document.name(model), model.name, whole, mapped(new_input, nest))


def _is_stepwise(walk: ModuleWalk, model: LuaInstance) -> bool:
    """Whether the caller was to loop: a cell takes one step, and no nn.Sequencer is there."""
    if not has_cells(walk, [model]) or any(m.name in LOOPS for m in walk.within(model)):
        return False
    message = "it took one step a call; the converted model takes all steps, with time first"
    walk.builder.notes.append(Note("changed", walk.document.name(model), message))
    return True


def _chosen_model(document: Torch7File, key: str | None) -> LuaInstance:
    places = document.object_map.places
    outermost = [
        module
        for module in document.model_modules()
        if not any(is_module(place.node) for place in places[module].ancestors())
    ]
    depth = min((places[module].depth for module in outermost), default=0)
    models = [module for module in outermost if places[module].depth == depth]
    flags = listed([f"--model {shlex.quote(places[module].path)}" for module in outermost])
    if key is not None:
        if (found := _at(document.root, key)) is None:
            hint = f"try {flags}" if depth else "the file is one module, so leave --model out"
            raise UsageError(f"--model {key} names no module; {hint}")
        return found
    if len(models) > 1:
        raise Refused(f"the file holds several models; choose one: {flags}")
    if not models:
        raise Refused("the file holds no model")
    return models[0]


def _at(root: object, path: str) -> LuaInstance | None:
    """The module under a dotted path. A key may itself hold dots."""
    value, rest = root, f"{path}."
    while rest:
        table = value.fields if isinstance(value, LuaInstance) else value
        keys = {f"{key_text(key)}.": key for key in table} if isinstance(table, Table) else {}
        step = max((text for text in keys if rest.startswith(text)), key=len, default=None)
        if step is None or not isinstance(table, Table):
            return None
        value, rest = table[keys[step]], rest.removeprefix(step)
    return value if isinstance(value, LuaInstance) and is_module(value) else None
