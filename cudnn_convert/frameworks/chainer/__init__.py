"""Chainer: links and trainer snapshots from save_npz and save_hdf5. Only read."""

from __future__ import annotations

import re
from collections.abc import Collection

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN
from cudnn_convert.containers.probe import Probe
from cudnn_convert.errors import UnreadableSource

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
SNAPSHOT_MODEL = re.compile(r"(?:updater/)?model:([^/]+)/")

# Each recurrent link, with two arrays that only it has in one scope.
_LINKS = (
    ("NStep", "0/w0", "0/w1"),
    ("NStep", "0/b0", "0/b1"),
    ("LSTM", "lateral/W", "upward/W"),
    ("LSTM", "lateral/W", "upward/b"),
    ("GRU", "U_z/W", "U_r/W"),
    ("MGU", "W_f/W", "W_h/W"),
    ("ChildSumTreeLSTM", "W_h_aio/W", "W_h_f/W"),
    ("NaryTreeLSTM", "W_h1/W", "W_x/W"),
)
_KERAS_MARK = re.compile(rb"keras_version|layer_names|model_config|nb_layers|\0vars\0")
_KERAS_MARK_WITHIN = 1 << 16


def _recognise(probe: Probe) -> bool:
    if not probe.head.startswith(HDF5_MAGIC):
        names = {name.removesuffix(".npy") for name in probe.zip_names if name.endswith(".npy")}
        return _has_chainer_names(names)
    # Only the library can list an HDF5 file, and Keras's files are spared that.
    if _KERAS_MARK.search(probe.data[:_KERAS_MARK_WITHIN]):
        return False
    from cudnn_convert.containers.hdf5 import Hdf5

    try:
        groups = Hdf5(probe.data, str(probe.path)).root.walk()
    except UnreadableSource:
        return False  # the next reader of HDF5 reports the damage
    return _has_chainer_names({path + name for path, group in groups for name in group.datasets})


def _has_chainer_names(names: Collection[str]) -> bool:
    return bool(recurrent_links(names)) or any(map(SNAPSHOT_MODEL.match, names))


def recurrent_links(names: Collection[str]) -> dict[str, str]:
    """The kind of each link, by its path."""
    return {
        name.removesuffix(sign).rstrip("/"): kind
        for name in names
        for kind, sign, partner in _LINKS
        if f"/{name}".endswith(f"/{sign}") and name.removesuffix(sign) + partner in names
    }


CHAINER = Format(
    "chainer",
    "Chainer npz or HDF5, also a trainer's snapshot; only read",
    (),
    _recognise,
    Parts(__name__, read="read"),
    layouts=("gemm",),
    # Whether a GRU link is handed a state at its first step.
    fact_keys={"starts_with_state": BOOLEAN},
    usual_extension=".npz",
)
