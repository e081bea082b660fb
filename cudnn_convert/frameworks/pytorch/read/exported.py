"""Finds the weights of a program that torch.export saved, and what its graph shows about them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.archive import Archive
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.file.exported import programs
from cudnn_convert.frameworks.pytorch.file.metadata import Described
from cudnn_convert.frameworks.pytorch.read.calls import (
    MODEL_ROUTE,
    OPERATORS,
    RecurrentCall,
    add_constants,
)
from cudnn_convert.frameworks.pytorch.read.evidence import Evidence
from cudnn_convert.frameworks.pytorch.read.pickle_contents import TORCH_RECURRENT, PickleContents
from cudnn_convert.frameworks.pytorch.read.state_dict import is_stack_member

_Json = dict[str, Any]
_CELL_WEIGHTS = ("w_ih", "w_hh", "b_ih", "b_hh")


def read_exported(
    archive: Archive, checkpoint: Checkpoint, evidence: Evidence
) -> dict[str, Tensor]:
    """The names of several programs in one archive become prefixes."""
    found = programs(archive)
    tensors: dict[str, Tensor] = {}
    for program in found:
        prefix = program.name if len(found) > 1 else ""
        weights, constants = (
            PickleContents(checkpoint, evidence).weights({prefix: part} if prefix else part)
            for part in (program.weights, program.constants)
        )
        graph = _ExportedGraph(program.graph_module, prefix)
        graph.describe_stacks(evidence)
        add_constants(checkpoint, weights, constants, graph.calls, evidence)
        if not graph.classes.get(prefix, "").startswith(TORCH_RECURRENT):
            checkpoint.other_computation.append(f"the graph of {program.name}")
            checkpoint.model_route = MODEL_ROUTE
        tensors |= weights
    return tensors


class _ExportedGraph:
    def __init__(self, graph_module: _Json, prefix: str) -> None:
        self._prefix = prefix
        self._stored = dict(self._stored_inputs(graph_module["signature"]))
        self.classes: dict[str, str] = {}
        """The class of each module that is called, by its path."""
        self.calls: list[RecurrentCall] = []
        self._operators: dict[str, set[str]] = defaultdict(set)
        """Those that each module runs itself."""
        self._users: dict[str, set[str]] = defaultdict(set)
        """The modules whose elementary operators take a stack's weights, by the stack's path."""
        for node in _nodes(graph_module["graph"]):
            self._add(node)

    def describe_stacks(self, evidence: Evidence) -> None:
        described: dict[str, Described | None] = {}
        for path, kind in self.classes.items():
            if kind.startswith(TORCH_RECURRENT):
                cell = self._cell_of(path, kind.rpartition(".")[2])
                described[path] = Described(cell) if cell else None
            else:
                evidence.own_code[path] = f"the class {kind}"
        for path, users in self._users.items():
            # Once decomposed, torch.nn's own layers consist of elementary operators too.
            if not any(user in described for user in users):
                evidence.own_code.setdefault(path, "the program's graph")
        orders: dict[str, set[bool | None]] = defaultdict(set)
        for call in self.calls:
            member = next(filter(is_stack_member, call.weights), None)
            path = member.rpartition(".")[0] if member else call.module
            if member or path in described:
                orders[path].add(call.batch_first)
                order = call.batch_first if len(orders[path]) == 1 else None
                described[path] = replace(call.described, batch_first=order)
        evidence.described |= {path: found for path, found in described.items() if found}

    def _cell_of(self, path: str, class_name: str) -> str | None:
        kind = class_name.removesuffix("Cell").lower()
        if kind != "rnn":
            return kind if kind in OPERATORS else None
        activations = self._operators[path] & {"relu", "tanh"}
        return f"rnn_{activations.pop()}" if len(activations) == 1 else None

    def _stored_inputs(self, signature: _Json) -> Iterator[tuple[str, str]]:
        """The name of each in the graph, and in the state dict or among the constants."""
        for spec in signature["input_specs"]:
            for kind in ("parameter", "buffer", "tensor_constant"):
                if entry := spec.get(kind):
                    yield entry["arg"]["name"], self._path(entry[f"{kind}_name"])

    def _add(self, node: _Json) -> None:
        module = self._prefix
        for frame in node.get("metadata", {}).get("nn_module_stack", "").split(";"):
            if len(fields := frame.rsplit(",", 2)) == 3:
                module = self._path(fields[1])
                self.classes[module] = fields[2]
        operator = node["target"].removeprefix("torch.ops.aten.").partition(".")[0]
        args = {entry["name"]: entry["arg"] for entry in node["inputs"]}
        self._operators[module].add(operator)
        if operator in OPERATORS:
            self.calls.append(self._call(operator, args, module))
            return
        for entry in node["inputs"]:
            for name in filter(is_stack_member, self._names(entry["arg"])):
                self._users[name.rpartition(".")[0]].add(module)

    def _call(self, operator: str, args: _Json, module: str) -> RecurrentCall:
        if operator.endswith("_cell"):
            weights = tuple(n for key in _CELL_WEIGHTS for n in self._names(args.get(key, {})))
            return RecurrentCall(operator, weights, has_biases=len(weights) > 2, module=module)
        return RecurrentCall(
            operator,
            self._names(args["params"]),
            args["has_biases"]["as_bool"],
            args["num_layers"]["as_int"],
            args["bidirectional"]["as_bool"],
            args.get("batch_first", {}).get("as_bool"),
            module,
        )

    def _names(self, arg: _Json) -> tuple[str, ...]:
        tensors = [arg["as_tensor"]] if arg.get("as_tensor") else arg.get("as_tensors") or []
        return tuple(self._stored.get(tensor["name"], "") for tensor in tensors)

    def _path(self, name: str) -> str:
        return ".".join(filter(None, (self._prefix, name)))


def _nodes(graph: _Json) -> Iterator[_Json]:
    """A node that holds subgraphs, as for `no_grad` or `cond`, is replaced by their nodes."""
    for node in graph["nodes"]:
        inner = [i["arg"]["as_graph"]["graph"] for i in node["inputs"] if i["arg"].get("as_graph")]
        for subgraph in inner:
            yield from _nodes(subgraph)
        if not inner:
            yield node
