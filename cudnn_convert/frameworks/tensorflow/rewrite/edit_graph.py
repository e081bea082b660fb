"""Edits a graph so that it runs on a CPU, and checks that nothing else changed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.errors import CheckFailed, Refused, reading
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_ops import (
    is_gpu_training,
    is_pinned,
    role_of,
)
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import CudnnSpec
from cudnn_convert.frameworks.tensorflow.dataflow.ops import producer_name, reach
from cudnn_convert.frameworks.tensorflow.file.document import NodeKey, TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.file.library import CondContext, VariableDef, WhileContext
from cudnn_convert.frameworks.tensorflow.rewrite.function_builder import add_shape
from cudnn_convert.frameworks.tensorflow.rewrite.lowering import lower, output_shapes

_CONTEXTS = {"cond_context": CondContext, "while_context": WhileContext}


@dataclass
class Edit:
    proto: Any
    notes: list[Note] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)


def lower_graphs(document: TensorFlowFile) -> Edit:
    """An edited copy of the document's proto."""
    edit = Edit(copy.deepcopy(document.proto))
    waits = _restore_order(document)
    unpinned = 0
    for number, meta in enumerate(metas_of(edit.proto)):
        graph = meta.graph_def
        dropped = training_nodes(graph)
        _drop_nodes(graph, dropped)
        taken = {f.signature.name for f in graph.library.function}
        functions: list[Any] = []
        for key, node in _nodes(number, graph):
            if spec := document.specs.get(key):
                name = unique_name(f"{spec.name}_{len(functions)}", taken)
                functions += lower(spec, name)
                edit.notes += _notes_for(node, spec)
                _replace(node, spec, name, waits.get(key, []))
            if is_pinned(node):
                node.device, unpinned = "", unpinned + 1
        _inline_loops(functions)
        if functions:
            graph.library.function.extend(functions)
        if hasattr(meta, "collection_def") and (functions or dropped):
            with reading("the graph's collections"):
                edit.notes += _tidy(meta, dropped)
        edit.dropped |= dropped
    if edit.dropped:
        names = [name for name in sorted(edit.dropped) if "Backprop" in name or "Nccl" in name]
        message = (
            f"{counted(len(edit.dropped), 'training node')}: the GPU's gradients "
            f"({listed(names, 2)}) and all that depends on them, so the model no longer trains"
        )
        edit.notes.append(Note("dropped", "", message))
    if unpinned:
        message = f"{counted(unpinned, 'node')} no longer pinned to a GPU"
        edit.notes.append(Note("changed", "", message))
    return edit


def training_nodes(graph: Any) -> set[str]:
    """The top-level nodes that cannot run without an op that only GPU training has."""
    on_gpu = [node.name for node in graph.node if is_gpu_training(node.op)]
    users: dict[str, list[str]] = {}
    for node in graph.node if on_gpu else ():
        for reference in node.input:
            users.setdefault(producer_name(reference), []).append(node.name)
    return reach(on_gpu, lambda name: users.get(name, ()))


def _nodes(number: int, graph: Any) -> Iterator[tuple[NodeKey, Any]]:
    for node in graph.node:
        yield (number, "", node.name), node
    for function in graph.library.function:
        for node in function.node_def:
            yield (number, function.signature.name, node.name), node


def _drop_nodes(graph: Any, dropped: set[str]) -> None:
    if not dropped:
        return
    graph.node.sort(key=lambda node: node.name in dropped)
    del graph.node[len(graph.node) - len(dropped) :]
    for node in graph.node:
        _unlink(node, dropped)


def _unlink(node: Any, dropped: set[str]) -> None:
    """A node that asks for the device of a missing node cannot be imported."""
    if "_class" in node.attr:
        places = node.attr["_class"].list.s
        places[:] = [p for p in places if p.decode(errors="replace")[len("loc:@") :] not in dropped]


def _replace(node: Any, spec: CudnnSpec, function: str, waits: list[str]) -> None:
    """The node keeps its name and its edges, so nothing that reads it needs to change."""
    node.op = function
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    if "_output_shapes" not in node.attr:
        for shape in output_shapes(spec):
            add_shape(node.attr["_output_shapes"], shape)
    node.input[:] = [*_kept_inputs(node, spec), *(f"^{name}" for name in waits)]


def _inline_loops(functions: list[Any]) -> None:
    """Has TensorFlow run the loops without a function call per step, as it does its own."""
    for node in (node for function in functions for node in function.node_def):
        if node.op == "StatelessWhile":
            node.attr["_lower_using_switch_merge"].b = True


def _kept_inputs(node: Any, spec: CudnnSpec) -> list[str]:
    return list(node.input[:4] if spec.role == "gradient" else node.input)


def _restore_order(document: TensorFlowFile) -> dict[NodeKey, list[str]]:
    """A Saver assigns a buffer twice, from each copy. The canonical one must come last."""
    waits = {}
    for steps in document.weights.assigned.values():
        direct = [step.name for step in steps if document.weights.restored_key(step.source(1))]
        for step in steps:
            packing, saver = step.source(1).op, step.name.rpartition("/")[0]
            if role_of(packing) == "pack" and not packing.home[1]:
                earlier = [name for name in direct if name.rpartition("/")[0] == saver]
                waits[(*packing.home, packing.name)] = earlier
    return waits


