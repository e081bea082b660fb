"""Changes the layout of a checkpoint's stacks and keeps the rest of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT_NAMES, DType, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.mxnet.file import paths
from cudnn_convert.frameworks.mxnet.file.params import TYPE_NAMES, Entry, type_flag, write_params
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, Symbol, SymbolNode
from cudnn_convert.frameworks.mxnet.read.arrays import VECTOR, arrays_of, site_of
from cudnn_convert.frameworks.mxnet.read.fused import ignored_on_cpu, vector_of
from cudnn_convert.frameworks.mxnet.read.reader import MxnetFile
from cudnn_convert.frameworks.mxnet.write import writer
from cudnn_convert.frameworks.mxnet.write.rnn_nodes import stack_arrays, vector_from, with_rnn_nodes
from cudnn_convert.rnn.stack import GATES, LayoutName, Stack

_MAKERS = ("_zeros", "_ones", "_full", "_arange", "one_hot", "Embedding")
"""Operators whose output is float32 unless they say otherwise."""
_TYPE_KEYS = ("dtype", "__dtype__")
_OF_ONE_ARRAY = ("__shape__", "__dtype__", "__init__", "__storage_type__")
"""The attributes of a variable that do not hold for its parts or for a whole that it joins."""

_NewArrays = dict[tuple[str, ...], dict[str, Tensor]]
"""What takes the place of a stack's arrays, by their names."""


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    document, layout = source.parsed(MxnetFile), options.layout or "gemm"
    _refuse_inexact(source, document.symbol, layout, options.dtype)
    changed = [stack for stack in source.stacks if stack.layout != layout]
    new: _NewArrays = {}
    for stack in changed:
        site = site_of(stack)
        gluon = site.prefix.endswith(".") and not document.symbol
        new.setdefault(site.arrays, stack_arrays(site.prefix, stack, layout, gluon))
    dtypes = _array_dtypes(document, options.dtype)
    others = _other_tensors(source)
    written = Written([], {name: t.astype(dtypes.get(name)) for name, t in others.items()})
    for stack in source.stacks:
        written.stacks.append(_placed(stack, layout))
        _dismiss_idle_facts(source, stack, layout)

    epoch = paths.prefix_and_epoch(document.params_path.name)[1] or "0000"
    is_prefix = not source.path.exists()
    params_path, symbol_path = writer.output_paths(destination, epoch, is_prefix=is_prefix)
    if document.symbol:
        symbol = _new_symbol(document.symbol, changed, new, written.notes)
        if options.dtype is not None:
            _retype(symbol, options.dtype, dtypes, document.weights.tensors)
        symbol_path.write_bytes(symbol.encode())
        final = options.destination.parent / symbol_path.name
        epochs = [p.name for p in paths.params_of(final) if p.name != params_path.name]
        if epochs and final.exists() and final.read_bytes() != symbol.encode():
            message = f"is replaced, and no longer fits {listed(epochs)}"
            written.notes.append(Note("caution", final.name, message))
    elif symbol_path == destination:
        raise UsageError(f"{source.path} has no symbol to write; name a .params file instead")
    else:
        written.obsolete = writer.stale_symbol(params_path, symbol_path)
    write_params(params_path, _new_entries(document, new, dtypes), document.appended)
    written.notes += _notes(source, changed, options, dtypes)
    return written


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    """Walks both graphs from their outputs. Only an RNN node's packed vector may differ."""
    before, after = source.parsed(MxnetFile), output.parsed(MxnetFile)
    if _other_keys(source, before) != _other_keys(output, after):
        raise CheckFailed("the output's other arrays differ from the source's in name or order")
    if before.appended != after.appended:
        raise CheckFailed("the output lacks what follows the source's arrays")
    if not before.symbol or not after.symbol:
        if before.symbol or after.symbol:
            raise CheckFailed("only one of the source and the output has a symbol")
        return
    same_attrs = (before.symbol.attrs or {}) == (after.symbol.attrs or {})
    if not same_attrs or before.symbol.extra != after.symbol.extra:
        raise CheckFailed("the attributes of the output's symbol differ from the source's")
    changed = [stack for stack in source.stacks if stack.layout != options.layout]
    expected, owners = with_rnn_nodes(before.symbol, changed)
    replaced = {vector_of(node).node for node in owners}
    pending, seen = [(expected.heads, after.symbol.heads)], set()
    while pending:
        old_refs, new_refs = pending.pop()
        if [ref.output for ref in old_refs] != [ref.output for ref in new_refs]:
            raise CheckFailed("the output's symbol is wired differently from the source's")
        for (old, *_), (new, *_) in zip(old_refs, new_refs, strict=True):
            if (old, new) in seen or old in replaced:
                continue
            seen.add((old, new))
            if _identity(old, options) != _identity(new, options):
                raise CheckFailed(f"the node {old.name} has changed")
            pending.append((old.inputs, new.inputs))


