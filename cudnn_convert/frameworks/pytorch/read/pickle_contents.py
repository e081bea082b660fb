"""Finds the weights in a pickled state dict, training checkpoint or whole module."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, check_limit
from cudnn_convert.containers.unpickle import Instance, as_array, as_mapping
from cudnn_convert.containers.unreadable import unreadable_tensor
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import MOST_NUMBERS, Note, counted, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch import is_legacy
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.file.metadata import Described
from cudnn_convert.frameworks.pytorch.file.tensors import PickledTensors, is_parameter
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.state_dict import is_stack_member
from cudnn_convert.frameworks.pytorch.read.training import KeyPath, is_bookkeeping, training_records
from cudnn_convert.rnn.stack import GATES

_CONTAINERS = (dict, list, tuple, set, frozenset, Instance)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_OPTIMIZER_KEYS = ("state", "param_groups")
TORCH_RECURRENT = "torch.nn.modules.rnn"
_IDLE_MODULES = (".dropout", ".loss", ".container")
"""Their classes do nothing to a trained model's output."""
_CELL_CLASSES = {"LSTMCell": "lstm", "GRUCell": "gru"}
_ZIPPED_CHECKPOINT = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)
_WEIGHT_HOOKS = tuple(
    f"torch.nn.utils.{name}" for name in ("weight_norm", "spectral_norm", "prune")
)
"""They only compute a weight from its stored parts."""
_STATE_KEY = re.compile(r"(^|\.)(weight|bias)(_(ih|hh|g|v|orig)(_\w+)?)?$")
_MOST_ENTRIES = 500