def _notes_for(node: Any, spec: CudnnSpec) -> list[Note]:
    if spec.role == "gradient":
        return [Note("dropped", node.name, "this cuDNN gradient now raises an error if it is run")]
    training = node.attr["is_training"].b if "is_training" in node.attr else True
    rate = node.attr["dropout"].f if "dropout" in node.attr else 0
    if spec.role == "run" and training and rate and spec.shape.num_layers > 1:
        message = f"its dropout of {rate:.3g} between layers: it now computes as in inference"
        return [Note("dropped", node.name, message)]
    return []


def _tidy(meta: Any, dropped: set[str]) -> list[Note]:
    """Removes what names a node that is gone, which would stop the graph from being imported."""
    meta.collection_def.pop("saveable_objects", None)  # it never named a real node
    listed_ops = meta.meta_info_def.stripped_op_list.op
    for op in [op for op in listed_ops if op.name.startswith(("CudnnRNN", "Nccl"))]:
        listed_ops.remove(op)
    for key, collection in list(meta.collection_def.items()) if dropped else ():
        if collection.HasField("node_list"):
            entries = collection.node_list.value
            entries[:] = [name for name in entries if producer_name(name) not in dropped]
        elif collection.HasField("bytes_list"):
            entries = collection.bytes_list.value
            entries[:] = [data for data in entries if dropped.isdisjoint(_named_nodes(key, data))]
        else:
            continue
        if not entries:
            del meta.collection_def[key]
    if producer_name(meta.saver_def.restore_op_name) in dropped:
        raise Refused("the graph's restore op depends on a cuDNN gradient, which cannot be kept")
    gone = [key for key in sorted(meta.signature_def) if _uses(meta.signature_def[key], dropped)]
    for key in gone:
        del meta.signature_def[key]
    return [Note("dropped", key, "this signature needs cuDNN's gradient") for key in gone]


def _uses(signature: Any, names: set[str]) -> bool:
    ports = (*signature.inputs.values(), *signature.outputs.values())
    return any(producer_name(port.name) in names for port in ports)


def _named_nodes(collection: str, data: bytes) -> Iterator[str]:
    message = _CONTEXTS.get(collection, VariableDef if collection.endswith("variables") else None)
    pending = [message.FromString(data)] if message else []
    while pending:
        for descriptor, value in pending.pop().ListFields():
            single = isinstance(value, str | int) or hasattr(value, "ListFields")
            items = [value] if single else [*value, *getattr(value, "values", tuple)()]
            for item in items if descriptor.name != "context_name" else ():
                if isinstance(item, str):
                    yield producer_name(item)
                elif hasattr(item, "ListFields"):
                    pending.append(item)


def compare_graphs(source: TensorFlowFile, output: TensorFlowFile, saved_objects: Any) -> None:
    """Raises unless all that had to stay is as it was. `saved_objects` replace the source's."""
    before, after = metas_of(source.proto), metas_of(output.proto)
    if len(before) != len(after):
        raise CheckFailed(f"the output has {len(after)} graphs for the source's {len(before)}")
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        dropped = training_nodes(old.graph_def)
        _compare_nodes(source.specs, dropped, number, old.graph_def, new.graph_def)
        if hasattr(old, "collection_def"):
            _compare_around_graph(old, new, dropped, None if number else saved_objects)
        if _without_nodes(old.graph_def) != _without_nodes(new.graph_def):
            raise CheckFailed("the rewrite changed the graph's versions or gradients")


def _without_nodes(graph: Any) -> list[object]:
    library = [entry for entry in graph.library.ListFields() if entry[0].name != "function"]
    own = [entry for entry in graph.ListFields() if entry[0].name not in ("node", "library")]
    return [*own, *library]


def _compare_around_graph(old: Any, new: Any, dropped: set[str], saved_objects: Any) -> None:
    """Signatures, collections, assets, objects and whatever else a MetaGraphDef holds."""
    expected, found = (
        type(meta)(**{f.name: value for f, value in meta.ListFields() if f.name != "graph_def"})
        for meta in (old, new)
    )
    _tidy(expected, dropped)
    _tidy(found, set())
    if saved_objects:
        expected.object_graph_def.CopyFrom(saved_objects)
    for part in expected.DESCRIPTOR.fields_by_name:
        if getattr(expected, part) != getattr(found, part):
            raise CheckFailed(f"the output's {part} changed")


def _compare_nodes(
    specs: Mapping[NodeKey, CudnnSpec], dropped: set[str], number: int, old: Any, new: Any
) -> None:
    found = dict(_nodes(number, new))
    library = {function.signature.name: function for function in new.library.function}
    for key, node in _nodes(number, old):
        other, spec = found.pop(key, None), specs.get(key)
        if not key[1] and node.name in dropped:
            same = other is None
        elif spec and other:
            inputs = _kept_inputs(node, spec)
            same = (CudnnSpec.of_function(other.op), other.input[: len(inputs)]) == (spec, inputs)
            same = same and other.op in library
        else:
            same = node == other or _without_placement(node, dropped) == other
        if not same:
            raise CheckFailed(f"the rewrite changed the node {node.name}")
    for function in old.library.function:
        other = library.pop(function.signature.name, None)
        parts = ("signature", "ret", "control_ret", "attr")
        if not other or any(getattr(function, part) != getattr(other, part) for part in parts):
            raise CheckFailed(f"the rewrite changed the function {function.signature.name}")
    if added := [name for _, function, name in found if function not in library]:
        raise CheckFailed(f"the rewrite added the node {added[0]}")


def _without_placement(node: Any, dropped: set[str]) -> Any:
    node = copy.deepcopy(node)
    _unlink(node, dropped)
    if is_pinned(node):
        node.device = ""
    return node
