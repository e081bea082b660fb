"""A rewrite keeps what is stored beside the model, and copies a file that needs no change."""

import io
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks.keras.rewrite.rewriter import check_structure
from tests.cases import assert_close, assert_recorded_outputs, case
from tests.frameworks.keras.files import assert_runs, copy_of, messages, randomised

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = np.array([(1, 2.5), (2, 0.5)], [("id", "i4"), ("prior", "f8")])


def add_extras(path):
    with h5py.File(path, "a") as file:
        file.attrs["name"], file.attrs["rate"] = "Zoë", np.int16(8000)
        file.attrs["words"], file.attrs["fixed"] = ["a", "bc"], np.array([b"x", b"yz"])
        file.attrs["nothing"] = h5py.Empty("f4")
        file["classes"] = ["yes", "no"]
        file.create_dataset("metrics/table", data=TABLE, compression="gzip").attrs["unit"] = "s"
        file.create_group("empty")
        file.create_dataset("reserved", (3,), "f4")[0] = 1


def assert_extras(source):
    with h5py.File(source) as file:
        assert (file.attrs["name"], file.attrs["rate"].dtype) == ("Zoë", np.int16)
        assert list(file.attrs["words"]) == ["a", "bc"]
        assert list(file.attrs["fixed"]) == [b"x", b"yz"]
        assert list(file["classes"].asstr()) == ["yes", "no"]
        np.testing.assert_array_equal(file["metrics/table"], TABLE)
        assert file["metrics/table"].attrs["unit"] == "s"
        assert len(file["empty"]) == 0


def inner_file(archive):
    with zipfile.ZipFile(archive) as members:
        return io.BytesIO(members.read("model.weights.h5"))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("cudnn_lstm_model", "out.h5"),
        ("cudnn_lstm_weights", "out.h5"),
        ("keras3_weights", "out.weights.h5"),
    ],
)
def test_a_rewrite_keeps_them_and_an_export_names_them(name, output, tmp_path):
    add_extras(source := copy_of(name, tmp_path))
    cudnn_convert.convert(source, tmp_path / output, dtype="float64")
    assert_extras(tmp_path / output)
    report = assert_recorded_outputs(case(f"keras/{name}"), source, tmp_path)
    assert "the attribute rate" in messages(report, "surroundings")
    assert "classes" in messages(report, "surroundings")
    assert not messages(report, "unadapted")


def test_they_pass_through_an_archive_that_keras_loads(tmp_path):
    add_extras(source := copy_of("cudnn_lstm_model", tmp_path))
    with h5py.File(source, "a") as file:
        file["model_weights/dense_1"].attrs["calibrated"] = True
        file["model_weights/dense_1/dense_1/bias:0"].attrs["unit"] = "logit"
    cudnn_convert.convert(source, tmp_path / "out.keras")
    assert_extras(inner_file(tmp_path / "out.keras"))
    assert_runs(tmp_path / "out.keras", case("keras/cudnn_lstm_model").probes)


def test_attributes_of_layers_and_weights_stay_in_place(tmp_path):
    source, bias = copy_of("cudnn_lstm_model", tmp_path), "model_weights/dense_1/dense_1/bias:0"
    with h5py.File(source, "a") as file:
        file[bias].attrs["unit"], file["model_weights/dense_1/prior"] = "logit", [0.5]
    cudnn_convert.convert(source, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file[bias].attrs["unit"], file["model_weights/dense_1/prior"][0]) == ("logit", 0.5)
    assert_runs(tmp_path / "out.h5", case("keras/cudnn_lstm_model").probes)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.pop("labels"),
        lambda file: file.attrs.pop("sample_rate"),
        lambda file: file["scaler/mean"].write_direct(np.zeros(5)),
    ],
)
def test_the_structure_check_sees_their_loss(damage, tmp_path):
    source, path = case("keras/h5_extra_content").entry, tmp_path / "out.h5"
    cudnn_convert.convert(source, path)
    with h5py.File(path, "a") as file:
        damage(file)
    with pytest.raises(CheckFailed, match="lost or changed"):
        check_structure(cudnn_convert.load(source), cudnn_convert.load(path), Options())


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("layers", lambda file: [1], "cannot hold"),
        ("pointer", lambda file: file["model_weights"].ref, "references"),
    ],
)
def test_what_the_output_cannot_hold_is_refused(name, make, cause, tmp_path):
    source = copy_of("cudnn_lstm_model", tmp_path)
    with h5py.File(source, "a") as file:
        file[name] = make(file)
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "out.keras")


