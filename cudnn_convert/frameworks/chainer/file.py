"""The model's arrays in an npz or HDF5 file, by their paths."""

from __future__ import annotations

from collections.abc import Collection

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.npy import read_npz
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.chainer import HDF5_MAGIC, SNAPSHOT_MODEL

_NPY_HEADER_BYTES = 128


def read_arrays(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Sets the checkpoint's form, and notes what is left out."""
    data = map_file(checkpoint.path)
    is_hdf5 = data[: len(HDF5_MAGIC)] == HDF5_MAGIC
    checkpoint.form = "HDF5" if is_hdf5 else "npz"
    arrays = (_read_hdf5 if is_hdf5 else _read_npz)(data, str(checkpoint.path))
    paths = _model_paths(sorted(arrays))  # Chainer saves children in the order of a set
    if len(paths) < len(arrays):
        checkpoint.form += " snapshot"
        message = f"the trainer's state: {counted(len(arrays) - len(paths), 'array')}"
        checkpoint.notes.append(Note("dropped", "", message))
    if empty := [path for name, path in paths.items() if arrays[name] is None]:
        message = f"no numbers, as in a link that was never called: {listed(empty)}"
        checkpoint.notes.append(Note("dropped", "", message))
    return {path: tensor for name, path in paths.items() if (tensor := arrays[name])}


def _model_paths(names: Collection[str]) -> dict[str, str]:
    """From names in the file to paths in the model. A snapshot's only model loses its name."""
    matches = list(filter(None, map(SNAPSHOT_MODEL.match, names)))
    if not matches:
        return {name: name for name in names}
    has_several = len({match[1] for match in matches}) > 1
    return {m.string: m.string[m.start(1) if has_several else m.end() :] for m in matches}


def _read_npz(data: memoryview, what: str) -> dict[str, Tensor | None]:
    archive = Archive(data, what)
    # Chainer saves None as a pickled object, which `read_npz` would refuse.
    empty = [member for member in archive.members if _is_one_object(archive, member)]
    for member in empty:
        del archive.members[member]
    return {**read_npz(archive), **{member.removesuffix(".npy"): None for member in empty}}


def _is_one_object(archive: Archive, member: str) -> bool:
    with archive.open(member) as file:
        header = file.read(_NPY_HEADER_BYTES)
    return b"'descr': '|O'" in header and b"'shape': ()" in header


def _read_hdf5(data: memoryview, what: str) -> dict[str, Tensor | None]:
    from cudnn_convert.containers.hdf5 import Hdf5

    file = Hdf5(data, what)
    return {
        path + name: file.tensor(dataset) if dataset.dtype is not None or dataset.problem else None
        for path, group in file.root.walk()
        for name, dataset in group.datasets.items()
    }
