import pickle
import shutil
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.pytorch.write.constructors import constructor, for_report
from tests.cases import assert_close, assert_recorded_outputs, case, cases, run_in_torch
from tests.frameworks.singa.files import read_zip, record, write_zip

CLASSIFIER = case("singa/flat_lstm_classifier")
CPU = case("singa/cpu_lstm_and_rnn")
PICKLE = case("singa/v2_pickle_gru")
SNAPSHOT = case("singa/v2_snapshot_bilstm")
SQUARE = case("singa/flat_tanh_square")


def pickled(folder, content, protocol=2):
    (folder / "model.pickle").write_bytes(pickle.dumps(content, protocol))
    return folder / "model.pickle"


def gru_arrays():
    states = cudnn_convert.load(PICKLE.entry).document.states
    return {name: np.array(state.tensor.load()) for name, state in states.items()}


@pytest.mark.parametrize("recorded", cases("singa"), ids=str)
def test_stacks_give_the_recorded_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    found = [(stack.name, stack.layout) for stack in report.stacks]
    assert found == [(stack["name"], stack["layout"]) for stack in recorded.stacks]
    assert report.gpu_only == [name for name, layout in found if layout == "cudnn"]


def test_a_whole_model_loads_into_torch(tmp_path):
    report = cudnn_convert.convert(
        CLASSIFIER.entry, tmp_path / "a.safetensors", facts=CLASSIFIER.facts
    )
    assert report.modules == {"l1": "nn.Linear(7, 11)"}
    net = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(5, 7), "l1": torch.nn.Linear(7, 11)})
    net.load_state_dict(load_file(tmp_path / "a.safetensors"))
    y = net.l1(net.lstm(torch.from_numpy(CLASSIFIER.probes["model.x"]))[0][-1])
    assert_close(y.detach(), CLASSIFIER.probes["model.y"])


def test_vanilla_means_tanh(tmp_path):
    assert_recorded_outputs(SQUARE, SQUARE.entry, tmp_path, SQUARE.facts | {"cell": "vanilla"})


@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_any_protocol_without_a_version(protocol, kind, tmp_path):
    arrays = kind((name.replace("/", "-"), array) for name, array in gru_arrays().items())
    assert_recorded_outputs(PICKLE, pickled(tmp_path, arrays, protocol), tmp_path)


def test_a_pickle_runs_nothing_and_needs_no_torch(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    source = pickled(tmp_path, gru_arrays() | {"SINGA_VERSION": 1200, "hook": Creates()})
    code = "import sys, cudnn_convert as c; c.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, source], check=True)
    assert list(tmp_path.iterdir()) == [source]


def test_other_pickles_are_not_claimed(tmp_path):
    with pytest.raises(UnreadableSource, match="no known format"):
        cudnn_convert.load(pickled(tmp_path, {"lstm.weight_ih_l0": np.zeros((4, 2))}))


def test_a_renamed_parameter_is_still_a_buffer(tmp_path):
    source = pickled(tmp_path, {"SINGA_VERSION": 1200, "mine": gru_arrays()["gru1/weight"]})
    assert assert_recorded_outputs(PICKLE, source, tmp_path).stacks[0].name == "mine"


@pytest.mark.parametrize("name", ["model", "model.desc"])
def test_a_snapshot_by_its_prefix_or_listing(name, tmp_path):
    assert_recorded_outputs(SNAPSHOT, SNAPSHOT.folder / name, tmp_path)


def test_a_snapshot_that_ends_between_records_is_cut_off(tmp_path):
    shutil.copy(SNAPSHOT.folder / "model.desc", tmp_path)
    data = SNAPSHOT.entry.read_bytes()
    (tmp_path / "model.bin").write_bytes(data[: data.rindex(b"sg\1\0")])
    with pytest.raises(UnreadableSource, match=r"holds 3 tensors, and model\.desc lists 4"):
        cudnn_convert.load(tmp_path / "model.bin")


@pytest.mark.parametrize("strides", [b"\x18\x01", b"\x18\x01\x18\x02"], ids=["flag", "strides"])
def test_a_transposed_tensor_in_a_snapshot(strides, tmp_path):
    values = np.arange(6, dtype="<f4").tobytes()
    (tmp_path / "a.bin").write_bytes(
        record("t", b"\x08\x02\x08\x03" + strides + b"\x22\x18" + values)
    )
    found = cudnn_convert.load(tmp_path / "a.bin").tensors["t"].load()
    assert found.tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (record("t", b"\x08\x03\x22\x04abcd"), r"1 values for \[3\]"),
        (record("t", b"\x08\x01\x22\x7fabcd"), "cut off"),
        (record("t", b"\x08" + b"\xff" * 11), "has no end"),
        (record("t", b"\x08\x01" * 99), "past the limit"),
        (record("t", b"\x08\x01\x10\x03"), "the type 3"),
        (record("t", b"\x08\x01\x08\x02\x18\x01\x18\x09\x22\x08abcdefgh"), "past its storage"),
        (record("t", b"\x22\x04abcd") * 2, "twice"),
        (record("t", b"\x22\x04abcd") + b"junk", "no record starts"),
    ],
)
def test_a_damaged_snapshot(data, message, tmp_path):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(UnreadableSource, match=message):
        cudnn_convert.load(tmp_path / "a.bin")


