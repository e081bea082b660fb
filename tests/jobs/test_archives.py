"""A checkpoint inside an archive, as releases ship them."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile

import pytest

import cudnn_convert
from cudnn_convert import UnreadableSource, UsageError
from tests.cases import assert_recorded_outputs, case

KERAS = case("keras/cudnn_lstm_model")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where archives are unpacked. It must be empty again afterwards."""
    folder = tmp_path / "deep" / "scratch"
    folder.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert [path for path in folder.parent.rglob("*") if path.is_file()] == []


def packed(recorded, folder, kind):
    release = folder / "tree" / "release-1.0"
    shutil.copytree(recorded.folder, release, ignore=shutil.ignore_patterns("case.json"))
    (release / "README.md").write_text("A release.\n")
    return shutil.make_archive(folder / "release", kind, release.parent)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("keras/cudnn_lstm_model", "zip"),
        ("keras/cudnn_gru_weights", "tar"),
        ("keras/keras3_archive", "zip"),
        ("mxnet/fused_bilstm_lm", "gztar"),
        ("raw/lstm_1layer", "bztar"),
        ("singa/v2_snapshot_bilstm", "xztar"),
        ("tensorflow/cudnn_lstm_training_folder", "zip"),
        ("tensorflow/saved_model_cudnn_lstm", "gztar"),
        ("tensorflow/sharded_partitioned", "zip"),
    ],
)
def test_it_gives_what_the_unpacked_one_gives(name, kind, tmp_path):
    source = packed(case(name), tmp_path, kind)
    report = assert_recorded_outputs(case(name), source, tmp_path)
    assert report.source.path == source
    assert "scratch" not in str(report.to_json())


@pytest.mark.parametrize(("codec", "ending"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_one_compressed_file(codec, ending, tmp_path):
    source = tmp_path / f"model.h5.{ending}"
    data = codec.compress(KERAS.entry.read_bytes())
    source.write_bytes(data)
    assert_recorded_outputs(KERAS, source, tmp_path)
    assert cudnn_convert.verify(source, KERAS.entry).ok
    assert f"{source} model-cpu.keras" in cudnn_convert.inspect(source).next_command
    source.write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableSource, match="damaged"):
        cudnn_convert.inspect(source)


def test_several_checkpoints_need_a_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.write(KERAS.entry, "gpu/a b.h5")
        archive.write(case("keras/plain_convertible").entry, "cpu.h5")
    for member in (None, "other.h5"):
        with pytest.raises(UsageError, match=r"--member cpu\.h5, --member 'gpu/a b\.h5'"):
            cudnn_convert.inspect(tmp_path / "two.zip", member=member)
    assert_recorded_outputs(KERAS, tmp_path / "two.zip", tmp_path, member="gpu/a b.h5")


def test_a_member_that_is_a_folder_is_searched(tmp_path):
    with zipfile.ZipFile(tmp_path / "runs.zip", "w") as archive:
        for name in ("runs/best/model.h5", "runs/last/model.h5"):
            archive.write(KERAS.entry, name)
    with pytest.raises(UsageError, match=r"--member runs/best/model\.h5, --member runs/last/"):
        cudnn_convert.inspect(tmp_path / "runs.zip", member="runs")
    assert_recorded_outputs(KERAS, tmp_path / "runs.zip", tmp_path, member="runs/best/")


def test_no_name_is_a_path_and_no_link_is_followed(tmp_path):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        for name, kind in (("link.h5", tarfile.SYMTYPE), ("hard.h5", tarfile.LNKTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(KERAS.entry)
            archive.addfile(link)
        for name in ("../escaped.txt", str(tmp_path / "absolute.txt"), "..\\..\\windows.txt"):
            info = tarfile.TarInfo(name)
            info.size = 2
            archive.addfile(info, io.BytesIO(b"hi"))
    with pytest.raises(UnreadableSource, match="holds no checkpoint"):
        cudnn_convert.inspect(tmp_path / "odd.tar")
    assert not list(tmp_path.rglob("*.txt"))


def test_the_limit_on_growth(tmp_path):
    (tmp_path / "bomb.h5.bz2").write_bytes(bz2.compress(bytes(1 << 24)) * 20)
    with pytest.raises(UnreadableSource, match="past the limit"):
        cudnn_convert.inspect(tmp_path / "bomb.h5.bz2")


def test_hard_links_and_the_attribute_files_of_macos(tmp_path):
    recorded = case("tensorflow/opaque_only_meta")
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        for file in recorded.folder.glob("model.ckpt.*"):
            archive.add(file, f".store/{file.suffix}")
            for name in (f".store/{file.suffix}", file.name):
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.LNKTYPE, f".store/{file.suffix}"
                archive.addfile(link)
            archive.addfile(tarfile.TarInfo(f"._{file.name}"))
    assert_recorded_outputs(recorded, tmp_path / "model.tar.gz", tmp_path)


def zipped(path, **members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, file in members.items():
            archive.write(file, name.replace("_", "."))
    return path


@pytest.mark.parametrize("name", ["keras/cudnn_lstm_model", "tensorflow/saved_model_cudnn_lstm"])
def test_a_zip_around_a_tar_as_ci_artifacts_come(name, tmp_path):
    source = zipped(tmp_path / "artifact.zip", inner_tgz=packed(case(name), tmp_path, "gztar"))
    report = assert_recorded_outputs(case(name), source, tmp_path)
    assert report.source.files[0].startswith(f"{source}/inner.tgz/release-1.0/")


def test_a_checkpoint_in_an_inner_archive_counts_and_data_does_not(tmp_path):
    (tmp_path / "words.gz").write_bytes(gzip.compress(b"a\nb\n"))
    beside = {"cpu_h5": case("keras/plain_convertible").entry, "words_gz": tmp_path / "words.gz"}
    assert not cudnn_convert.inspect(zipped(tmp_path / "one.zip", **beside)).needs_cudnn

    two = zipped(tmp_path / "two.zip", gpu_tar=packed(KERAS, tmp_path, "tar"), **beside)
    with pytest.raises(UsageError, match=r"cpu\.h5, --member gpu\.tar/release-1\.0/model\.h5"):
        cudnn_convert.inspect(two, fail_on_cudnn=True)
    for member in ("gpu.tar", "gpu.tar/release-1.0/model.h5"):
        assert cudnn_convert.inspect(two, member=member).needs_cudnn


def test_a_damaged_inner_archive_is_named_and_can_be_passed_by(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(KERAS.entry.read_bytes())[:500])
    source = zipped(tmp_path / "release.zip", model_h5=KERAS.entry, cut_gz=tmp_path / "cut.gz")
    with pytest.raises(UnreadableSource, match=r"release\.zip/cut\.gz is damaged.*--member"):
        cudnn_convert.inspect(source)
    assert_recorded_outputs(KERAS, source, tmp_path, member="model.h5")


def test_inner_archives_share_the_limit_on_growth(tmp_path):
    (tmp_path / "zeros.bz2").write_bytes(bz2.compress(bytes(1 << 24)) * 9)
    source = zipped(
        tmp_path / "two.zip", a_bz2=tmp_path / "zeros.bz2", b_bz2=tmp_path / "zeros.bz2"
    )
    with pytest.raises(UnreadableSource, match="past the limit"):
        cudnn_convert.inspect(source)


def test_an_archive_beside_a_folders_checkpoint_is_reported(tmp_path):
    shutil.copy(KERAS.entry, tmp_path)
    other = zipped(tmp_path / "other.zip", cpu_h5=case("keras/plain_convertible").entry)
    assert [note.where for note in cudnn_convert.inspect(tmp_path).warnings] == [str(other)]
