"""Runs a graph, or one stack's own nodes, in TensorFlow on the CPU.

Only what the outputs need is imported, and only if none of it can reach outside the process. The
file's own restore and initialisation ops never run: the variables get their values from our reader.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import ModelInput, NotRunnable, RunnablePart
from cudnn_convert.core.arrays import Array
from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    VARIABLES,
    Edge,
    Op,
    functions_named_by,
    origin,
    producer_name,
    reach,
)
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.file.library import (
    DTYPES,
    GraphDef,
    cpu_session,
    op_definition,
    tf,
)
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.frameworks.tensorflow.read.endpoints import bare_endpoints
from cudnn_convert.rnn.stack import Stack

NEEDS_CPU_FORM = True

_HARMLESS_STATE = re.compile(
    r"Variable(V2)?|VarHandleOp|(Read|Assign|AssignAdd|AssignSub)VariableOp|VarIsInitializedOp"
    r"|VariableShape|ResourceGather(Nd)?|DisableCopyOnRead|StatefulPartitionedCall|While|If|Case"
    r"|Assert|TensorArray\w*|Stack(Push|Pop)?(V2)?|Random(Uniform|StandardNormal|UniformInt)"
    r"|TruncatedNormal|Multinomial"
)
_REACHES_OUT = re.compile(
    r"PyFunc|File|Immutable|Print|Save|Restore|Dataset|Iterator|Debug|Reader|Rpc|Remote|Xla|Load"
    r"|Abort|Send|Recv|Collective|Write\w*Summary|VocabRemapping|Tf?Lite|TRT|Mlir|Dump"
)


class TensorFlowModel:
    """Its inputs and outputs are the serving signature's, or else the graph's likeliest."""

    library = "TensorFlow"

    def __init__(self, checkpoint: Checkpoint, exported: bool = False) -> None:
        if not checkpoint.has_graph:
            raise NotRunnable(
                "not run: the checkpoint holds variables, and no graph that uses them"
            )
        self._stacks, self._document = checkpoint.stacks, checkpoint.parsed(TensorFlowFile)
        self._number, signatures = self._document.signatures()
        self._fed: dict[str, str] = {}
        """The tensor behind each of the signature's inputs; `_outputs` likewise."""
        if signature := next(iter(signatures.values()), None):
            inputs = sorted(signature.inputs.items())
            self.inputs = [_port(name, info.dtype, info.tensor_shape) for name, info in inputs]
            self._fed = {name: info.name for name, info in inputs}
            self._outputs = {
                name: signature.outputs[name].name for name in sorted(signature.outputs)
            }
        else:
            placeholders, outputs = bare_endpoints(self._document, self._stacks)
            self.inputs = [
                _port(f"{op.name}:0", op.attribute("dtype", "type"), op.attribute("shape", "shape"))
                for op in placeholders
            ]
            self._outputs = {f"{op.name}:0": f"{op.name}:0" for op in outputs}

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        """Also takes any tensor's name."""
        are_tensors = all(name in self._outputs or ":" in name for name in wanted)
        labels = wanted if wanted and are_tensors else list(self._outputs)
        fetches = [self._outputs.get(name, name) for name in labels]
        document = self._document
        source = metas_of(document.proto)[self._number].graph_def
        nodes = _needed(source, fetches)
        names, values = {node.name for node in nodes}, {}
        for op in document.graph.ops:
            if op.kind in VARIABLES and op.home == (self._number, "") and op.name in names:
                if (tensor := document.weights.fold(Edge(op))) is None:
                    raise NotRunnable(f"the checkpoint does not hold the variable {op.name}")
                values[op.name] = tensor.load()
        fed = {self._fed.get(name, name): x for name, x in feeds.items()}
        fed = {name: x for name, x in fed.items() if producer_name(name) in names}
        return dict(zip(labels, _run(source, nodes, fed, fetches, values), strict=True))

    def parts(self) -> Iterator[RunnablePart]:
        """Each stack that one of our functions computes."""
        for stack in self._stacks:
            ops = sites_of(stack).ops
            # In mixed precision the op rounds more than the weights' type allows for.
            is_ours = all(op.lowered and DTYPES[op.lowered.dtype] == stack.dtype for op in ops)
            if ops and is_ours and all(self._document.weights.fold(op.source(3)) for op in ops):
                run = functools.partial(_run_stack, self._document, stack)
                yield RunnablePart(stack.name, stack.shape.input_size, run)


load = TensorFlowModel


def _run_stack(document: TensorFlowFile, stack: Stack, x: Array) -> Array:
    ops = sites_of(stack).ops
    # Keras's Bidirectional has an op for each direction.
    is_paired = stack.shape.bidirectional and not cudnn_ops.stated_shape(ops[0])["bidirectional"]
    halves = []
    for direction, op in enumerate(ops[:2] if is_paired else ops[:1]):
        order = -1 if stack.runs_backwards(direction) else 1
        halves.append(_run_op(document, op, x[::order])[::order])
    return np.concatenate(halves, axis=2)


