"""Runs rewritten models in a real Torch7, with nn, nngraph and Element-Research's rnn."""

import os
import subprocess
from pathlib import Path

import pytest

import cudnn_convert
from tests.cases import assert_close, cases
from tests.formats.torch7.assembling import load, save

pytestmark = pytest.mark.skipif("TORCH7" not in os.environ, reason="TORCH7 does not name a `th`")

FROM_A_GPU = [recorded for recorded in cases("torch7") if b"Cuda" in recorded.entry.read_bytes()]


@pytest.mark.parametrize("recorded", FROM_A_GPU, ids=str)
def test_a_rewritten_model_runs_and_trains(recorded, tmp_path):
    model, output = tmp_path / "model.t7", tmp_path / "y.t7"
    cudnn_convert.convert(recorded.entry, model)
    mode = "ascii" if "ASCII" in cudnn_convert.load(model).form else "binary"
    job = {"path": str(model), "mode": mode, "input": recorded.probes["model.x"]}
    script = Path(__file__).with_name("run_model.lua")
    command = [os.environ["TORCH7"], script, save(job, tmp_path / "job.t7"), output]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert_close(load(output).tensor().load(), recorded.probes["model.y"], recorded.tolerance)
