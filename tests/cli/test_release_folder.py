"""A folder of mixed artifacts, in one line."""

import filecmp
import json
import shutil
import zipfile

import onnx
import pytest

from tests.cases import assert_recorded_outputs, case

GPU = ("keras/cudnn_lstm_model", "tensorflow/opaque_only_meta", "mxnet/op_gru_then_relu")
CPU = ("tensorflow/forget_bias_0_no_meta", "pytorch/zip_no_bias_relu_bf16")


@pytest.fixture
def release(tmp_path):
    folder, skipped = tmp_path / "release", shutil.ignore_patterns("case.json")
    for name in GPU:
        shutil.copytree(case(name).folder, folder, ignore=skipped, dirs_exist_ok=True)
    for name in CPU:
        shutil.copytree(case(name).folder, folder / "cpu", ignore=skipped, dirs_exist_ok=True)
    (folder / "cpu/probes.npz").unlink()
    (folder / "README.md").write_text("A release.\n")
    with zipfile.ZipFile(folder / "packed.zip", "w") as archive:
        archive.write(case("keras/bidirectional").entry, "inner/tagger.h5")
    with zipfile.ZipFile(folder / "docs.zip", "w") as archive:
        archive.writestr("index.html", "<html>")
    return folder


def statuses(done, folder):
    reports = map(json.loads, done.stdout.splitlines())
    return {r["source"]["path"].removeprefix(f"{folder}/"): r["status"] for r in reports}


@pytest.mark.parametrize("by_glob", [False, True])
def test_each_checkpoint_counts_once_and_the_rest_is_skipped(release, command, tmp_path, by_glob):
    sources, out = sorted(release.iterdir()) if by_glob else [release], tmp_path / "out"
    done = command("convert", *sources, "--out-dir", out, "--json")
    assert statuses(done, release) == {
        **dict.fromkeys(["model.h5", "model.ckpt", "model-0000.params", "packed.zip"], "done"),
        **dict.fromkeys(["cpu/model.ckpt", f"cpu/{case(CPU[1]).entry.name}"], "unchanged"),
        **dict.fromkeys(["README.md", "probes.npz", "docs.zip"], "skipped"),
    }
    assert done.stderr.endswith("4 converted, 2 unchanged, 3 skipped\n")
    names = [path.name for path in (release / "cpu").iterdir()]
    assert filecmp.cmpfiles(release / "cpu", out / "cpu", names, shallow=False)[0] == names
    assert_recorded_outputs(case("keras/bidirectional"), out / "packed/tagger.h5", tmp_path)
    if not by_glob:
        assert "needs cuDNN" in command("inspect", release, "--fail-on-cudnn", expect=1).stderr
        assert command("inspect", out, "--fail-on-cudnn").stdout.endswith("6 inspected\n")


def test_a_damaged_checkpoint_or_a_file_named_like_one_fails(command, tmp_path):
    shutil.copy(case("keras/plain_convertible").entry, tmp_path / "good.h5")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "good.h5").read_bytes()[:5000])
    (tmp_path / "page.onnx").write_text("<html>404</html>")
    (tmp_path / "notes.txt").write_text("<html>404</html>")
    assert statuses(command("inspect", tmp_path, "--json", expect=3), tmp_path) == {
        "good.h5": "done",
        "cut.bin": "failed",
        "page.onnx": "failed",
        "notes.txt": "skipped",
    }


def test_a_folder_without_a_checkpoint_is_an_error(command, tmp_path):
    (tmp_path / "notes.txt").write_text("Nothing.\n")
    assert "no checkpoint" in command("inspect", tmp_path, "--fail-on-cudnn", expect=3).stderr


def copy_of(name, folder):
    ignored = shutil.ignore_patterns("case.json", "probes.npz")
    return shutil.copytree(case(name).folder, folder, ignore=ignored, dirs_exist_ok=True)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("named", [".", "../model.zip"])
def test_an_unchanged_folder_is_copied_whole_under_its_name(named, command, tmp_path, monkeypatch):
    model = copy_of(CPU[0], tmp_path / "model")
    (model / "vocabulary.txt").write_text("a\n")
    shutil.make_archive(model, "zip", model)
    monkeypatch.chdir(model)
    command("convert", named, "--out-dir", tmp_path / "out")
    copy = tmp_path / ("out/model" if named == "." else "out/model/model")
    assert files_in(copy) == files_in(model)


def test_outputs_inside_the_source_are_no_source(command, tmp_path):
    model = copy_of(CPU[0], tmp_path / "model")
    before = files_in(model)
    for _ in range(2):
        command("convert", model, "--out-dir", model / "out", "--force")
    assert files_in(model / "out/model") == before


def test_a_flag_that_changes_the_weights_is_applied(command, tmp_path):
    source = case(CPU[0]).folder / "model.ckpt"
    flags = ("--set", "forget_bias=0", "--target-forget-bias", "1", "--assume-defaults")
    command("convert", source, "--out-dir", tmp_path / "out", *flags)
    data = "model.ckpt.data-00000-of-00001"
    assert (tmp_path / "out" / data).read_bytes() != source.with_name(data).read_bytes()


def test_damaged_weights_are_not_copied(command, tmp_path):
    data = next(copy_of(CPU[0], tmp_path / "model").glob("*.data-*"))
    data.write_bytes(bytes(data.stat().st_size))
    command("convert", data.parent, "--out-dir", tmp_path / "out", expect=3)
    assert not (tmp_path / "out").exists()


def test_a_source_that_points_to_its_weights_brings_them_along(command, tmp_path):
    command("convert", case(GPU[2]).entry, "--out-dir", tmp_path / "cpu")
    command("convert", tmp_path / "cpu/model-symbol.json", "--out-dir", tmp_path / "out")
    assert (tmp_path / "out/model-0000.params").is_file()


def test_models_whose_names_differ_in_a_number_each_count(command, tmp_path):
    for name, stem in ((GPU[1], "lstm128"), (CPU[0], "lstm256")):
        for file in case(name).folder.glob("model.ckpt.*"):
            shutil.copy(file, tmp_path / file.name.replace("model", stem))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "lstm256.ckpt"\n')
    done = command("inspect", tmp_path, "--fail-on-cudnn", "--json", expect=1)
    assert statuses(done, tmp_path) == {"lstm128.ckpt": "failed", "lstm256.ckpt": "done"}


def test_the_external_data_of_an_onnx_model_is_not_listed_as_skipped(command, tmp_path):
    release = tmp_path / "release"
    release.mkdir()
    command("convert", case("keras/cudnn_lstm_model").entry, tmp_path / "whole.onnx")
    external = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
    onnx.save(onnx.load(tmp_path / "whole.onnx"), release / "model.onnx", **external)
    (release / "README.md").write_text("A release.\n")
    done = command("convert", release, "--out-dir", tmp_path / "out", "--json")
    assert statuses(done, release) == {"model.onnx": "unchanged", "README.md": "skipped"}
    assert (tmp_path / "out/weights.data").exists()
