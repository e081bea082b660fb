import shutil

import pytest

import cudnn_convert
from cudnn_convert import UnreadableSource
from cudnn_convert.frameworks.detect import source_format
from tests.cases import case, cases

FORMATS_OF_FAMILY = {
    "keras": {"keras", "keras-h5"},
    "pytorch": {"pytorch", "safetensors"},
    "tf2export": {"tensorflow"},
}


@pytest.mark.parametrize("recorded", cases(), ids=str)
def test_every_case_is_recognised_by_content(recorded, tmp_path):
    family = recorded.folder.parent.name
    expected = FORMATS_OF_FAMILY.get(family, {family})
    assert source_format(recorded.entry).name in expected
    if recorded.entry.is_file():
        assert (
            source_format(shutil.copy(recorded.entry, tmp_path / "модель 1.BIN")).name in expected
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html>404</html>", "HTML"),
        (b"PK\x03\x04 and no more", "cut off"),
        (b"some notes\n", "no known format"),
    ],
)
def test_what_people_pass_by_mistake_is_named(tmp_path, content, cause):
    (tmp_path / "model.h5").write_bytes(content)
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(tmp_path / "model.h5")


def test_a_missing_path_and_a_plain_folder(tmp_path):
    with pytest.raises(UnreadableSource, match="does not exist"):
        cudnn_convert.load(tmp_path / "model.h5")
    with pytest.raises(UnreadableSource, match="is a folder"):
        cudnn_convert.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("model.tflite", "TFLiteConverter"),
        ("model.mlmodel", "coremltools"),
        ("model.GGUF", "GGUF"),
        ("model.onx", "did you mean .onnx"),
        ("model.onnx2", "did you mean .onnx"),
        ("model.kears", "did you mean .keras"),
        ("model.safetensor", "did you mean .safetensors"),
        ("model.h5.gz", "archives"),
    ],
)
def test_an_extension_must_not_promise_another_format(tmp_path, name, advice):
    source = case("keras/cudnn_lstm_model").entry
    with pytest.raises(cudnn_convert.UsageError, match=f"{advice}.*--to keras-h5"):
        cudnn_convert.convert(source, tmp_path / name)
    assert cudnn_convert.convert(source, tmp_path / name, to="keras-h5").mode == "rewrite"


@pytest.mark.parametrize(
    "name", ["model", "model.cpu", "model.bin", "loss-0.31", "a.model", "a.hd5"]
)
def test_any_other_name_keeps_the_format(tmp_path, name):
    report = cudnn_convert.convert(case("keras/cudnn_lstm_model").entry, tmp_path / name)
    assert report.target.format == "keras-h5"


@pytest.mark.parametrize("start", [b"\x80\x02", b"\x80\x05", b"\x1f\x8b", b"}q"])
def test_a_safetensors_header_whose_length_looks_like_another_format(tmp_path, start):
    header = b'{"weight_hh":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    padded = header.ljust(int.from_bytes(start, "little"))
    (tmp_path / "model").write_bytes(start + bytes(6) + padded + bytes(4))
    assert cudnn_convert.inspect(tmp_path / "model").source.format == "safetensors"
