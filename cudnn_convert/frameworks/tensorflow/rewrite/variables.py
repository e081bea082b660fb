"""Rewrites a checkpoint's variables and their optimizer slots, and leaves any graph out."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.read.cells import ROLES, bias_step_note, store_cell
from cudnn_convert.frameworks.tensorflow.file import objects
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, training_note
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.frameworks.tensorflow.read.keras_stacks import EQUATIONS_KEY, listed_kernels
from cudnn_convert.frameworks.tensorflow.rewrite.optimizer_slots import Slots
from cudnn_convert.frameworks.tensorflow.write import add_tensors, checkpoint_contents, place_stacks
from cudnn_convert.rnn.stack import Stack


def is_affected(stack: Stack, options: Options) -> bool:
    rebiased = options.target_forget_bias is not None and stack.cell == "lstm"
    return stack.layout != options.layout or (rebiased and not sites_of(stack).keras)


def kept_variables(
    source: Checkpoint, document: TensorFlowFile, options: Options
) -> dict[str, Tensor]:
    """All but the affected stacks' variables and their slots, whose layout is the old one."""
    assert document.bundle
    slots, affected = (
        Slots(document, options),
        (s for s in source.stacks if is_affected(s, options)),
    )
    keys = {key for stack in affected for key in (*sites_of(stack).keys, *slots.outdated_by(stack))}
    return {k: t.astype(options.dtype) for k, t in document.bundle.tensors.items() if k not in keys}


def rewritten_variables(
    source: Checkpoint, document: TensorFlowFile, options: Options
) -> tuple[dict[str, Tensor], Written]:
    assert document.bundle
    assert options.layout
    tensors = kept_variables(source, document, options)
    written = Written([], {name: t.astype(options.dtype) for name, t in source.tensors.items()})
    slots = Slots(document, options)
    strings = {k: t for k, t in document.bundle.everything().items() if k in document.bundle.others}
    from_cudnn = listed_kernels(document)
    graph = copy.deepcopy(document.objects.proto) if document.objects else None
    for stack in source.stacks:
        if not is_affected(stack, options):
            written.stacks.append(Placed(stack.name, parts=(stack.name,)))
        elif sites_of(stack).keras:
            moved = slots.of_keras_layer(stack)
            tensors |= _keras_variables(stack, options, written)
            tensors |= {key: tensor.astype(options.dtype) for key, tensor in moved.items()}
            if moved and stack.cell == "lstm":
                written.notes.append(bias_step_note(stack.name, options.layout))
            from_cudnn += [keys[1] for keys in sites_of(stack).keras]
            if graph and document.objects:
                _move_cells(graph, document.objects.keys, stack, options)
        elif graph:
            raise Refused(
                f"{stack.name} is a tf.contrib layer in an object-based checkpoint, whose objects "
                "would not fit the new variables; --stacks-only writes a name-based checkpoint"
            )
        else:
            add_tensors(tensors, place_stacks([stack], options, written, slots.of_named_stack))
    written.notes += _lost_slots(document, slots, tensors)
    if from_cudnn:  # the variables of a plain layer do not show its activations
        names = [key.encode() for key in dict.fromkeys(from_cudnn)]
        strings[EQUATIONS_KEY] = Tensor.of(np.array(names, object))
    if graph:
        _forget_missing(graph, tensors.keys() | strings.keys())
        strings[objects.OBJECT_GRAPH_KEY] = Tensor.of(np.array(graph.SerializeToString(), object))
    return tensors | strings, written


