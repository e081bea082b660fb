"""What an application stored in an HDF5 file beside the model: labels, a scaler, a sample rate."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5t

from cudnn_convert.containers.archive import ViewFile
from cudnn_convert.containers.hdf5 import STEP_SECONDS, Group, Hdf5, seconds_for
from cudnn_convert.containers.watchdog import Allow, watched
from cudnn_convert.errors import Refused

_OURS = r"cudnn_convert_(layers|architecture)"
_OF_LEGACY_ROOT = re.compile(
    rf"layer_names[0-9]*|(model|training)_config|keras_version|backend|{_OURS}"
)
_OF_LEGACY_LAYER = re.compile(r"weight_names[0-9]*")


class Extra(NamedTuple):
    """A dataset, a group with all that is in it, or one attribute of the object at `path`."""

    path: str
    attribute: str | None = None

    def __str__(self) -> str:
        if self.attribute is None:
            return self.path
        return f"the attribute {self.attribute}" + (f" of {self.path}" if self.path else "")


class Extras(NamedTuple):
    file: Hdf5
    items: tuple[Extra, ...]


def in_legacy(file: Hdf5, folder: str, layers: dict[str, list[str]]) -> Extras:
    """All that no list of Keras 2 names. `layers` has the weights' names by group in `folder`."""
    groups = {_joined(folder, name) for name in layers}
    weights = {_joined(folder, name, weight) for name, own in layers.items() for weight in own}
    above = {path[: m.start()] for path in (*groups, *weights) for m in re.finditer("/", path)}
    own = {"", folder, *groups, *weights, *above}

    def is_own(path: str, attribute: str | None) -> bool:
        if path.partition("/")[0] == "optimizer_weights":
            return True
        if attribute is None:
            return path in own
        if path in weights:
            return attribute == "dtype"
        pattern = _OF_LEGACY_ROOT if path in ("", folder) else _OF_LEGACY_LAYER
        return bool(pattern.fullmatch(attribute))

    return Extras(file, tuple(_others(file.root, "", is_own)))


def in_store(file: Hdf5) -> Extras:
    """All that is neither in one of Keras 3's `vars` groups, nor on the way to one."""
    holders = [path for path, group in file.root.walk() if "vars" in group.groups]
    above = {path[: match.start()] for path in holders for match in re.finditer("/", path)}

    def is_own(path: str, attribute: str | None) -> bool:
        in_vars = "vars" in path.split("/")
        if attribute is None:
            return in_vars or path in above
        return attribute in ("name", "dtype") if in_vars else bool(re.fullmatch(_OURS, attribute))

    return Extras(file, tuple(_others(file.root, "", is_own)))


def _joined(*parts: str) -> str:
    return "/".join(step for part in parts for step in part.split("/") if step not in ("", "."))


def _others(group: Group, path: str, is_own: Callable[[str, str | None], bool]) -> Iterator[Extra]:
    yield from (Extra(path, name) for name in group.attribute_names if not is_own(path, name))
    for name in (*group.groups, *group.datasets):
        below = _joined(path, name)
        if not is_own(below, None):
            yield Extra(below)
        elif name in group.groups:
            yield from _others(group.groups[name], below, is_own)
        else:
            attributes = group.datasets[name].attribute_names
            yield from (Extra(below, each) for each in attributes if not is_own(below, each))


def without(root: Group, extras: list[Extras]) -> Group:
    """The file's tree with only Keras's own groups and datasets."""
    paths = {extra.path for each in extras for extra in each.items if extra.attribute is None}

    def pruned(group: Group, prefix: str) -> Group:
        groups = {n: pruned(g, f"{prefix}{n}/") for n, g in group.groups.items()}
        return replace(
            group,
            groups={n: below for n, below in groups.items() if prefix + n not in paths},
            datasets={n: data for n, data in group.datasets.items() if prefix + n not in paths},
        )

    return pruned(root, "")


