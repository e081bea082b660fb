import struct

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.mxnet.file.params import read_params, write_params
from cudnn_convert.frameworks.mxnet.file.paths import MAGIC
from tests.cases import cases
from tests.frameworks.mxnet.models import FOLDER

VALUES = struct.pack("<2f", 1.5, -2)
ON_GPU = struct.pack("<3i", 2, 1, 0)
DENSE = struct.pack("<Iii", 0xF993FAC9, 0, 1)


def file_of(*arrays, names=("w",)):
    keys = b"".join(struct.pack("<Q", len(name)) + name.encode() for name in names)
    counts = struct.pack("<Q", len(arrays)), struct.pack("<Q", len(names))
    return MAGIC + counts[0] + b"".join(arrays) + counts[1] + keys


@pytest.mark.parametrize(
    "path", [*(case.entry for case in cases("mxnet")), FOLDER / "arrays.params"], ids=str
)
def test_what_mxnet_wrote_is_written_again_byte_for_byte(path, tmp_path):
    write_params(tmp_path / "copy", *read_params(memoryview(path.read_bytes()), "file"))
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


def test_every_type_and_storage_has_its_values():
    tensors, expected = cudnn_convert.load(FOLDER / "arrays.params").tensors, FOLDER / "arrays.npz"
    for name, values in np.load(expected).items():
        np.testing.assert_array_equal(tensors[name].load(), values, strict=True)
    assert cudnn_convert.load(FOLDER / "numpy_shapes.params").tensors["scalar"].load() == 2.5


@pytest.mark.parametrize(
    "header", [struct.pack("<2I", 1, 2), struct.pack("<Iiq", 0xF993FAC8, 1, 2)], ids=["0.9", "0.11"]
)
def test_old_forms_stay_old_and_move_to_the_cpu(header, tmp_path):
    (tmp_path / "old").write_bytes(file_of(header + ON_GPU + VALUES, names=["arg:bias"]))
    assert cudnn_convert.load(tmp_path / "old").tensors["bias"].load().tolist() == [1.5, -2]
    cudnn_convert.convert(tmp_path / "old", tmp_path / "new")
    on_cpu = struct.pack("<3i", 1, 0, 0)
    assert (tmp_path / "new").read_bytes() == file_of(header + on_cpu + VALUES, names=["arg:bias"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MAGIC + struct.pack("<Q", 1 << 60), "past the limit"),
        (file_of(DENSE + struct.pack("<q", 1 << 60) + ON_GPU), "cut off"),
        (file_of(DENSE + struct.pack("<q", -2) + ON_GPU + VALUES), r"shape \[-2\]"),
        (file_of(DENSE + struct.pack("<q3i", 2, 1, 0, 99) + VALUES), "type flag 99"),
        (file_of(struct.pack("<Ii", 0xF993FAC9, 7)), "storage type 7"),
        (file_of(struct.pack("<I", 1000)), "1,000 axes"),
        (file_of(*[DENSE + struct.pack("<q", 2) + ON_GPU + VALUES] * 2), "1 names for 2"),
        (file_of(*[bytes(4)] * 2, names="ww"), "same name"),
        (
            file_of(
                struct.pack("<IiiqiqiiiIiq", 0xF993FAC9, 1, 1, 0, 1, 1 << 40, 1, 0, 0, 6, 1, 0)
            ),
            "a sparse array",
        ),
    ],
)
def test_damage_is_named(data, message):
    with pytest.raises(UnreadableSource, match=message):
        read_params(memoryview(data), "file")
