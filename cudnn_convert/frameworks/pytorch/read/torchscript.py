"""Finds the weights of a scripted, traced or frozen TorchScript module."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.limits import MAX_DEPTH, check_limit
from cudnn_convert.containers.unpickle import Global, Instance
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.pytorch.file.torchscript import ScriptArchive, ScriptClass
from cudnn_convert.frameworks.pytorch.read.calls import (
    MODEL_ROUTE,
    OPERATORS,
    RecurrentCall,
    add_constants,
)
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.pickle_contents import TORCH_RECURRENT, PickleContents

_ASSIGNMENT = re.compile(r"^ +([\w, ]+) = (.*)$", re.MULTILINE)
_CALL = re.compile(rf"\btorch\.(?:{'|'.join(sorted(OPERATORS))})\(")
_FROZEN_LIST = re.compile(r"self_(\w+?)__flat_weights\d*")
_ACTIVATION = re.compile(r"\btorch\.(relu|tanh)_?\(")
_PACKED = Instance(Global("torch", "ScriptObject"), ())


def read_torchscript(
    archive: Archive, checkpoint: Checkpoint, evidence: Evidence
) -> dict[str, Tensor]:
    script = ScriptArchive(archive)
    modules = _PythonModules(script)
    root = modules.converted(script.root)
    tensors = PickleContents(checkpoint, evidence).weights(root)
    named = {f"c{index}": modules.converted(c) for index, c in enumerate(script.constants)}
    constants = PickleContents(checkpoint, evidence).weights({"CONSTANTS": named})
    calls = [call for kind in script.classes.values() for call in _calls(kind.code)]
    add_constants(checkpoint, tensors, constants, calls, evidence)
    if root.module != TORCH_RECURRENT:
        checkpoint.other_computation.append(f"the code of {root.name}")
        checkpoint.model_route = MODEL_ROUTE
    return tensors


class _PythonModules:
    """Gives TorchScript's modules the form that pickled torch.nn modules have."""

    def __init__(self, script: ScriptArchive) -> None:
        self._classes = script.classes
        self._done: dict[Instance, Instance] = {}
        self._own_code = "".join(
            c.code for c in script.classes.values() if not c.module.startswith("torch.")
        )

    def converted(self, value: Any, depth: int = 0) -> Any:
        if not isinstance(value, Instance):
            return value
        if value.module.startswith("__torch__.torch.classes."):
            return _PACKED
        if value.module.split(".")[0] != "__torch__":
            return value
        if (value.module, value.name) not in self._classes:
            raise UnreadableSource(f"the archive is damaged: it lacks the class {value.name}")
        check_limit(depth, MAX_DEPTH, "the nesting of modules")
        kind = self._classes[value.module, value.name]
        if value not in self._done:
            self._done[value] = self._module(kind, value.state, depth) if kind.is_module else value
        return self._done[value]

    def _module(self, kind: ScriptClass, saved: Any, depth: int) -> Instance:
        names = {key: kind.settings.get(f"_{key}__") or [] for key in ("_parameters", "_buffers")}
        if not isinstance(saved, dict):
            if names["_parameters"]:
                raise Refused(
                    f"{kind.name} saves its parameters without their names, through "
                    "__getstate__. Convert the model's state dict instead"
                )
            return _PACKED
        state = kind.settings | {k: self.converted(v, depth + 1) for k, v in saved.items()}
        # A scripted stack computes with this list, whatever its parameters hold.
        flat = zip(
            *(_items(state.get(f"_flat_weights{end}")) for end in ("_names", "")), strict=False
        )
        state |= {name: weight for name, weight in flat if isinstance(weight, Instance)}
        tables = {key: {name: state.pop(name, None) for name in names[key]} for key in names}
        children = [key for key, child in state.items() if _is_module(child)]
        tables["_modules"] = {key: state.pop(key) for key in children}
        for key in ("_forward_hooks", "_forward_pre_hooks"):
            tables[key] = dict(enumerate(state.pop(f"_{key}__", None) or ()))
        if kind.module == TORCH_RECURRENT:
            state = self._shown_by_code(kind) | state
        return Instance(Global(kind.module, kind.name), (), state | tables)

    def _shown_by_code(self, kind: ScriptClass) -> dict[str, Any]:
        """The attributes that tracing leaves out. "forward" stands for code that is not torch's."""
        if not kind.has_methods:
            uses = (rf"\.{re.escape(name)}\b" for name in kind.settings.get("__parameters__") or ())
            return {"forward": None} if any(re.search(use, self._own_code) for use in uses) else {}
        if kind.name.endswith("Cell"):
            found = set(_ACTIVATION.findall(kind.code))
            return (
                {"nonlinearity": found.pop()} if kind.name == "RNNCell" and len(found) == 1 else {}
            )
        calls = list(_calls(kind.code))
        if len({call.operator for call in calls}) != 1:
            return {} if "mode" in kind.settings or "  mode : " in kind.code else {"forward": None}
        orders = {call.batch_first for call in calls}
        return {
            "mode": calls[0].operator,
            "batch_first": orders.pop() if len(orders) == 1 else None,
        }


def _is_module(value: object) -> bool:
    return (
        isinstance(value, Instance) and isinstance(value.state, dict) and "_modules" in value.state
    )


def _items(value: Any) -> list[Any]:
    """A typed list is pickled as a call on a plain one."""
    found = value.args[0] if isinstance(value, Instance) and value.args else value
    return found if isinstance(found, list) else []


def _calls(code: str) -> Iterator[RecurrentCall]:
    """The code has one statement on a line, and each is a Python expression."""
    variables: dict[str, str] = {}
    for line in code.splitlines():
        if assigned := _ASSIGNMENT.match(line):
            variables[assigned[1]] = assigned[2]
        if not _CALL.search(line):
            continue
        for node in ast.walk(ast.parse(line.strip())):
            match node:
                case ast.Call(ast.Attribute(ast.Name("torch"), name), args) if name in OPERATORS:
                    yield _call(name, args, variables)


def _call(operator: str, args: list[ast.expr], variables: dict[str, str]) -> RecurrentCall:
    def value_of(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in variables:
            return ast.parse(variables[node.id], mode="eval").body
        return node

    def names(nodes: list[ast.expr]) -> tuple[str, ...]:
        return tuple(text for n in nodes if (text := ast.unparse(value_of(n))) != "None")

    if operator.endswith("_cell"):
        weights = names(args[2:])
        return RecurrentCall(operator, weights, has_biases=len(weights) > 2)
    is_packed = not isinstance(args[3], ast.Constant)  # batch_sizes then comes before the state
    params, *options = args[3:] if is_packed else args[2:]
    has_biases, layers, _, _, bidirectional, *batch_first = (
        getattr(option, "value", None) for option in options
    )
    module = _FROZEN_LIST.fullmatch(ast.unparse(params))
    return RecurrentCall(
        operator,
        names(getattr(value_of(params), "elts", [])),
        bool(has_biases),
        layers if isinstance(layers, int) else 0,
        bool(bidirectional),
        batch_first[0] if batch_first and isinstance(batch_first[0], bool) else None,
        module[1] if module else "",
    )