def _placed(stack: Stack, layout: LayoutName) -> Placed:
    if stack.layout == layout:
        return Placed(stack.name, parts=(stack.name,))
    usage = writer.constructor(stack, site_of(stack).prefix, layout)
    facts = {"gate_order": GATES["lstm"], "one_stack": True}
    return Placed(stack.name, usage, (stack.name,), facts=facts)


def _dismiss_idle_facts(source: Checkpoint, stack: Stack, layout: LayoutName) -> None:
    """A copy depends on no fact, nor do an RNN node's steps. Packing moves tanh and ReLU alike."""
    about = source.facts.about(stack.name)
    if stack.layout == layout or site_of(stack).runs:
        about.dismiss()
    else:
        about.dismiss("cell")


def _refuse_inexact(
    source: Checkpoint, symbol: Symbol | None, layout: LayoutName, dtype: DType | None
) -> None:
    if dtype is not None and dtype not in writer.FLOATS:
        raise UsageError(f"--dtype {dtype.name}: MXNet's RNN has only float16, float32, float64")
    nodes = symbol.nodes if symbol else []
    understood = {node for stack in source.stacks for node in site_of(stack).nodes}
    unread = any(node.op == "RNN" and node not in understood for node in nodes)
    refusals = [r for r in source.refusals if r not in source.parsed(MxnetFile).residual_refusals]
    if refusals and (unread or layout == "cudnn"):
        raise Refused("; ".join(refusals))
    if dtype is not None and (loops := [node.name for node in nodes if node.subgraphs]):
        raise Refused(f"--dtype cannot change the types inside the loop operator {loops[0]}")
    for stack in source.stacks:
        site = site_of(stack)
        if layout == "cudnn" and not site.nodes:
            stack.require_standard("cuDNN")
        if layout == "cudnn" and symbol and stack.layout != layout and not site.nodes + site.runs:
            raise Refused(f"no RNN node or unrolled cell runs {stack.name}, so it cannot be packed")
        if layout == "gemm" and (lost := [o for node in site.nodes for o in ignored_on_cpu(node)]):
            raise Refused(
                f"{stack.name} uses {lost[0]}, which MXNet on a CPU ignores without an error. "
                "Write .onnx instead, which computes it"
            )


def _new_symbol(
    symbol: Symbol, changed: Sequence[Stack], new: _NewArrays, notes: list[Note]
) -> Symbol:
    fused, owners = with_rnn_nodes(symbol, changed)
    vectors: dict[tuple[str, ...], Ref] = {}
    changes = {}
    for node, stack in owners.items():
        site = site_of(stack)
        if site.arrays not in vectors:
            vectors[site.arrays] = vector_from(site.prefix, new[site.arrays])
            _keep_annotations(symbol, stack, vectors[site.arrays], notes)
        changes[vector_of(node)] = vectors[site.arrays]
    result, _ = fused.substituted(changes)
    gone = {name for names in new for name in names}
    if needed := [name for name in result.variables if name in gone]:
        raise Refused(
            f"the symbol also uses {listed(needed)} outside what one RNN node computes, "
            "so they cannot be packed"
        )
    for node in result.nodes:
        if node.op == "CuDNNBatchNorm":
            node.op = "BatchNorm"
            notes.append(Note("changed", node.name, "CuDNNBatchNorm became BatchNorm"))
    return result


def _keep_annotations(symbol: Symbol, stack: Stack, vector: Ref, notes: list[Note]) -> None:
    """Gives the new variables the old ones' `lr_mult` and the like, where those agree."""
    site = site_of(stack)
    names = [*site.arrays, *(vector_of(node).node.name for node in site.nodes)]
    variables = [symbol.variables[name] for name in names if name in symbol.variables]
    old = [{k: v for k, v in node.attrs.items() if k not in _OF_ONE_ARRAY} for node in variables]
    common = {key: text for key, text in old[0].items() if all(o.get(key) == text for o in old)}
    for node in Symbol([vector]).variables.values():
        node.attrs |= common
    if differing := sorted({key for own in old for key in own} - common.keys()):
        message = f"{listed(differing)} of its arrays: they differ, and one vector takes one value"
        notes.append(Note("dropped", stack.name, message))


