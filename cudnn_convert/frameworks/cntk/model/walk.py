"""Converts the nodes of a graph in the order of the data flow."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, replace
from functools import partial

from cudnn_convert.checkpoint.builder import MISSING, Builder
from cudnn_convert.core.notes import Note
from cudnn_convert.core.ordering import strong_components
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk.file.ops import DELAYS
from cudnn_convert.frameworks.cntk.model import inputs_outputs, layer_calls, sequences
from cudnn_convert.frameworks.cntk.model.dynamic_axes import STATIC, CntkValue
from cudnn_convert.frameworks.cntk.model.recurrences import (
    CntkLoop,
    convert_stack,
    final,
    stack_inputs,
    stack_outputs,
)
from cudnn_convert.frameworks.cntk.model.sequence_patterns import edge_step, time_slice, where_of
from cudnn_convert.frameworks.cntk.model.table import TABLE, Converter
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.frameworks.cntk.read.reader import CntkModel
from cudnn_convert.frameworks.cntk.read.stacks import site_of
from cudnn_convert.graph.nodes import Value
from cudnn_convert.rnn.stack import Stack

_Values = MutableMapping[str, CntkValue]


@dataclass(frozen=True, eq=False)
class _Unit:
    """What is converted in one piece: a node, a stack or a loop."""

    name: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    convert: Callable[[_Values], CntkValue | list[CntkValue]] | None


class GraphConverter:
    """Converts only what the outputs need, so a stack stands in for all the nodes of its loops."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.model = builder, builder.source.parsed(CntkModel)
        self.model.require_whole_stacks()
        self.graph = self.model.graph
        self.needed: set[str] = set()
        self.makers: dict[str, _Unit] = {}
        self.directions: dict[str, bool] = {}
        """Whether each state of a stack runs backwards."""
        self.biased = {
            found.plus: node
            for node, found in self.model.layers.items()
            if found.plus and not self._looked_up(node)
        }
        """For each node that adds a bias, the node whose layer has added it already."""
        for stack in builder.source.stacks:
            run = partial(self._stack, stack)
            self._add(_Unit(stack.name, stack.cell, stack_inputs(stack), stack_outputs(stack), run))
            for cell in site_of(stack).cells:
                self.directions |= dict.fromkeys(cell.states, cell.stack.go_backwards)
        for group in self.graph.groups:
            self._add(self._loop(group) if self.graph.is_loop(group) else self._node(group[0]))
        for value in (*self.graph.users, *self.graph.outputs):
            # The file does not say how many outputs a user function has.
            if value not in self.makers and (node := self.graph.producer(value)):
                self._add(_Unit(node.label, node.op, [], [value], None))

    def run(self) -> None:
        builder, graph = self.builder, self.graph
        outputs = inputs_outputs.model_outputs(builder, graph)
        groups = list(strong_components(self._makers([v for _, v in outputs]), self._upstream))
        arguments = inputs_outputs.arguments(graph, self.needed)
        items = {uid: inputs_outputs.add_input(builder, graph, uid) for uid in arguments}
        for uid in graph.variables:
            if uid in self.needed and (tensor := graph.weight(uid)):
                items[uid] = CntkValue(self._weight(uid, tensor).cast(builder.dtype), STATIC)
        for unit, *others in groups:
            if others or not set(unit.inputs).isdisjoint(unit.outputs):
                raise Refused(f"{unit.name} starts from its own output; pass --stacks-only")
            self._convert(unit, items)
        builder.notes += [note for note in builder.source.export_notes if note.kind == "merged"]
        if not graph.has_parameters and any(map(graph.is_trained, self.needed)):
            message = "the model was frozen as a whole, but its weights can train again in PyTorch"
            self._note_on_training("", f"{message}; requires_grad_(False) freezes them")
        for name, value in outputs:
            builder.output(name, builder.layer(name, "output", self._output, name, items[value]))

    def _weight(self, uid: str, tensor: Tensor) -> Value:
        name, is_trained = self.model.names.get(uid, uid), self.graph.is_trained(uid)
        is_unnamed = not self.graph.variables[uid].get("name")
        if tensor.size == 1 and is_unnamed and not is_trained:  # the 2 of `x * 2`
            return self.builder.literal(tensor.load())
        label = self.builder.readable_names.get(name, name)
        return self.builder.weight(tensor, label, trainable=is_trained)

    def _stack(self, stack: Stack, items: _Values) -> list[CntkValue]:
        site = site_of(stack)
        by_layer = [[self._trains(cell.nodes) for cell in layer] for layer in site.layers]
        by_direction = list(zip(*by_layer, strict=True))
        if any(len(set(layers)) > 1 for layers in by_direction):
            self._note_on_training(stack.name, "some of its layers were frozen, but all can train")
        frozen = [direction for direction, layers in enumerate(by_direction) if not any(layers)]
        with self.builder.scope(stack.name, self._trains(site.nodes)):
            return convert_stack(self.builder, stack, items, frozen)

    def _trains(self, nodes: Iterable[CntkNode]) -> bool:
        """A learned initial state, which the delays take, is no weight of the cell."""
        inputs = (value for node in nodes if node.op not in DELAYS for value in node.inputs)
        return any(map(self.graph.is_trained, inputs))

    def _note_on_training(self, where: str, message: str) -> None:
        if self.builder.options.to == "torch-module":
            self.builder.notes.append(Note("changed", where, message))

    def _function(self, node: CntkNode) -> tuple[Converter | None, list[str]]:
        """What converts a node, and the values that it takes."""
        found, inputs = self.model.layers.get(node), list(node.inputs)
        if node in self.biased:
            return TABLE["Pass"], [self.biased[node].output]
        if found and found.plus not in self.biased:
            found = replace(found, plus=None)
        return partial(layer_calls.call_layer, found) if found else TABLE.get(node.op), inputs

    def _output(self, name: str, item: CntkValue) -> Value:
        if item.lengths:
            message = "its sequences can differ in length, and are padded with zeros"
            self.builder.notes.append(Note("changed", name, message))
        return item.padded(0).cast(self.builder.dtype)

    def _add(self, unit: _Unit) -> None:
        for value in unit.outputs:
            self.makers.setdefault(value, unit)

    def _makers(self, values: list[str]) -> list[_Unit]:
        self.needed.update(values)
        return [self.makers[value] for value in values if value in self.makers]

    def _upstream(self, unit: _Unit) -> list[_Unit]:
        return self._makers(unit.inputs)

    def _convert(self, unit: _Unit, items: _Values) -> None:
        made = self.builder.layer(unit.name, unit.kind, unit.convert, items)
        for index, value in enumerate(unit.outputs):
            item = made if isinstance(made, CntkValue) else made[index]
            # A loop that a stack also computes gives only the values that the stack lacks.
            if self.makers[value] is unit or isinstance(items, ChainMap):
                items[value] = item

    def _node(self, node: CntkNode) -> _Unit:
        function, inputs = self._function(node)
        graph, constants = self.graph, self.model.constants
        where = where_of(graph, node)
        if where and (last := edge_step(graph, constants, where)) is not None:
            if self.directions.get(inputs[0]) == (not last):
                function, inputs = TABLE["Pass"], [final(inputs[0])]
            else:
                function, inputs = (lambda node, x: x.edge(last)), inputs[:1]
        elif where and (steps := time_slice(graph, constants, where)):
            function = partial(sequences.slice_steps, steps)
        elif ids := self._looked_up(node):
            function = partial(layer_calls.look_up, self.model.layers.get(node))
            inputs = [inputs[0], ids]
        return self._unit(node, function, inputs)

    def _unit(self, node: CntkNode, function: Converter | None, inputs: list[str]) -> _Unit:
        kind = f"{node.op} in {node.kind}" if node.scope else node.op
        run = function and (lambda items: function(node, *(items[value] for value in inputs)))
        return _Unit(node.label, kind, inputs, self.graph.outputs_of[node.uid], run)

    def _loop(self, nodes: list[CntkNode]) -> _Unit:
        made = [node.output for node in nodes]
        inputs = dict.fromkeys(value for node in nodes for value in node.inputs)
        loop = CntkLoop(self.graph, nodes, self._convert_inside)

        def run(items: _Values) -> list[CntkValue]:
            wanted = [v for v in made if v in self.needed and self.makers[v] is unit]
            found = dict(zip(wanted, loop.convert(items, wanted), strict=True))
            return [found.get(value, MISSING) for value in made]

        own = set(made)
        outer = [value for value in inputs if value not in own]
        unit = _Unit(nodes[0].label, "loop", outer, made, run)
        return unit

    def _convert_inside(self, node: CntkNode, items: _Values) -> None:
        self._convert(self._unit(node, *self._function(node)), items)

    def _looked_up(self, node: CntkNode) -> str | None:
        """The ids, if a node multiplies their one-hot vectors by a matrix."""
        if node.op != "Times" or node.attributes["outputRank"] != 1:
            return None
        table, hot = self.graph.weight(node.inputs[0]), self.graph.producer(node.inputs[1])
        if not table or not hot or hot.op != "OneHot" or hot.attributes["onehotAxis"].number:
            return None
        return hot.inputs[0] if table.shape[:-1] == (hot.attributes["numClass"],) else None
