"""Rewrites a whole Torch7 file for the CPU, or for cuDNN."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, holds
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, Refused, UsageError, reading
from cudnn_convert.frameworks.torch7.file.encode import encode
from cudnn_convert.frameworks.torch7.file.objects import (
    STOCK_PACKAGES,
    LuaInstance,
    Storage,
    TensorView,
)
from cudnn_convert.frameworks.torch7.read.classes import is_module
from cudnn_convert.frameworks.torch7.read.field_roles import added_fields
from cudnn_convert.frameworks.torch7.read.object_map import key_text
from cudnn_convert.frameworks.torch7.read.stack_site import site_of
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.frameworks.torch7.rewrite import plan_for_cpu, plan_for_cudnn
from cudnn_convert.frameworks.torch7.rewrite.change_class import factory_for
from cudnn_convert.frameworks.torch7.rewrite.edits import EditedCopy, Edits
from cudnn_convert.frameworks.torch7.rewrite.structure import StructureCheck
from cudnn_convert.frameworks.torch7.write.stack_modules import usage
from cudnn_convert.rnn.compare import cells_of


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    document = source.parsed(Torch7File)
    edits = _plan(source, options)
    for stack in source.stacks:
        if stack.layout == options.layout:  # it is copied as it is
            source.facts.about(stack.name).dismiss()
    with reading(source.path):
        copy = EditedCopy(document.root, edits)
        origins = {new: old for old, new in copy.copies.items() if isinstance(old, TensorView)}
        if _remaps(source, options):
            copy.trim(_abandoned(document, copy))
        result = Torch7File(copy.root, document.encoding, Facts(options.settings))
    left = [stack.name for stack in result.stacks() if stack.layout != options.layout]
    if left and options.layout == "cudnn":
        raise Refused(
            f"{listed(left)} cannot become a cudnn.RNN, which takes whole sequences: it is called "
            "step by step, and not as a plain layer of an nn.Sequencer"
        )
    with destination.open("wb") as file:
        encode(copy.root, file, document.encoding)
    tensors = {
        name: origins[view].tensor().astype(view.element.dtype)
        for name, view in result.weights.kept.items()
    }
    notes = [*edits.notes, *_type_notes(copy, options), *_loading_notes(document, result)]
    if options.model_key is not None:
        notes.append(Note("unused", "", "--model had no effect: a rewrite keeps the whole file"))
    return Written(_placed(source, result, options), tensors, notes)


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    old, new = source.parsed(Torch7File), output.parsed(Torch7File)
    edits = _plan(source, options)
    comparison = StructureCheck(old.object_map, new.object_map, edits)
    comparison.run(old.root, new.root)
    # The comparison trusts the edits, so it cannot see what a replacement lacks.
    for module in edits.replaced:
        partner = comparison.partners.get(edits.resolve(module))
        for key in _fields_to_keep(module, old):
            if isinstance(partner, LuaInstance) and key not in partner.fields:
                raise CheckFailed(f"{old.object_map.label(module)} lost its field {key_text(key)}")


def _plan(source: Checkpoint, options: Options) -> Edits:
    document, on_gpu = source.parsed(Torch7File), options.layout == "cudnn"
    supported = (FLOAT32,) if on_gpu else (FLOAT32, FLOAT64)
    if options.dtype is not None and options.dtype not in supported:
        have = "cudnn.RNN has only float32" if on_gpu else "a CPU has only float32 and float64"
        raise UsageError(f"--dtype {options.dtype}: in Torch7, {have}")
    if len(source.stacks) > len(document.stacks()):
        raise Refused("the file holds only a buffer; --stacks-only writes it as a model")
    with reading(source.path):
        edits = (
            plan_for_cudnn.plan(document) if on_gpu else plan_for_cpu.plan(document, options.dtype)
        )
        keep_added_fields(edits, document)
    # An optimizer's table also holds tensors that follow no weight, such as a schedule.
    sizes = {view.count for m in document.modules() if (view := m.view("weight"))}
    moments = (entry for entry in document.weights.optimizer if entry.view.count in sizes)
    stale = [*document.weights.flat, *moments]
    if stale and _remaps(source, options):
        for entry in stale:
            edits.fields[entry.table][entry.key] = None
        names = listed([entry.name for entry in stale])
        message = f"{names}: optimizer state and flat parameters follow the old order of weights"
        edits.notes.append(Note("dropped", "", message))
    return edits


def _fields_to_keep(module: LuaInstance, document: Torch7File) -> dict[Any, Any]:
    """What a user has added to a module, except further names for the modules of its stack."""
    parts, places = document.recurrent.parts, document.object_map.places

    def is_own_part(value: Any) -> bool:
        in_stack = module in parts and is_module(value) and value in parts
        return in_stack and any(place.node is module for place in places[value].ancestors())

    return {key: value for key, value in added_fields(module).items() if not is_own_part(value)}


def keep_added_fields(edits: Edits, document: Torch7File) -> None:
    """Puts them on each replacement, where Lua code will look for them."""
    for old, new in edits.replaced.items():
        if added := _fields_to_keep(old, document):
            if new in document.object_map.places:  # an unwrapped module has fields of its own
                new = edits.replaced[old] = factory_for(old).sequential(new)
            new.fields.update(added)


def _remaps(source: Checkpoint, options: Options) -> bool:
    """Whether `getParameters()` will give the weights in another order."""
    grouped = (m for m in source.parsed(Torch7File).modules() if m.is_cudnn)
    splits = options.layout == "gemm" and any(m.number("groups", 1) > 1 for m in grouped)
    return splits or any(stack.layout != options.layout for stack in source.stacks)


def _abandoned(document: Torch7File, copy: EditedCopy) -> list[Storage]:
    """The storages of the tensors that the output lacks."""
    views = (node for node in document.object_map.places if isinstance(node, TensorView))
    return [view.storage for view in views if view.storage and view not in copy.copies]


def _placed(source: Checkpoint, result: Torch7File, options: Options) -> list[Placed]:
    """The output may group the cells differently, but it keeps their order."""
    owners = [cell.stack.name for cell in cells_of(result.stacks())]
    placed, first = [], 0
    for stack in source.stacks:
        changed = stack.layout != options.layout
        code = usage(stack, site_of(stack), options.layout == "cudnn") if changed else ""
        placed.append(Placed(owners[first] if first < len(owners) else stack.name, code))
        first += stack.cell_count
    return placed


def _type_notes(copy: EditedCopy, options: Options) -> list[Note]:
    changes = {
        (old.element.dtype, new.element.dtype)
        for old, new in copy.copies.items()
        if isinstance(old, Storage) and old.data.size and old.element.dtype != new.element.dtype
    }
    return [
        Note("changed", "", f"{old.name} is widened to {new.name}")
        if holds(new, old)
        else Note("caution", "", f"{old.name} is rounded to {new.name}, which cudnn.RNN needs")
        for old, new in sorted(changes, key=str)
        if options.dtype is None
    ]


def _loading_notes(source: Torch7File, result: Torch7File) -> list[Note]:
    before, after = (
        {module.name for module in side.object_map.instances} for side in (source, result)
    )
    notes = []
    if {"nn.SeqLSTM", "nn.Sequencer", "nn.SeqReverseSequence"} & (after - before):
        notes.append(Note("hint", "", "loading it needs the rnn package: require 'rnn'"))
    if foreign := sorted(key_text(n) for n in after if not n.startswith(STOCK_PACKAGES)):
        notes.append(
            Note("carried", "", f"classes of other packages, as they are: {listed(foreign)}")
        )
    if source.encoding.ascii or source.encoding.long_bytes == 4:
        mode = "ascii" if source.encoding.ascii else "b32"
        notes.append(Note("hint", "", f"like its source, it loads with torch.load(path, '{mode}')"))
    return notes
