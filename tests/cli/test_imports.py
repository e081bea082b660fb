"""A small job is mostly imports, so it must not load what it does not use."""

import subprocess
import sys
from pathlib import Path

import pytest

import cudnn_convert

MODEL = Path(__file__).parents[2] / "examples/cudnn-lstm.h5"
NEVER = (
    *("torch", "tensorflow", "keras", "onnx", "onnxruntime", "google.protobuf", "ml_dtypes"),
    *("safetensors", "rich", "tarfile", "asyncio", "concurrent.futures"),
    *("numpy.random", "hashlib"),
    "cudnn_convert.checks.verify",
    "cudnn_convert.checks.runtime",
    "cudnn_convert.checks.whole_model",
    "cudnn_convert.graph",
    "cudnn_convert.frameworks.keras.model",
)
ONLY_TO_CONVERT = (
    "cudnn_convert.checkpoint.options",
    "cudnn_convert.jobs.convert",
    "cudnn_convert.checks",
    "cudnn_convert.frameworks.keras.rewrite",
)


def imported_by(*arguments, folder):
    """By the command and its workers, beyond what NumPy and h5py import themselves."""

    def imported(script):
        words = [sys.executable, "-X", "importtime", "-c", script, *arguments]
        log = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()}

    ours = imported("from cudnn_convert_cli.main import main; main()")
    assert "h5py" in ours
    return ours - imported("import numpy, h5py")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["inspect", MODEL], NEVER + ONLY_TO_CONVERT), (["convert", MODEL, "out.h5"], NEVER)],
    ids=["inspect", "convert"],
)
def test_a_small_job_imports_nothing_heavy(tmp_path, arguments, unwanted):
    packages = tuple(f"{name}." for name in unwanted)
    found = imported_by(*arguments, folder=tmp_path)
    assert [name for name in found if f"{name}.".startswith(packages)] == []


def test_every_public_name_exists_and_no_other():
    assert [getattr(cudnn_convert, name).__name__ for name in cudnn_convert.__all__] == (
        cudnn_convert.__all__
    )
    assert not hasattr(cudnn_convert, "Place")
