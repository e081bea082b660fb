"""Compares a rewritten model with its source, node by node."""

from __future__ import annotations

from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import identical
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import CheckFailed
from cudnn_convert.frameworks.cntk.read.graph import custom_attributes
from cudnn_convert.frameworks.cntk.read.reader import CntkModel
from cudnn_convert.frameworks.cntk.read.stacks import site_of
from cudnn_convert.frameworks.cntk.rewrite.editing import retyped


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    model = source.parsed(CntkModel)
    before, after = model.graph, output.parsed(CntkModel).graph
    found = {stack.name: stack for stack in output.stacks}
    replaced = []
    for stack in source.stacks:
        _require(stack.name in found and found[stack.name].layout == options.layout, stack.name)
        if stack.layout != options.layout:
            replaced.append((site_of(stack), site_of(found[stack.name])))
    moved = {old.last.output: new.last.output for old, new in replaced}
    ends = {new.last.output: (old, new) for old, new in replaced}
    variables, functions = retyped(before, options.dtype)
    resized = {old.x for old, _ in replaced}

    for key in before.document.keys() - {"inputs", "primitive_functions"}:
        _require(_same(before.document[key], after.document.get(key)), f"the model's {key}")
    # This covers Blocks and aliases, which the walk sees through, and the replaced nodes.
    for uid in functions.keys() & after.functions.keys():
        custom = (custom_attributes(side[uid]) for side in (functions, after.functions))
        _require(_same(*custom), f"the custom attributes of {uid}")

    # Both graphs are walked from their outputs together, stepping over the replaced stacks.
    _require(len(before.outputs) == len(after.outputs), "the number of outputs")
    pending, seen = list(zip(before.outputs, after.outputs, strict=True)), set()
    while pending:
        was, value = pending.pop()
        _require(moved.get(was, was) == value, f"the wiring of {was}")
        if value in seen:
            continue
        seen.add(value)
        node, copy = before.producer(was), after.producer(value)
        _require(was not in before.aliases or value in after.aliases, f"the name of {was}")
        if value in ends:
            pending.append((ends[value][0].x, ends[value][1].x))
        elif node and copy:
            same = _same(functions[node.uid], after.functions[copy.uid])
            _require(same and node.scope == copy.scope, node.label)
            pending += zip(node.inputs, copy.inputs, strict=True)
        else:
            expected, present = variables.get(was), after.variables.get(value)
            _require(expected and present and not node and not copy, was)
            assert expected and present
            # Named weights are compared as tensors, and an input may have been given its size.
            skipped = {"value": None} if was in model.names else {}
            if was in resized and min(expected["shape"], default=1) < 0:
                skipped["shape"] = None
            _require(_same(expected | skipped, present | skipped), expected.get("name") or was)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and identical(first.load(), second.load())
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(v, second[k]) for k, v in first.items())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second or (first != first and second != second))


def _require(condition: object, what: str) -> None:
    if not condition:
        raise CheckFailed(f"the rewrite changed what it had to keep: {what}")
