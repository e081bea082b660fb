"""Trouble around the command must not pass for a verdict on the model."""

import os
import subprocess
import sys

import pytest

from tests.cases import case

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
