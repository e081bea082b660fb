import numpy as np
import pytest

from cudnn_convert import UnreadableSource
from cudnn_convert.containers.binary import Cursor, inside, strided_view


@pytest.mark.parametrize("shape", [(3,), (1 << 62, 4), (-1,), (-1, -1), (1,) * 99])
def test_an_array_must_lie_in_the_data(shape):
    with pytest.raises(UnreadableSource):
        Cursor(memoryview(bytes(8)), "the file").array(np.dtype("f4"), shape)


def test_a_varint_must_end():
    assert Cursor(memoryview(b"\x96\x01"), "the file").varint() == 150  # protobuf's own example
    with pytest.raises(UnreadableSource, match="no end"):
        Cursor(memoryview(b"\xff" * 99), "the file").varint()


def test_a_view_honours_offset_and_strides():
    assert strided_view(np.arange(9.0), 1, (2, 3), (1, 3)).tolist() == [[1, 4, 7], [2, 5, 8]]


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(1, (3, 3), (3, 1)), (-1, (1,), (1,)), (8, (2,), (-1,)), (0, (1 << 40,), (0,)), (0, (2,), ())],
)
def test_a_view_must_lie_in_its_storage(offset, shape, strides):
    with pytest.raises(UnreadableSource):
        strided_view(np.arange(9.0), offset, shape, strides)


@pytest.mark.parametrize("name", ["../secret", "{root}/secret", "link"])
def test_a_named_file_must_lie_in_the_folder(tmp_path, name):
    (tmp_path / "model").mkdir()
    (tmp_path / "secret").touch()
    (tmp_path / "model/link").symlink_to(tmp_path / "secret")
    with pytest.raises(UnreadableSource, match="outside its folder"):
        inside(tmp_path / "model", name.format(root=tmp_path))


def test_a_download_cache_may_link_to_its_own_store(tmp_path):
    folder = tmp_path / "snapshots/abc"
    folder.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/123").write_text("shard")
    (folder / "shard").symlink_to("../../blobs/123")
    assert inside(folder, "shard").read_text() == "shard"
