import zipfile

import h5py
import keras
import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.errors import Refused, UnreadableSource, UsageError
from tests.cases import assert_recorded_outputs, case, cases, convertible
from tests.frameworks.keras.files import copy_of, edited_config, messages, more


@pytest.mark.parametrize("recorded", convertible("keras"), ids=str)
def test_every_stack_gives_its_recorded_output_in_torch(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    found = {stack.name: stack.layout for stack in report.stacks}
    assert found == {stack["name"]: stack["layout"] for stack in recorded.stacks}


@pytest.mark.parametrize("recorded", [c for c in cases("keras") if c.refuse], ids=str)
def test_cells_that_torch_lacks_are_refused(recorded, tmp_path):
    with pytest.raises(Refused, match=r"hard_sigmoid|reset gate"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.npz", facts=recorded.facts)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bidirectional", "merged by sum"),
        ("seq2seq", "decoder: takes its initial state"),
        ("backwards_stateful", "stateful: is stateful"),
    ],
)
def test_an_export_reports_what_surrounds_a_stack(name, expected, tmp_path):
    report = cudnn_convert.convert(case(f"keras/{name}").entry, tmp_path / "out.npz")
    assert expected in messages(report, "surroundings")


def test_cells_and_unlike_halves_are_stacks_of_their_own():
    stacks = cudnn_convert.load(more("keras22_cells")[0]).stacks
    assert [(stack.cell, stack.go_backwards, stack.shape.bidirectional) for stack in stacks] == [
        ("lstm", False, False),
        ("gru", True, False),
        ("lstm", True, False),
        ("rnn_tanh", True, False),
        ("gru", False, True),
    ]
    halves = cudnn_convert.load(more("tfkeras2_bi_uneven")[0]).stacks
    assert [(half.cell, half.go_backwards) for half in halves] == [("lstm", False), ("gru", True)]


def test_nested_weights_are_matched_by_order_once_names_fail(tmp_path):
    path = copy_of("nested_model", tmp_path)
    with h5py.File(path, "a") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"frozen"', '"renamed"')
    names = ["encoder/renamed", "encoder/both", "head/last"]
    assert_recorded_outputs(case("keras/nested_model"), path, tmp_path, names=names)


def test_nested_weights_are_matched_by_name_once_the_order_fails(tmp_path):
    path = copy_of("nested_model", tmp_path)
    with edited_config(path) as config:
        config["layers"][1]["config"]["layers"][1]["config"]["trainable"] = True
    assert_recorded_outputs(case("keras/nested_model"), path, tmp_path)


def test_long_lists_of_names_come_in_pieces(tmp_path):
    path = copy_of("cudnn_lstm_weights", tmp_path)
    with h5py.File(path, "a") as file:
        names = file.attrs.pop("layer_names")
        file.attrs["layer_names0"], file.attrs["layer_names1"] = names[:1], names[1:]
    assert_recorded_outputs(case("keras/cudnn_lstm_weights"), path, tmp_path)


def test_an_unzipped_archive_is_read(tmp_path):
    recorded = case("keras/keras3_archive")
    with zipfile.ZipFile(recorded.entry) as archive:
        archive.extractall(tmp_path / "model")
    assert_recorded_outputs(recorded, tmp_path / "model", tmp_path)


def test_a_custom_subclass_of_lstm_is_refused(tmp_path):
    path = copy_of("plain_convertible", tmp_path)
    with edited_config(path) as config:
        config["layers"][0]["class_name"] = "AttentionLSTM"
    with pytest.raises(Refused, match="lstm_1 has recurrent weights"):
        cudnn_convert.convert(path, tmp_path / "out.npz")


def test_a_cell_with_further_weights_is_refused(tmp_path):
    path = copy_of("cudnn_lstm_weights", tmp_path)
    with h5py.File(path, "a") as file:
        file["first/first/peepholes:0"] = np.ones(7, np.float32)
        names = [*file["first"].attrs["weight_names"], b"first/peepholes:0"]
        file["first"].attrs["weight_names"] = np.array(names)
    with pytest.raises(Refused, match="first has recurrent weights"):
        cudnn_convert.convert(path, tmp_path / "out.npz")


def test_another_models_architecture_is_a_usage_error():
    architecture = case("keras/keras3_weights").folder / "architecture.json"
    with pytest.raises(UsageError, match="does not describe"):
        cudnn_convert.load(case("keras/cudnn_lstm_weights").entry, architecture=architecture)


@pytest.mark.parametrize(
    ("inbound", "cause"), [("decoder", "feeds itself"), ("nowhere", "has no call 0")]
)
def test_an_impossible_graph_is_damage(inbound, cause, tmp_path):
    path = copy_of("seq2seq", tmp_path)
    with edited_config(path) as config:
        encoder = next(layer for layer in config["layers"] if layer["name"] == "encoder")
        encoder["inbound_nodes"][0][0][0] = inbound
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(path)


def test_a_model_of_the_bare_stack_takes_stacks_only_if_a_weightless_layer_is_lost(tmp_path):
    layers = keras.layers
    parts = [layers.Rescaling(2.0), layers.LSTM(3, return_sequences=True), layers.Dropout(0.5)]
    keras.Sequential([keras.Input((4, 2)), *parts]).save(tmp_path / "m.keras")
    with pytest.raises(Refused, match=r"\(Rescaling\).*--stacks-only"):
        cudnn_convert.convert(tmp_path / "m.keras", tmp_path / "m.t7")