def copy_into(output: h5py.File, extras: Extras) -> None:
    """Each goes to the path that it had. The library reads the source only in a child process."""
    if not extras.items:
        return
    extras.file.check()

    def extract(allow: Allow) -> None:
        _fingerprints(extras, allow)  # refuses what no copy would keep
        allow(seconds_for(len(extras.file.data)))
        with h5py.File(scratch, "w") as target:
            _copy(h5py.File(ViewFile(extras.file.data), "r"), target, extras)
        scratch.flush()

    with tempfile.TemporaryFile(buffering=0) as scratch:
        watched(extras.file.what, extract)
        with h5py.File(scratch, "r") as source:
            _copy(source, output, extras)


def _copy(source: h5py.File, target: h5py.File, extras: Extras) -> None:
    for extra in extras.items:
        path, name = extra.path or "/", extra.attribute
        try:
            if name is None:
                folder = target.require_group(path.rpartition("/")[0] or "/")
                source.copy(path, folder)
                continue
            owner = target[path] if path in target else target.create_group(path)
            attribute = source[path].attrs.get_id(name)
            copy = h5a.create(
                owner.id, name.encode(), attribute.get_type().copy(), attribute.get_space()
            )
            if (values := _attribute_values(attribute)).size:
                copy.write(values)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise Refused(
                f"{extras.file.what} holds {extra} beside the model, which the output cannot "
                f"hold under that name or at that size ({error})"
            ) from None


def fingerprints(extras: Extras) -> dict[Extra, str]:
    """A digest of each one's names, types, shapes and values."""
    if not extras.items:
        return {}
    return watched(extras.file.what, lambda allow: _fingerprints(extras, allow))


def _fingerprints(extras: Extras, allow: Allow) -> dict[Extra, str]:
    import hashlib  # loads OpenSSL, and few files have extras

    allow(STEP_SECONDS)
    file, found = h5py.File(ViewFile(extras.file.data), "r"), {}
    for extra in extras.items:
        digest = hashlib.sha256()
        for label, handle, load in _contents(file, extras.file, extra):
            digest.update(label.encode(errors="replace"))
            if handle is None:
                continue
            if handle.get_type().detect_class(h5t.REFERENCE):
                raise Refused(f"{label} in {extras.file.what} holds references, which a copy loses")
            allow(seconds_for(len(extras.file.data)))
            values = np.asarray(load())
            plain = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
            digest.update(f"{handle.dtype}{handle.shape}".encode() + plain)
        found[extra] = digest.hexdigest()
    return found


def _contents(
    file: h5py.File, surveyed: Hdf5, extra: Extra
) -> Iterator[tuple[str, Any, Callable[[], object]]]:
    """Each attribute and dataset in it, with its handle and loader. A group has no handle."""
    item = file.get(extra.path or "/")
    if item is None or (extra.attribute is not None and extra.attribute not in item.attrs):
        return
    if extra.attribute is not None:
        attribute = item.attrs.get_id(extra.attribute)
        yield str(extra), attribute, lambda: _attribute_values(attribute)
        return
    if isinstance(item, h5py.Dataset):
        dataset = surveyed.root.dataset(extra.path)
        if dataset and dataset.problem:
            raise Refused(f"{dataset.problem}, so it cannot be copied")
        yield extra.path, item.id, lambda: () if item.shape is None else item[...]
    else:
        yield extra.path, None, tuple
    members = sorted(item) if isinstance(item, h5py.Group) else []
    inner = [Extra(extra.path, name) for name in sorted(item.attrs)]
    for part in (*inner, *(Extra(f"{extra.path}/{name}") for name in members)):
        yield from _contents(file, surveyed, part)


def _attribute_values(attribute: Any) -> Any:
    """As they are stored: h5py's own reader would decode text."""
    values = np.zeros((0,) if attribute.shape is None else attribute.shape, attribute.dtype)
    if values.size:
        attribute.read(values, mtype=h5t.py_create(attribute.dtype))
    return values
