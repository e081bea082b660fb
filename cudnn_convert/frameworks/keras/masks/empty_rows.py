"""Keeps what Softmax and Attention give for a row that is entirely masked.

Such a row has equal weights in Keras 2. It is zeros in Softmax from Keras 3.10 on, and in
Attention and AdditiveAttention from 3.16 on.
"""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasLayer, KerasPort
from cudnn_convert.frameworks.keras.masks.additions import MaskAdditions
from cudnn_convert.frameworks.keras.masks.flow import ENDS_MASKS, MaskFlow, Use

_GIVES_ZEROS_SINCE = {"Softmax": (3, 10), "Attention": ENDS_MASKS, "AdditiveAttention": ENDS_MASKS}


def affected_calls(top: KerasLayer, flow: MaskFlow) -> list[Use]:
    """The calls whose results for an entirely masked row depend on the release, each once."""
    uses = {}
    for use in flow.taken:
        masks = flow.read_by(use)
        if use.layer.kind == "Softmax":
            is_affected = bool(masks)
        else:
            masks_values = use.layer.kind in _GIVES_ZEROS_SINCE and any(masks[1:])
            is_affected = masks_values and not _is_zero_anyway(use.model_in(top), use, flow)
        if is_affected:
            uses[use.layer, use.call] = use
    return list(uses.values())


def _is_zero_anyway(model: KerasLayer, use: Use, flow: MaskFlow) -> bool:
    """A masked query gives zeros, and so does a recurrent layer that skipped every step."""
    query_mask, value_mask = flow.read_by(use)
    call = use.layer.calls[use.call]
    if call.kwargs.get("return_attention_scores"):
        return False
    values = call.inputs[1]
    source = model.by_name()[values.layer]
    skips_all = (
        source.kind in RECURRENT
        and flow.read_by(Use(use.scope, source, values.call)) == (value_mask,)
        and "initial_state" not in source.calls[values.call].kwargs
        and not any(inner.config.get("stateful") for inner in source.walk())
    )
    return query_mask is value_mask or skips_all


def keep_masked_rows(top: KerasLayer, flow: MaskFlow, major: int) -> Iterator[Note]:
    """`flow` is that of the release that wrote the model."""
    for use in affected_calls(top, flow):
        layer = use.layer
        gave_zeros = flow.release >= _GIVES_ZEROS_SINCE[layer.kind]
        if gave_zeros == (major == 3):
            continue
        additions = MaskAdditions(use.model_in(top))
        masks = flow.read_by(use)
        ports = [additions.mask(mask, flow.ports[use.scope]) if mask else None for mask in masks]
        has_masks = all(port for port, mask in zip(ports, masks, strict=True) if mask)
        if major == 2 or not (layer.calls and has_masks):
            raise _refusal(layer, major)
        if layer.kind == "Softmax":
            _even_softmax(use, additions, *ports)
        else:
            _even_attention(use, additions, *ports)
        message = "operations after it keep its equal weights for a row that is entirely masked"
        yield Note("changed", layer.path, message)


def _refusal(layer: KerasLayer, major: int) -> Refused:
    return Refused(
        f"in today's Keras {major}, {layer.path} would give another result for a row that is "
        f"entirely masked: write {'.h5' if major == 3 else '.keras'} or .onnx"
    )


def _even_softmax(use: Use, additions: MaskAdditions, mask: KerasPort | None) -> None:
    add, config = additions.operation, use.layer.config
    scores, axis = use.layer.calls[use.call].inputs[0], config.get("axis", -1)
    if not isinstance(axis, int):
        raise _refusal(use.layer, 3)
    whole_mask = add("LogicalAnd", mask, add("OnesLike", scores))
    is_open = add("Any", whole_mask, axis=axis, keepdims=True)
    # Keras 2 adds a number so large that, except in float64, it rounds the scores away.
    is_half = "float16" in str(config.get("dtype"))
    hidden = add("Multiply", scores, 0.0) if is_half else add("Add", scores, -1e9)
    even = add("Softmax", hidden, axis=axis)
    additions.substitute(use.output, add("Where", is_open, use.output, even))


def _even_attention(
    use: Use, additions: MaskAdditions, query_mask: KerasPort | None, value_mask: KerasPort | None
) -> None:
    add, call = additions.operation, use.layer.calls[use.call]
    is_open = add("ExpandDims", add("Any", value_mask, axis=-1, keepdims=True), axis=-1)
    if call.kwargs.get("return_attention_scores"):
        scores = KerasPort(use.layer.name, use.call, 1)
        even = add("Softmax", add("ZerosLike", scores), axis=-1)
        additions.substitute(scores, add("Where", is_open, scores, even))
    if query_mask:
        is_padding = add("ExpandDims", add("LogicalNot", query_mask), axis=-1)
        is_open = add("LogicalOr", is_open, is_padding)
    mean = add("Mean", call.inputs[1], axis=-2, keepdims=True)
    additions.substitute(use.output, add("Where", is_open, use.output, mean))
