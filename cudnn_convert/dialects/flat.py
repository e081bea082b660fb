"""A packed buffer whose file says little or nothing about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from cudnn_convert.arrays import is_float
from cudnn_convert.checkpoint import Buffer, Checkpoint
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts, set_flags
from cudnn_convert.rnn.infer import shapes_that_fit
from cudnn_convert.rnn.packed import unpack
from cudnn_convert.rnn.stack import Shape, Stack
from cudnn_convert.tensor import Tensor


def read_buffer(
    checkpoint: Checkpoint,
    name: str,
    tensor: Tensor,
    facts: Facts,
    *,
    stated: Mapping[str, Any] | None = None,
    neighbours: Mapping[str, Tensor] | None = None,
    sites: object = None,
) -> Stack | None:
    """Appends the buffer to the checkpoint's stacks or, if its shape stays open, its buffers.

    `stated` holds the fields of `Shape` that the file gives. `neighbours` are the file's other
    weights, whose shapes are evidence.
    """
    if not is_float(tensor.dtype):
        raise Refused(f"{name} holds {tensor.dtype.name} values, so it is no cuDNN buffer")
    about = facts.about(name)
    known = dict(stated or {})
    for key in (field.name for field in fields(Shape)):
        if key not in known and (value := about.given(key)) is not None:
            known[key] = value
    shapes = shapes_that_fit(tensor.size, known)
    if len(shapes) != 1:
        options = "".join(f"\n  {set_flags(name, asdict(shape))}" for shape in shapes[:5])
        problem = f"{name} holds {tensor.size:,} values, which fit {len(shapes)} shapes{options}"
        checkpoint.buffers.append(Buffer(name, tensor, tuple(shapes), problem))
        return None
    for key, value in asdict(shapes[0]).items():
        if key not in known and key != "proj_size":
            about.infer(key, value, "the only shape that fits the buffer's length")
    stack = replace(
        unpack(name, tensor, shapes[0]),
        layout="cudnn",
        go_backwards=not shapes[0].bidirectional and bool(about.given("go_backwards")),
        origins=about.origins,
        sites=sites,
    )
    checkpoint.stacks.append(stack)
    return stack
