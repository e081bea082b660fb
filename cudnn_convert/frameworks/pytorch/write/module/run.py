"""Runs a module that we wrote, in a process of its own."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.library import NotRunnable
from cudnn_convert.core.arrays import Array
from cudnn_convert.errors import CheckFailed

_SCRIPT = Path(__file__).parent / "templates" / "run_samples.py"


def run_samples(path: Path, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs for each list of inputs. Without any, the module is only loaded."""
    if importlib.util.find_spec("torch") is None:
        raise NotRunnable("the module was not run, because torch is not installed")
    with tempfile.TemporaryDirectory(prefix="cudnn-convert-") as folder:
        files = [Path(folder, f"{index}.npz") for index in range(len(samples))]
        for file, inputs in zip(files, samples, strict=True):
            np.savez(file, *inputs)
        # -B leaves no __pycache__ beside the module, and -P keeps our folder off its path.
        words = [sys.executable, "-B", "-P", *map(str, (_SCRIPT, path, *files))]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
            raise CheckFailed(f"the module failed in torch: {cause[:400]}")
        return [list(np.load(file).values()) for file in files]
