"""Names the outputs of many sources in one folder."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.containers.unpacking import without_ending
from cudnn_convert.core.record import record
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import format_named
from cudnn_convert.frameworks.folders import Found

# Not any suffix: in `model.ckpt-900` and `loss-0.31` it is what tells the sources apart.
_EXTENSION = re.compile(
    r"(?<=.)(\.(safetensors|bin)\.index\.json|\.weights\.json|\.pth\.tar|\.[a-z][a-z0-9]*)$", re.I
)


@record
class Plan:
    source: Path
    destination: Path
    """For an archive, a stand-in inside the folder that takes the archive's name."""
    format: str | None
    """None for a source that is not recognised yet."""


def plan_destinations(
    named: Sequence[Path], found: Sequence[Found], folder: Path, to: str | None
) -> list[Plan]:
    """Keeps the paths below the common folder of what was named. Refuses outputs that collide."""
    own = {each.path for each in found}
    homes = (_absolute(p) if p.is_dir() and p not in own else _absolute(p).parent for p in named)
    common = os.path.commonpath(list(homes))
    plans = []
    for each in found:
        path, target = _absolute(each.path), format_named(to) if to else each.format
        place = folder / path.parent.relative_to(common)
        if each.format and target:
            destination = place / output_name(path, each.format, target)
        else:
            destination = place / without_ending(path.name) / path.name
        plans.append(Plan(each.path, destination, target.name if target else None))
    _refuse_collisions(plans)
    return plans


def output_name(source: Path, origin: Format, target: Format) -> str:
    name = origin.checkpoint_name(source.name)
    if origin is target and not target.needs_extension:
        return name
    if source.is_dir():
        return name + target.extension
    if name.endswith(target.extensions):
        return name
    return _EXTENSION.sub("", name) + target.extension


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
