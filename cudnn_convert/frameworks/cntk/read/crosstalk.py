"""Reads crosstalk's pickled RnnArgs, one bidirectional LSTM layer, without running the pickle."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.unpickle import Instance, as_array, load_pickle
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.rnn.layout import Layout, Stored, undo_layout
from cudnn_convert.rnn.stack import Stack

MODULE, CLASS = "cntk.contrib.crosstalk", "RnnArgs"
FIELDS = ("fw_W", "fw_H", "fw_b", "bw_W", "bw_H", "bw_b")
LAYOUT = Layout(lstm_gates="igfo", matrices="columns", biases="sum")
"""TensorFlow's forget bias is already part of the stored bias."""


def watched_name(path: Path) -> str:
    """NAME, of a file that crosstalk calls PASS_NAME.pkl."""
    return re.sub(r"^\d+_(?=.)", "", path.stem)


def read(path: Path, facts: Facts) -> Checkpoint:
    found = load_pickle(map_file(path), str(path))
    if not isinstance(found, Instance) or found.name != CLASS:
        raise UnreadableSource(
            f"{path} holds no {CLASS}. crosstalk saves a watched output as a list, without weights"
        )
    # Protocols 0 and 1 pass the named tuple's values as one tuple.
    values = found.args[0] if len(found.args) == 1 else found.args
    tensors = [Tensor.of(array) for array in map(as_array, values) if array is not None]
    if not len(values) == len(tensors) == len(FIELDS):
        raise UnreadableSource(f"{path} does not hold the six arrays {', '.join(FIELDS)}")
    name, recurrent = watched_name(path), tensors[1]
    if recurrent.ndim != 2 or recurrent.shape[1] != 4 * recurrent.shape[0]:
        raise Refused(
            f"{name}: fw_H has the shape {recurrent.shape}, not an LSTM's (h, 4h). crosstalk "
            "scrambles the gates of any other cell; convert the CNTK model itself"
        )
    cells = [undo_layout(LAYOUT, "lstm", Stored(*half)) for half in (tensors[:3], tensors[3:])]
    stack = replace(Stack.build(name, "lstm", [cells]), batch_first=True)
    return Checkpoint(path, form=CLASS, stacks=[stack])
