"""A packed buffer whose file says little or nothing about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Buffer, Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.settings import set_flags, value_text
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.evidence import Neighbours, ranked
from cudnn_convert.rnn.infer import (
    DEFAULTS,
    FIELDS,
    SIZES,
    complete,
    nearest_fits,
    search_bounds,
    shapes_that_fit,
)
from cudnn_convert.rnn.packed import describe, packed_size, unpack
from cudnn_convert.rnn.stack import PLAIN_CELL, BufferShape, Shape, Stack

_MANY = 16
LIKELIEST = 6
"""How many candidates a message shows."""
USUAL_PACKING = {"biases": "both", "skip_input": False}
"""What `stated` holds for a framework that offers nothing else."""
_FOUND_IN = {
    "cell": "the mode or nonlinearity that the layer was built with",
    "proj_size": "the projection size that the layer was built with",
    "biases": "the bias mode that the layer was built with",
    "skip_input": "the input mode that the layer was built with",
    "skip_input_bias": "a recorded output: cuDNN 7 adds the first input bias despite skip input, "
    "and whether cuDNN 5 did is not documented",
}


def read_buffer(
    checkpoint: Checkpoint,
    name: str,
    tensor: Tensor,
    facts: Facts,
    *,
    stated: Mapping[str, Any] | None = None,
    neighbours: Mapping[str, Tensor] | None = None,
    sites: object = None,
    accept: Callable[[Shape], bool] = lambda _: True,
) -> Stack | None:
    """Appends the buffer to the checkpoint's stacks or, if its shape stays open, its buffers.

    `stated` holds the fields of `BufferShape` that the file or its framework fixes. `neighbours`
    are the file's other weights, other buffers included, whose shapes are evidence. `accept` rules
    out candidates that the format cannot have.
    """
    if not is_float(tensor.dtype):
        raise Refused(f"{name} holds {tensor.dtype.name} values, so it is no cuDNN buffer")
    about, stated = facts.about(name), stated or {}
    answers = {key: about.given(key) for key in FIELDS if key not in stated}
    given = {key: value for key, value in answers.items() if value is not None}
    known = {**stated, **given}
    shapes = shapes_that_fit(tensor.size, known)
    if facts.assume_defaults:
        known |= _assumed_defaults(about, known, shapes)
        shapes = shapes_that_fit(tensor.size, known)
    shapes = list(filter(accept, shapes)) or shapes
    likely, evidence = _distinct(shapes), ""
    if len(likely) > 1:
        # Among many buffers they say little, and going through them for each would be slow.
        near = neighbours if neighbours and len(checkpoint.buffers) < _MANY else {}
        around = Neighbours({key: other.shape for key, other in near.items() if key != name})
        shapes, likely = ranked(shapes, name, around), ranked(likely, name, around)
        if not checkpoint.stacks and not checkpoint.buffers:  # else the neighbours may be theirs
            likely, evidence = around.narrow(likely, known)
    if len(likely) != 1 or _is_far_fetched(likely[0], known):
        candidates = tuple(dict.fromkeys([*likely, *shapes]))
        if len(likely) > 1:
            problem = _several(name, tensor.size, known, len(_distinct(shapes)), likely, evidence)
        else:
            movable = [key for key in known if key not in stated]
            problem, nearest = _none(
                name, tensor.size, DEFAULTS | known if likely else known, movable
            )
            likely = nearest[: LIKELIEST - 1] + likely
        flags = tuple(shape_flags(checkpoint, name, s, known) for s in likely[:LIKELIEST])
        problem += "".join(f"\n  {line}" for line in flags)
        checkpoint.buffers.append(Buffer(name, tensor, candidates, problem, flags))
        return None
    (shape,) = likely
    _record(about, shape, known, tensor.size, evidence)
    if _is_either_plain_cell(shape, known):
        cell = about.plain_cell("rnn_tanh", _FOUND_IN["cell"], has_default=False)
        shape = replace(shape, cell=cell)
    stack = replace(
        unpack_with_facts(tensor, shape, about),
        layout="cudnn",
        go_backwards=not shape.bidirectional and bool(about.given("go_backwards")),
        origins=about.origins,
        sites=sites,
    )
    checkpoint.stacks.append(stack)
    return stack


def unpack_with_facts(tensor: Tensor, shape: BufferShape, about: StackFacts) -> Stack:
    """Like `unpack`, but asks whether a first layer that skips its input adds its input bias."""
    stack = unpack(about.name, tensor, shape)
    if not shape.skip_input:
        return stack
    if shape.keeps_unused_matrices:
        adds_bias = about.ask("skip_input_bias", (True, False), _FOUND_IN["skip_input_bias"])
    else:
        adds_bias = about.given("skip_input_bias") is not False
    if adds_bias:
        return stack
    first = tuple(replace(cell, bw=None) for cell in stack.layers[0])
    return replace(stack, layers=(first, *stack.layers[1:]))


def shape_facts(shape: Shape) -> dict[str, Any]:
    """The fewest settings that give a buffer this shape."""
    values = {key: getattr(BufferShape.of(shape), key) for key in FIELDS}
    if values["proj_size"] == 0:
        del values["proj_size"]
    if USUAL_PACKING.items() <= values.items():
        del values["biases"], values["skip_input"]
    return values


def shape_flags(
    checkpoint: Checkpoint, name: str, shape: Shape, known: Mapping[str, Any] | None = None
) -> str:
    """`shape_facts` as flags. With `known`, they leave tanh or ReLU open unless that says which."""
    values = shape_facts(shape)
    if known is not None and _is_either_plain_cell(shape, known):
        values["cell"] = PLAIN_CELL
    whole_file = name == checkpoint.path.stem and checkpoint.path.suffix.lower() == ".npy"
    return set_flags(None if whole_file else name, values)


def _assumed_defaults(
    about: StackFacts, known: Mapping[str, Any], shapes: Sequence[BufferShape]
) -> dict[str, Any]:
    """cuDNN's defaults for the open fields, with a note for each that rules a shape out."""
    defaults = {key: value for key, value in DEFAULTS.items() if key not in known}
    packing = {key: defaults[key] for key in USUAL_PACKING if key in defaults}
    usual = [shape for shape in shapes if packing.items() <= vars(shape).items()]
    if usual and all(shape.proj_size for shape in usual):
        defaults.pop("proj_size", None)  # the length proves a projection
    for key, default in defaults.items():
        if any(getattr(shape, key) != default for shape in shapes):
            about.assumed(key, default, _FOUND_IN[key])
    return defaults


