"""Random models from a real MXNet convert to what it computed, or are refused."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close, run_in_torch
from tests.frameworks.mxnet.models import onnx_session

pytestmark = pytest.mark.old_framework("MXNET_ENV")


def whole_model(source, x, y, scratch):
    has_input = '"data"' in source.with_name(source.name[:-11] + "symbol.json").read_text()
    session = onnx_session(source, scratch, input_shapes=[x.shape] * has_input)
    (found,) = session.run(None, {"data": x} if has_input else {})
    assert_close(found, y)


def packed(source, x, y, scratch):
    cudnn_convert.convert(source, scratch / "packed-0000.params", layout="cudnn", force=True)
    whole_model(scratch / "packed-0000.params", x, y, scratch)


def bare_stack(source, x, y, scratch):
    """If the symbol is said to compute nothing else, torch.nn gives its output."""
    report = cudnn_convert.convert(source, scratch / "a.safetensors", force=True)
    if cudnn_convert.load(source).other_computation:
        raise Refused("it takes --stacks-only")
    (stack,), order = report.stacks, (1, 0, 2) if report.stacks[0].batch_first else (0, 1, 2)
    found = run_in_torch(load_file(scratch / "a.safetensors"), stack, x.transpose(order))
    assert_close(found.transpose(order), y)


def weights_alone(source, x, y, scratch):
    """What converts without its symbol is not refused with it, and gives the same tensors."""
    copy = shutil.copy(source, scratch / "alone.params")
    cudnn_convert.convert(copy, scratch / "alone.safetensors", force=True)
    try:
        cudnn_convert.convert(source, scratch / "a.safetensors", force=True)
    except Refused as refusal:
        pytest.fail(f"only the symbol shows that {refusal}")
    alone, beside = (load_file(scratch / f"{name}.safetensors") for name in ("alone", "a"))
    assert {a.tobytes() for a in alone.values()} == {a.tobytes() for a in beside.values()}


CHECKS = {"operator": [whole_model], "cell": [whole_model, packed, bare_stack, weights_alone]}


@pytest.mark.parametrize("kind", CHECKS)
def test_right_or_refused(kind, tmp_path):
    python = Path(os.environ["MXNET_ENV"], "bin", "python")
    script = Path(__file__).with_name("random_in_mxnet.py")
    subprocess.run([python, "-B", script, tmp_path, kind, "0", "40"], check=True)
    right = 0
    for path in sorted(tmp_path.glob("*.npz")):
        source, probes = path.with_name(f"{path.stem}-0000.params"), np.load(path)
        for check in CHECKS[kind]:
            with suppress(Refused):
                check(source, probes["x"], probes["y"], tmp_path)
                right += 1
    assert right >= 20
