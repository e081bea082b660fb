"""Uses a generated module as a user would."""

import importlib.util
import subprocess
import sys
from unittest import mock

import numpy as np
import torch

import cudnn_convert
from cudnn_convert.frameworks.pytorch.write.module import writer


def imported(path):
    spec = importlib.util.spec_from_file_location("generated", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), module.__dict__)
    return module


def run_module(model, *inputs):
    """Every output, as an array."""
    with torch.no_grad():
        outputs = model(*(torch.from_numpy(np.array(x)) for x in inputs))
    return [y.numpy() for y in (outputs if isinstance(outputs, tuple) else [outputs])]


def assert_tidy(path):
    """ruff, with its default settings, finds nothing to say or to format."""
    for job in (["check"], ["format", "--diff"]):
        words = [sys.executable, "-m", "ruff", *job, "--isolated", "--no-cache", path]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def to_module(source, folder, **options):
    """Converts with all checks, and gives the report and the loaded model.

    The check runs the module in this process, which spares importing torch for each model.
    """

    def run_samples(path, samples):
        model = imported(path).load()
        return [run_module(model, *inputs) for inputs in samples]

    path = folder / "model.py"
    with mock.patch.object(writer, "run_samples", run_samples):
        report = cudnn_convert.convert(source, path, force=True, **options)
    assert_tidy(path)
    return report, imported(path).load()