def _is_far_fetched(shape: BufferShape, known: Mapping[str, Any]) -> bool:
    """A mistyped size is likelier than two unusual options that the user did not mention."""
    return sum(getattr(shape, k) != usual for k, usual in DEFAULTS.items() if k not in known) > 1


def _is_either_plain_cell(shape: Shape, known: Mapping[str, Any]) -> bool:
    return shape.cell.startswith("rnn") and known.get("cell", PLAIN_CELL) == PLAIN_CELL


def _distinct(shapes: Sequence[BufferShape]) -> list[BufferShape]:
    """No length tells tanh from ReLU, so such a pair counts as one shape."""
    every = set(shapes)
    return [s for s in shapes if s.cell != "rnn_relu" or replace(s, cell="rnn_tanh") not in every]


def _record(
    about: StackFacts, shape: BufferShape, known: Mapping[str, Any], length: int, evidence: str
) -> None:
    """One warning for all that was solved for."""
    solved = {key: value for key, value in shape_facts(shape).items() if key not in known}
    if "cell" in solved and _is_either_plain_cell(shape, known):
        solved["cell"] = PLAIN_CELL
    if solved:
        where = f", where {evidence}" if evidence else ""
        about.solved(
            solved,
            f"inferred {_words(solved)}: the only shape that fits {length:,} values{_with(known)}"
            f"{where} (searched: {search_bounds(known)})",
        )
    if solved.get("biases") == "input":
        about.unknown("biases")  # it may be the recurrent one, and only a GRU can tell


def _several(
    name: str,
    length: int,
    known: Mapping[str, Any],
    count: int,
    likely: Sequence[Shape],
    evidence: str,
) -> str:
    text = (
        f"{name} holds {length:,} values, which fit {count:,} shapes{_with(known)} "
        f"(searched: {search_bounds(known)}). "
    )
    if evidence:
        text += f"{len(likely):,} of them have a place among the other tensors. "
    if not set(SIZES) <= known.keys():
        text += "Look for the cell and sizes in the code that built the layer. "
    return text + (
        "--inputs X --expect Y finds the shape that reproduces a recorded output. "
        "The likeliest, as flags:"
    )


def _none(
    name: str, length: int, known: Mapping[str, Any], movable: list[str]
) -> tuple[str, list[BufferShape]]:
    """Why nothing fits, and what would."""
    text = f"{name} holds {length:,} values, "
    shape = complete(known)
    if max(known.get(key, 0) for key in (*SIZES[1:], "proj_size")) > length:
        text += "fewer than one of the sizes given"
    elif shape and (shape.cell == "lstm" or not shape.proj_size):
        shape = replace(BufferShape.of(shape), **{k: known[k] for k in USUAL_PACKING if k in known})
        text += f"but {describe(shape)} takes {packed_size(shape):,}"
    else:
        text += f"which fit no shape{_with(known)}"
        text += f" (searched: {bounds})" if (bounds := search_bounds(known)) else ""
    if known.get("proj_size") and known.get("cell", "lstm") != "lstm":
        text += ". Only an LSTM has a projection"
    if known.get("skip_input") and shape and shape.input_size != shape.hidden_size:
        text += ". Skip input needs as many inputs as units"
    near = ranked(_distinct(nearest_fits(length, known, movable)), name, Neighbours({}))
    if not near:
        return text + ". Is it a whole cuDNN buffer?", []
    return text + ". Check the facts; the nearest shapes that do fit are:", near


def _with(known: Mapping[str, Any]) -> str:
    return f" with {_words(known)}" if known else ""


def _words(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in values.items())
