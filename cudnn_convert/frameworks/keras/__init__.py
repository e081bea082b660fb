"""Keras: HDF5 files and .keras archives."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN, Key, at_least
from cudnn_convert.containers.probe import Probe, is_pickle

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
CONFIG, WEIGHTS, METADATA = "config.json", "model.weights.h5", "metadata.json"
_PICKLED_MODEL = (rb"_unpickle_model", rb"deserialize_model_from_bytecode", rb"keras\.engine\.")
"""How Keras 3, tf.keras and Keras 2.2 name what would rebuild a pickled model."""


def _version(text: str) -> str:
    if not re.fullmatch(r"[23]\.[0-9]{1,3}(\.[0-9]{1,3})?(-tf)?", text):
        raise ValueError
    return text


FACT_KEYS = {
    # Whether a gelu, swish or mish from before Keras had one is the function that it has today.
    "builtin_activations": BOOLEAN,
    # Whether a stateful Bidirectional carried its state from one prediction to the next.
    "keeps_state": BOOLEAN,
    # Of a placeholder: whether its output carries a mask, and how many axes that output has.
    "keeps_mask": BOOLEAN,
    "output_rank": at_least(1),
    "keras_version": Key(_version, "a version of Keras, such as 2.3.1 or 3.10"),
    # Whether a custom layer's compute_mask returns a mask although the layer gets none.
    "makes_mask": BOOLEAN,
    # Whether a masked Bidirectional gives zeros at padded steps. If not, it repeats a state.
    "zero_output_for_mask": BOOLEAN,
}


def _format_of(probe: Probe) -> str | None:
    if probe.head.startswith(HDF5_MAGIC):
        return "keras-h5"
    if b'"weight_map"' in probe.head and b'.weights.h5"' in probe.head:
        return "keras-h5"  # the index of sharded weights
    if is_pickle(probe.head) and any(re.search(mark, probe.data) for mark in _PICKLED_MODEL):
        return "keras"
    zipped = {CONFIG, WEIGHTS} <= set(probe.zip_names)
    unzipped = (probe.path / CONFIG).is_file() and (probe.path / WEIGHTS).is_file()
    return "keras" if zipped or unzipped else None


def _companions(path: Path) -> list[Path]:
    """The rest of an unzipped archive."""
    folder = path.parent
    if path.name != WEIGHTS or not (folder / CONFIG).is_file():
        return []
    return [folder / CONFIG, folder / METADATA, *folder.glob("assets/**/*")]


def _rewritten_ending(checkpoint: Checkpoint) -> str:
    return ".keras" if checkpoint.has_graph else ".weights.h5" if "3" in checkpoint.form else ".h5"


ARCHIVE = Format(
    "keras",
    "Keras 3 archive",
    (".keras",),
    lambda probe: _format_of(probe) == "keras",
    Parts(
        __name__,
        read="read.reader",
        write="write.writer",
        rewrite="rewrite.rewriter",
        read_model="model.build",
        run="run.runner",
    ),
    layouts=("gemm",),
    family="keras",
    source_flags=frozenset({"--architecture"}),
    fact_keys=FACT_KEYS,
    runnable=True,
    folds_projections=True,
    regroups_calls=True,
    reverses_backward_output=True,
    needs_extension=True,
    companions=_companions,
    rewritten_ending=_rewritten_ending,
)
HDF5 = replace(
    ARCHIVE,
    name="keras-h5",
    summary="Keras HDF5: whole model, weights only or .weights.h5",
    extensions=(".h5", ".hdf5"),
    recognise=lambda probe: _format_of(probe) == "keras-h5",
    layouts=("gemm", "cudnn"),
    other_extensions=(".weights.h5", ".hd5", ".hdf"),
)
