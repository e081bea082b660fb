"""Finds the stacks among a file's parameters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from cudnn_convert.checkpoint.buffers import USUAL_PACKING, read_buffer, unpack_with_facts
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.singa.file.pickles import CHAR_RNN_BUFFER
from cudnn_convert.frameworks.singa.file.states import SavedTensor, SingaFile
from cudnn_convert.frameworks.singa.read.cpu_layers import CPU_PARAMETER, parameter, read_layer
from cudnn_convert.rnn.stack import GATES, PLAIN_CELL, BufferShape, Shape, Stack

BUFFER_NAME = re.compile(r"(?:(.*)\.)?W", re.DOTALL)
_OLD_BUFFER_NAME = re.compile(r"(.*)[-/_]weight", re.DOTALL)
_OTHER_ROLE = re.compile(r"[-/_](weight|bias|b|gamma|beta|mean|var|a)\Z")
_NUMBERED = re.compile(r"(.+)_l(0|[1-9][0-9]{0,5})(_reverse)?", re.DOTALL)
_ROOT_NAME = "rnn"


def read_buffers(checkpoint: Checkpoint, document: SingaFile, facts: Facts) -> None:
    """A vector named as a weight is cuDNN's buffer: every other layer's weight is a matrix."""
    tensors, states, old = checkpoint.tensors, document.states, document.is_old
    neighbours = {key: tensor for key, tensor in tensors.items() if not states[key].auxiliary}
    names = UniqueNames(stack.name for stack in checkpoint.stacks)
    axes = {size for tensor in tensors.values() if tensor.ndim > 1 for size in tensor.shape}
    for key in list(tensors):
        state = states[key]
        tensor = state.tensor
        if tensor.ndim != 1 or tensor.size < 4 or not is_float(tensor.dtype):
            continue
        # In SINGA 1 and 2 a parameter may have any name, but a bias is as long as some axis.
        unexplained = old and tensor.size not in axes and not _OTHER_ROLE.search(key)
        wanted = key if facts.names(key) else _buffer_name(key, state, tensors, old)
        if not wanted and not unexplained:
            continue
        name = names.claim(wanted or key)
        about = facts.about(name)
        # SINGA gives cuDNN no choice of biases, and no projection.
        known = {"proj_size": 0, **(document.stated if key == CHAR_RNN_BUFFER else {})}
        if state.described:
            known = _described_facts(state.described, about)
        neighbours.pop(key, None)
        del tensors[key]
        stack = read_buffer(
            checkpoint,
            name,
            tensor,
            facts,
            stated=USUAL_PACKING | known,
            neighbours=neighbours,
            sites=(key,),
            # SINGA 1 and 2 miscalculate the length of such a stack, and stop.
            accept=lambda shape: not (old and shape.bidirectional and shape.num_layers > 1),
        )
        neighbours[key] = tensor
        checkpoint.gpu_only.append(name)
        if stack and state.described:
            backwards = bool(state.described.get("go_backwards"))
            checkpoint.stacks[-1] = replace(stack, go_backwards=backwards)
        elif stack and not old and BUFFER_NAME.fullmatch(key) and key != "W":
            _ask_about_extras(checkpoint, [key.removesuffix(".W")], (key,), states, about)
        elif stack and old and key != CHAR_RNN_BUFFER:
            checkpoint.stacks[-1] = _with_input_mode(stack, tensor, about)


def read_cpu_layers(
    checkpoint: Checkpoint, states: Mapping[str, SavedTensor], facts: Facts
) -> None:
    paths: dict[str, Mapping[str, Any] | None] = {}
    for key, state in states.items():
        match = CPU_PARAMETER.fullmatch(key)
        if match and not state.auxiliary and state.described != {}:
            paths[match[1] or ""] = paths.get(match[1] or "") or state.described
    names = UniqueNames()
    for wanted, layers, described in _grouped(paths, checkpoint.tensors, facts):
        name = names.claim(wanted)
        try:
            stack = _cpu_stack(name, layers, checkpoint.tensors, described, facts.about(name))
        except Refused as error:
            checkpoint.refusals.append(str(error))
            continue
        checkpoint.stacks.append(stack)
        for key in keys_of(stack):
            del checkpoint.tensors[key]
        if not described:
            members = [path for layer in layers for path in layer]
            _ask_about_extras(checkpoint, members, keys_of(stack), states, facts.about(name))


def keys_of(stack: Stack) -> tuple[str, ...]:
    """The names of the stack's parameters in its file."""
    assert isinstance(stack.sites, tuple)
    return stack.sites


def _ask_about_extras(
    checkpoint: Checkpoint,
    paths: Sequence[str],
    own: Sequence[str],
    states: Mapping[str, SavedTensor],
    about: StackFacts,
) -> None:
    """SINGA's own layers have no other parameter, so one shows a class of the user's."""
    scopes = tuple(parameter(path, "") for path in paths)
    inside = (key for key in states if key.startswith(scopes) and key not in own)
    if extras := [key for key in inside if not states[key].auxiliary]:
        found_in = f"whether the layer's code uses {listed(extras)}: true says that it does not"
        if not about.ask("standard_cell", (True, False), found_in, has_default=False):
            checkpoint.refusals.append(f"{about.name} is not one of SINGA's own layers")


