import json
import shutil
from pathlib import Path

import pytest

from cudnn_convert import UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.folders import Found, list_sources
from cudnn_convert.jobs.destinations import plan_destinations
from tests.cases import DATA, assert_recorded_outputs, case

RAW = case("raw/bigru_2layer")


def copy(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, path))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("jobs", [1, 3])
def test_one_bad_file_does_not_stop_the_rest(command, tmp_path, jobs):
    sources = [
        copy(RAW.entry, tmp_path / "in/a/model.npy"),
        copy(__file__, tmp_path / "in/b/model.npy"),
        copy(case("raw/lstm_1layer").entry, tmp_path / "in/c/model.npy"),
        copy(RAW.entry, tmp_path / "in/loss-0.31"),
    ]
    flags = ["--to", "npz", "--jobs", jobs, "--json", *RAW.flags]
    done = command("convert", *sources, "--out-dir", tmp_path / "out", *flags, expect=4)
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [report["source"]["path"] for report in reports] == list(map(str, sources))
    assert [r["error"] and r["error"]["exit_code"] for r in reports] == [None, 3, 4, None]
    assert files_in(tmp_path / "out") == ["a", "a/model.npz", "loss-0.31.npz"]
    assert "[4/4]" in done.stderr
    assert_recorded_outputs(RAW, tmp_path / "out/a/model.npz", tmp_path, {})


def test_colliding_names_are_refused_before_any_work(command, tmp_path):
    sources = [copy(RAW.entry, tmp_path / name) for name in ("first.npy", "a.npy", "a.bin")]
    done = command("convert", *sources, "--out-dir", tmp_path / "out", "--to", "npz", expect=2)
    assert "would both be written" in done.stderr
    assert not (tmp_path / "out").exists()


def test_an_output_may_not_overwrite_another_source(tmp_path):
    sources = [copy(RAW.entry, tmp_path / name) for name in ("a.npy", "out/a.npy")]
    with pytest.raises(UsageError, match="would overwrite"):
        plan_destinations(
            sources,
            [Found(path, FORMATS["raw"], {path}) for path in sources],
            tmp_path / "out",
            None,
        )


@pytest.mark.parametrize(
    ("source", "to", "name"),
    [
        ("torch7/cudnn_bgru/model.net", None, "model.net"),
        ("torch7/cudnn_bgru/model.net", "onnx", "model.onnx"),
        ("keras/cudnn_gru_weights/weights.hdf5", None, "weights.hdf5"),
        ("keras/cudnn_lstm_model/model.h5", "keras", "model.keras"),
        ("pytorch/legacy_training_checkpoint/checkpoint.pth.tar", "npz", "checkpoint.npz"),
        ("pytorch/safetensors_sharded/model.safetensors.index.json", None, "model.safetensors"),
        ("tensorflow/tf115_bilstm/model.ckpt.index", None, "model.ckpt"),
        ("tensorflow/saved_model_cudnn_lstm/export", "npz", "export.npz"),
    ],
)
def test_output_names(source, to, name):
    found = list_sources([DATA / source]).checkpoints
    (plan,) = plan_destinations([DATA / source], found, Path("out"), to)
    assert plan.destination == Path("out", name)
