"""Names the outputs of many sources in one folder."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.errors import UnreadableSource, UsageError
from cudnn_convert.frameworks import format_named
from cudnn_convert.frameworks.detect import source_format

# Not any suffix: in `model.ckpt-900` and `loss-0.31` it is what tells the sources apart.
_EXTENSION = re.compile(r"(?<=.)(\.safetensors\.index\.json|\.pth\.tar|\.[a-z][a-z0-9]*)$", re.I)


@dataclass(frozen=True)
class Plan:
    source: Path
    destination: Path
    format: str | None
    """None for a source that is not recognised; its own job will say why."""


def plan_destinations(
    sources: Sequence[Path], folder: Path, to: str | None, source_name: str | None
) -> list[Plan]:
    """Keeps the paths below the sources' common folder, and refuses outputs that collide."""
    absolute = [_absolute(source) for source in sources]
    common = os.path.commonpath([path.parent for path in absolute])
    plans = []
    for source, path in zip(sources, absolute, strict=True):
        try:
            origin = source_format(source, source_name)
        except UnreadableSource:
            origin = None
        target = format_named(to) if to else origin
        name = _output_name(path, origin, target) if target else path.name
        destination = folder / path.parent.relative_to(common) / name
        plans.append(Plan(source, destination, target.name if target else None))
    _refuse_collisions(plans)
    return plans


def _output_name(source: Path, origin: Format | None, target: Format) -> str:
    name = origin.checkpoint_name(source.name) if origin else source.name
    if origin is target and not target.needs_extension:
        return name
    if not source.is_dir() and name.lower().endswith(target.extensions):
        return (
            name
            if name.endswith(target.extensions)
            else name[: name.rindex(".")] + target.extension
        )
    return (name if source.is_dir() else _EXTENSION.sub("", name)) + target.extension


def _refuse_collisions(plans: Sequence[Plan]) -> None:
    owners: dict[Path, Plan] = {}
    for plan in plans:
        other = owners.setdefault(_absolute(plan.destination), plan)
        if other is not plan:
            raise UsageError(
                f"{other.source} and {plan.source} would both be written to {plan.destination}"
            )
    for plan in plans:
        source, destination = _absolute(plan.source), _absolute(plan.destination)
        for path in (source, *source.parents, *destination.parents):
            if (other := owners.get(path, plan)) is not plan:
                raise UsageError(
                    f"{other.destination}, the output of {other.source}, "
                    f"would overwrite {plan.source} or its output"
                )


def _absolute(path: Path) -> Path:
    """Links are not followed: the user's own layout is the one to keep."""
    return Path(os.path.normpath(path.absolute()))
