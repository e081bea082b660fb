import io
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from tests.cases import assert_close
from tests.frameworks.onnx.running import run_onnx
from tests.modules import output_of, sequence


def test_compressed_and_big_endian_arrays_are_read(tmp_path):
    matrix = np.arange(6, dtype=">f4").reshape(2, 3)
    np.savez_compressed(tmp_path / "in.npz", matrix=matrix)
    assert np.array_equal(cudnn_convert.load(tmp_path / "in.npz").tensors["matrix"].load(), matrix)


def test_bfloat16_is_widened_with_a_note(tmp_path):
    save_file({"w": torch.tensor([[1.5, -3]], dtype=torch.bfloat16)}, tmp_path / "in")
    report = cudnn_convert.convert(tmp_path / "in", tmp_path / "out.npz")
    found = np.load(tmp_path / "out.npz")["w"]
    np.testing.assert_array_equal(found, np.float32([[1.5, -3]]), strict=True)
    assert "widened to float32" in report.notes[-1].message


def test_pickled_objects_are_not_opened(tmp_path):
    np.savez(tmp_path / "in.npz", config=np.array({"a": 1}))
    with pytest.raises(UnreadableSource, match="pickled Python objects"):
        cudnn_convert.load(tmp_path / "in.npz")


def test_a_header_cannot_claim_more_than_the_member_holds(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(UnreadableSource, match="too short"):
        cudnn_convert.load(tmp_path / "in.npz")


@pytest.mark.parametrize("name", ["../w", "/w", "..\\w"])
def test_a_name_never_becomes_a_path_outside_the_zip(tmp_path, name):
    save_file({name: torch.ones(2, 2)}, tmp_path / "in")
    with pytest.raises(Refused, match="zip member"):
        cudnn_convert.convert(tmp_path / "in", tmp_path / "out.npz")


@pytest.mark.parametrize("prefix_length", [1, 30_000], ids=["zipped again", "too much metadata"])
def test_relu_and_the_direction_do_not_depend_on_the_zip_comment(tmp_path, prefix_length):
    module, names = torch.nn.RNN(5, 7, nonlinearity="relu"), [c * prefix_length for c in "abc"]
    torch.save(torch.nn.ModuleDict(dict.fromkeys(names, module)), tmp_path / "in.pt")
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.npz", facts={"go_backwards": True})
    with (
        zipfile.ZipFile(tmp_path / "out.npz") as old,
        zipfile.ZipFile(tmp_path / "new", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    stored = np.load(tmp_path / "new")[f"{names[0]}.weight_ih_l0"]
    assert np.array_equal(stored, module.weight_ih_l0.detach())
    cudnn_convert.convert(tmp_path / "new", tmp_path / "out.onnx", stacks=names[:1])
    x = sequence(5)
    assert_close(run_onnx(tmp_path / "out.onnx", x)[0], output_of(module, x[::-1].copy())[::-1])


def test_names_from_onnx_that_start_with_a_slash(tmp_path):
    save_file({"/Constant_output_0": torch.ones(2, 2)}, tmp_path / "in")
    with pytest.raises(Refused, match="--rename /="):
        cudnn_convert.convert(tmp_path / "in", tmp_path / "out.npz")
    cudnn_convert.convert(tmp_path / "in", tmp_path / "out.npz", rename={"/": ""})
    assert list(np.load(tmp_path / "out.npz")) == ["Constant_output_0"]