def _new_entries(document: MxnetFile, new: _NewArrays, dtypes: Mapping[str, DType]) -> list[Entry]:
    """A stack's new arrays stand where its first old one did."""
    by_name = document.weights.entries
    replacements: dict[int, list[Entry]] = {
        id(entry): [replace(entry, tensor=entry.tensor.astype(dtype), record=None)]
        for name, dtype in dtypes.items()
        for entry in by_name[name]
        if entry.tensor and entry.tensor.dtype != dtype
    }
    for names in new:
        replacements |= {id(entry): [] for name in names for entry in by_name[name]}
    for names, arrays in new.items():
        first = by_name[names[0]][0]
        replacements[id(first)] += [Entry(first.mark + k, t, first.form) for k, t in arrays.items()]
    entries = []
    for index, entry in enumerate(document.entries):
        own = replacements.get(id(entry), [entry])
        entries += [replace(e, key=e.key or str(index)) if new else e for e in own]
    counts = Counter(entry.key for entry in entries)
    if repeated := [entry.name for entry in entries if entry.key and counts[entry.key] > 1]:
        raise Refused(f"two arrays would be called {repeated[0]}")
    return entries


def _array_dtypes(document: MxnetFile, dtype: DType | None) -> dict[str, DType]:
    """The type of each floating-point array, if one was asked for."""
    if dtype is None:
        return {}
    tensors = document.weights.tensors
    dtypes = {name: dtype for name, t in tensors.items() if is_float(t.dtype)}
    if document.symbol and dtype == FLOAT16:  # BatchNorm takes float32 parameters all the same
        for node in (node for node in document.symbol.nodes if node.kind == "BatchNorm"):
            dtypes |= {r.node.name: FLOAT32 for r in node.inputs[1:] if r.node.name in dtypes}
    return dtypes


def _retype(
    symbol: Symbol, dtype: DType, dtypes: Mapping[str, DType], stored: Container[str]
) -> None:
    flags = {str(TYPE_NAMES.index(name)) for name in FLOAT_NAMES}
    # An input without a type is float32, and must stay so if it may hold ids beyond float16's.
    has_ids = dtype == FLOAT16 and any(n.kind in ("Embedding", "one_hot") for n in symbol.nodes)
    for node in symbol.nodes:
        is_fed = node.name not in stored and node.text("__dtype__", "0") in flags
        is_fed &= not has_ids or node.name.endswith(VECTOR)
        if node.is_variable and (node.name in dtypes or is_fed):
            node.attrs["__dtype__"] = str(type_flag(dtypes.get(node.name, dtype)))
        if node.text("dtype", "float32" if node.kind in _MAKERS else "") in FLOAT_NAMES:
            node.attrs["dtype"] = dtype.name


def _notes(
    source: Checkpoint, changed: Sequence[Stack], options: Options, dtypes: Mapping[str, DType]
) -> list[Note]:
    notes = writer.half_precision_note(stack.dtype for stack in source.stacks)
    if wider := [name for name, dtype in dtypes.items() if dtype != options.dtype]:
        notes.append(Note("changed", listed(wider), "float32, as MXNet's BatchNorm demands"))
    for stack in changed:
        if site_of(stack).runs:
            notes.append(Note("changed", stack.name, "its unrolled steps became an RNN node"))
    return notes


def _other_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Without the arrays that a stack shares with other nodes: they change with the stack."""
    arrays = arrays_of(checkpoint.stacks)
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name not in arrays}


def _other_keys(checkpoint: Checkpoint, document: MxnetFile) -> list[str]:
    by_name = document.weights.entries
    keys = [
        f"{e.mark}{e.name or name}" for name in _other_tensors(checkpoint) for e in by_name[name]
    ]
    return keys + [entry.mark for entry in document.entries if not entry.tensor]


def _identity(node: SymbolNode, options: Options) -> object:
    free = _TYPE_KEYS if options.dtype is not None else ()
    attrs = {key: value for key, value in node.attrs.items() if key not in free}
    return node.op.removeprefix("CuDNN"), node.name, attrs, node.subgraphs, node.extra
