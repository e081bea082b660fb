"""Reads a Torch7 file: a module, or any table with modules in it."""

from __future__ import annotations

from collections import Counter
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
from cudnn_convert.frameworks.torch7.read.cudnn_cells import is_cudnn_rnn
from cudnn_convert.frameworks.torch7.read.document import Torch7File
from cudnn_convert.frameworks.torch7.read.layers import kind_of
from cudnn_convert.frameworks.torch7.read.paths import key_text
from cudnn_convert.frameworks.torch7.read.sites import site_of
from cudnn_convert.frameworks.torch7.read.surroundings import around, other_computation
from cudnn_convert.frameworks.torch7.read.wiring import has_own_code


def read(path: Path, facts: Facts) -> Checkpoint:
    document = Torch7File(*decode(map_file(path), str(path)), facts)
    root, modules = document.root, document.modules()
    noun = (
        "table"
        if isinstance(root, Table)
        else "tensor"
        if isinstance(root, TensorView)
        else "module"
    )
    checkpoint = Checkpoint(
        path,
        form=f"{noun}, {document.encoding}",
        stacks=document.stacks(),
        tensors={name: view.tensor() for name, view in document.weights.kept.items()},
        refusals=[why for m, why in document.recurrent.refusals.items() if document.is_visible(m)],
        gpu_only=_gpu_only(document),
        has_graph=bool(modules),
        other_computation=other_computation(document),
        document=document,
    )
    _add_layers(checkpoint, document, modules)
    for stack in checkpoint.stacks:
        notes = checkpoint.export_notes
        notes += (Note("surroundings", stack.name, what) for what in around(stack, document))
        if dropout := site_of(stack).dropout:
            message = f"dropout of {dropout:g} between its layers, which only training applies"
            notes.append(Note("dropped", stack.name, message))
    if stale := [slot.name for slot in (*document.weights.flat, *document.weights.optimizer)]:
        message = f"optimizer state and flat copies of the parameters: {listed(stale)}"
        checkpoint.export_notes.append(Note("dropped", "", message))
    if isinstance(root, TensorView) and _is_described_buffer(root, facts):
        read_buffer(checkpoint, "tensor", checkpoint.tensors.pop("tensor"), facts)
    return checkpoint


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
        if module.name.startswith("cudnn.")
        or module.name == "nn.DataParallelTable"
        or is_cudnn_rnn(module)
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
        and not (place.parent and isinstance(place.parent.node, TensorView))
    )
    tensors = [f"{name} ({counted(count, 'object')})" for name, count in sorted(on_gpu.items())]
    return [*names, *sorted(map(key_text, hidden)), *tensors]
