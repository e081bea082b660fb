import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks.singa.rewrite import check_structure
from tests.cases import assert_close, assert_recorded_outputs, case, cases
from tests.frameworks.singa.files import read_zip, run_cpu_layer, write_zip
from tests.frameworks.torch7.assembling import backward_first, forward
from tests.modules import arrays_of

CPU = case("singa/cpu_lstm_and_rnn")
BILSTM = case("singa/flat_bilstm_2layer_aux")
WITHOUT_GRU = [c for c in cases("singa") if all(s["cell"] != "gru" for s in c.stacks)]


def relu(x):
    return np.maximum(x, 0)


def rewritten(recorded, folder, **options):
    cudnn_convert.convert(recorded.entry, folder / "out.zip", facts=recorded.facts, **options)
    return folder / "out.zip"


def test_the_judge_computes_what_singa_did():
    arrays, _ = read_zip(CPU.entry)
    y = run_cpu_layer(arrays, "rnn", run_cpu_layer(arrays, "lstm", CPU.probe(0)[0]), relu)
    assert_close(y, CPU.probe(1)[1])


@pytest.mark.parametrize("recorded", WITHOUT_GRU, ids=str)
def test_cpu_layers_give_the_recorded_output(recorded, tmp_path):
    arrays, attributes = read_zip(rewritten(recorded, tmp_path))
    assert attributes.keys() == arrays.keys()
    stack, (x, y) = recorded.stacks[0], recorded.probe()
    single = stack["num_layers"] == 1 and not stack["bidirectional"]
    for layer in range(stack["num_layers"]):
        path = stack["name"] + f"_l{layer}" * (not single)
        halves = [run_cpu_layer(arrays, path, x)]
        if stack["bidirectional"]:
            halves.append(run_cpu_layer(arrays, path + "_reverse", x[::-1])[::-1])
        x = np.concatenate(halves, 2)
    assert_close(x, y)


@pytest.mark.parametrize("recorded", cases("singa"), ids=str)
def test_our_zip_needs_no_facts(recorded, tmp_path):
    output = rewritten(recorded, tmp_path, layout="cudnn")
    report = assert_recorded_outputs(recorded, output, tmp_path, facts={})
    assert {stack.layout for stack in report.stacks} == {"cudnn"}
    assert {origin for stack in report.stacks for origin in stack.origins.values()} == {"stated"}


def test_there_and_back_keeps_every_value_and_auxiliary_state(tmp_path):
    cudnn_convert.convert(rewritten(BILSTM, tmp_path), tmp_path / "back.zip", layout="cudnn")
    (old, old_attributes), (new, attributes) = map(read_zip, (BILSTM.entry, tmp_path / "back.zip"))
    del attributes["encoder.lstm.W"]["cudnn_convert"]
    assert attributes == old_attributes
    np.testing.assert_equal(new, old)


def test_names_alone_leave_open_whether_layers_are_chained(tmp_path):
    arrays = read_zip(rewritten(BILSTM, tmp_path))[0]
    again = write_zip(tmp_path / "again.zip", arrays)
    with pytest.raises(Refused, match=r"encoder\.lstm:one_stack=true"):
        assert_recorded_outputs(BILSTM, again, tmp_path, facts={})
    report = assert_recorded_outputs(BILSTM, again, tmp_path, facts={"one_stack": True})
    assert [stack.name for stack in report.stacks] == ["encoder.lstm"]
    assert len(cudnn_convert.load(again, facts={"one_stack": False}).stacks) == 4

    cudnn_convert.convert(again, tmp_path / "copy.zip")
    copied, attributes = read_zip(tmp_path / "copy.zip")
    np.testing.assert_equal(copied, arrays)
    assert not any("cudnn_convert" in own for own in attributes.values())


@pytest.mark.parametrize("assume", [False, True])
def test_an_open_or_assumed_cell_stays_open(assume, tmp_path):
    output = tmp_path / "out.zip"
    report = cudnn_convert.convert(CPU.entry, output, layout="cudnn", assume_defaults=assume)
    assert ("rnn_mode=..." in report.stacks[1].usage) != assume
    assert cudnn_convert.load(output).stacks[1].known_cell == "rnn"
    assert_recorded_outputs(CPU, output, tmp_path)


