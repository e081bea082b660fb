"""Reads a .params file, and its symbol where there is one."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint, ParsedFile
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.containers.binary import followed, map_file
from cudnn_convert.containers.probe import refuse_mistake
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import UnreadableSource, UsageError
from cudnn_convert.frameworks.mxnet.file import paths
from cudnn_convert.frameworks.mxnet.file.params import Entry, read_params
from cudnn_convert.frameworks.mxnet.file.symbol import Symbol, parse_symbol
from cudnn_convert.frameworks.mxnet.read.arrays import (
    PARTS,
    VECTOR,
    NamedArrays,
    arrays_of,
    site_of,
)
from cudnn_convert.frameworks.mxnet.read.by_name import read_cells, read_vectors, refuse_strays
from cudnn_convert.frameworks.mxnet.read.fused import read_fused
from cudnn_convert.frameworks.mxnet.read.layers import read_layers
from cudnn_convert.frameworks.mxnet.read.loops import read_loops
from cudnn_convert.frameworks.mxnet.read.surroundings import describe_surroundings, shared_arrays
from cudnn_convert.frameworks.mxnet.read.unrolled import read_unrolled
from cudnn_convert.graph.layers import Layer
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class MxnetFile(ParsedFile):
    params_path: Path
    entries: list[Entry]
    weights: NamedArrays
    symbol: Symbol | None
    appended: memoryview
    """What follows the arrays and their names."""
    residual_refusals: list[str] = field(default_factory=list)
    """Those of the checkpoint's refusals that concern only an export of its weights."""
    layers: dict[object, Layer] = field(default_factory=dict)
    """By `layer_key`."""


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Python would search the nodes of a long symbol again and again, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path, facts=facts)
    checkpoint.document = document = _open(path, facts, checkpoint.notes)
    symbol, weights = document.symbol, document.weights
    checkpoint.has_graph = symbol is not None
    checkpoint.form = "with its symbol" if symbol else "weights only"
    if not symbol:
        prefix, _ = paths.prefix_and_epoch(document.params_path.name)
        checkpoint.model_route = f"The whole model needs {prefix}-symbol.json beside the file"
    taken: set[str] = set()
    if symbol:
        for read_stacks in (read_fused, read_unrolled, read_loops):
            read_stacks(checkpoint, symbol, weights, taken)
        _sort_by_flow(checkpoint.stacks, symbol)
        checkpoint.gpu_only += [node.name for node in symbol.nodes if node.op == "CuDNNBatchNorm"]
    _keep_others(checkpoint, weights)
    unexplained = {name: None for name in checkpoint.tensors if name not in _variables(symbol)}
    if not checkpoint.refusals:
        read_cells(checkpoint, weights, unexplained, taken)
        _keep_others(checkpoint, weights)
    read_vectors(checkpoint, unexplained, taken, any_name=symbol is None)
    refuse_strays(checkpoint)
    if symbol:
        shared = shared_arrays(checkpoint.stacks, symbol)
        checkpoint.tensors |= {name: t for name, t in weights.tensors.items() if name in shared}
        document.layers.update(read_layers(checkpoint, symbol, weights.tensors, taken))
        describe_surroundings(checkpoint, symbol)
        document.residual_refusals.extend(_residual_refusals(checkpoint.stacks, facts))
        checkpoint.refusals += document.residual_refusals
    return checkpoint


def _open(path: Path, facts: Facts, notes: list[Note]) -> MxnetFile:
    params_path, symbol_path = _locate(path, facts)
    entries, appended = read_params(map_file(params_path), str(params_path))
    symbol = parse_symbol(bytes(map_file(symbol_path)), str(symbol_path)) if symbol_path else None
    weights = NamedArrays(entries, _variables(symbol))
    if symbol and weights.tensors and not _belongs(symbol, weights):
        message = f"{symbol_path} names none of the arrays in {params_path.name}"
        if params_path != path:
            raise UnreadableSource(f"{message}: the two are not from one model")
        notes.append(Note("caution", "", f"{message}, so it is ignored"))
        return MxnetFile(params_path, entries, NamedArrays(entries, ()), None, appended)
    return MxnetFile(params_path, entries, weights, symbol, appended)


def _variables(symbol: Symbol | None) -> Container[str]:
    return symbol.variables if symbol else ()


def _locate(path: Path, facts: Facts) -> tuple[Path, Path | None]:
    """The user may name the .params file, the symbol, or their prefix."""
    if path.exists() and not paths.is_symbol(bytes(map_file(path)[:4096])):
        return path, _companion(path, paths.symbol_of(path))
    found = paths.params_of(path)
    if not found:
        expected = f"{paths.prefix_of_symbol(path.name)}-0000.params"
        raise UnreadableSource(
            f"{path} is an MXNet symbol, which holds no weights, and no file such as "
            f"{expected} lies beside it"
        )
    params = _chosen_epoch(found, facts.about(""))
    _companion(path, params)
    return params, path if path.exists() else _companion(path, paths.symbol_of(params))


def _chosen_epoch(found: list[Path], about: StackFacts) -> Path:
    """As for `load_checkpoint`, a file without an epoch counts only if there is no other."""
    numbers = ((paths.prefix_and_epoch(path.name)[1], path) for path in reversed(found))
    epochs = {int(number): path for number, path in numbers if number}
    if not epochs:
        return found[0]
    if len(epochs) == 1 and about.given("epoch") is None:
        return found[-1]
    found_in = "the epoch that your code loads, or name one .params file as the source"
    epoch = about.ask("epoch", list(epochs), found_in)
    if epoch not in epochs:
        raise UsageError(f"--set epoch={epoch}: there is only {listed([p.name for p in found])}")
    return epochs[epoch]


def _companion(path: Path, other: Path | None) -> Path | None:
    """Refuses a file beside the source that is a failed download, or a link out of the folder."""
    if other:
        refuse_mistake(followed(path.parent, other))
    return other


def _belongs(symbol: Symbol, weights: NamedArrays) -> bool:
    """Gluon's save_parameters writes other names than its export, often into the same folder."""
    unpacked = (name.removesuffix(VECTOR) + f"l0_{PARTS['w']}" for name in symbol.variables)
    return any(name in weights.tensors for name in (*symbol.variables, *unpacked))


def _sort_by_flow(stacks: list[Stack], symbol: Symbol) -> None:
    position = {node: index for index, node in enumerate(symbol.nodes)}

    def first_node(stack: Stack) -> int:
        site = site_of(stack)
        if site.runs:
            return position[site.runs[0][0][0].states[0].node]
        return position[site.loop or site.nodes[0]]

    stacks.sort(key=first_node)


def _keep_others(checkpoint: Checkpoint, weights: NamedArrays) -> None:
    used = arrays_of(checkpoint.stacks)
    checkpoint.tensors = {name: t for name, t in weights.tensors.items() if name not in used}


def _residual_refusals(stacks: list[Stack], facts: Facts) -> list[str]:
    return [
        f"{stack.name} adds its input to its output, as in a ResidualCell. Write .onnx for the "
        f"whole model, or pass {Setting(stack.name, 'standard_cell', True)} to take the cell "
        "without that sum"
        for stack in stacks
        if site_of(stack).is_residual and not facts.about(stack.name).given("standard_cell")
    ]
