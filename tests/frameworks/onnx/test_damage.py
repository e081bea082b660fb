import contextlib
import itertools
import random
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import cudnn_convert
from cudnn_convert import UnreadableSource
from cudnn_convert.containers.probe import Probe
from cudnn_convert.frameworks.onnx import ONNX
from tests.cases import DATA, case
from tests.frameworks.onnx.graphs import model_of, recurrent, weights, write


def with_external_data(folder, **place):
    model = model_of([recurrent()], weights())
    tensor = model.graph.initializer[0]
    (folder / "weights.bin").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return write(folder, model)


def test_only_onnx_files_are_recognised():
    for path in filter(lambda path: path.is_file(), DATA.rglob("*")):
        assert (ONNX.recognise(Probe(path)) is True) == (path.suffix == ".onnx"), path


def test_detection_goes_by_content_and_does_not_import_onnx(tmp_path):
    path = shutil.copy(case("onnx/lstm_bi_2").entry, tmp_path / "model.pb")
    script = (
        "import pathlib, sys; from cudnn_convert.frameworks.detect import source_format; "
        "print(source_format(pathlib.Path(sys.argv[1])).name, 'onnx' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.split() == ["onnx", "False"]


def test_a_cut_off_file_is_called_so(tmp_path):
    (tmp_path / "half.onnx").write_bytes(case("onnx/lstm_bi_2").entry.read_bytes()[:3000])
    with pytest.raises(UnreadableSource, match="ONNX model is cut off"):
        cudnn_convert.load(tmp_path / "half.onnx")


def test_external_data_needs_no_offset_or_length(tmp_path):
    (stack,) = cudnn_convert.load(with_external_data(tmp_path)).stacks
    assert np.array_equal(stack.layers[0][0].w.load()[:4], weights()["W"][0, :4])


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ({"location": "../weights.bin"}, "outside its folder"),
        ({"location": "link.bin"}, "outside its folder"),
        ({"location": "absent.bin"}, "is missing"),
        ({"offset": 8}, "cut off"),
        ({"offset": -8}, "cut off"),
        ({"length": 8}, "holds 2 values"),
    ],
)
def test_external_data_is_checked(place, cause, tmp_path):
    with_external_data(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(with_external_data(tmp_path / "model", **place))


def test_a_small_file_cannot_ask_for_a_huge_constant(tmp_path):
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["W"]), recurrent()]
    arrays = {"R": weights()["R"], "shape": np.array([1, 16, 2**40])}
    with pytest.raises(UnreadableSource, match="past the limit"):
        cudnn_convert.load(write(tmp_path, model_of(nodes, arrays)))


def test_a_constant_that_doubles_its_work_at_each_node_is_not_evaluated(tmp_path):
    names = ["W", *(f"w{count}" for count in range(60))]
    nodes = [helper.make_node("Add", [a, a], [b]) for a, b in itertools.pairwise(names)]
    model = model_of([*nodes, recurrent(inputs=["X", names[-1], "R"])], weights())
    assert "not a constant" in cudnn_convert.load(write(tmp_path, model)).refusals[0]


def test_a_function_that_calls_itself(tmp_path):
    call = helper.make_node("F", ["X"], ["Y"], domain="local")
    function = helper.make_function("local", "F", ["X"], ["Y"], [call], [])
    with pytest.raises(UnreadableSource, match="nesting"):
        cudnn_convert.load(write(tmp_path, model_of([call], {}, functions=[function])))


def test_altered_bytes_give_an_answer_and_no_crash(tmp_path):
    original, dice = case("onnx/unfolded").entry.read_bytes(), random.Random(0)
    converted = 0
    for _ in range(60):
        data = bytearray(original)
        data[dice.randrange(len(data))] = dice.choice([0x00, 0x01, 0x7F, 0xFF])
        (tmp_path / "in.onnx").write_bytes(data)
        with contextlib.suppress(cudnn_convert.ConvertError):
            cudnn_convert.convert(tmp_path / "in.onnx", tmp_path / "out.npz", force=True)
            converted += 1
    assert 0 < converted < 60
