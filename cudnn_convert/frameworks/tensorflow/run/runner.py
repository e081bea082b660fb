"""Runs a graph, or one stack's own nodes, in TensorFlow on the CPU.

Only what the outputs need is imported, and only if none of it can reach outside the process. The
file's own restore and initialisation ops never run: the variables get their values from our reader.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    VARIABLES,
    Edge,
    Op,
    functions_named_by,
    origin,
    producer_name,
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
from cudnn_convert.frameworks.tensorflow.read.endpoints import bare_endpoints, serving_signature
from cudnn_convert.rnn.stack import Stack

Port = tuple[DType, tuple[int | None, ...] | None]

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


def ports(checkpoint: Checkpoint) -> tuple[dict[str, Port], list[str]]:
    """The inputs and the names of the outputs: the serving signature's, or a bare graph's."""
    document = checkpoint.parsed(TensorFlowFile)
    if signature := _signature(document):
        inputs = sorted(signature.inputs.items())
        found = {name: _port(name, info.dtype, info.tensor_shape) for name, info in inputs}
        return found, sorted(signature.outputs)
    placeholders, outputs = bare_endpoints(document, checkpoint.stacks)
    found = {
        f"{op.name}:0": _port(
            op.name, op.attribute("dtype", "type"), op.attribute("shape", "shape")
        )
        for op in placeholders
    }
    return found, [f"{op.name}:0" for op in outputs]


def run_model(
    checkpoint: Checkpoint, feeds: Mapping[str, Array], fetches: Sequence[str]
) -> list[Array]:
    """By the names that `ports` gives, or by any tensor's name."""
    document = checkpoint.parsed(TensorFlowFile)
    if not document.proto:
        raise Refused(f"{checkpoint.path} has no graph to run")
    number = (serving_signature(document) or (0,))[0]
    if signature := _signature(document):
        inputs, outputs = (
            {k: v.name for k, v in side.items()} for side in (signature.inputs, signature.outputs)
        )
        feeds = {inputs.get(name, name): value for name, value in feeds.items()}
        fetches = [outputs.get(name, name) for name in fetches]
    source = metas_of(document.proto)[number].graph_def
    nodes = _needed(source, fetches)
    names, values = {node.name for node in nodes}, {}
    for op in document.graph.ops:
        if op.kind in VARIABLES and op.home == (number, "") and op.name in names:
            if (tensor := document.weights.fold(Edge(op))) is None:
                raise Refused(f"the variable {op.name} is not stored whole in the checkpoint")
            values[op.name] = tensor.load()
    fed = {name: value for name, value in feeds.items() if producer_name(name) in names}
    return _run(source, nodes, fed, fetches, values)


def stack_runners(checkpoint: Checkpoint) -> dict[str, Callable[[Array], Array]]:
    """For each stack that one of our functions computes: time-major input to whole output."""
    document = checkpoint.parsed(TensorFlowFile)
    return {
        stack.name: functools.partial(_run_stack, document, stack)
        for stack in checkpoint.stacks
        if (ops := sites_of(stack).ops)
        and all(op.lowered and document.weights.fold(op.source(3)) for op in ops)
        # In mixed precision the op rounds more than the weights' type allows for.
        and all(op.lowered and DTYPES[op.lowered.dtype] == stack.dtype for op in ops)
    }


def _run_stack(document: TensorFlowFile, stack: Stack, x: Array) -> Array:
    ops = sites_of(stack).ops
    paired = stack.shape.bidirectional and not (
        ops[0].lowered and ops[0].lowered.shape.bidirectional
    )
    halves = []
    for direction, op in enumerate(ops[: 1 + paired]):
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
    axis = int(not spec.time_major)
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
            key = document.weights.keys.get(source)
            inputs = [] if key else [lifted(value) for value in source.inputs]
            names[source] = (
                fed(document.weights.tensors[key].load()) if key else copied(source, inputs)
            )
        return f"{names[source]}:{port}"

    inputs = [fed(a.swapaxes(0, axis)) for a in (x.astype(dtype), h, c)]
    inputs.append(lifted(op.source(3)))
    if spec.version == 3:
        inputs.append(fed(np.full(batch, steps, np.int32)))
    output = f"{copied(op, inputs)}:0"
    source = metas_of(document.proto)[op.home[0]].graph_def
    return _run(source, graph.node, feeds, [output], {})[0].swapaxes(0, axis)


def _signature(document: TensorFlowFile) -> Any:
    found = serving_signature(document)
    return metas_of(document.proto)[found[0]].signature_def[found[1]] if found else None


def _port(name: str, code: int, shape: Any) -> Port:
    if code not in DTYPES:
        raise Refused(f"the model's input {name} takes no plain numbers")
    if shape is None or shape.unknown_rank:
        return DTYPES[code], None
    return DTYPES[code], tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def _needed(graph: Any, fetches: Sequence[str]) -> list[Any]:
    nodes = {node.name: node for node in graph.node}
    found, pending = {}, list(fetches)
    while pending:
        name = producer_name(pending.pop())
        if name not in nodes:
            raise Refused(f"the graph has no tensor {name}")
        if name not in found:
            found[name] = nodes[name]
            pending += nodes[name].input
    return list(found.values())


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
            raise Refused(f"the graph is not run: this TensorFlow has no op {node.op}")
        has_state = definition and definition.is_stateful and not _HARMLESS_STATE.fullmatch(node.op)
        if definition and (has_state or _REACHES_OUT.search(node.op)):
            raise Refused(f"the graph is not run: its op {node.op} may run code or use files")
        for name in functions_named_by(node):
            if name in library and name not in seen:
                seen.add(name)
                graph.library.function.append(copy.deepcopy(library[name]))
                function = graph.library.function[-1]
                # These let TensorFlow swap in a twin of the function that was not looked at.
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
