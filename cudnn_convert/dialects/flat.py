"""A packed buffer whose file says little or nothing about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from cudnn_convert.arrays import is_float
from cudnn_convert.checkpoint import Buffer, Checkpoint
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts, StackFacts, set_flags
from cudnn_convert.notes import Note
from cudnn_convert.rnn.evidence import Neighbours, ranked
from cudnn_convert.rnn.infer import FIELDS, complete, nearest_fits, search_bounds, shapes_that_fit
from cudnn_convert.rnn.packed import describe, packed_size, unpack
from cudnn_convert.rnn.stack import Shape, Stack
from cudnn_convert.tensor import Tensor

_MANY = 16
LIKELIEST = 6
"""How many candidates a message shows."""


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

    `stated` holds the fields of `Shape` that the file gives. `neighbours` are the file's other
    weights, other buffers included, whose shapes are evidence. `accept` rules out candidates that
    the format cannot have.
    """
    if not is_float(tensor.dtype):
        raise Refused(f"{name} holds {tensor.dtype.name} values, so it is no cuDNN buffer")
    about, stated = facts.about(name), stated or {}
    answers = {key: about.given(key) for key in FIELDS if key not in stated}
    given = {key: value for key, value in answers.items() if value is not None}
    known = {**stated, **given}
    shapes = likely = _with_activation(shapes_that_fit(tensor.size, known), about, known)
    evidence = ""
    if len(shapes) > 1:
        shapes = likely = list(filter(accept, shapes)) or shapes
    if len(shapes) > 1:
        # Among many buffers they say little, and going through them for each would be slow.
        near = neighbours if neighbours and len(checkpoint.buffers) < _MANY else {}
        others = {key: other.shape for key, other in near.items() if key != name}
        around = Neighbours(others)
        shapes = likely = ranked(shapes, name, around)
        if not checkpoint.stacks and not checkpoint.buffers:  # else the neighbours may be theirs
            likely, evidence = around.narrow(shapes, known)
    if len(likely) != 1:
        if shapes:
            problem = _several(name, tensor.size, known, len(shapes), likely, evidence)
        else:
            problem, likely = _none(name, tensor.size, known, list(given))
        lines = (f"\n  {shape_flags(checkpoint, name, shape)}" for shape in likely[:LIKELIEST])
        candidates = tuple(dict.fromkeys([*likely, *shapes])) if shapes else ()
        checkpoint.buffers.append(Buffer(name, tensor, candidates, problem + "".join(lines)))
        return None
    (shape,) = likely
    _record(about, shape, known, tensor.size, evidence)
    stack = replace(
        unpack(name, tensor, shape),
        layout="cudnn",
        go_backwards=not shape.bidirectional and bool(about.given("go_backwards")),
        origins=about.origins,
        sites=sites,
    )
    checkpoint.stacks.append(stack)
    return stack


def shape_flags(checkpoint: Checkpoint, name: str, shape: Shape) -> str:
    """The flags that give a buffer this shape. A buffer that is the whole file needs no name."""
    values = {key: value for key, value in asdict(shape).items() if value or key != "proj_size"}
    whole_file = name == checkpoint.path.stem and checkpoint.path.suffix.lower() == ".npy"
    return set_flags(None if whole_file else name, values)


def _with_activation(
    shapes: list[Shape], about: StackFacts, known: Mapping[str, Any]
) -> list[Shape]:
    """--set activation chooses between the two plain cells, which no length tells apart."""
    if "cell" in known or not any(shape.cell.startswith("rnn") for shape in shapes):
        return shapes
    activation = about.given("activation", lambda name: name in ("tanh", "relu"))
    excluded = {"tanh": "rnn_relu", "relu": "rnn_tanh"}.get(activation)
    return [shape for shape in shapes if shape.cell != excluded]


def _record(
    about: StackFacts, shape: Shape, known: Mapping[str, Any], length: int, evidence: str
) -> None:
    """One warning for all that was solved for."""
    solved = {key: value for key, value in asdict(shape).items() if key not in known}
    if solved == {"proj_size": 0} or not solved:
        return
    about.values |= solved
    about.origins |= dict.fromkeys(solved, "inferred")
    values = " ".join(f"{k}={str(v).lower()}" for k, v in solved.items() if v or k != "proj_size")
    where = f", where {evidence}" if evidence else ""
    message = (
        f"inferred {values}: the only shape that fits {length:,} values{_with(known)}{where} "
        f"(searched: {search_bounds(known)})"
    )
    about.source.notes.append(Note("inferred", about.name, message))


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
    if len({replace(s, cell="rnn_tanh") if s.cell == "rnn_relu" else s for s in likely}) == 1:
        return text + "No shape tells tanh from ReLU, so pass one of:"
    if "input_size" not in known:
        text += "--set input_size=N usually settles it. "
    return text + (
        "`cudnn-convert verify` with --inputs and --expect finds the shape that reproduces "
        "recorded outputs. The likeliest, as flags:"
    )


def _none(
    name: str, length: int, known: Mapping[str, Any], given: list[str]
) -> tuple[str, list[Shape]]:
    """Why nothing fits, and what would."""
    text = f"{name} holds {length:,} values, "
    shape = complete(known)
    if max(known.get(key, 0) for key in FIELDS[1:]) > length:
        text += "fewer than one of the sizes given"
    elif shape and (shape.cell == "lstm" or not shape.proj_size):
        text += f"but {describe(shape)} takes {packed_size(shape):,}"
    else:
        text += f"which fit no shape{_with(known)}"
        text += f" (searched: {bounds})" if (bounds := search_bounds(known)) else ""
    if known.get("proj_size") and known.get("cell", "lstm") != "lstm":
        text += ". Only an LSTM has a projection"
    near = ranked(nearest_fits(length, known, given), name, Neighbours({}))
    if not near:
        return text + ". Is it a whole cuDNN buffer, with both biases?", []
    return text + ". Check the facts; the nearest shapes that do fit are:", near


def _with(known: Mapping[str, Any]) -> str:
    facts = " ".join(f"{key}={str(value).lower()}" for key, value in known.items())
    return f" with {facts}" if facts else ""
