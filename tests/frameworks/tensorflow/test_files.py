"""What users pass, and what is wrong with it."""

import random
import shutil
import subprocess
import sys

import pytest

import cudnn_convert
from cudnn_convert.containers.probe import Probe
from cudnn_convert.errors import ConvertError, Refused, UnreadableSource
from cudnn_convert.frameworks.tensorflow import TENSORFLOW
from tests.cases import assert_recorded_outputs, case, cases
from tests.frameworks.tensorflow.graphs import read_graph

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
SHARDED = "tensorflow/sharded_partitioned"
TRAINING = "tensorflow/cudnn_lstm_training_folder"


def copied(name, folder):
    return shutil.copytree(case(name).folder, folder / "case", copy_function=shutil.copyfile)


@pytest.mark.parametrize(
    "name",
    ["", "checkpoint", "model.ckpt.index", "model.ckpt.meta", "model.ckpt.data-00001-of-00002"],
)
def test_any_one_file_or_the_folder(name, tmp_path):
    assert_recorded_outputs(case(SHARDED), case(SHARDED).folder / name, tmp_path)


def test_a_saved_model_by_its_graph(tmp_path):
    recorded = case("tf2export/gru")
    assert_recorded_outputs(recorded, recorded.entry / "saved_model.pb", tmp_path)


def test_no_other_format_is_claimed():
    others = [found for found in cases() if found.folder.parent.name[:2] not in ("te", "tf")]
    assert others
    assert not [str(found) for found in others if TENSORFLOW.recognise(Probe(found.entry))]


def test_detection_does_not_import_tensorflow():
    code = (
        "import sys, pathlib; from cudnn_convert.frameworks.detect import source_format;"
        "assert {source_format(pathlib.Path(p)).name for p in sys.argv[1:]} == {'tensorflow'};"
        "assert 'tensorflow' not in sys.modules"
    )
    entries = [found.entry for found in cases("tensorflow", "tf2export")]
    subprocess.run([sys.executable, "-c", code, *entries], check=True)


@pytest.mark.parametrize("name", [SHARDED, "tensorflow/tf012_v1_single_file"])
@pytest.mark.parametrize("odd", ["run [1] *?", "gs:", "模型 ü"])
def test_a_path_is_no_glob_and_no_url(name, odd, tmp_path, monkeypatch):
    copied(name, tmp_path).rename(tmp_path / odd)
    monkeypatch.chdir(tmp_path)
    cudnn_convert.convert(f"{odd}/model.ckpt", f"{odd}/[out].ckpt", stacks_only=True)
    assert_recorded_outputs(case(name), f"{odd}/[out].ckpt", tmp_path)


@pytest.mark.parametrize("suffix", [".index", ".data-00001-of-00002"])
def test_a_missing_file_is_named(suffix, tmp_path):
    folder = copied(SHARDED, tmp_path)
    (folder / f"model.ckpt{suffix}").unlink()
    with pytest.raises(UnreadableSource, match=f"{suffix} is missing"):
        cudnn_convert.load(folder / "model.ckpt")


def test_a_saved_model_without_its_variables(tmp_path):
    shutil.rmtree(copied("tf2export/gru", tmp_path) / "model/variables")
    with pytest.raises(UnreadableSource, match=r"variables\.index is missing"):
        cudnn_convert.load(tmp_path / "case/model")


@pytest.mark.parametrize("suffix", [".index", ".meta", ".data-00000-of-00002"])
def test_an_lfs_pointer_as_a_companion(suffix, tmp_path):
    folder = copied(SHARDED, tmp_path)
    (folder / f"model.ckpt{suffix}").write_bytes(POINTER)
    with pytest.raises(UnreadableSource, match=f"{suffix} is a Git LFS pointer"):
        cudnn_convert.load(folder / "model.ckpt")


def test_a_flipped_weight_fails_its_checksum(tmp_path):
    shard = copied("tensorflow/tf115_bilstm", tmp_path) / "model.ckpt.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UnreadableSource, match="Checksum"):
        cudnn_convert.convert(shard, tmp_path / "out.npz")


@pytest.mark.parametrize(
    "named", ["../run/model.ckpt-1000", "C:\\\\runs\\\\model.ckpt-1000", "gs://b/model.ckpt-1000"]
)
def test_only_the_end_of_a_foreign_path_counts(named, tmp_path):
    folder = copied(TRAINING, tmp_path) / "run"
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\r\n')
    assert not assert_recorded_outputs(case(TRAINING), folder, tmp_path).warnings


def test_a_path_cannot_lead_out_of_the_folder(tmp_path):
    outside, folder = copied(SHARDED, tmp_path), tmp_path / "run"
    folder.mkdir()
    for named in (outside / "model.ckpt", "../case/model.ckpt"):
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{named}"')
        with pytest.raises(UnreadableSource, match="holds no checkpoint"):
            cudnn_convert.load(folder)
    (folder / "model.ckpt.index").symlink_to(outside / "model.ckpt.index")
    with pytest.raises(UnreadableSource, match="outside its folder"):
        cudnn_convert.load(folder)


def test_without_the_named_step_the_user_chooses_one(tmp_path):
    folder = copied(TRAINING, tmp_path) / "run"
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1100"')
    for output in ("out.safetensors", "cpu"):
        with pytest.raises(Refused, match="--set step=1000"):
            cudnn_convert.convert(folder, tmp_path / output)
    assert_recorded_outputs(case(TRAINING), folder, tmp_path, {"step": 1000})


def test_a_graph_that_feeds_itself(tmp_path):
    graph = read_graph(case("tensorflow/frozen_cudnn_lstm").entry)
    node = next(node for node in graph.node if node.name.endswith("opaque_kernel/read"))
    node.input[0] = node.name
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(UnreadableSource, match="feeds itself"):
        cudnn_convert.load(tmp_path / "model.pb")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (SHARDED, "model.ckpt.index"),
        ("tensorflow/tf012_v1_single_file", "model.ckpt"),
        ("tensorflow/frozen_cudnn_v3_lengths", "model.pb"),
    ],
)
def test_damage_is_a_clean_answer(name, file, tmp_path):
    path, dice = copied(name, tmp_path) / file, random.Random(0)
    whole, failures = path.read_bytes(), 0
    for _ in range(25):
        data = bytearray(whole)
        data[-dice.randrange(1, min(len(data), dice.choice([48, 10**6])))] = dice.choice(
            [0, 127, 255]
        )
        path.write_bytes(data)
        try:
            cudnn_convert.convert(path, tmp_path / f"out{path.suffix}", force=True)
        except ConvertError:
            failures += 1
    assert failures