def test_a_rewrite_keeps_what_an_application_added(tmp_path):
    arrays, attributes = read_zip(CPU.entry)
    arrays["moment.lstm.Wx_i"] = arrays["lstm.Wx_i"]
    attributes["moment.lstm.Wx_i"] = {"state_type": 1, "step": 7}
    source, output = tmp_path / "a.zip", tmp_path / "b.zip"
    with zipfile.ZipFile(source, "w") as archive:
        with archive.open("tensor_dict.npz", "w") as member:
            np.savez(member, **arrays)
        archive.writestr("states_attr.json", json.dumps(attributes))
        archive.writestr("labels/names.txt", "cat dog")
        archive.comment = b"release 3"
    cudnn_convert.convert(source, output)
    with zipfile.ZipFile(output) as archive:
        assert (archive.read("labels/names.txt"), archive.comment) == (b"cat dog", b"release 3")
        assert json.loads(archive.read("states_attr.json"))["moment.lstm.Wx_i"]["step"] == 7
    with zipfile.ZipFile(output, "a") as archive:
        archive.comment = b"release 4"
    with pytest.raises(CheckFailed, match="its comment"):
        check_structure(*map(cudnn_convert.load, (source, output)), Options(layout="gemm"))


def test_a_pickles_other_entries_are_kept_or_refused(tmp_path):
    source, labels = tmp_path / "a.pickle", {"classes": ["cat", "犬"]}
    content = {"dense/weight": np.ones((2, 3), "f4"), "labels": labels}
    source.write_bytes(pickle.dumps(content))
    cudnn_convert.convert(source, tmp_path / "out.zip", to="singa")
    assert json.loads("".join(map(chr, read_zip(tmp_path / "out.zip")[0]["labels"]))) == labels
    source.write_bytes(pickle.dumps(content | {"labels": b"bytes"}))
    with pytest.raises(Refused, match="entry labels"):
        cudnn_convert.convert(source, tmp_path / "other.zip", to="singa")


def test_char_rnn_gets_current_names_and_keeps_its_vocabulary(tmp_path):
    arrays, attributes = read_zip(rewritten(case("singa/v2_char_rnn"), tmp_path))
    assert (arrays["dense.W"].shape, arrays["dense.b"].shape) == ((7, 11), (11,))
    assert "".join(map(chr, arrays["idx_to_char"])) == "abcdefghijk"
    assert attributes["idx_to_char"]["state_type"] == 1


def test_a_gru_has_no_cpu_layer(tmp_path):
    with pytest.raises(Refused, match="no GRU layer for the CPU"):
        rewritten(case("singa/v2_pickle_gru"), tmp_path)


def test_foreign_tensors_are_loadable_and_no_stacks(tmp_path):
    arrays = arrays_of(torch.nn.LSTM(3, 2).half(), "lstm.")
    arrays |= {"gate.W": np.ones(9, "f4"), "mask": np.array(True)}
    save_file(arrays, tmp_path / "a.safetensors")
    cudnn_convert.convert(tmp_path / "a.safetensors", tmp_path / "out.zip", to="singa")
    assert {a.dtype.name for a in read_zip(tmp_path / "out.zip")[0].values()} == {
        "float32",
        "int32",
    }
    tensors = cudnn_convert.load(tmp_path / "out.zip").tensors
    assert {name: t.shape for name, t in tensors.items()} == {"gate.W": (9,), "mask": (1,)}


def test_a_name_cannot_leave_the_zip(tmp_path):
    save_file({"../up": np.ones((2, 2), "f4")}, tmp_path / "a.safetensors")
    with pytest.raises(Refused, match="not safe"):
        cudnn_convert.convert(tmp_path / "a.safetensors", tmp_path / "out.zip", to="singa")


def test_the_structure_check_sees_a_lost_auxiliary_mark(tmp_path):
    plain = write_zip(tmp_path / "plain.zip", read_zip(BILSTM.entry)[0])
    source, output = (
        cudnn_convert.load(path, facts=BILSTM.facts) for path in (BILSTM.entry, plain)
    )
    with pytest.raises(CheckFailed, match="epoch, learning_rate"):
        check_structure(source, output, Options())


def test_a_stack_whose_backward_direction_comes_first(tmp_path):
    source, x, y = backward_first(tmp_path)
    report = cudnn_convert.convert(source, tmp_path / "cpu.zip", to="singa")
    assert any("reverse its input sequence" in note.message for note in report.notes)
    arrays = read_zip(tmp_path / "cpu.zip")[0]
    halves = [
        run_cpu_layer(arrays, "rnn_l0", x[::-1])[::-1],
        run_cpu_layer(arrays, "rnn_l0_reverse", x),
    ]
    assert_close(np.concatenate(halves, 2), y)
    cudnn_convert.convert(tmp_path / "cpu.zip", tmp_path / "gpu.zip", layout="cudnn")
    assert_close(forward(tmp_path / "gpu.zip", tmp_path, x), y)
