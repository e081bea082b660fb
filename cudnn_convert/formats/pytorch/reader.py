"""Finds the weights in a pickled state dict, training checkpoint or whole module."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint import Checkpoint, unique_name
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, check_limit
from cudnn_convert.containers.unpickle import Instance, as_mapping
from cudnn_convert.dialects import torch_metadata
from cudnn_convert.dialects.torch_metadata import Described
from cudnn_convert.dialects.torch_read import ROOT_NAME, note_lone_shard, read_state
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts
from cudnn_convert.formats.pytorch.loader import TorchFile
from cudnn_convert.notes import Note, counted, listed
from cudnn_convert.rnn.stack import GATES
from cudnn_convert.tensor import Tensor

_CONTAINERS = (dict, list, tuple, Instance)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_Path = tuple[str, ...]


def read(path: Path, facts: Facts) -> Checkpoint:
    file = TorchFile(path)
    checkpoint = Checkpoint(path, form=file.form)
    walk = _Walk(file, checkpoint)
    walk.visit(file.root, ())
    kept = set(walk.tensors.values())
    if loose := [name for name, tensor in walk.unregistered.items() if tensor not in kept]:
        message = f"{counted(len(loose), 'tensor')} that no state dict would hold: {listed(loose)}"
        checkpoint.notes.append(Note("dropped", "", message))
    read_state(checkpoint, walk.tensors, facts, walk.described)
    note_lone_shard(checkpoint, path, "merge the shards' state dicts into one first")
    for stack in checkpoint.stacks:
        if own := walk.own_classes.get(stack.name):
            message = f"assumed torch.nn's equations, although its class is {own}"
            checkpoint.notes.append(Note("assumed", stack.name, message))
    return checkpoint


class _Walk:
    """Names each tensor by its path, which inside a module is its name in the state dict."""

    def __init__(self, file: TorchFile, checkpoint: Checkpoint) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.unregistered: dict[str, Tensor] = {}
        self.described: dict[str, Described] = {}
        self.own_classes: dict[str, str] = {}
        self._file, self._checkpoint = file, checkpoint
        self._open: set[int] = set()
        self._barren: set[int] = set()
        self._modules: set[int] = set()
        self._visits = 0

    def visit(self, value: object, path: _Path, registered: bool = True) -> bool:
        """Returns whether anything of interest lies below."""
        if not isinstance(value, _CONTAINERS) or id(value) in self._barren:
            return False
        if id(value) in self._open:
            return True
        self._visits += 1
        check_limit(self._visits, MAX_OBJECTS // 5, "the number of paths through the pickle")
        check_limit(len(path), MAX_DEPTH, "the nesting of the pickle")
        try:
            tensor = self._file.tensor(value)
        except Refused as fault:
            self._checkpoint.refusals.append(f"{'.'.join(path)}: {fault}")
            return True
        if tensor:
            found = self.tensors if registered else self.unregistered
            found[unique_name(".".join(path) or "tensor", found)] = tensor
            return True
        self._open.add(id(value))
        fruitful = self._descend(value, path, registered)
        self._open.remove(id(value))
        if not fruitful:
            self._barren.add(id(value))
        return fruitful

    def _descend(self, value: object, path: _Path, registered: bool) -> bool:
        state = _attributes(value)
        entries = as_mapping(value) or {}
        if any("param_groups" in table and "state" in table for table in (state, entries)):
            self._checkpoint.notes.append(Note("dropped", ".".join(path), "optimizer state"))
            return False
        if "_modules" in state and "_parameters" in state:
            if registered or id(value) not in self._modules:
                self._modules.add(id(value))
                self._module(state, path)
                self._doubt_own_cell(value, state, path)
            return True
        self._read_metadata(state, path)
        children: Iterable[tuple[Any, Any]] = entries.items()
        if isinstance(value, list | tuple):
            children = enumerate(value)
        elif isinstance(value, Instance):
            items = value.items or (() if entries else value.args)
            opaque = {"state": value.state} if not state else {}
            children = [*entries.items(), *enumerate(items), *state.items(), *opaque.items()]
        found = [self.visit(child, (*path, _step(key)), registered) for key, child in children]
        return any(found)

    def _module(self, state: dict[Any, Any], path: _Path) -> None:
        transient = state.get("_non_persistent_buffers_set") or ()
        if isinstance(transient, Instance):
            transient = transient.args[0] if transient.args else ()
        for table in _MODULE_TABLES:
            for key, child in (as_mapping(state.get(table)) or {}).items():
                self.visit(child, (*path, _step(key)), key not in transient)
        mode, nonlinearity = state.get("mode"), state.get("nonlinearity")
        if isinstance(mode, str) and mode.lower() in GATES:
            batch_first = bool(state.get("batch_first"))
            self.described[".".join(path)] = Described(mode.lower(), batch_first=batch_first)
            return  # its other attributes only repeat its parameters
        if nonlinearity in ("tanh", "relu"):
            self.described[".".join(path)] = Described(f"rnn_{nonlinearity}")
        for key, child in state.items():
            if key not in _MODULE_TABLES:
                self.visit(child, (*path, _step(key)), registered=False)

    def _doubt_own_cell(self, module: object, state: dict[Any, Any], path: _Path) -> None:
        """People write cells with torch.nn's names and their own equations. Those have no mode."""
        name, parameters = ".".join(path) or ROOT_NAME, as_mapping(state["_parameters"]) or {}
        cell = "mode" not in state and any(str(key).startswith("weight_hh") for key in parameters)
        if cell and isinstance(module, Instance) and not module.module.startswith("torch."):
            self.own_classes[name] = f"{module.module}.{module.name}"

    def _read_metadata(self, state: dict[Any, Any], path: _Path) -> None:
        root = as_mapping((as_mapping(state.get("_metadata")) or {}).get("")) or {}
        for name, described in torch_metadata.decode(root.get(torch_metadata.KEY)).items():
            self.described[".".join(filter(None, (*path, name)))] = described


def _attributes(value: object) -> dict[Any, Any]:
    state = value.state if isinstance(value, Instance) else None
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # __slots__
        return (as_mapping(state[0]) or {}) | state[1]
    return as_mapping(state) or {}


def _step(key: object) -> str:
    return str(key) if isinstance(key, str | int | float) else "item"
