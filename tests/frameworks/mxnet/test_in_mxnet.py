"""Our outputs in a real MXNet. MXNET_ENV names a Python environment that has it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.mxnet.models import params, runs
from tests.modules import arrays_of, output_of, random_shape, sequence, torch_module

pytestmark = pytest.mark.old_framework("MXNET_ENV")

REWRITABLE = "encoder_decoder ocr sequences speech states stored_state hand_written input_feeding"
UNROLLED = "mixed_cells unfused_bilstm"


def assert_mxnet_computes(folder, jobs):
    """`jobs` has each prefix's inputs and expected outputs."""
    for name, (feeds, _) in jobs.items():
        np.savez(folder / f"{name}-feeds.npz", **feeds)
    listing = folder / "jobs.json"
    listing.write_text(json.dumps([{"prefix": str(folder / name), "epoch": 0} for name in jobs]))
    python = Path(os.environ["MXNET_ENV"], "bin", "python")
    script = Path(__file__).with_name("run_in_mxnet.py")
    done = subprocess.run([python, "-B", script, listing], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for name, (_, expected) in jobs.items():
        found = np.load(folder / f"{name}-outputs.npz")
        for index, due in enumerate(expected):
            assert_close(found[f"arr_{index}"], due)


def test_rewritten_models_compute_what_they_did(tmp_path):
    jobs = {}
    for name in f"{REWRITABLE} {UNROLLED}".split():
        packed, unpacked = (tmp_path / f"{name}_{layout}-0000.params" for layout in "ab")
        cudnn_convert.convert(params(name), packed, layout="cudnn")
        cudnn_convert.convert(packed, unpacked, layout="gemm")
        feeds, expected = next(runs(name))
        if name == "speech":
            del expected[1]  # the loss, for which no labels were recorded
        jobs |= dict.fromkeys([f"{name}_a", f"{name}_b"], (feeds, expected))
    cudnn_convert.convert(params("states"), tmp_path / "wide-0000.params", dtype="float64")
    assert_mxnet_computes(tmp_path, jobs | {"wide": next(runs("states"))})


def test_written_stacks_compute_what_torch_does(tmp_path):
    jobs = {}
    for seed in range(12):
        shape = random_shape(seed)
        module, x = torch_module(shape, seed), sequence(shape.input_size)
        backwards = seed % 3 == 0 and not shape.bidirectional
        y = output_of(module, x[::-1].copy())[::-1] if backwards else output_of(module, x)
        save_file(arrays_of(module, "net.rnn."), tmp_path / "source.safetensors")
        for layout in ("gemm", "cudnn"):
            target = tmp_path / f"{layout}{seed}-0000.params"
            facts = {"cell": shape.cell, "go_backwards": backwards}
            dtype = "float64" if seed in (1, 4) else None
            cudnn_convert.convert(
                tmp_path / "source.safetensors", target, layout=layout, facts=facts, dtype=dtype
            )
            jobs[f"{layout}{seed}"] = {"data": x}, [y]
    assert_mxnet_computes(tmp_path, jobs)
