"""Reads a .params file, and its symbol where there is one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.containers.binary import followed, map_file
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.facts import Facts
from cudnn_convert.formats.mxnet import files
from cudnn_convert.formats.mxnet.fused import read_fused, site_of
from cudnn_convert.formats.mxnet.layers import read_layers
from cudnn_convert.formats.mxnet.named import cell_prefixes, read_cells, read_vectors, refuse_strays
from cudnn_convert.formats.mxnet.params import Entry, read_params
from cudnn_convert.formats.mxnet.symbol import Symbol, parse_symbol
from cudnn_convert.formats.mxnet.unrolled import read_unrolled
from cudnn_convert.formats.mxnet.weights import PARTS, VECTOR, Weights
from cudnn_convert.notes import Note, listed
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class Document:
    params_path: Path
    entries: list[Entry]
    weights: Weights
    symbol: Symbol | None


def document_of(checkpoint: Checkpoint) -> Document:
    assert isinstance(checkpoint.document, Document)
    return checkpoint.document


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.document = document = _open(path, checkpoint.notes)
    symbol, weights = document.symbol, document.weights
    checkpoint.has_graph = symbol is not None
    checkpoint.form = "with its symbol" if symbol else "weights only"
    if not symbol:
        prefix, _ = files.prefix_and_epoch(document.params_path.name)
        checkpoint.model_route = f"The whole model needs {prefix}-symbol.json beside the file"
    taken: set[str] = set()
    if symbol:
        read_fused(checkpoint, symbol, weights, taken)
        read_unrolled(checkpoint, symbol, weights, taken)
        _sort_by_flow(checkpoint.stacks, symbol)
        checkpoint.gpu_only += [node.name for node in symbol.nodes if node.op == "CuDNNBatchNorm"]
    _keep_others(checkpoint, weights)
    unexplained = _unexplained(checkpoint, symbol)
    if not checkpoint.refusals:
        read_cells(checkpoint, weights, unexplained, facts, taken)
        _keep_others(checkpoint, weights)
    read_vectors(checkpoint, unexplained, facts, taken, any_name=symbol is None)
    refuse_strays(checkpoint)
    if symbol:
        read_layers(checkpoint, symbol, taken)
    return checkpoint


def _open(path: Path, notes: list[Note]) -> Document:
    params_path, symbol_path = _locate(path, notes)
    entries = read_params(map_file(params_path), str(params_path))
    symbol = parse_symbol(map_file(symbol_path), str(symbol_path)) if symbol_path else None
    weights = Weights(entries, symbol.variables if symbol else ())
    if symbol and not _belongs(symbol, weights):
        message = f"{symbol_path} names none of the arrays in {params_path.name}"
        if params_path != path:
            raise UnreadableSource(f"{message}: the two are not from one model")
        notes.append(Note("caution", "", f"{message}, so it is ignored"))
        return Document(params_path, entries, Weights(entries, ()), None)
    return Document(params_path, entries, weights, symbol)


def _locate(path: Path, notes: list[Note]) -> tuple[Path, Path | None]:
    """The user may name the .params file, the symbol, or their prefix."""
    if path.exists() and not files.is_symbol(bytes(map_file(path)[:4096])):
        return path, _companion(path, files.symbol_of(path))
    found = files.params_of(path)
    if not found:
        expected = f"{files.prefix_of_symbol(path.name)}-0000.params"
        raise UnreadableSource(
            f"{path} is an MXNet symbol, which holds no weights, and no file such as "
            f"{expected} lies beside it"
        )
    params = found[-1]
    _companion(path, params)
    if len(found) > 1:
        message = f"took {params.name}, the last of {len(found)} epochs; name a .params to choose"
        notes.append(Note("assumed", "", message))
    return params, path if path.exists() else _companion(path, files.symbol_of(params))


def _companion(path: Path, other: Path | None) -> Path | None:
    if other:
        refuse_mistake(followed(path.parent, other))
    return other


def _belongs(symbol: Symbol, weights: Weights) -> bool:
    """Gluon's save_parameters writes other names than its export, often into the same folder."""
    unpacked = (name.removesuffix(VECTOR) + f"l0_{PARTS['w']}" for name in symbol.variables)
    return any(name in weights.tensors for name in (*symbol.variables, *unpacked))


def _sort_by_flow(stacks: list[Stack], symbol: Symbol) -> None:
    position = {node: index for index, node in enumerate(symbol.nodes)}

    def first_node(stack: Stack) -> int:
        site = site_of(stack)
        return position[site.nodes[0] if site.nodes else site.runs[0][0][0].states[0].node]

    stacks.sort(key=first_node)


def _keep_others(checkpoint: Checkpoint, weights: Weights) -> None:
    used = {name for stack in checkpoint.stacks for name in site_of(stack).arrays}
    checkpoint.tensors = {name: t for name, t in weights.tensors.items() if name not in used}


def _unexplained(checkpoint: Checkpoint, symbol: Symbol | None) -> dict[str, None]:
    """The arrays of which the symbol says nothing, or only that they go into a loop."""
    if symbol is None:
        return dict.fromkeys(checkpoint.tensors)
    names: dict[str, None] = {}
    for name in checkpoint.tensors:
        node = symbol.variables.get(name)
        if not node or (symbol.users[node] and all(u.subgraphs for u, _ in symbol.users[node])):
            names[name] = None
    if looped := cell_prefixes(name for name in names if name in symbol.variables):
        message = "assumed the equations of MXNet's own cells: they run inside a loop operator"
        checkpoint.notes.append(Note("assumed", listed(looped), message))
    return names
