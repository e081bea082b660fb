"""Chooses what an export holds, under which names and at which precision."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.named_layers import TORCH_NAMING, decide_matrix, find_layers
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.graph.layers import Layer


def prepare_export(source: Checkpoint, target: Format, options: Options) -> Export:
    if source.refusals:
        raise Refused("; ".join(source.refusals))
    export = _renamed(_selected(source, target, options), target, options.renames)
    if not FORMATS[source.format].same_family(target):
        message = "carried as it is: its shape and name are the source framework's"
        export.notes.extend(Note("unadapted", name, message) for name in export.tensors)
    dtype = options.dtype
    return export if dtype is None else export.converted(lambda _: dtype)


def _selected(source: Checkpoint, target: Format, options: Options) -> Export:
    stacks = source.chosen_stacks(options.stacks)
    # A hint about a prefix is stale once the user renames.
    notes = [note for note in source.export_notes if not (options.renames and note.kind == "hint")]
    route = f". {source.model_route}" if source.model_route and target.parts.write_model else ""
    lost = _lost_computation(source) if target.runnable and stacks and not source.tensors else []
    if lost and not options.stacks_only:
        raise Refused(
            f"{target.name} would run the bare recurrent stacks, without the rest of the model: "
            f"{'; '.join(lost)}. Pass --stacks-only to accept that{route}"
        )
    if target.carries and not options.stacks_only:
        if not stacks and not source.tensors:
            raise Refused(f"{source.path} holds no weights")
        if not stacks:
            message = "no recurrent layer was found, so nothing recurrent was converted"
            notes.append(Note("caution", "", message))
        layers = _layers(source, target) if target.takes_layers else []
        adapted = {name for layer in layers for name in layer.sources}
        tensors = {name: t for name, t in source.tensors.items() if name not in adapted}
        return Export(source, stacks, tensors, layers, notes)
    if not stacks:
        raise Refused(f"{source.path} holds no recurrent stack, so nothing would be written{route}")
    if source.tensors:
        others = f"{counted(len(source.tensors), 'other tensor')} ({listed(list(source.tensors))})"
        if not options.stacks_only:
            fits_torch = not any(stack.known_departures() for stack in stacks)
            keeping = ", or write .safetensors to keep every weight" if fits_torch else ""
            raise Refused(
                f"{target.name} would hold the recurrent stacks alone and leave out {others}. "
                f"Pass --stacks-only to accept that{keeping}{route}"
            )
        notes.append(Note("dropped", "", f"{others}, as asked"))
    return Export(source, stacks, {}, [], notes)


def _layers(source: Checkpoint, target: Format) -> list[Layer]:
    layers = source.layers
    if FORMATS[source.format].is_state_dict and not target.is_state_dict and not layers:
        layers = find_layers(source.tensors, TORCH_NAMING)
    return [decide_matrix(layer, source, for_torch=target.is_state_dict) for layer in layers]


def _lost_computation(source: Checkpoint) -> list[str]:
    """What a model of the bare stacks, side by side, would not compute."""
    names = [stack.name for stack in source.stacks]
    around = [n for n in source.export_notes if n.kind == "surroundings" and n.where in names]
    lost = [listed(source.other_computation), listed(list(map(str, around)))]
    if source.has_graph and len(names) > 1:
        lost.append(f"how {listed(names)} are connected")
    return list(filter(None, lost))


def _renamed(export: Export, target: Format, renames: Sequence[tuple[str, str]]) -> Export:
    if not renames:
        return export
    groups = (
        [stack.name for stack in export.stacks] + [layer.name for layer in export.layers],
        list(export.tensors),
    )
    new = {name: name for group in groups for name in group}
    pending = set(new)
    for old, replacement in renames:
        matched = _with_prefix(pending, old)
        if not matched:
            export.notes.append(Note("unused", "", f"--rename {old}={replacement} matches no name"))
        new |= {name: _replace_prefix(name, old, replacement) for name in matched}
        pending -= matched
    for group in groups:
        owners: dict[str, str] = {}
        for name in group:
            if (other := owners.setdefault(new[name], name)) != name:
                raise UsageError(f"--rename gives {other} and {name} the same name {new[name]!r}")
    needs_name = groups[1] if target.takes_layers else new
    if nameless := [name for name in needs_name if not new[name]]:
        raise UsageError(f"--rename leaves {nameless[0]} without a name, which {target.name} needs")
    return replace(
        export,
        stacks=[replace(stack, name=new[stack.name]) for stack in export.stacks],
        layers=[replace(layer, name=new[layer.name]) for layer in export.layers],
        tensors={new[name]: tensor for name, tensor in export.tensors.items()},
    )


def _with_prefix(names: Iterable[str], prefix: str) -> set[str]:
    """Whole path components where any name has them, so that `lstm` does not catch `lstm_1`."""
    dotted = {name: name.lstrip("/").replace("/", ".") + "." for name in names}
    prefix = prefix.lstrip("/").replace("/", ".")
    whole = {name for name, path in dotted.items() if path.startswith(prefix.rstrip(".") + ".")}
    return whole or {name for name, path in dotted.items() if path.startswith(prefix)}


def _replace_prefix(name: str, old: str, new: str) -> str:
    rest = name.lstrip("/")[len(old.lstrip("/")) :]
    if not rest:
        return new.rstrip("./")
    return new + (rest.lstrip("./") if not new or new[-1] in "./" else rest)
