"""The pickled dicts of SINGA 1 and 2: `FeedForwardNet.save`'s, and the char-rnn example's."""

from __future__ import annotations

import json

import numpy as np

from cudnn_convert.containers.limits import MAX_OBJECTS, check_limit
from cudnn_convert.containers.unpickle import as_array, as_mapping, load_pickle
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.singa.file.states import VERSION_KEY, SavedTensor, SingaFile

CHAR_RNN_BUFFER = "rnn_w"


def read_pickle(data: memoryview, what: str) -> SingaFile:
    entries = as_mapping(load_pickle(data, what))
    if entries is None or not all(isinstance(key, str) for key in entries):
        raise UnreadableSource(f"{what} is no SINGA file: it is a pickle, but not of named arrays")
    found = SingaFile("pickle", {})
    for key, value in entries.items():
        key.encode()  # a pickle may hold half a surrogate pair, which no output can
        array = as_array(value)
        if array is not None and array.ndim:
            found.states[key] = SavedTensor(Tensor.of(array))
        elif (setting := _setting(value if array is None else array.item())) is not None:
            found.settings[key] = Tensor.of(setting)
        else:
            found.others[key] = value
    found.settings.pop(VERSION_KEY, None)
    if CHAR_RNN_BUFFER in found.states:
        found.stated = {"cell": "lstm", "bidirectional": False}
        for fact, key in (("hidden_size", "hidden_size"), ("num_layers", "num_stacks")):
            if key in found.settings:
                found.stated[fact] = int(found.settings[key].load()[0])
        if vocabulary := entries.get("idx_to_char"):  # the input is one-hot
            found.stated["input_size"] = len(vocabulary)
        if any(size < 1 for key, size in found.stated.items() if key.endswith(("size", "layers"))):
            raise UnreadableSource(f"{what} is damaged: it states {found.stated}")
    return found


def json_code_points(key: str, value: object) -> Tensor:
    """The zip holds only arrays, so any other entry is kept as the characters of its JSON form."""
    points: list[int] = []
    try:
        for text in json.JSONEncoder().iterencode(value):
            points.extend(map(ord, text))
            check_limit(len(points), MAX_OBJECTS, f"the size of {key}")
    except (TypeError, ValueError, RecursionError):
        raise Refused(
            f"the pickle's entry {key} is no array, number, text, list or dict of these, so the "
            "zip cannot keep it. --stacks-only writes the recurrent stacks alone"
        ) from None
    return Tensor.of(np.array(points, np.int32))


def _setting(value: object) -> Array | None:
    if isinstance(value, float):
        return np.array([value], np.float64)
    if isinstance(value, int) and abs(value) < 1 << 31:
        return np.array([value], np.int32)
    if isinstance(value, dict) and value:  # from ids to characters, kept as code points
        letters = [value.get(index) for index in range(len(value))]
        if all(isinstance(letter, str) and len(letter) == 1 for letter in letters):
            return np.array([ord(str(letter)) for letter in letters], np.int32)
    return None
