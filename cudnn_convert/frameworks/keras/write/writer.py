"""Writes stacks as a functional model, with one batch-major input and one output for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, Array
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.call_order import layers_by_depth
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasFile,
    KerasLayer,
    KerasPort,
    KerasWeight,
)
from cudnn_convert.frameworks.keras.file.naming import legal_name
from cudnn_convert.frameworks.keras.file.output import VERSIONS, form_for, save
from cudnn_convert.frameworks.keras.read.cells import ROLES, defaults_of, store_cell
from cudnn_convert.frameworks.keras.read.stacks import IDLE
from cudnn_convert.frameworks.keras.rewrite import relayout
from cudnn_convert.frameworks.keras.rewrite.hard_sigmoid import keep_hard_sigmoid
from cudnn_convert.frameworks.keras.rewrite.loadability import loading_notes
from cudnn_convert.rnn.stack import CellWeights, LayoutName, Stack, Variant


def write(export: Export, destination: Path, options: Options) -> Written:
    form, layout = form_for(destination, options), options.layout or "gemm"
    if form.major == 2:
        export = export.limited_to((FLOAT16, FLOAT32, FLOAT64), form.value, options)
    defaults = defaults_of(VERSIONS[form.major])
    model = KerasLayer("Functional", "stacks", inputs=[], outputs=[])
    names, written = UniqueNames([model.name]), Written([])
    chains: dict[object, list[KerasLayer]] = {}
    for stack in export.stacks:
        folded = _without_projection(stack)
        name = names.claim(legal_name(stack.name))
        # Stacks that share their weights become calls of the same layers.
        key = stack.layers, stack.cell, stack.variant, stack.go_backwards
        if key not in chains:
            chains[key] = list(_layers(stack, folded, name, names, layout))
            model.layers += chains[key]
            ratio = stack.variant.hard_sigmoid_slope / defaults.hard_sigmoid_slope
            for layer in chains[key]:
                written.notes += keep_hard_sigmoid(layer, ratio, stack.dtype)
        _call(model, chains[key], stack, names.claim(f"{name}_input"))
        parts = tuple(layer.name for layer in chains[key] if layer.kind != "Dense")
        target = parts[0] if len(parts) == 1 else name
        written.stacks.append(Placed(target, _usage(folded, stack, layout), parts, folded))
        written.notes += _notes(stack, layout)
    written.tensors = {
        f"{layer.name}/kernel": layer.weights[0].tensor
        for layer in model.layers
        if layer.kind == "Dense"
    }
    model.layers = layers_by_depth(model)
    written.notes += loading_notes(model, destination, form)
    save(KerasFile(model, "store", VERSIONS[form.major], defaults, form.major), destination, form)
    return written


def _without_projection(stack: Stack) -> Stack:
    """Keras has no projection. The recurrent matrix takes it in, and a Dense layer follows."""
    inexpressible = Variant(cell_clip=stack.variant.cell_clip, opaque=stack.variant.opaque)
    replace(stack, variant=inexpressible).require_standard("Keras")
    if stack.go_backwards and stack.shape.bidirectional:
        raise Refused(f"{stack.name} has its directions in reverse order, which Keras cannot align")
    if not stack.shape.proj_size:
        return stack
    layers = tuple(tuple(weights.folded() for weights in layer) for layer in stack.layers)
    return replace(stack, shape=replace(stack.shape, proj_size=0), layers=layers)


def _layers(
    stack: Stack, folded: Stack, name: str, names: UniqueNames, layout: LayoutName
) -> Iterator[KerasLayer]:
    dtype = {"dtype": stack.dtype.name}
    for index, cells in enumerate(folded.layers):
        own = name if len(stack.layers) == 1 else names.claim(f"{name}_l{index}")
        if len(cells) == 2 or stack.go_backwards:
            # Of Keras's own layers only Bidirectional puts a reversed output back in order.
            inner, merge = (IDLE, None) if stack.go_backwards else ("cell", "concat")
            forward = _half(folded, cells[0], inner, own, False, layout)
            backward = _half(folded, cells[-1], inner, own, True, layout)
            settings = {**dtype, "merge_mode": merge}
            yield KerasLayer("Bidirectional", own, settings, layers=[forward, backward], path=own)
        else:
            yield _half(folded, cells[0], own, own, False, layout)
        if stack.shape.proj_size:
            kernel = _projection_kernel(stack, stack.layers[index])
            config = {**dtype, "units": kernel.shape[1], "use_bias": False}
            label = names.claim(f"{own}_projection")
            yield KerasLayer(
                "Dense", label, config, weights=[KerasWeight("kernel", kernel)], path=label
            )


def _half(
    stack: Stack, weights: CellWeights, name: str, path: str, backwards: bool, layout: LayoutName
) -> KerasLayer:
    class_name = relayout.class_for(stack, layout)
    tensors = store_cell(stack, weights, layout)
    config = {
        "dtype": stack.dtype.name,
        "units": stack.shape.hidden_size,
        "return_sequences": True,
        "go_backwards": backwards,
        **relayout.settings_of(stack, layout),
    }
    if layout == "gemm" and not stack.has_bias:
        config["use_bias"], tensors = False, tensors[:2]
    own = [KerasWeight(role, tensor) for role, tensor in zip(ROLES, tensors, strict=False)]
    return KerasLayer(class_name, name, config, weights=own, path=path)


def _projection_kernel(stack: Stack, cells: tuple[CellWeights, ...]) -> Tensor:
    """Each direction's projection on the diagonal."""
    hidden, size = stack.shape.hidden_size, stack.shape.proj_size
    shape = len(cells) * hidden, len(cells) * size

    def fill() -> Array:
        kernel = np.zeros(shape, stack.dtype)
        for way, weights in enumerate(cells):
            assert weights.projection
            block = weights.projection.astype(stack.dtype).load().T
            kernel[way * hidden : (way + 1) * hidden, way * size : (way + 1) * size] = block
        return kernel

    return Tensor(stack.dtype, shape, fill)


def _call(model: KerasLayer, chain: list[KerasLayer], stack: Stack, input_name: str) -> None:
    config = {"batch_shape": [None, None, stack.shape.input_size], "dtype": stack.dtype.name}
    model.layers.append(KerasLayer("InputLayer", input_name, config))
    port = KerasPort(input_name)
    model.inputs.append(port)
    for layer in chain:
        layer.calls.append(Call([port]))
        second_output = layer.kind == "Bidirectional" and stack.go_backwards
        port = KerasPort(layer.name, len(layer.calls) - 1, int(second_output))
    model.outputs.append(port)


def _usage(folded: Stack, stack: Stack, layout: LayoutName) -> str:
    layer, depth = relayout.usage(folded, layout, return_sequences=True), stack.shape.num_layers
    if stack.shape.proj_size:
        layer = f"Sequential([{layer}, Dense({stack.shape.output_size}, use_bias=False)])"
    return layer if depth == 1 else f"[{layer} for _ in range({depth})]"


def _notes(stack: Stack, layout: LayoutName) -> Iterator[Note]:
    yield from relayout.bias_notes(stack, layout)
    if stack.shape.proj_size:
        message = "its projection is folded into the recurrent matrix, and a Dense layer follows"
        yield Note("merged", stack.name, message)
    if stack.go_backwards:
        message = "runs backwards: it is the second output of a Bidirectional, whose first is idle"
        yield Note("changed", stack.name, message)
