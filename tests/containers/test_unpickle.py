import argparse
import collections
import os
import pickle

import numpy as np
import pytest

from cudnn_convert import UnreadableSource
from cudnn_convert.containers.unpickle import as_array, as_mapping, load_pickle


def loads(data):
    return load_pickle(memoryview(data), "the file")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_is_called(tmp_path, protocol):
    found = loads(pickle.dumps(MakesFolder(tmp_path / "made"), protocol))
    assert (found.name, found.args) == ("mkdir", (str(tmp_path / "made"),))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_mappings_and_objects_come_through(protocol):
    matrix = np.arange(6.0).reshape(2, 3)
    arrays = collections.OrderedDict(c=matrix, f=matrix.T, big=matrix.astype(">f2"), n=np.int32(4))
    found = loads(pickle.dumps([arrays, argparse.Namespace(rate=0.5)], protocol))
    for name, value in as_mapping(found[0]).items():
        np.testing.assert_array_equal(as_array(value), arrays.pop(name), strict=True)
    assert not arrays
    assert (found[1].name, found[1].state) == ("Namespace", {"rate": 0.5})


def test_an_array_of_objects_is_no_array():
    assert as_array(loads(pickle.dumps(np.array([{}])))) is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(list(range(99)))[:50], "cut off"),
        (b"\x80\x05\x96" + (1 << 60).to_bytes(8, "little"), "cut off"),
        (b"\x80\x02)" + b"\x85" * 100_000 + b".", "depth of a nested tuple"),
        (b"\x80\x02K\x01\x85" + b"2\x86" * 60 + b".", "size of a nested tuple"),
        (b"\x80\x02cos\nsystem\n}b.", "no object"),
        (b"\x80\x02\x82\x01.", "extension"),
    ],
    ids=range(6),
)
def test_damaged_pickles_are_refused(data, message):
    with pytest.raises(UnreadableSource, match=message):
        loads(data)
