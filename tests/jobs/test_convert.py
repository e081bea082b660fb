import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert import CheckFailed, Refused, UsageError
from cudnn_convert.containers import safetensors as writer
from cudnn_convert.frameworks.pytorch.write import safetensors as state_writer
from cudnn_convert.rnn.stack import Shape
from tests.modules import arrays_of, torch_module

GRU = Shape("gru", 5, 7, 2, True)


@pytest.fixture
def source(tmp_path):
    state = arrays_of(torch_module(GRU), "net.rnn.")
    state |= arrays_of(torch_module(Shape("lstm", 14, 3)), "net.rnn_1.")
    state |= {"net.out.weight": np.float32([[1.5, 2, 3]]), "steps": np.int64(9)}
    np.savez(tmp_path / "model.npz", **state)
    return tmp_path / "model.npz"


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("net.rnn.weight_hh_l1_reverse", lambda array: np.roll(array, 7, 0)),
        ("net.rnn.weight_ih_l0", lambda array: np.nextafter(array, np.float32(9))),
        ("net.rnn_1.bias_hh_l0", lambda array: 0 * array),
        ("net.out.weight", lambda array: -array),
        ("net.rnn.bias_ih_l1", None),
        ("steps", None),
    ],
)
def test_a_faulty_writer_publishes_nothing(source, tmp_path, monkeypatch, name, spoil):
    save = writer.save_file

    def faulty(arrays, *rest):
        array = arrays.pop(name)
        save(arrays | ({name: spoil(array)} if spoil else {}), *rest)

    monkeypatch.setattr(writer, "save_file", faulty)
    with pytest.raises(CheckFailed):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")
    assert list(tmp_path.iterdir()) == [source]


def test_a_grus_candidate_biases_may_not_be_summed(source, tmp_path, monkeypatch):
    save = writer.save_file

    def faulty(arrays, *rest):
        first, second = "net.rnn.bias_ih_l0", "net.rnn.bias_hh_l0"
        save(arrays | {first: arrays[first] + arrays[second], second: 0 * arrays[second]}, *rest)

    monkeypatch.setattr(writer, "save_file", faulty)
    with pytest.raises(CheckFailed, match="layer 0, forward: the biases differ"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")


def test_a_writer_that_loses_the_direction_is_caught(source, tmp_path, monkeypatch):
    state_of = state_writer.torch_state

    def faulty(export, **options):
        stacks = [replace(stack, go_backwards=False) for stack in export.stacks]
        return state_of(replace(export, stacks=stacks), **options)

    monkeypatch.setattr(state_writer, "torch_state", faulty)
    with pytest.raises(CheckFailed, match="other direction"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors", facts=["go_backwards=true"])


def test_checked_claims_only_what_ran(source, tmp_path):
    assert cudnn_convert.convert(source, tmp_path / "a.npz").checked == ["parameters"]
    assert cudnn_convert.convert(source, tmp_path / "b.npz", verify=False).checked == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dtype_rounds_every_float_as_torch_does(source, tmp_path, dtype):
    cudnn_convert.convert(source, tmp_path / "out.safetensors", dtype=dtype)
    found = load_file(tmp_path / "out.safetensors")
    for name, array in np.load(source).items():
        expected = torch.from_numpy(array).to(
            torch.int64 if name == "steps" else getattr(torch, dtype)
        )
        torch.testing.assert_close(found[name], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rename", "names"),
    [
        ({"net.": ""}, ["rnn", "rnn_1"]),
        ({"net": "model"}, ["model.rnn", "model.rnn_1"]),
        ({"net.rnn": "first"}, ["first", "net.rnn_1"]),
        ({"net.rn": "g"}, ["gn", "gn_1"]),
        ({"net.rnn": "net.rnn_1", "net.rnn_1": "net.rnn"}, ["net.rnn_1", "net.rnn"]),
    ],
)
def test_rename_changes_prefixes(source, tmp_path, rename, names):
    report = cudnn_convert.convert(source, tmp_path / "out.safetensors", rename=rename)
    assert [stack.target_name for stack in report.stacks] == names
    assert f"{names[0]}.weight_ih_l1_reverse" in load_file(tmp_path / "out.safetensors")


def test_one_stack_renamed_to_nothing_loads_into_a_bare_module(source, tmp_path):
    cudnn_convert.convert(source, tmp_path / "out.pt", stacks=["net.rnn"], rename={"net.rnn": ""})
    module = torch_module(GRU, seed=1)
    module.load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True))
    torch.testing.assert_close(module.state_dict(), torch_module(GRU).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "fault", "message"),
    [
        ({"to": "raw"}, Refused, "--stacks-only"),
        ({"to": "raw", "stacks_only": True}, Refused, "--stack NAME"),
        ({"to": "raw", "layout": "gemm"}, UsageError, "no gemm layout"),
        ({"layout": "cudnn"}, UsageError, "no cudnn layout"),
        ({"stacks": ["nobody"]}, UsageError, "the source has net.rnn, net.rnn_1"),
        ({"rename": {"net.rnn": "net.rnn_1"}}, UsageError, "the same name"),
        ({"target_forget_bias": 1}, UsageError, "applies only to tensorflow"),
        ({"to": "caffe"}, UsageError, "not a format"),
    ],
)
def test_refusals_carry_a_report_and_leave_nothing(source, tmp_path, options, fault, message):
    with pytest.raises(fault, match=message) as caught:
        cudnn_convert.convert(source, tmp_path / "out", **options)
    assert caught.value.report.to_json()["error"]["exit_code"] == fault.exit_code
    assert list(tmp_path.iterdir()) == [source]


def test_import_and_detection_stay_light(tmp_path):
    (tmp_path / "unknown").write_bytes(b"\x08\x01 no model")
    script = (
        "import sys, cudnn_convert, contextlib\n"
        "with contextlib.suppress(cudnn_convert.UnreadableSource):\n"
        "    cudnn_convert.load(sys.argv[1])\n"
        "heavy = {'torch', 'tensorflow', 'keras', 'onnx', 'h5py', 'click', 'rich', 'ml_dtypes'}\n"
        "print(*heavy & set(sys.modules))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path / "unknown"])
    assert loaded.split() == []