def test_an_incomplete_cpu_layer_is_refused(tmp_path):
    arrays, _ = read_zip(CPU.entry)
    del arrays["lstm.Bh_o"]
    with pytest.raises(Refused, match=r"lacks lstm\.Bh_o"):
        cudnn_convert.convert(write_zip(tmp_path / "a.zip", arrays), tmp_path / "a.safetensors")


def test_tanh_or_relu_is_open_for_a_cpu_rnn(tmp_path):
    with pytest.raises(Refused, match=r"nonlinearity argument of layer\.RNN"):
        cudnn_convert.convert(CPU.entry, tmp_path / "a.onnx", stacks_only=True)
    report = cudnn_convert.convert(CPU.entry, tmp_path / "a.safetensors")
    assert [stack.cell for stack in report.stacks] == ["lstm", "rnn"]


@pytest.mark.parametrize("recorded", [CPU, CLASSIFIER], ids=str)
def test_a_layer_with_further_parameters_may_be_the_users_own(recorded, tmp_path):
    arrays = read_zip(recorded.entry)[0] | {"lstm.norm.scale": np.ones(7, "f4")}
    source = write_zip(tmp_path / "a.zip", arrays)
    with pytest.raises(Refused, match=r"uses lstm\.norm\.scale"):
        assert_recorded_outputs(recorded, source, tmp_path, assume_defaults=True)
    assert_recorded_outputs(recorded, source, tmp_path, recorded.facts | {"standard_cell": True})


def test_no_constructor_states_what_the_file_does_not(tmp_path):
    arrays = {
        f"norm.{leaf}": np.ones(2, "f4")
        for leaf in ("scale", "bias", "running_mean", "running_var")
    }
    source = write_zip(tmp_path / "a.zip", arrays | {"conv.W": np.ones((2, 1, 3, 3), "f4")})
    assert [for_report(constructor(layer)) for layer in cudnn_convert.load(source).layers] == [
        "nn.BatchNorm2d(2, eps=...)",
        "nn.Conv2d(..., 2, (3, 3), stride=..., padding=..., dilation=..., groups=..., bias=False)",
    ]


def test_other_vectors_are_no_buffers(tmp_path):
    arrays, _ = read_zip(CLASSIFIER.entry)
    arrays |= {
        "norm.W": np.ones(7, "f4"),
        "norm.b": np.ones(7, "f4"),
        "moment.lstm.W": arrays["lstm.W"],
    }
    source = write_zip(tmp_path / "a.zip", arrays, auxiliary=["moment.lstm.W"])
    checkpoint = cudnn_convert.load(source, facts=CLASSIFIER.facts)
    assert [stack.name for stack in checkpoint.stacks] == ["lstm"]
    assert list(checkpoint.tensors) == ["l1.W", "l1.b", "norm.W", "norm.b"]


def test_skipped_input_is_an_identity_matrix(tmp_path):
    flat = read_zip(SQUARE.entry)[0]["rnn.W"][: 7 * 16]
    source = pickled(tmp_path, {"rnn/weight": flat})
    facts = SQUARE.facts | {"num_layers": 1}
    with pytest.raises(Refused, match=r"skip_input .*the input_mode argument"):
        cudnn_convert.load(source, facts=facts)
    with pytest.raises(Refused, match="skip_input_bias"):
        cudnn_convert.load(source, facts=facts | {"skip_input": True})
    facts["skip_input_bias"] = False
    report = cudnn_convert.convert(source, tmp_path / "a.safetensors", facts=facts)
    x = SQUARE.probe()[0][:1]
    found = run_in_torch(load_file(tmp_path / "a.safetensors"), report.stacks[0], x)
    assert_close(found, np.tanh(x + flat[-7:]))


def test_a_scalar_named_like_a_buffer_is_carried(tmp_path):
    arrays = read_zip(CPU.entry)[0] | {"scale.W": np.array(2, "f4")}
    cudnn_convert.convert(write_zip(tmp_path / "a.zip", arrays), tmp_path / "b.zip")
    assert read_zip(tmp_path / "b.zip")[0]["scale.W"].tolist() == [2]
