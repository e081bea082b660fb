"""The stacks that a model's recurrent layers compute."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CONV_LSTM, CUDNN, RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.masks import masked_layers
from cudnn_convert.frameworks.keras.read.cells import (
    CUDNN_LAYOUT,
    CUDNN_SETTINGS,
    RESET_AFTER,
    activation_name,
    defaults_of,
    read_layer,
    stored_form,
)
from cudnn_convert.rnn.stack import Layers, Stack

IDLE = "cudnn_convert_backwards_only"
"""The name of a wrapped layer whose forward output nothing uses."""
_LOOKS_RECURRENT = re.compile(r"recurrent_kernel|(^|/)cell/|_U_[iz](_[0-9]+)?(:0)?$")
EQUATION_KEYS = ("activation", "recurrent_activation", "reset_after")
_FACT_KEYS = (*EQUATION_KEYS, "go_backwards")


@record
class Half:
    """One direction of a stack. `Stack.sites` is a tuple of these."""

    runner: KerasLayer
    """The layer that runs over the sequence."""
    holder: KerasLayer
    """The layer with the weights: the runner itself, or a cell of it."""

    @property
    def settings(self) -> dict[str, Any]:
        """What the config states about it, or else what a file beside the weights shows."""
        stated = {
            key: self.holder.config[key] for key in EQUATION_KEYS if key in self.holder.config
        }
        if self.holder.kind in CUDNN:
            stated |= CUDNN_SETTINGS
        if "units" in self.holder.config:
            stated = {"reset_after": False, "go_backwards": False, "time_major": False, **stated}
        running = ("go_backwards", "time_major")
        stated |= {key: self.runner.config[key] for key in running if key in self.runner.config}
        return stated | self.holder.shown


@record
class StackLocation:
    """Where a stack is, or what looks like one."""

    name: str
    layer: KerasLayer
    """The outermost recurrent layer."""
    outer: KerasLayer | None
    halves: tuple[Half, ...]


def halves_of(stack: Stack) -> tuple[Half, ...]:
    assert isinstance(stack.sites, tuple)
    return stack.sites


def read_stacks(checkpoint: Checkpoint, document: KerasFile, facts: Facts) -> None:
    """Fills the checkpoint's stacks, refusals and `gpu_only`, and each layer's `stacks`."""
    masked = masked_layers(document.model)
    shared: dict[tuple[Tensor, ...], Layers] = {}
    for site in stack_locations(document.model):
        name, halves = site.name, site.halves
        on_gpu = any(half.holder.kind in CUDNN for half in halves)
        try:
            stack = _stack(name, halves, document, facts)
        except Refused as error:
            checkpoint.refusals.append(str(error))
            if on_gpu:
                checkpoint.gpu_only.append(name)
            continue
        key = tuple(weight.tensor for half in halves for weight in half.holder.weights)
        layout = "cudnn" if on_gpu else stack.layout
        stack = replace(stack, layers=shared.setdefault(key, stack.layers), layout=layout)
        if layout == "cudnn":
            checkpoint.gpu_only.append(name)
        (site.layer if len(halves) == 2 else halves[0].runner).stacks.append(stack)
        checkpoint.stacks.append(stack)
        checkpoint.export_notes += [
            Note("surroundings", name, message)
            for message in _surroundings(site.layer, site.outer, site.layer in masked)
        ]
    for layer in document.model.walk():
        if not layer.builtin:
            _review_opaque(checkpoint, layer)


def _recurrent_layers(
    layer: KerasLayer, outer: KerasLayer | None
) -> Iterator[tuple[KerasLayer, KerasLayer | None]]:
    """Each outermost recurrent layer or lone cell, with what is directly around it."""
    if layer.kind in RECURRENT or layer.kind in CELL_OF:
        yield layer, outer
        return
    for child in (*layer.layers, *layer.found):
        yield from _recurrent_layers(child, layer)


def stack_locations(model: KerasLayer) -> Iterator[StackLocation]:
    names = UniqueNames()
    for layer, outer in _recurrent_layers(model, None):
        both = layer.kind == "Bidirectional" and not idle_half(layer)
        runners = layer.halves if both else layer.halves[-1:]
        cells = [[Half(each, cell) for cell in each.walk() if not cell.layers] for each in runners]
        if both and len(cells[0]) == len(cells[1]) == 1 and _mirrored(cells[0][0], cells[1][0]):
            yield StackLocation(names.claim(layer.path), layer, outer, (cells[0][0], cells[1][0]))
            continue
        for halves, way in zip(cells, ("/forward", "/backward"), strict=False):
            for index, half in enumerate(halves):
                name = layer.path + way if both else layer.path
                if len(halves) > 1:
                    name += f"/cell_{index}"
                yield StackLocation(names.claim(name), layer, outer, (half,))


def idle_half(layer: KerasLayer) -> KerasLayer | None:
    """The forward half of a Bidirectional that we wrote for a stack that only runs backwards."""
    apart = layer.kind == "Bidirectional" and layer.config.get("merge_mode", "") is None
    return layer.layers[0] if apart and layer.layers[0].name.endswith(IDLE) else None


def _mirrored(forward: Half, backward: Half) -> bool:
    settings = forward.settings
    shapes = [[w.tensor.shape for w in half.holder.weights] for half in (forward, backward)]
    turned = settings | {"go_backwards": not settings.get("go_backwards")}
    return shapes[0] == shapes[1] and backward.settings == turned


def _stack(name: str, halves: tuple[Half, ...], document: KerasFile, facts: Facts) -> Stack:
    for half in halves:
        holder = half.holder
        if holder.kind in CONV_LSTM:
            raise Refused(f"{name} is a {holder.kind}, whose convolutions make no LSTM stack")
        if holder.kind not in CELL_OF:
            raise Refused(f"{name} runs a {holder.class_name}, whose equations only its code knows")
        directions = [weight.tensor for weight in holder.weights]
        cell, layout = stored_form(name, directions)
        reset_after = half.settings.get("reset_after")
        contradicts = cell == "gru" and len(directions) == 3 and layout is not CUDNN_LAYOUT
        if (
            cell != CELL_OF[holder.kind]
            or holder.config.get("units", directions[1].shape[0]) != directions[1].shape[0]
            or (contradicts and reset_after not in (None, layout is RESET_AFTER))
        ):
            shapes = [tensor.shape for tensor in directions]
            raise Refused(f"{name}: weights of the shapes {shapes} do not fit its {holder.kind}")
    about = facts.about(name)
    settings = _known_settings(halves[0], cell, document, about)
    holder = halves[0].holder
    if holder.is_half and "go_backwards" not in holder.shown | document.stated.get(name, {}):
        found_in = "the go_backwards argument of the layer inside the Bidirectional"
        usual = settings["go_backwards"]
        settings["go_backwards"] = about.ask("go_backwards", (usual, not usual), found_in)
    tensors = [[weight.tensor for weight in half.holder.weights] for half in halves]
    stack = read_layer(name, tensors, about, document.defaults, settings)
    variant = stack.variant
    hard = "hard_sigmoid" in (variant.activation, variant.recurrent_activation)
    if hard and not document.states_generation:
        found_in = "the version that saved the weights: Keras 2 and 3 differ in hard_sigmoid"
        version = settings.get("keras_version") or about.ask(
            "keras_version", ("3.0", "2.15"), found_in
        )
        slope = defaults_of(version).hard_sigmoid_slope
        variant = replace(variant, hard_sigmoid_slope=slope)
    return replace(stack, variant=variant, sites=halves)


def _known_settings(
    half: Half, cell: str, document: KerasFile, about: StackFacts
) -> dict[str, Any]:
    """Records which of them another file shows. --set overrules a file that was only found."""
    ours = document.stated.get(about.name, {})
    settings, holder = half.settings | ours, half.holder
    if document.states_generation and not (2, 4) <= document.release < (3,):
        settings.setdefault("time_major", False)  # only tf.keras has it
    if not document.evidence or not (holder.shown or holder.origin == "config"):
        return settings
    stated = set(EQUATION_KEYS if holder.kind in CUDNN else ours)
    if cell != "gru" or len(holder.weights) == 3:
        stated.add("reset_after")
    for key in _FACT_KEYS:
        if key not in settings or key in stated:
            continue
        if holder.shown and about.source.find(about.name, key):
            settings[key] = about.given(key)
        elif key.endswith("activation"):
            about.shown(key, activation_name(settings[key]) or "custom", document.evidence)
        else:
            about.shown(key, bool(settings[key]), document.evidence)
    return settings


def _surroundings(layer: KerasLayer, outer: KerasLayer | None, masked: bool) -> Iterator[str]:
    config = layer.halves[0].config
    merge = layer.config.get("merge_mode", "concat")
    if merge != "concat" and not idle_half(layer):
        yield f"its directions are merged by {merge}" if merge else "its directions stay apart"
    if layer.kind.endswith("Cell"):
        yield "is a single cell, which the model steps itself"
    if config.get("return_sequences") is False:
        yield "only its final state is passed on"
    if config.get("go_backwards"):
        yield "Keras returns its output in the order of processing, last input first"
    if config.get("stateful"):
        yield "is stateful: each batch starts from the state that the last one left"
    if any("initial_state" in call.kwargs for call in layer.calls):
        yield "takes its initial state from another layer"
    if masked:
        yield "is masked: it skips padded steps"
    if outer and outer.kind == "TimeDistributed":
        yield "runs inside TimeDistributed, once for each outer step"


def _review_opaque(checkpoint: Checkpoint, layer: KerasLayer) -> None:
    where = layer.path or layer.name
    if names := [weight.name for weight in layer.weights if _LOOKS_RECURRENT.search(weight.name)]:
        checkpoint.refusals.append(
            f"{where} has recurrent weights ({listed(names, 3)}), but not just those of a whole "
            "LSTM, GRU, SimpleRNN or Bidirectional of Keras's own"
        )
    if re.search(r'"class_name": "CuDNN(LSTM|GRU)"', json.dumps(layer.config)):
        checkpoint.gpu_only.append(where)
    if layer.class_name and any(inner.stacks for inner in layer.walk()):
        message = f"the code of {layer.class_name} decides how its recurrent layers are called"
        checkpoint.export_notes.append(Note("surroundings", where, message))
