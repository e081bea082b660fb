"""Reads a Torch7 file: a module, or any table with modules in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.checkpoint.buffers import read_buffer
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import map_file
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.torch7.file.decode import decode
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Storage, Table, TensorView
from cudnn_convert.frameworks.torch7.read.classes import (
    DECORATORS,
    DEVICE_WRAPPERS,
    STEP_CELLS,
    has_own_code,
    is_inert_dropout,
)
from cudnn_convert.frameworks.torch7.read.cudnn_cells import is_cudnn_rnn
from cudnn_convert.frameworks.torch7.read.layers import kind_of
from cudnn_convert.frameworks.torch7.read.object_map import key_text
from cudnn_convert.frameworks.torch7.read.stack_site import site_of
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.rnn.stack import Stack


def read(path: Path, facts: Facts) -> Checkpoint:
    document = Torch7File(*decode(map_file(path), str(path)), facts)
    root, modules = document.root, document.modules()
    noun = {Table: "table", TensorView: "tensor"}.get(type(root), "module")
    checkpoint = Checkpoint(
        path,
        form=f"{noun}, {document.encoding}",
        stacks=document.stacks(),
        tensors={name: view.tensor() for name, view in document.weights.kept.items()},
        refusals=list(_refusals(document)),
        gpu_only=_gpu_only(document),
        has_graph=bool(modules),
        other_computation=_other_computation(document),
        document=document,
    )
    _add_layers(checkpoint, document, modules)
    notes = checkpoint.export_notes
    for stack in checkpoint.stacks:
        notes += (
            Note("surroundings", stack.name, what) for what in _besides_cells(stack, document)
        )
        if dropout := site_of(stack).dropout:
            message = f"dropout of {dropout:g} between its layers, which only training applies"
            notes.append(Note("dropped", stack.name, message))
    if stale := [entry.name for entry in (*document.weights.flat, *document.weights.optimizer)]:
        message = f"optimizer state and flat copies of the parameters: {listed(stale)}"
        notes.append(Note("dropped", "", message))
    if isinstance(root, TensorView) and _is_described_buffer(root, facts):
        read_buffer(checkpoint, "tensor", checkpoint.tensors.pop("tensor"), facts)
    return checkpoint


def _refusals(document: Torch7File) -> Iterator[str]:
    for module, why in document.recurrent.refusals.items():
        if not document.is_visible(module):
            continue
        if module.name in STEP_CELLS and module.children() and not has_own_code(module):
            yield f"{why}, so only the whole model converts: write .t7, .onnx or .py"
        else:
            yield why if is_cudnn_rnn(module) else f"{why}, so only a .t7 output can keep it"


def _is_described_buffer(view: TensorView, facts: Facts) -> bool:
    """A module's `weight` that was saved by itself is any vector, unless the user says more."""
    described = any(facts.find("tensor", key) for key in ("cell", "input_size", "hidden_size"))
    return described and bool(view.count) and is_float(view.element.dtype)


def _add_layers(checkpoint: Checkpoint, document: Torch7File, modules: list[LuaInstance]) -> None:
    for module in modules:
        is_plain = module not in document.recurrent.parts and not has_own_code(module)
        if not is_plain or not document.layers.knows(module):
            continue
        try:
            checkpoint.layers.append(layer := document.layers.read(module))
        except UnreadableSource:  # an older or altered class: its tensors go as they are
            continue
        if module.name == "nn.LookupTable":
            message = "Torch7's ids start at 1 and torch.nn's at 0: subtract 1 from them"
            checkpoint.export_notes.append(Note("surroundings", layer.name, message))
        if kind_of(module) == "TemporalConvolution":
            message = "Torch7 fed it (batch, time, features); Conv1d takes (batch, features, time)"
            checkpoint.export_notes.append(Note("surroundings", layer.name, message))


def _gpu_only(document: Torch7File) -> list[str]:
    object_map = document.object_map
    needy = [
        module
        for module in object_map.instances
        if module.is_cudnn or module.name == "nn.DataParallelTable" or is_cudnn_rnn(module)
    ]
    visible = [module for module in needy if document.is_visible(module)]
    stacks = document.recurrent.stacks
    names = [stacks[m].name if m in stacks else object_map.label(m) for m in visible]
    hidden = {module.name for module in needy} - {module.name for module in visible}
    on_gpu = Counter(
        node.element.class_name("Tensor" if isinstance(node, TensorView) else "Storage")
        for node, place in object_map.places.items()
        if isinstance(node, TensorView | Storage)
        and node.element.on_gpu
        and not isinstance(place.holder, TensorView)
    )
    tensors = [f"{name} ({counted(count, 'object')})" for name, count in sorted(on_gpu.items())]
    return [*names, *sorted(map(key_text, hidden)), *tensors]


def _besides_cells(stack: Stack, document: Torch7File) -> Iterator[str]:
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


def _other_computation(document: Torch7File) -> list[str]:
    parts, label = document.recurrent.parts, document.object_map.label
    outside = [module for module in document.model_modules() if module not in parts]
    # Layers say more to a reader than the containers around them, so they come first.
    active = sorted(filter(_computes, outside), key=lambda module: "modules" in module.fields)
    extras = (
        f"{s.name} ({what})" for s in document.stacks() for what in _besides_cells(s, document)
    )
    return [*extras, *map(label, active)]


def _computes(module: LuaInstance) -> bool:
    if has_own_code(module):
        return True
    if module.name in ("nn.Sequential", "nn.Sequencer", *DECORATORS):
        # What it adds is to feed one layer to the next.
        return sum(not _is_inert(layer) for layer in module.children()) > 1
    return not _is_inert(module) and module.name not in ("nn.ParallelTable", *DEVICE_WRAPPERS)


def _is_inert(module: LuaInstance) -> bool:
    passes_on = module.name in ("nn.Identity", "nn.Contiguous") or is_inert_dropout(module)
    return passes_on and not has_own_code(module)