class PickleContents:
    """Names each tensor by its path, which inside a module is its name in the state dict."""

    def __init__(self, checkpoint: Checkpoint, evidence: Evidence) -> None:
        self._checkpoint, self._evidence = checkpoint, evidence
        self._file = PickledTensors()
        self._names: dict[KeyPath, str] = {}
        self._models: set[KeyPath] = set()
        self._tensors: dict[str, Tensor] = {}
        self._unregistered: dict[str, Tensor] = {}
        self._values: dict[KeyPath, object] = {}
        self._in_progress: set[int] = set()
        self._without_tensors: set[int] = set()
        self._modules: set[int] = set()
        self._visits = 0

    def weights(self, root: object) -> dict[str, Tensor]:
        """Adds a note for everything else that the pickle holds."""
        self._visit(root, ())
        tensors = {path: self._tensors[name] for path, name in self._names.items()}
        top_keys = [_step(key) for key, _ in _children(root)]
        names = [self._names[path] for path in training_records(tensors, self._models, top_keys)]
        records = {name: self._tensors.pop(name) for name in names}
        self._dropped_tensors(records, "of the training, not of the model")
        kept = set(self._tensors.values())
        loose = {name: tensor for name, tensor in self._unregistered.items() if tensor not in kept}
        self._dropped_tensors(loose, "that no state dict would hold")
        if self._values:
            entries: list[str] = []
            for path, value in self._values.items():
                is_shown = len(entries) < _MOST_ENTRIES
                entries += _with_numbers(path, value) if is_shown else [".".join(path)]
            count = counted(len(entries), "value")
            self._dropped("", f"{count} without tensors: {listed(entries, _MOST_ENTRIES)}")
        return self._tensors

    def _dropped_tensors(self, tensors: dict[str, Tensor], reason: str) -> None:
        """A model may need a mean or a scale for its inputs, so the note has each small value."""
        entries = [
            f"{name}={_numbers_text(tensor.load())}" if 0 < tensor.size <= MOST_NUMBERS else name
            for name, tensor in tensors.items()
        ]
        if entries:
            count = counted(len(entries), "tensor")
            self._dropped("", f"{count} {reason}: {listed(entries, _MOST_ENTRIES)}")

    def _dropped(self, where: str, what: str) -> None:
        self._checkpoint.notes.append(Note("dropped", where, what))

    def _visit(self, value: object, path: KeyPath, registered: bool = True) -> bool:
        """Returns whether anything of interest lies below."""
        if id(value) in self._in_progress:
            return True
        if id(value) in self._without_tensors:
            return False
        if isinstance(value, _CONTAINERS):
            self._visits += 1
            check_limit(self._visits, MAX_OBJECTS // 5, "the number of paths through the pickle")
            check_limit(len(path), MAX_DEPTH, "the nesting of the pickle")
        if self._take_tensor(value, path, registered):
            return True
        if not isinstance(value, _CONTAINERS):
            return False
        self._in_progress.add(id(value))
        has_tensors = self._descend(value, path, registered)
        self._in_progress.remove(id(value))
        if not has_tensors:
            self._without_tensors.add(id(value))
        return has_tensors

    def _take_tensor(self, value: object, path: KeyPath, registered: bool) -> bool:
        try:
            _refuse_packed(value, path)
            tensor = self._file.tensor(value)
        except Refused as error:
            name = ".".join(path)
            if is_stack_member(name):
                self._checkpoint.refusals.append(f"{name}: {error}")
            # Quantized modules keep their weights in plain attributes, so those count too.
            tensor, registered = unreadable_tensor(name, str(error)), True
        if tensor:
            found = self._tensors if registered else self._unregistered
            name = unique_name(".".join(path) or "tensor", found)
            found[name] = tensor
            if registered:
                self._names[path] = name
            if is_parameter(value):
                self._models.add(path)
        return bool(tensor)

    def _descend(self, value: object, path: KeyPath, registered: bool) -> bool:
        state, entries = _attributes(value), as_mapping(value) or {}
        is_module = "_modules" in state and "_parameters" in state
        if is_module or "_metadata" in state or any(map(_is_weight, entries.items())):
            self._models.add(path)
        if isinstance(value, Instance) and is_module:
            if registered or id(value) not in self._modules:
                self._modules.add(id(value))
                self._module(value, state, path)
            return True
        children = list(_children(value))
        is_optimizer = any(all(k in table for k in _OPTIMIZER_KEYS) for table in (state, entries))
        if is_optimizer:
            self._dropped(".".join(path), "optimizer state")
            # A checkpoint may hold an optimizer's entries beside the model's.
            children = [pair for pair in entries.items() if pair[0] not in _OPTIMIZER_KEYS]
        self._read_metadata(state, path)
        plain = [
            (key, child)
            for key, child in children
            if not self._visit(child, (*path, _step(key)), registered)
        ]
        if len(plain) == len(children) and not is_optimizer:
            return False
        if registered:
            self._values |= {(*path, _step(k)): child for k, child in plain if k != "_metadata"}
        return True

    def _module(self, module: Instance, state: dict[Any, Any], path: KeyPath) -> None:
        transient = state.get("_non_persistent_buffers_set") or ()
        if isinstance(transient, Instance):
            transient = transient.args[0] if transient.args else ()
        for table in _MODULE_TABLES:
            for key, child in (as_mapping(state.get(table)) or {}).items():
                self._visit(child, (*path, _step(key)), key not in transient)
        for key, child in state.items():
            if key not in _MODULE_TABLES:
                self._visit(child, (*path, _step(key)), registered=False)
        prefix = ".".join(path)
        self._evidence.modules.append(prefix)
        for hook in _hooks(state):
            if isinstance(hook, Instance) and hook.name == "SpectralNorm":
                options = _attributes(hook)
                weight = ".".join((*path, _step(options.get("name"))))
                self._evidence.spectral_dims[weight] = int(options.get("dim", 0) != 0)
        if described := _described(module, state):
            self._evidence.described[prefix] = described
        if module.module.startswith("torch.nn.") and module.name in ("Embedding", "Linear"):
            self._evidence.lone_matrices[prefix] = module.name.lower()
        if _computes_without_weights(module, state):
            self._checkpoint.other_computation.append(f"{prefix} ({module.name})")
        if own_code := _own_code(module, state):
            self._evidence.own_code[prefix] = own_code

    def _read_metadata(self, state: dict[Any, Any], path: KeyPath) -> None:
        """A state dict has a table with an entry for each module that it was taken from."""
        table = as_mapping(state.get("_metadata")) or {}
        self._evidence.modules += [".".join(filter(None, (*path, _step(key)))) for key in table]
        ours = (as_mapping(table.get("")) or {}).get(metadata.KEY)
        for name, described in metadata.decode(ours).items():
            self._evidence.described[".".join(filter(None, (*path, name)))] = described


def _with_numbers(path: KeyPath, value: object, depth: int = 2) -> list[str]:
    """Entries of a note on a dropped value, such as `norm.mean=0.5`.

    Text is only named: training arguments may hold a password, and reports end up in logs.
    """
    name = ".".join(path)
    if (number := _number(value)) is not None:
        return [f"{name}={number}"]
    children = list(itertools.islice(_children(value), MOST_NUMBERS + 1))
    if not 0 < len(children) <= MOST_NUMBERS or is_bookkeeping(path[0]):
        return [name]
    if isinstance(value, list | tuple):
        numbers = [text for _, child in children if (text := _number(child)) is not None]
        return [f"{name}=[{', '.join(numbers)}]" if len(numbers) == len(children) else name]
    # An object's attributes have names; the arguments that rebuild it mean nothing to a reader.
    if not depth or not (as_mapping(value) or _attributes(value)):
        return [name]
    inner = [
        text
        for key, child in children
        for text in _with_numbers((*path, _step(key)), child, depth - 1)
    ]
    return inner if any("=" in text for text in inner) else [name]


def _number(value: object) -> str | None:
    """A Python or NumPy number as text."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
        return str(value)
    scalar = as_array(value)
    return None if scalar is None else _numbers_text(scalar)


def _numbers_text(array: Array) -> str:
    """With as many digits as its type needs."""
    return f"[{', '.join(map(_numbers_text, array))}]" if array.ndim else str(array[()])


def _is_weight(entry: tuple[Any, Any]) -> bool:
    """Whether this is a state dict's entry, by its key."""
    key, value = entry
    return isinstance(value, Instance | Tensor) and bool(_STATE_KEY.search(_step(key)))


def _refuse_packed(value: object, path: KeyPath) -> None:
    """Weights inside a value that is no tensor."""
    if path and path[-1].endswith("_packed_params") and isinstance(value, tuple):
        raise Refused("the packed weights of a quantized layer are not read")
    if isinstance(value, str | bytes):  # protocol 2 writes bytes as latin-1 text
        head = value[:300] if isinstance(value, bytes) else value[:300].encode("latin1", "replace")
        if is_legacy(head) or _ZIPPED_CHECKPOINT.match(head):
            raise Refused("bytes that hold another checkpoint are not read; save them as a file")


def _described(module: Instance, state: dict[Any, Any]) -> Described | None:
    mode, nonlinearity = state.get("mode"), state.get("nonlinearity")
    if isinstance(mode, str) and mode.lower() in GATES:
        order = state.get("batch_first")
        return Described(mode.lower(), batch_first=None if order is None else bool(order))
    if nonlinearity in ("tanh", "relu"):
        return Described(f"rnn_{nonlinearity}")
    return Described(_CELL_CLASSES[module.name]) if module.name in _CELL_CLASSES else None


def _computes_without_weights(module: Instance, state: dict[Any, Any]) -> bool:
    """Such as an activation. No tensor shows that an export of the stacks lacks it."""
    is_empty = not any(as_mapping(state.get(table)) for table in _MODULE_TABLES)
    is_idle = module.module.startswith("torch.") and module.module.endswith(_IDLE_MODULES)
    return is_empty and not is_idle and module.name != "Identity"


def _own_code(module: Instance, state: dict[Any, Any]) -> str | None:
    """What runs in place of torch.nn's recurrent `forward`, or around it."""
    if module.module != TORCH_RECURRENT:
        return f"the class {module.module}.{module.name}"
    if "forward" in state:
        return "the code that runs in place of its forward method"
    if any(not isinstance(h, Instance) or h.module not in _WEIGHT_HOOKS for h in _hooks(state)):
        return "the module with its forward hooks"
    return None


def _hooks(state: dict[Any, Any]) -> list[Any]:
    tables = (as_mapping(state.get(key)) for key in ("_forward_hooks", "_forward_pre_hooks"))
    return [hook for table in tables if table for hook in table.values()]


def _children(value: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, list | tuple | set | frozenset):
        yield from enumerate(value)
        return
    entries = as_mapping(value) or {}
    yield from entries.items()
    if isinstance(value, Instance):
        # Python 2 passed an OrderedDict its entries as an argument.
        holds_entries = entries and value.name in ("OrderedDict", "dict", "defaultdict")
        yield from enumerate([*value.items, *(() if holds_entries else value.args)])
        if attributes := _attributes(value):
            yield from attributes.items()
        elif value.state:
            yield "state", value.state


def _attributes(value: object) -> dict[Any, Any]:
    state = value.state if isinstance(value, Instance) else None
    match state:
        case (None | dict() as attributes, dict() as slots):
            return (attributes or {}) | slots
    return as_mapping(state) or {}


def _step(key: object) -> str:
    return str(key) if isinstance(key, str | int | float) else "item"
