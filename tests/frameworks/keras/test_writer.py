import weakref

import keras
import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, case
from tests.frameworks.keras.files import outputs
from tests.modules import arrays_of, output_of, sequence, torch_module

pytestmark = pytest.mark.filterwarnings("ignore")


def written(module, path, **options):
    source = path.with_name("source.npz")
    np.savez(source, **arrays_of(module, "net.rnn."))
    return cudnn_convert.convert(source, path, **options)


def time_major_output(path, x):
    return outputs(keras.models.load_model(path), [x.swapaxes(0, 1)])[0].swapaxes(0, 1)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize(
    "shape",
    [
        Shape("lstm", 5, 7, 2, bidirectional=True, proj_size=3),
        Shape("gru", 5, 7, 2, bidirectional=True),
        Shape("rnn_relu", 5, 7),
    ],
    ids=lambda shape: shape.cell,
)
def test_keras_computes_what_torch_does(shape, name, tmp_path):
    module, x = torch_module(shape), sequence(5)
    written(module, tmp_path / name, facts={"cell": shape.cell})
    assert_close(time_major_output(tmp_path / name, x), output_of(module, x))


def test_keras_frees_nothing_that_it_remembers_by_address_while_loading(tmp_path, monkeypatch):
    """A reused address made about one load in thirty fail."""
    from keras.src.saving import serialization_lib

    module, x = torch_module(Shape("lstm", 5, 7, 4, bidirectional=True)), sequence(5)
    written(module, tmp_path / "model.keras")
    record, remembered = serialization_lib.record_object_after_serialization, []

    def watch(item, config):
        assert all(earlier() is not None for earlier in remembered)
        remembered.append(weakref.ref(item))
        record(item, config)

    monkeypatch.setattr(serialization_lib, "record_object_after_serialization", watch)
    assert_close(time_major_output(tmp_path / "model.keras", x), output_of(module, x))
    assert remembered


def test_a_backwards_stack_stays_aligned_through_both_layouts(tmp_path):
    module, x = torch_module(Shape("lstm", 5, 7, 2)), sequence(5)
    written(module, tmp_path / "gpu.h5", facts={"go_backwards": True}, layout="cudnn")
    report = cudnn_convert.convert(tmp_path / "gpu.h5", tmp_path / "cpu.keras")
    assert [(stack.layout, stack.go_backwards) for stack in report.stacks] == [("cudnn", True)] * 2
    expected = output_of(module, x[::-1].copy())[::-1]
    assert_close(time_major_output(tmp_path / "cpu.keras", x), expected)


@pytest.mark.parametrize("name", ["plain_hard_sigmoid", "plain_gru_reset_before"])
def test_keras_holds_the_cells_that_torch_lacks(name, tmp_path):
    recorded = case(f"keras/{name}")
    cudnn_convert.convert(recorded.entry, tmp_path / "model.keras", stacks_only=True)
    x, y = recorded.probe()
    assert_close(time_major_output(tmp_path / "model.keras", x), y)


def test_the_printed_layer_takes_the_weights(tmp_path):
    module, x = torch_module(Shape("gru", 5, 7, bidirectional=True)), sequence(5)
    report = written(module, tmp_path / "model.weights.h5")
    layer = eval(report.stacks[0].usage, vars(keras.layers).copy())
    model = keras.Sequential([keras.Input((None, 5)), layer])
    model.load_weights(tmp_path / "model.weights.h5")
    assert_close(model(x.swapaxes(0, 1)).numpy().swapaxes(0, 1), output_of(module, x))


def test_a_plain_rnn_has_no_cudnn_layer(tmp_path):
    module = torch_module(Shape("rnn_tanh", 5, 7))
    with pytest.raises(Refused, match="only CuDNNLSTM and CuDNNGRU"):
        written(module, tmp_path / "gpu.h5", layout="cudnn", facts={"cell": "rnn_tanh"})
