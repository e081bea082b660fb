"""Swaps CuDNN layers for plain ones, or the reverse, with their weights."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cudnn_convert.checkpoint.export import zero_bias_notes
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import PLAIN_CLASS
from cudnn_convert.frameworks.keras.file.model import KerasLayer, KerasWeight
from cudnn_convert.frameworks.keras.read.cells import TF_2, slots_in_layout, store_cell
from cudnn_convert.frameworks.keras.read.stacks import Half
from cudnn_convert.rnn.stack import CellWeights, LayoutName, Stack

CUDNN_KEYS = re.compile(
    r"trainable|dtype|units|return_sequences|return_state|go_backwards|stateful|time_major"
    r"|unit_forget_bias|num_constants|.*_(initializer|regularizer|constraint)"
)
"""All that a CuDNN layer's config may hold."""
_OLD_HARD_SIGMOID = "lambda x: keras.activations.relu(0.2 * x + 0.5, max_value=1.0)"
"""Keras 2's hard_sigmoid, in a form that computes the same in Keras 3."""


def class_for(stack: Stack, layout: LayoutName) -> str:
    """Refuses a stack that the class would compute differently."""
    plain = PLAIN_CLASS[stack.cell]
    if layout == "gemm":
        return plain
    if plain == "SimpleRNN":
        raise Refused(f"{stack.name} is a plain RNN, and Keras has only CuDNNLSTM and CuDNNGRU")
    stack.require_standard(f"CuDNN{plain}")
    return f"CuDNN{plain}"


def settings_of(stack: Stack, layout: LayoutName) -> dict[str, object]:
    """The constructor's arguments that choose a layer's equations."""
    if layout == "cudnn":
        return {}
    variant = stack.variant
    settings: dict[str, object] = {"activation": stack.activation}
    if stack.cell in ("lstm", "gru"):
        settings["recurrent_activation"] = variant.recurrent_activation
    if stack.cell == "gru":
        settings["reset_after"] = not variant.reset_before
    return settings


def usage(
    stack: Stack, layout: LayoutName, *, as_stored: bool = False, return_sequences: bool = False
) -> str:
    """The Keras layer for one layer of a stack. Dots stand for an argument that is not known.

    `as_stored` says that the weights were not scaled to the hard_sigmoid of the target's Keras.
    """
    arguments = {key: repr(value) for key, value in settings_of(stack, layout).items()}
    if as_stored and stack.variant.hard_sigmoid_slope == TF_2.hard_sigmoid_slope:
        hard = [key for key, text in arguments.items() if text == "'hard_sigmoid'"]
        arguments |= dict.fromkeys(hard, _OLD_HARD_SIGMOID)
    arguments |= dict.fromkeys(filter(stack.is_unknown, arguments), "...")
    flags = {"return_sequences": return_sequences, "go_backwards": stack.go_backwards}
    arguments |= {key: "True" for key, value in flags.items() if value}
    if layout == "gemm" and not stack.has_bias:
        arguments["use_bias"] = "False"
    texts = [str(stack.shape.hidden_size), *(f"{key}={text}" for key, text in arguments.items())]
    layer = f"{class_for(stack, layout)}({', '.join(texts)})"
    return f"Bidirectional({layer})" if stack.shape.bidirectional else layer


def bias_notes(stack: Stack, layout: LayoutName) -> Iterator[Note]:
    """What becomes of a stack's biases in a layer of this layout."""
    has_one = layout == "gemm" and (stack.cell != "gru" or stack.variant.reset_before)
    if has_one and any(weights.bw and weights.br for _, _, weights in stack.cells()):
        layer = PLAIN_CLASS[stack.cell]
        yield Note("merged", stack.name, f"its two biases are summed, as Keras's {layer} has one")
    if layout == "cudnn":
        yield from zero_bias_notes(stack)


def is_norm_constraint(key: str, value: object) -> bool:
    """These act on a kernel's columns and on a whole bias, which differ between the layouts."""
    class_name = value.get("class_name") if isinstance(value, dict) else None
    return key.endswith("_constraint") and class_name in ("MaxNorm", "MinMaxNorm", "UnitNorm")


def swap(stack: Stack, half: Half, weights: CellWeights, layout: LayoutName) -> Iterator[Note]:
    """Gives one direction of a layer the other layout."""
    layer, holder = half.runner, half.holder
    if holder is not layer and layer.layers != [holder]:
        raise Refused(f"{stack.name} is one of several stacked cells, which no CuDNN layer holds")
    if layer.kind.endswith("Cell"):
        raise Refused(f"{stack.name} is a single cell, which no CuDNN layer holds")
    config = holder.config | layer.config
    if layout == "cudnn":
        if config.get("dropout") or config.get("recurrent_dropout"):
            yield Note("dropped", stack.name, "its dropout, which CuDNN layers do not have")
        config = {key: value for key, value in config.items() if CUDNN_KEYS.fullmatch(key)}
    else:
        config = config | settings_of(stack, layout)
    yield from bias_notes(stack, layout)
    for key in [key for key in config if is_norm_constraint(key, config[key])]:
        del config[key]
        message = f"its {key}: in this layout it would limit other values, and change the weights"
        yield Note("dropped", stack.name, message)
    layer.class_name, layer.config, layer.layers = class_for(stack, layout), config, []
    layer.weights = _replaced(holder, stack, weights, layout)


def _replaced(
    holder: KerasLayer, stack: Stack, weights: CellWeights, layout: LayoutName
) -> list[KerasWeight]:
    """Each new weight takes the name and place of the old; an added bias follows the last."""
    old = list(holder.weights)
    if len(old) == 2:
        name = old[1].name.replace("recurrent_kernel", "bias")
        name = f"{name}_bias" if name == old[1].name else name
        old.append(KerasWeight("bias", old[1].tensor, name, old[1].position))
    tensors = store_cell(stack, weights, layout)
    new = [KerasWeight(w.role, t, w.name, w.position) for w, t in zip(old, tensors, strict=True)]
    for slot in old[2].slots:
        moved = slots_in_layout(stack.cell, [w.slots[slot] for w in old], layout)
        for weight, tensor in zip(new, moved, strict=True):
            weight.slots[slot] = tensor
    return new
