"""Trouble around the command must not pass for a verdict on the model."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cases import assert_recorded_outputs, case

SOURCES = [case("keras/cudnn_lstm_model").entry, case("keras/bidirectional").entry]


@pytest.mark.parametrize("closed", ["pipe", "descriptor"])
def test_a_batch_outlives_its_standard_error(tmp_path, closed):
    words = [sys.executable, "-m", "cudnn_convert_cli", "convert", *SOURCES, "--out-dir", tmp_path]
    reader, writer = os.pipe()
    os.close(reader)
    close = (lambda: os.close(2)) if closed == "descriptor" else None
    done = subprocess.run(words, stdout=writer, stderr=writer, preexec_fn=close)
    os.close(writer)
    assert done.returncode == 0
    assert len(list(tmp_path.glob("*/model.h5"))) == 2


@pytest.mark.parametrize("place", ["{}.npz", "{}/model.npz", "--out-dir={}/out"])
def test_a_name_that_is_too_long_is_the_environments_fault(tmp_path, command, place):
    done = command("convert", SOURCES[0], place.format(tmp_path / ("x" * 300)), expect=5)
    assert "too long" in done.stderr


@pytest.fixture
def without_fork(tmp_path):
    """An environment whose Python lacks the calls that Windows lacks, in every process."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "del os.fork, os.chown, os.fchown, os.getuid, os.posix_fadvise, os.fdatasync, os.pread\n"
        "del signal.SIGHUP, signal.SIGPROF, signal.setitimer\n"
    )
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def test_one_file_converts_without_fork(tmp_path, command, without_fork):
    for _ in ("new", "replaced"):
        command("convert", SOURCES[0], tmp_path / "out.keras", "--force", env=without_fork)
    assert_recorded_outputs(case("keras/cudnn_lstm_model"), tmp_path / "out.keras", tmp_path)


def test_a_batch_converts_without_fork(tmp_path, command, without_fork):
    (tmp_path / "bad.h5").write_bytes(SOURCES[0].read_bytes()[:2000])
    sources = [shutil.copy(SOURCES[0], tmp_path / "good.h5"), tmp_path / "bad.h5"]
    flags = ["--out-dir", tmp_path / "out", "--to", "npz", "--jobs", 2]
    done = command("convert", *sources, *flags, env=without_fork, expect=3)
    assert "1 converted, 1 failed" in done.stdout + done.stderr
    assert_recorded_outputs(case("keras/cudnn_lstm_model"), tmp_path / "out/good.npz", tmp_path)
