"""Reads cudnn.RNN and its subclasses. Their fields say what they are, not their names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.buffers import unpack_with_facts
from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.checkpoint.settings import set_flags
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.stack_site import Torch7Site
from cudnn_convert.rnn.packed import packed_size, unpack
from cudnn_convert.rnn.stack import BufferShape, Cell, Shape, Stack

MODES: dict[str, Cell] = {
    "CUDNN_RNN_RELU": "rnn_relu",
    "CUDNN_RNN_TANH": "rnn_tanh",
    "CUDNN_LSTM": "lstm",
    "CUDNN_GRU": "gru",
}
DIRECTIONS = ("CUDNN_UNIDIRECTIONAL", "CUDNN_BIDIRECTIONAL")
_INPUT_MODES = ("CUDNN_LINEAR_INPUT", "CUDNN_SKIP_INPUT")
CLASSES: dict[tuple[Cell, bool], str] = {
    ("lstm", False): "cudnn.LSTM",
    ("lstm", True): "cudnn.BLSTM",
    ("gru", False): "cudnn.GRU",
    ("gru", True): "cudnn.BGRU",
    ("rnn_tanh", False): "cudnn.RNNTanh",
    ("rnn_relu", False): "cudnn.RNNReLU",
}
"""By cell and whether it is bidirectional. The base class serves for the rest."""
BASE_CLASS = "cudnn.RNN"


def has_stock_class(module: LuaInstance) -> bool:
    return module.name == BASE_CLASS or module.name in CLASSES.values()


def is_cudnn_rnn(module: LuaInstance) -> bool:
    return has_stock_class(module) or module.get("bidirectional") in DIRECTIONS


def skips_input(module: LuaInstance) -> bool:
    return _choice(module, "inputMode", _INPUT_MODES) == _INPUT_MODES[1]


def refuse_packed(module: LuaInstance, about: StackFacts) -> None:
    """For a form of the model that takes no lengths."""
    if module.flag("inputPacked") and about.given("packed_input") is not False:
        raise Refused(
            f"{about.name} takes packed sequences, which only cudnn and torch.nn can: write "
            f".safetensors, or pass {set_flags(about.name, {'packed_input': False})} "
            "if it will get a tensor of equally long sequences"
        )


def read_cudnn_rnn(module: LuaInstance, about: StackFacts) -> Stack:
    shape, buffer = _shape(module, about.name), module.tensor("weight")
    if not has_stock_class(module):
        found_in = "an updateOutput in the Lua code of its class, which is not in the file"
        if not about.ask("standard_cell", (True, False), found_in, has_default=False):
            raise Refused(f"{about.name} is a custom cell, and its Lua code is not in the file")
    if skips_input(module):
        stack = _with_skipped_input(shape, buffer, about)
    else:
        stack = unpack(about.name, buffer, shape)
    # With rememberStates, every call overwrites the stored initial state.
    remembers = module.flag("rememberStates")
    site = Torch7Site(
        module,
        batch_first=module.flag("batchFirst"),
        remembers=remembers,
        initial_h=None if remembers else _state(module, "hiddenInput", shape),
        initial_c=None if remembers or shape.cell != "lstm" else _state(module, "cellInput", shape),
        dropout=module.number("dropout", 0),
    )
    if remembers and (h := module.optional("hiddenOutput")) and _fits(h, shape):
        c = module.optional("cellOutput")
        site = replace(site, last_h=h, last_c=c if c and c.shape == h.shape else None)
    return replace(stack, layout="cudnn", origins=about.origins, sites=site)


def _choice(module: LuaInstance, key: str, names: Sequence[str]) -> str:
    """A field that holds one of cuDNN's constants, by name or, in early releases, by number."""
    value = module.get(key)
    for number, name in enumerate(names):
        if value in (name, number):
            return name
    raise Refused(f"the {key} of a {module.name} is none of {', '.join(names)}")


def _shape(module: LuaInstance, name: str) -> Shape:
    shape = Shape(
        MODES[_choice(module, "mode", list(MODES))],
        module.integer("inputSize", least=1),
        module.integer("hiddenSize", least=1),
        module.integer("numLayers", least=1),
        _choice(module, "bidirectional", DIRECTIONS) == DIRECTIONS[1],
    )
    if module.integer("numDirections", shape.directions) != shape.directions:
        raise Refused(f"{name}: its fields bidirectional and numDirections contradict each other")
    return shape


def _fits(state: Tensor, shape: Shape) -> bool:
    expected = shape.num_layers * shape.directions, shape.hidden_size
    return state.ndim == 3 and state.shape[::2] == expected


def _state(module: LuaInstance, key: str, shape: Shape) -> Tensor | None:
    state = module.optional(key)
    if state and not _fits(state, shape):
        raise module.damaged(f"its {key} has the shape {state.shape}")
    return state


def _with_skipped_input(shape: Shape, buffer: Tensor, about: StackFacts) -> Stack:
    """The first layer passes its input to every gate, which is what stacked identities do."""
    if shape.input_size != shape.hidden_size:
        raise Refused(f"{about.name} has CUDNN_SKIP_INPUT, but not as many inputs as units")
    skipping = replace(BufferShape.of(shape), skip_input=True)
    padded = buffer.size != packed_size(skipping)
    return unpack_with_facts(buffer, replace(skipping, keeps_unused_matrices=padded), about)