def test_an_archives_further_members_are_kept_or_refused(tmp_path):
    source = tmp_path / "a.keras"
    with zipfile.ZipFile(case("keras/keras3_archive").entry) as old:
        members = {name: old.read(name) for name in old.namelist()}
    metadata = json.loads(members["metadata.json"]) | {"author": "me"}
    with zipfile.ZipFile(source, "w") as new:
        added = {"labels.txt": "yes\nno", "metadata.json": json.dumps(metadata)}
        for name, data in (members | added).items():
            new.writestr(name, data)
    cudnn_convert.convert(source, tmp_path / "b.keras", dtype="float64")
    with zipfile.ZipFile(tmp_path / "b.keras") as output:
        assert output.read("labels.txt") == b"yes\nno"
        assert json.loads(output.read("metadata.json"))["author"] == "me"
    with pytest.raises(Refused, match=r"labels\.txt, author"):
        cudnn_convert.convert(source, tmp_path / "b.h5")


@pytest.mark.parametrize(
    ("library", "name"), [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.h5")]
)
def test_a_file_that_needs_no_change_keeps_its_optimizer(library, name, tmp_path):
    model = library.Sequential([library.Input((2, 3)), library.layers.GRU(2, unroll=True)])
    model.compile("adam", library.losses.Huber(), run_eagerly=True)
    model.train_on_batch(np.ones((1, 2, 3)), np.ones((1, 2)))
    model.save(tmp_path / name)
    report = cudnn_convert.convert(tmp_path / name, output := tmp_path / f"out_{name}")
    assert output.read_bytes() == (tmp_path / name).read_bytes()
    assert not messages(report, "dropped")
    assert type(library.models.load_model(output).loss).__name__ == "Huber"


def test_an_h5_whose_weights_stay_keeps_its_optimizer_although_its_config_changes(tmp_path):
    gru = tf_keras.layers.GRU(2, recurrent_activation="hard_sigmoid", unroll=True)
    model = tf_keras.Sequential([tf_keras.Input((2, 3)), gru])
    model.compile("adam", "mse", run_eagerly=True)
    batch = np.ones((1, 2, 3)), np.ones((1, 2))
    model.train_on_batch(*batch)
    model.save(tmp_path / "m.h5")
    cudnn_convert.convert(tmp_path / "m.h5", tmp_path / "out.h5")
    loaded = tf_keras.models.load_model(tmp_path / "out.h5")
    assert loaded.loss.__name__ == "mean_squared_error"
    for found, expected in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(Exception, match="for Keras 2"):
        keras.models.load_model(tmp_path / "out.h5")


def test_an_unzipped_archive_is_zipped(tmp_path):
    recorded = case("keras/keras3_archive")
    with zipfile.ZipFile(recorded.entry) as archive:
        archive.extractall(tmp_path / "model")
    cudnn_convert.convert(tmp_path / "model", tmp_path / "out.keras")
    assert_runs(tmp_path / "out.keras", recorded.probes)


@pytest.mark.parametrize("name", ["out.h5", "out.keras"])
def test_a_frozen_forward_half_stays_the_forward_half(name, tmp_path):
    """Keras 2 lists it last, and swaps the halves when it loads its own file."""
    both = tf_keras.layers.Bidirectional(tf_keras.layers.GRU(3, return_sequences=True))
    model = randomised(tf_keras.Sequential([tf_keras.Input((4, 2)), both]))
    both.forward_layer.trainable = False
    model.save(tmp_path / "m.h5")
    cudnn_convert.convert(tmp_path / "m.h5", tmp_path / name)
    x = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
    library = keras if name.endswith("keras") else tf_keras
    assert_close(library.models.load_model(tmp_path / name)(x), model(x))