def _run_op(document: TensorFlowFile, op: Op, x: Array) -> Array:
    """The op and the nodes that compute its buffer, lifted out of whatever function holds them."""
    spec = op.lowered
    assert spec
    dtype, shape = DTYPES[spec.dtype], spec.shape
    steps, batch, _ = x.shape
    cells = shape.num_layers * shape.directions
    h, c = (np.zeros((cells, batch, n), dtype) for n in (shape.state_size, shape.hidden_size))
    axis = 0 if spec.time_major else 1
    graph, feeds = GraphDef(), {}
    names: dict[Op, str] = {}

    def fed(array: Array) -> str:
        node = graph.node.add(name=f"n{len(graph.node)}", op="Placeholder")
        node.attr["dtype"].type = tf.as_dtype(array.dtype).as_datatype_enum
        feeds[f"{node.name}:0"] = array
        return str(node.name)

    def copied(source: Op, inputs: Iterable[str]) -> str:
        node = graph.node.add(name=f"n{len(graph.node)}", op=source.kind, input=inputs)
        for name in (name for name in source.node.attr if not name.startswith("_")):
            node.attr[name].CopyFrom(source.node.attr[name])
        return str(node.name)

    def lifted(value: Edge) -> str:
        source, port = origin(value)
        if source not in names:
            if key := document.weights.keys.get(source):
                names[source] = fed(document.weights.tensors[key].load())
            else:
                names[source] = copied(source, list(map(lifted, source.inputs)))
        return f"{names[source]}:{port}"

    inputs = [fed(a.swapaxes(0, axis)) for a in (x.astype(dtype), h, c)]
    inputs.append(lifted(op.source(3)))
    if spec.version == 3:
        inputs.append(fed(np.full(batch, steps, np.int32)))
    output = f"{copied(op, inputs)}:0"
    source = metas_of(document.proto)[op.home[0]].graph_def
    return _run(source, graph.node, feeds, [output], {})[0].swapaxes(0, axis)


def _port(name: str, code: int, shape: Any) -> ModelInput:
    if code not in DTYPES:
        raise NotRunnable(f"the model's input {name} takes no plain numbers")
    if shape is None or shape.unknown_rank:
        return ModelInput(name, DTYPES[code], None)
    return ModelInput(
        name, DTYPES[code], tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)
    )


def _needed(graph: Any, fetches: Sequence[str]) -> list[Any]:
    nodes = {node.name: node for node in graph.node}
    if unknown := [name for name in map(producer_name, fetches) if name not in nodes]:
        raise NotRunnable(f"the graph has no tensor {unknown[0]}")
    needed = reach(map(producer_name, fetches), lambda name: map(producer_name, nodes[name].input))
    return [node for node in graph.node if node.name in needed]


def _harmless_graph(source: Any, nodes: Iterable[Any]) -> Any:
    library = {function.signature.name: function for function in source.library.function}
    graph = GraphDef(node=nodes, versions=source.versions)
    pending, seen = list(graph.node), set()
    while pending:
        node = pending.pop()
        node.device = ""
        node.attr.pop("_class", None)
        definition = op_definition(node.op)
        if definition is None and node.op not in library:
            raise NotRunnable(f"the graph is not run: this TensorFlow has no op {node.op}")
        has_state = definition and definition.is_stateful and not _HARMLESS_STATE.fullmatch(node.op)
        if definition and (has_state or _REACHES_OUT.search(node.op)):
            raise NotRunnable(f"the graph is not run: its op {node.op} may run code or use files")
        for name in functions_named_by(node):
            if name in library and name not in seen:
                seen.add(name)
                graph.library.function.append(copy.deepcopy(library[name]))
                function = graph.library.function[-1]
                # These let TensorFlow swap in another function, which was not checked.
                function.attr.pop("api_implements", None)
                pending += function.node_def
    return graph


def _run(
    source: Any,
    nodes: Iterable[Any],
    feeds: Mapping[str, Array],
    fetches: Sequence[str],
    variables: Mapping[str, Array],
) -> list[Array]:
    graph = _harmless_graph(source, nodes)
    with cpu_session() as session:
        tf.import_graph_def(graph, name="")
        steps, values = [], {}
        for name, array in variables.items():
            variable = session.graph.get_tensor_by_name(f"{name}:0")
            value = tf.compat.v1.placeholder(array.dtype)
            values[value] = array
            if variable.dtype == tf.resource:
                steps.append(tf.raw_ops.AssignVariableOp(resource=variable, value=value))
            else:
                steps.append(tf.raw_ops.Assign(ref=variable, value=value, validate_shape=False).op)
        session.run(steps, values)
        return [np.asarray(found) for found in session.run(list(fetches), dict(feeds))]