def variables_without_graph(
    source: Checkpoint, document: TensorFlowFile, options: Options
) -> tuple[dict[str, Tensor], Written]:
    """Every stack gets the variables of a standard layer, since no graph will say what it is."""
    if source.refusals:
        raise Refused("; ".join(source.refusals))
    others = {name: tensor.astype(options.dtype) for name, tensor in source.tensors.items()}
    message = "the graph would not fit these variables and is left out; build the layers as shown"
    notes = [Note("left_out", "", message), *source.export_notes]
    # Elsewhere the variables get new names, under which no optimizer would look for slots.
    has_slots = document.files.form == "checkpoint" and not document.objects
    slots = Slots(document, options) if has_slots else None
    if slots:
        outdated = {key for stack in source.stacks for key in slots.outdated_by(stack)}
        kept = (key for key in document.training if key not in outdated)
        others = {key: document.weights.tensors[key].astype(options.dtype) for key in kept} | others
    export = Export(source, source.stacks, others, [])
    tensors, written = checkpoint_contents(export, options, slots.of_named_stack if slots else None)
    if slots:
        notes = [note for note in notes if note not in training_note(document.training)]
        notes += _lost_slots(document, slots, tensors)
    written.notes += notes
    return tensors, written


def _lost_slots(document: TensorFlowFile, slots: Slots, tensors: dict[str, Tensor]) -> list[Note]:
    lost = [key for key in document.training if key not in tensors and key not in slots.moved]
    return training_note(lost)


def _keras_variables(stack: Stack, options: Options, written: Written) -> dict[str, Tensor]:
    assert options.layout
    units = stack.shape.hidden_size
    if options.layout == "cudnn":
        stack.require_standard("Keras's CuDNN layers")
        if not stack.has_bias or stack.cell not in ("lstm", "gru"):
            raise Refused(f"{stack.name} has no CuDNN layer: those are LSTMs and GRUs with a bias")
        usage = f"CuDNN{stack.cell.upper()}({units})"
    else:
        extra = ", reset_after=True" if stack.cell == "gru" else ""
        usage = f"{stack.cell.upper()}({units}, recurrent_activation='sigmoid'{extra})"
        if stack.cell == "lstm":
            written.notes.append(Note("merged", stack.name, "its two biases are summed"))
    usage = f"Bidirectional({usage})" if stack.shape.bidirectional else usage
    written.stacks.append(Placed(stack.name, usage, (stack.name,)))
    return {
        key: tensor
        for keys, weights in zip(sites_of(stack).keras, stack.layers[0], strict=True)
        for key, tensor in zip(keys, store_cell(stack, weights, options.layout), strict=True)
    }


def _move_cells(graph: Any, keys: dict[int, str], stack: Stack, options: Options) -> None:
    """A CuDNN layer holds its variables itself; a plain layer holds them in its `cell`."""
    kernels = {own[1] for own in sites_of(stack).keras}
    holders = {
        number
        for number, node in enumerate(graph.nodes)
        for child in node.children
        if child.local_name == "recurrent_kernel" and keys.get(child.node_id) in kernels
    }
    for number, layer in enumerate(list(graph.nodes)):
        cells = [child for child in layer.children if child.local_name == "cell"]
        if options.layout == "gemm" and number in holders:
            _move_variables(layer, graph.nodes.add())
            layer.children.add(node_id=len(graph.nodes) - 1, local_name="cell")
        elif options.layout == "cudnn" and cells and cells[0].node_id in holders:
            _move_variables(graph.nodes[cells[0].node_id], layer)
            layer.children.remove(cells[0])


def _move_variables(old: Any, new: Any) -> None:
    for child in [child for child in old.children if child.local_name in ROLES]:
        new.children.append(child)
        old.children.remove(child)


def _forget_missing(graph: Any, keys: set[str]) -> None:
    """TensorFlow fails on an object that names a key which is not in the checkpoint."""
    emptied = set()
    for number, node in enumerate(graph.nodes):
        for attribute in [a for a in node.attributes if a.checkpoint_key not in keys]:
            node.attributes.remove(attribute)
            emptied.add(number)
    for node in graph.nodes:
        for slot in [s for s in node.slot_variables if s.slot_variable_node_id in emptied]:
            node.slot_variables.remove(slot)
