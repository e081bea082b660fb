"""Writes stacks from any source as a Torch7 model, time-major."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, common_dtype
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.torch7.file.encode import encode
from cudnn_convert.frameworks.torch7.file.objects import Encoding, LuaInstance, Table
from cudnn_convert.frameworks.torch7.read.stack_site import Torch7Site
from cudnn_convert.frameworks.torch7.write.stack_modules import StackModules, usage


def write(export: Export, destination: Path, options: Options) -> Written:
    on_gpu = options.layout == "cudnn"
    if on_gpu:
        stacks = export.limited_to((FLOAT32,), "cudnn.RNN", options).stacks
    else:
        stacks = export.limited_to((FLOAT32, FLOAT64), "Torch7 on a CPU", options).stacks
    builder, site = StackModules(on_gpu), Torch7Site(LuaInstance(""))
    modules = [builder.build(stack, site) for stack in stacks]
    for stack, module in zip(stacks, modules, strict=True):
        module.fields["name"] = stack.name.encode(errors="replace").decode()
    root, paths = modules[0], ["rnn"]
    if len(modules) > 1:
        make = builder.factory(common_dtype({stack.dtype for stack in stacks}))
        root = make.container("nn.ParallelTable", *modules, output=Table(), gradInput=Table())
        paths = [f"modules.{index}" for index in range(1, len(modules) + 1)]
    with destination.open("wb") as file:
        encode(root, file, Encoding())
    placed = [
        Placed(path, usage(stack, site, on_gpu), (path,))
        for stack, path in zip(stacks, paths, strict=True)
    ]
    needs = "rnn"
    if on_gpu:
        needs = "cudnn, rnn" if any(stack.go_backwards for stack in stacks) else "cudnn"
    takes = "a table of inputs, one per stack, each" if len(modules) > 1 else "an input that is"
    hint = Note("hint", "", f"the model needs {needs}, and takes {takes} (time, batch, features)")
    return Written(placed, notes=[*builder.notes, hint])
