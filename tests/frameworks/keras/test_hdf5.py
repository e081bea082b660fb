import os
import signal

import h5py
import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.containers import hdf5
from cudnn_convert.containers.watchdog import watched
from cudnn_convert.errors import UnreadableSource
from tests.cases import assert_recorded_outputs, case
from tests.frameworks.keras.files import copy_of

KERNEL = "first/first/kernel:0"


def link(file, other):
    file[KERNEL] = h5py.ExternalLink(str(other), "/kernel")


def storage(file, other):
    file.create_dataset(KERNEL, (5, 28), "f4", external=[(str(other), 0, 560)])


def virtual(file, other):
    layout = h5py.VirtualLayout((5, 28), "f4")
    layout[:] = h5py.VirtualSource(str(other), "kernel", (5, 28))
    file.create_virtual_dataset(KERNEL, layout)


def plugin(file, other):
    file.create_dataset(KERNEL, (5, 28), "f4", compression=32015, allow_unknown_filter=True)


def unwritten(file, other):
    file.create_dataset(KERNEL, (1 << 20, 1 << 20), "f4")


def sparse(file, other):
    file.create_dataset(KERNEL, (5, 28), "f4", chunks=(1, 28))[0] = 1


def loop(file, other):
    file[KERNEL] = file["first"]


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (link, "external link"),
        (storage, "another file"),
        (virtual, "another file"),
        (plugin, "filter plugin"),
        (unwritten, "does not hold"),
        (sparse, "does not hold"),
        (loop, "second link"),
    ],
)
def test_a_dataset_that_is_not_in_the_file_is_refused(plant, cause, tmp_path):
    path, other = copy_of("cudnn_lstm_weights", tmp_path), tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["kernel"] = np.ones((5, 28), np.float32)
    with h5py.File(path, "a") as file:
        del file[KERNEL]
        plant(file, other)
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(path)


@pytest.mark.parametrize("options", [{"compression": "gzip", "shuffle": True}, {"dtype": ">f4"}])
def test_repacked_files_are_read(options, tmp_path):
    path = copy_of("cudnn_lstm_weights", tmp_path)
    with h5py.File(path, "a") as file:
        values = file[KERNEL][()]
        del file[KERNEL]
        file.create_dataset(KERNEL, data=values, **options)
    assert_recorded_outputs(case("keras/cudnn_lstm_weights"), path, tmp_path)


def test_other_hdf5_is_named(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["images"] = np.zeros(3)
    with pytest.raises(UnreadableSource, match="no Keras model or weights: it holds images"):
        cudnn_convert.load(tmp_path / "data.h5")


def test_a_cut_off_file_is_named(tmp_path):
    path = copy_of("cudnn_lstm_model", tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnreadableSource, match="cut off"):
        cudnn_convert.load(path)


def test_a_heap_object_of_no_size_does_not_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "STEP_SECONDS", 0.3)
    path = copy_of("cudnn_lstm_model", tmp_path)
    data = bytearray(path.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(UnreadableSource, match="damaged"):
        cudnn_convert.load(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_watchdog_survives_a_crash_and_a_loop():
    def spin(allow):
        allow(0.05)
        while True:
            pass

    with pytest.raises(UnreadableSource, match="crashes"):
        watched("file", lambda allow: signal.raise_signal(signal.SIGKILL))
    with pytest.raises(UnreadableSource, match="never finishes"):
        watched("file", spin)


@pytest.mark.parametrize("name", ["out.h5", "out.keras"])
def test_a_failed_write_is_reported_and_leaves_nothing(name, command, tmp_path):
    resource = pytest.importorskip("resource")

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    source = case("keras/bidirectional").entry
    command("convert", source, tmp_path / name, expect=5, preexec_fn=limit)
    assert not list(tmp_path.iterdir())
