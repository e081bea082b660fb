import io
import random
import struct

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.errors import ConvertError, UnreadableSource
from cudnn_convert.frameworks.torch7.file.decode import decode
from cudnn_convert.frameworks.torch7.file.encode import encode
from cudnn_convert.frameworks.torch7.file.objects import Encoding, LuaFunction, Table
from tests.cases import DATA, case
from tests.frameworks.torch7.assembling import load, module, save

FILES = sorted(p for p in (DATA / "torch7").glob("*/*") if p.suffix in (".t7", ".net"))


def ints(*values, code="i"):
    return struct.pack(f"<{len(values)}{code}", *values)


def text(value):
    return ints(len(value)) + value


def instance(index, name, version=b"V 1"):
    return ints(4, index) + text(version) * bool(version) + text(name)


def tensor(size=(2, 3), stride=(3, 1), offset=1, count=6, long="q", storage=b"torch.FloatStorage"):
    head = (
        instance(1, b"torch.FloatTensor")
        + ints(len(size))
        + ints(*size, *stride, offset, code=long)
    )
    return head + instance(2, storage) + ints(count, code=long) + ints(*range(6), code="f")


def parsed(data):
    """Also demands that writing it gives the same bytes."""
    root, encoding = decode(memoryview(data), "the file")
    copy = io.BytesIO()
    encode(root, copy, encoding)
    assert copy.getvalue() == data
    return root, encoding


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_untouched_file_keeps_its_bytes_in_every_encoding(path):
    root, encoding = parsed(path.read_bytes())
    for other in (Encoding(ascii=True), Encoding(long_bytes=4), Encoding()):
        copy = io.BytesIO()
        encode(root, copy, other)
        root, found = decode(copy.getbuffer(), "the copy")
        assert found == other
    if not encoding.ascii:
        assert copy.getvalue() == path.read_bytes()


@pytest.mark.parametrize(("long", "width"), [("q", 8), ("i", 4)])
def test_a_tensor_honours_offset_and_strides(long, width):
    view, encoding = parsed(tensor((2, 2), (1, 3), 2, long=long))
    assert encoding.long_bytes == width
    assert view.tensor().load().tolist() == [[1, 4], [2, 5]]


def test_ascii_keeps_the_digits_of_old_files_and_reads_strings_by_length():
    data = (
        b"3\n1\n3\n2\n3\na\nb\n1\n0.1\n2\n0\n1\n-nan\n1\n1\n"
        b"4\n2\n3\nV 1\n18\ntorch.FloatStorage\n3\n0.333333 -inf 1e-05\n"
    )
    root, _ = parsed(data)
    assert root["a\nb"] == 0.1
    assert np.isnan(root[""])
    assert root[1].data.load().tolist() == np.float32([0.333333, -np.inf, 1e-5]).tolist()


def test_true_and_one_are_different_keys_and_a_table_may_be_its_own():
    one, true, itself = ints(1) + ints(1, code="d"), ints(5, 1), ints(3, 1)
    entries = one + ints(2) + text(b"\xff") + true + one + itself + itself
    root, _ = parsed(ints(3, 1, 3) + entries)
    assert root == root[root]
    assert list(root.values())[:2] == ["\udcff", 1.0]


@pytest.mark.parametrize("head", [ints(6), ints(7, 2), ints(8, 2)])
def test_a_function_stays_opaque(head):
    root, _ = parsed(ints(3, 1, 1, 2) + text(b"f") + head + text(b"\x1bLJ?") + ints(3, 1))
    assert isinstance(root["f"], LuaFunction)
    assert (root["f"].code, root["f"].body) == (b"\x1bLJ?", [root])


def test_classes_without_a_version_or_with_bodies_of_their_own():
    assert parsed(instance(1, b"my.Old", b"") + ints(3, 2, 0))[0].name == "my.Old"
    two_tables = parsed(instance(1, b"nn.GPU") + ints(3, 2, 0, 3, 3, 1, 5, 1, 5, 0))[0]
    assert list(two_tables.fields.values()) == [False]
    assert parsed(instance(1, b"torch.Timer"))[0].body == []
    words = instance(1, b"tds.Vec", b"V 0") + ints(2, code="q") + (ints(2) + text(b"ab")) * 2
    assert parsed(words)[0].body == ["ab", "ab"]


def test_depth_costs_no_recursion(tmp_path):
    root = inner = Table(model=module("cudnn.Tanh"))
    for _ in range(20_000):
        inner["next"] = inner = Table()
    cudnn_convert.convert(save(root, tmp_path / "deep.t7"), tmp_path / "out.t7")
    assert load(tmp_path / "out.t7")["model"].name == "nn.Tanh"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tensor()[:-1], "cut off"),
        (tensor() + b"\0", "the file goes on"),
        (tensor(count=1 << 60), "cut off"),
        (tensor(count=-1), "damaged"),
        (tensor(size=(1,) * 33, stride=(1,) * 33), "33 axes"),
        (tensor(storage=b"torch.IntStorage"), "no storage of its type"),
        (tensor(offset=2), "does not lie inside its storage"),
        (tensor(stride=(-3, 1)), "does not lie inside its storage"),
        (tensor(size=(1 << 40, 3), stride=(0, 1)), "past the limit"),
        (ints(3, 1, 1 << 30), "objects are announced"),
        (ints(3, 1, 1, 9, 0), "unknown tag 9"),
        (ints(3, 1, 1, 2, -5, 0), "cut off"),
        (instance(1, b"my.Thing") + ints(77, 0), "my.Thing has its own write method"),
        (
            instance(1, b"nn.Sequential") + ints(3, 2, 1, 2) + text(b"modules") + ints(5, 1),
            "no module",
        ),
        (b"3\n1\n1\n1\nabc\n0\n", "expected a number"),
        (b"4\n1\n3\nV 1\n18\ntorch.FloatStorage\n99999\n1 2\n", "expected 99,999 numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, cause, tmp_path):
    (tmp_path / "bad.t7").write_bytes(data)
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(tmp_path / "bad.t7").tensors["tensor"].load()


@pytest.mark.parametrize("name", ["nngraph_shared_lstm", "cudnn_gru_square_ascii"])
def test_altered_files_are_converted_or_refused_cleanly(name, tmp_path):
    original, converted = case(f"torch7/{name}").entry.read_bytes(), 0
    for seed in range(20):
        dice, data = random.Random(seed), bytearray(original)
        data[dice.randrange(len(data))] = dice.choice([0, 0x31, 0x80, 0xFF])
        source = tmp_path / f"{seed}.t7"
        source.write_bytes(data)
        try:
            cudnn_convert.convert(source, tmp_path / "out.t7", force=True)
            converted += 1
        except ConvertError as fault:
            assert fault.exit_code in (3, 4)
    assert 0 < converted < 20
