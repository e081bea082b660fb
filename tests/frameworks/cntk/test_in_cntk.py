"""Runs our output in CNTK itself. CNTK_PYTHON names an interpreter that can import it."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cudnn_convert
from tests.cases import assert_close, cases
from tests.frameworks.cntk.recorded import arrays, model
from tests.frameworks.cntk.test_rewriter import CUDNN, PLAIN, WITH_NODES

pytestmark = pytest.mark.old_framework("CNTK_PYTHON")


class Batch:
    """Converts at once, and evaluates everything in one process at the end."""

    def __init__(self, scratch):
        self.scratch, self.jobs = scratch, []

    def add(self, source, inputs, outputs, tolerance=5e-5, **options):
        stem = self.scratch / f"{len(self.jobs)}"
        files = [stem.with_suffix(suffix) for suffix in (".cntk", ".x.npz", ".y.npz")]
        cudnn_convert.convert(source, files[0], **options)
        np.savez(files[1], **{f"x{index}": x for index, x in enumerate(inputs)})
        self.jobs.append((files, outputs, tolerance))
        return files[0]

    def check(self):
        words = [file for files, _, _ in self.jobs for file in files]
        script = Path(__file__).with_name("evaluate.py")
        subprocess.run([os.environ["CNTK_PYTHON"], script, *words], check=True)
        assert self.jobs
        for files, outputs, tolerance in self.jobs:
            for index, y in enumerate(outputs):
                assert_close(np.load(files[2])[f"y{index}"], y, tolerance)


def test_rewrites(tmp_path):
    batch = Batch(tmp_path)
    for recorded in (c for c in CUDNN if "trainer" not in str(c)):
        x, y = (recorded.probes[f"model.{side}"] for side in "xy")
        batch.add(recorded.entry, [x], [y], recorded.tolerance)
    for name in WITH_NODES:
        batch.add(model(name), arrays(name, "x"), arrays(name, "y"), dtype="float64")
    for name in PLAIN:
        packed = batch.add(model(name), arrays(name, "x"), arrays(name, "y"), layout="cudnn")
        batch.add(packed, arrays(name, "x"), arrays(name, "y"))
    batch.check()


def test_written_stacks_with_their_variants(tmp_path):
    batch = Batch(tmp_path)
    for recorded in cases("cntk", "keras", "mxnet", "raw"):
        if not recorded.probes or len(recorded.stacks) != 1 or "v1" in str(recorded):
            continue
        stacks = cudnn_convert.load(recorded.entry, facts=recorded.facts).stacks
        if len(stacks) == 1 and not stacks[0].variant.opaque:
            x, y = ([side.swapaxes(0, 1)] for side in recorded.probe())
            options = {"facts": recorded.facts, "stacks_only": True, "dtype": "float32"}
            batch.add(recorded.entry, x, y, recorded.tolerance, **options)
    x, y = arrays("variants", "x"), arrays("variants", "y")
    batch.add(model("variants"), x * 4, y, stacks_only=True)
    batch.check()
