"""Keras models: Sequential and functional, as the release that wrote them computes them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.ranks import Ranks, search_ranks
from cudnn_convert.core.arrays import FLOAT32, DType
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer, ports_in
from cudnn_convert.frameworks.keras.masks.flow import MaskFlow
from cudnn_convert.frameworks.keras.masks.padded_steps import repeating_layers
from cudnn_convert.frameworks.keras.model.calls import (
    KerasTensor,
    ModelContext,
    PlaceholderChoices,
    flat,
)
from cudnn_convert.frameworks.keras.model.placeholder_facts import choose_masks, choose_shapes
from cudnn_convert.frameworks.keras.model.placeholders import output_names
from cudnn_convert.frameworks.keras.model.releases import with_release
from cudnn_convert.frameworks.keras.model.wiring import input_layers, run_model
from cudnn_convert.frameworks.keras.read.multi_gpu import replicated_model
from cudnn_convert.frameworks.keras.rewrite.old_releases import ask_about_activations
from cudnn_convert.graph.nodes import Dims, Unsupported, live_nodes

_MOST_TRIALS = 8
_INTEGER_TYPES = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


@dataclass(frozen=True)
class _Plan:
    """All that one pass over the model depends on."""

    source: Checkpoint
    options: Options
    document: KerasFile
    model: KerasLayer
    shapes: Sequence[Dims | None]
    choices: PlaceholderChoices = field(default_factory=PlaceholderChoices)
    ids: Container[int] = ()
    """The inputs that index an embedding."""
    on_trial: bool = False


def build(source: Checkpoint, options: Options) -> Builder:
    """Builds the model as it is stated, and then again with each time axis that can be freed."""
    document, facts = source.parsed(KerasFile), source.facts
    # An author's own function gets a name that no table has, and is refused below.
    list(ask_about_activations(document, facts))
    model = replicated_model(document.model) or document.model
    shapes = [_stated_dims(layer, source) for layer in input_layers(model)]
    plan = _Plan(source, options, document, model, shapes)
    if shapes == [None] and not options.input_shapes:
        plan = replace(plan, shapes=[_only_fitting_dims(plan)])
    if options.placeholders:
        plan = _with_placeholder_facts(plan)
    release = with_release(document, facts, lambda d: _build(replace(plan, document=d)).builder)
    plan = replace(plan, document=release)
    first = _build(plan)
    builder = first.builder if first.builder.failures else _with_free_time(plan, first)
    if model is not document.model:
        builder.notes.append(Note("changed", "", "multi_gpu_model is replaced by the model in it"))
    return builder


def _with_placeholder_facts(plan: _Plan) -> _Plan:
    def build_with(choices: PlaceholderChoices) -> ModelContext:
        return _build(replace(plan, choices=choices))

    first, facts = _build(plan), plan.source.facts
    unrecorded = []
    for layer in first.placeholders:
        outputs = first.recorded_outputs(layer)
        names = output_names(layer, len(outputs))
        unrecorded += [name for name, known in zip(names, outputs, strict=True) if not known]
    choices = choose_shapes(unrecorded, facts, build_with)
    paths = [layer.path for layer in first.placeholders]
    return replace(plan, choices=choose_masks(choices, paths, facts, build_with))


def _stated_dims(layer: KerasLayer, source: Checkpoint) -> Dims | None:
    shape = layer.config.get("batch_shape")
    if shape is None:
        return None
    if not all(size is None or (type(size) is int and 0 < size < 2**31) for size in shape):
        raise Refused(f"the input {layer.name} has the impossible shape {shape}")
    if any(stack.batch_first is False for stack in source.stacks):
        return list(shape)
    return ["batch", *shape[1:]]


def _only_fitting_dims(plan: _Plan) -> Dims | None:
    """For a Sequential that states no input: the one rank that its layers take."""

    def dims(ranks: Ranks) -> Dims:
        return ["batch", *[None] * (ranks[0] - 1)]

    def attempt(ranks: Ranks) -> Builder:
        return _build(replace(plan, shapes=[dims(ranks)])).builder

    attempts = search_ranks(1, attempt, range(2, 6))
    fitting = [ranks for ranks, builder in attempts.items() if not builder.failures]
    if len(fitting) > 1 or (plan.options.placeholders and not fitting):
        return None
    return dims(next(iter(attempts)))  # if it fails, its errors say the most


def _with_free_time(plan: _Plan, first: ModelContext) -> Builder:
    shapes, inputs = plan.shapes, first.builder.inputs
    before_ids = live_nodes(first.builder.nodes, first.ids)
    needed = {*first.ids, *(value for node in before_ids for value in node.used_values())}
    ids = {index for index, value in enumerate(inputs) if value in needed}
    fixed = [
        index
        for index, dims in enumerate(shapes)
        if _has_fixed_time_axis(dims, holds_ids=index in ids)
    ]

    def attempt(freed: list[int]) -> Builder:
        trial = [
            [dims[0], None, *dims[2:]] if dims and index in freed else dims
            for index, dims in enumerate(shapes)
        ]
        return _build(replace(plan, shapes=trial, ids=ids, on_trial=bool(freed))).builder

    if not (builder := attempt(fixed)).failures:
        return builder
    freed: list[int] = []
    for index in fixed[:_MOST_TRIALS]:
        if len(fixed) > 1 and not attempt([*freed, index]).failures:
            freed.append(index)
    return attempt(freed)


def _has_fixed_time_axis(dims: Dims | None, holds_ids: bool) -> bool:
    """A sequence of ids has no axis for features."""
    is_sequence = dims is not None and len(dims) >= (2 if holds_ids else 3)
    return bool(dims and is_sequence and dims[0] == "batch" and dims[1])


def _build(plan: _Plan) -> ModelContext:
    model, document = plan.model, plan.document
    builder = Builder(replace(plan.source, document=document), plan.options)
    repeating = repeating_layers(document, MaskFlow.of(model, document.release), plan.source.facts)
    context = ModelContext(builder, document, repeating, plan.choices, plan.on_trial)
    tensors = []
    for index, (layer, dims) in enumerate(zip(input_layers(model), plan.shapes, strict=True)):
        dtype = builder.layer(layer.name, "InputLayer", _input_type, layer, index in plan.ids)
        if dims and dims[0] == "batch" and len(dims) > 1 and dims[1] is None:
            dims = ["batch", f"time{index or ''}", *dims[2:]]
        tensors.append(
            KerasTensor(builder.input(layer.name, dims, None if builder.failures else dtype))
        )
    results = run_model(context, model, tensors)
    if not builder.failures:
        names = [port.layer for port in ports_in(model.outputs)]
        outputs = flat(results)
        last = model.layers[-1].name if model.layers else "output"
        for name, tensor in zip(names or [last] * len(outputs), outputs, strict=True):
            builder.output(name, tensor.value)
    return context


def _input_type(layer: KerasLayer, holds_ids: bool) -> DType | None:
    """None is the type of the weights, which may be too narrow for ids."""
    name = str(layer.config.get("dtype") or "float32")
    if layer.config.get("ragged") or not (name in _INTEGER_TYPES or "float" in name):
        raise Unsupported("a ragged input" if layer.config.get("ragged") else f"the type {name}")
    return np.dtype(name) if name in _INTEGER_TYPES else FLOAT32 if holds_ids else None