def _buffer_name(
    key: str, state: SavedTensor, tensors: Mapping[str, Tensor], old: bool
) -> str | None:
    """The name of its stack, if a vector is named like a cuDNN layer's parameter."""
    if old and key == CHAR_RNN_BUFFER:
        return key
    match = (_OLD_BUFFER_NAME if old else BUFFER_NAME).fullmatch(key)
    if not match or state.auxiliary or state.described == {}:
        return None
    # A user's own normalisation layer has a vector as its weight too, and a bias like it.
    stem = key.removesuffix("weight" if old else "W")
    biases = (tensors.get(stem + leaf) for leaf in ("b", "bias"))
    scales = any(bias and bias.shape == state.tensor.shape for bias in biases)
    return None if scales else match[1] or _ROOT_NAME


def _described_facts(described: Mapping[str, Any], about: StackFacts) -> dict[str, Any]:
    """The shape that we recorded. An assumption stays one."""
    try:
        texts = (f"{field.name}={described[field.name]}" for field in fields(Shape))
        known = {setting.key: setting.value for setting in map(Setting.parse, texts)}
    except Exception as error:
        raise UnreadableSource(f"the description of {about.name} is damaged") from error
    found_in = "the nonlinearity or rnn_mode of the layer that this file was converted from"
    if known["cell"] == PLAIN_CELL:
        known["cell"] = about.plain_cell("rnn_tanh", found_in, has_default=False)
    elif described.get("cell_assumed") and len(GATES[known["cell"]]) == 1:
        known["cell"] = about.plain_cell(known["cell"], found_in)
    return known


def _with_input_mode(stack: Stack, buffer: Tensor, about: StackFacts) -> Stack:
    """With input_mode="skip", cuDNN 5 kept room for the first input matrices and ignored them."""
    if stack.shape.input_size != stack.shape.hidden_size:
        return stack
    # Only a layer that skips its input has a skip_input_bias.
    implied = about.given("skip_input") is None and about.given("skip_input_bias") is not None
    found_in = "the input_mode argument of the layer: 'skip' is true, and 'linear' false"
    if not implied and not about.ask("skip_input", (False, True), found_in):
        return stack
    shape = replace(BufferShape.of(stack.shape), skip_input=True, keeps_unused_matrices=True)
    return replace(stack, layers=unpack_with_facts(buffer, shape, about).layers, buffer_shape=None)


def _grouped(
    paths: Mapping[str, Mapping[str, Any] | None], tensors: Mapping[str, Tensor], facts: Facts
) -> list[tuple[str, list[list[str]], Mapping[str, Any] | None]]:
    """Each stack's name, layers and description. Saving again in SINGA leaves only the names."""
    stacks: dict[str, tuple[str, list[list[str]]]] = {}
    for path, described in paths.items():
        if described:
            stacks[path] = str(described["name"]), [list(map(str, r)) for r in described["layers"]]
    members = {path for _, layers in stacks.values() for layer in layers for path in layer}
    grids: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in map(_NUMBERED.fullmatch, sorted(paths.keys() - members)):
        if match:
            grids[match[1]][int(match[2])].append(match[0])
    for name, grid in grids.items():
        layers = [grid.get(layer, []) for layer in range(len(grid))]
        if sum(map(len, layers)) < 2 or not _fit_together(layers, tensors):
            continue
        found_in = (
            f"the model's forward: true if {listed([p for layer in layers for p in layer])} feed "
            "each other directly, a _reverse one reading the sequence backwards"
        )
        if facts.about(name).ask("one_stack", (True, False), found_in, has_default=False):
            stacks[layers[0][0]] = name, layers
            members.update(*layers)
    return [
        (*stacks.get(path, (path or _ROOT_NAME, [[path]])), described)
        for path, described in paths.items()
        if path in stacks or path not in members
    ]


def _fit_together(layers: Sequence[Sequence[str]], tensors: Mapping[str, Tensor]) -> bool:
    if not all(layer and not layer[0].endswith("_reverse") for layer in layers):
        return False
    try:
        _cpu_stack("", layers, tensors, None, Facts().about(""))
    except Refused:
        return False
    return True


def _cpu_stack(
    name: str,
    layers: Sequence[Sequence[str]],
    tensors: Mapping[str, Tensor],
    described: Mapping[str, Any] | None,
    about: StackFacts,
) -> Stack:
    found = [[read_layer(path, tensors) for path in layer] for layer in layers]
    cell = found[0][0][0]
    if described:
        cell = _described_facts(described, about)["cell"]
    elif cell != "lstm":
        cell = about.plain_cell("rnn_tanh", "the nonlinearity argument of layer.RNN")
    stack = Stack.build(name, cell, [[weights for _, weights, _ in layer] for layer in found])
    if described:
        backwards = bool(described.get("go_backwards"))
    else:
        backwards = not stack.shape.bidirectional and bool(about.given("go_backwards"))
    keys = dict.fromkeys(key for layer in found for _, _, names in layer for key in names)
    return replace(stack, go_backwards=backwards, origins=about.origins, sites=tuple(keys))
