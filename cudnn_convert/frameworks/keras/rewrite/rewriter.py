"""Rewrites a whole model, or its weights, for another layout or another Keras."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, reading
from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.model import KerasFile
from cudnn_convert.frameworks.keras.file.output import Form, form_for, save
from cudnn_convert.frameworks.keras.masks import masked_layers
from cudnn_convert.frameworks.keras.read.cells import CUDNN_SETTINGS, bias_step_note
from cudnn_convert.frameworks.keras.read.multi_gpu import replicated_model
from cudnn_convert.frameworks.keras.read.other_weights import named_layers
from cudnn_convert.frameworks.keras.read.stacks import (
    EQUATION_KEYS,
    Half,
    halves_of,
    idle_half,
    stack_locations,
)
from cudnn_convert.frameworks.keras.rewrite import precision, relayout, unchanged
from cudnn_convert.frameworks.keras.rewrite.generations import adapt_model
from cudnn_convert.frameworks.keras.rewrite.loadability import loading_notes
from cudnn_convert.frameworks.keras.rewrite.structure import check_structure
from cudnn_convert.rnn.stack import LayoutName, Stack

__all__ = ["check_structure", "rewrite"]


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    original = source.parsed(KerasFile)
    form, layout = form_for(destination, options), options.layout or "gemm"
    for stack in source.stacks:
        # The direction changes no weight, and a layer that keeps its layout keeps its weights.
        keys = EQUATION_KEYS if stack.layout == layout else ()
        source.facts.about(stack.name).dismiss("go_backwards", *keys)
        if not original.states_generation:
            source.facts.about(stack.name).dismiss("keras_version")
    _refuse_what_cannot_be_written(source, original, form, layout)
    with reading(source.path):  # a config may hold anything
        may_copy = unchanged.may_be_copied(source, original, form, options)
    if may_copy and (form is Form.LISTS or not original.model.is_model):
        return unchanged.copy(source, original, destination)
    _refuse_lost_members(original, form)
    with reading(source.path):
        document, sites = _working_copy(original, source.stacks)
        dtype, notes = precision.dtype_for(document.model, options.dtype, form.major)
        training = None
        if document.training:
            training = on_demand.training.Training(document, keeps_dtype=dtype is None)
        notes += _unwrap(document)
        notes += _change_layout(document, sites, layout)
        if document.model.is_model:
            notes += adapt_model(document, form.major, dtype, source.facts)
        if dtype is not None:
            precision.set_dtype(document.model, dtype)
        notes += loading_notes(document.model, destination, form)
        notes += [Note("carried", "", f"left as it is: {reason}") for reason in source.refusals]
        is_copy = may_copy and unchanged.came_out_alike(original.model, document.model)
    if is_copy:
        return unchanged.copy(source, original, destination)
    if untouched := unchanged.untouched_training_state(original, document, form):
        document.extras = [*document.extras, untouched]
    elif training:
        with reading(source.path):
            notes += training.give_to(document, form)
    if document.compile_config:
        changed = (stack for stack in sites if stack.cell == "lstm" and stack.layout != layout)
        notes += [bias_step_note(stack.name, layout) for stack in changed]
    names = {site.halves[0].holder: site.name for site in stack_locations(document.model)}
    save(document, destination, form)
    placed = []
    for stack, halves in sites.items():
        name = names.get(halves[0].holder) or names[halves[0].runner]  # a CuDNN layer has no cell
        code = relayout.usage(stack, layout, as_stored=halves[0].holder.origin != "config")
        placed.append(Placed(name, code, (name,)))
    tensors = {
        sources[role]: tensor
        for layer, _, sources in named_layers(document.model)
        for role, tensor in layer.tensors.items()
    }
    return Written(placed, tensors, list(dict.fromkeys(notes)))


def _refuse_what_cannot_be_written(
    source: Checkpoint, document: KerasFile, form: Form, layout: LayoutName
) -> None:
    if source.refusals and layout == "cudnn":
        raise Refused(f"no CuDNN layer can take its place: {source.refusals[0]}")
    stacks = {stack.name for stack in source.stacks}
    if stuck := [name for name in source.gpu_only if name not in stacks]:
        cause = "; ".join(source.refusals) or "it is inside a custom layer, whose code must change"
        raise Refused(f"the CuDNN layer in {listed(stuck)} cannot be replaced: {cause}")
    if document.model.is_model:
        return
    if document.from_keras_1 and (kept := _untranslated(document)):
        raise Refused(
            f"{source.path} is of Keras 1, and only its config shows what {listed(kept)} would be "
            "in Keras 2: pass the output of to_json() with --architecture"
        )
    own = Form.LISTS if document.container == "legacy" else Form.TREE
    if form is not own and not (form is Form.ARCHIVE and document.has_config and own is Form.TREE):
        rest = " (not .weights.h5)" if own is Form.LISTS else ""
        raise Refused(
            f"{source.path} does not say how its layers are wired, so its weights can only keep "
            f"their form: end the name in {own.value}{rest}. For another, pass the output of "
            "to_json() with --architecture, or pass --stacks-only for the recurrent layers alone"
        )
    if own is Form.TREE and source.gpu_only:
        raise Refused(
            f"{source.path} files its weights by class: pass --architecture to change one"
        )


def _untranslated(document: KerasFile) -> list[str]:
    """Keras 2 takes all but the kernels of convolutions as they are."""
    weights = (weight for layer in document.model.layers for weight in layer.weights)
    return [weight.name for weight in weights if weight.tensor.ndim > 3]


def _refuse_lost_members(document: KerasFile, form: Form) -> None:
    if document.archive_extras and form is not Form.ARCHIVE:
        raise Refused(f"only .keras holds the model's {listed(document.archive_extras)}")
    escaping = [name for name in document.assets if re.search(r"^/|(^|[/\\])\.\.([/\\]|$)", name)]
    if escaping:
        raise Refused(f"the member {listed(escaping)} would be unpacked outside the model's folder")


def _working_copy(
    document: KerasFile, stacks: list[Stack]
) -> tuple[KerasFile, dict[Stack, list[Half]]]:
    """A copy to change, and where each stack is in it. Tensors and stacks are not copied."""
    memo: dict[int, Any] = {}
    for layer in document.model.walk():
        memo |= {id(item): item for item in (*layer.stacks, *layer.tensors.values())}
    model = copy.deepcopy(document.model, memo)
    sites = {
        stack: [Half(memo[id(half.runner)], memo[id(half.holder)]) for half in halves_of(stack)]
        for stack in stacks
    }
    return replace(document, model=model, stated=dict(document.stated)), sites


def _unwrap(document: KerasFile) -> Iterator[Note]:
    if inner := replicated_model(document.model):
        document.model, inner.calls = inner, []
        yield Note("changed", inner.path, "taken out of multi_gpu_model, which only split batches")


def _change_layout(
    document: KerasFile, sites: dict[Stack, list[Half]], layout: LayoutName
) -> Iterator[Note]:
    masked = masked_layers(document.model) if layout == "cudnn" else set()
    idle = {layer.layers[1]: layer.layers[0] for layer in filter(idle_half, document.model.walk())}
    custom = {
        inner: layer
        for layer in document.model.walk()
        if layer.class_name
        for found in layer.found
        for inner in found.walk()
    }
    for stack, halves in sites.items():
        if stack.layout == layout:
            # What an old config leaves out, such as reset_after, has another default today.
            for half in (half for half in halves if half.holder.origin == "config"):
                half.holder.config = relayout.settings_of(stack, layout) | half.holder.config
            continue
        if any(half.runner in masked for half in halves):
            raise Refused(f"{stack.name} is masked, and CuDNN layers take no mask")
        for half, weights in zip(halves, stack.layers[0], strict=True):
            if runner := idle.get(half.runner):
                yield from relayout.swap(stack, Half(runner, runner), weights, layout)
            yield from relayout.swap(stack, half, weights, layout)
        if owner := custom.get(halves[0].runner):
            message = (
                f"the model loads only once the code of {owner.class_name} creates it as "
                f"{relayout.usage(stack, layout)}: until then its bias does not fit"
            )
            yield Note("caution", stack.name, message)
        if not document.model.is_model or owner:
            direction = {"go_backwards": stack.go_backwards}
            known = stack.origins.get("go_backwards") not in ("unknown", "assumed")
            document.stated[stack.name] = CUDNN_SETTINGS | (direction if known else {})
