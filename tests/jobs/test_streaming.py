"""--streaming from end to end, judged by recordings and by Keras on the whole sequence."""

import runpy
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
import torch
from keras import layers

import cudnn_convert
from cudnn_convert import Refused, UsageError
from cudnn_convert.graph import time_rules
from tests.cases import DATA, assert_close, case
from tests.frameworks.pytorch.module.running import run_module, to_module
from tests.modules import arrays_of, output_of, sequence

BATCH = 3


@pytest.fixture(params=["onnx", "module"])
def chunked(request, tmp_path):
    """Converts, and runs the loop that the report prints. Gives each chunk's output."""

    def run(source, chunks, **options):
        if isinstance(source, keras.Model):
            source.save(tmp_path / "source.keras")
            source = tmp_path / "source.keras"
        chunks = [np.ascontiguousarray(x, np.float32) for x in chunks]
        if request.param == "onnx":
            report = cudnn_convert.convert(source, tmp_path / "model.onnx", **options)
        else:
            report, chunks = to_module(source, tmp_path, **options)[0], map(torch.tensor, chunks)
        names = {"numpy": np, "onnxruntime": onnxruntime, "runpy": runpy, "torch": torch}
        found = []
        with torch.no_grad():
            loop = "\n".join([*report.chunk_loop, "    found.append(numpy.asarray(y))"])
            exec(loop, names | {"batch": BATCH, "chunks": chunks, "found": found})
        return report, found

    return run


def steps(*shape):
    return np.random.default_rng(0).standard_normal((BATCH, 6, *shape)).astype(np.float32)


def test_a_recorded_model_that_takes_the_last_step(chunked):
    recorded = case("keras/cudnn_lstm_model")
    chunks = np.split(recorded.probes["model.x"], [1, 3], 1)
    report, found = chunked(recorded.entry, chunks, streaming=True)
    assert_close(found[-1], recorded.probes["model.y"])
    assert "streaming" in report.checked
    assert report.to_json()["states"][0] == {
        "input": "cu_dnnlstm_1_h",
        "output": "cu_dnnlstm_1_h_next",
        "shape": [1, "batch", 7],
    }


@pytest.mark.parametrize("name", ["lstm", "masked_sequence"])
def test_a_saved_model_of_a_fixed_length(name, chunked):
    recorded = case(f"tf2export/{name}")
    _, found = chunked(recorded.entry, np.split(recorded.probes["model.x"], [4], 1), streaming=True)
    assert_close(np.concatenate(found, 1), recorded.probes["model.y"])


def test_a_bare_stack(chunked, tmp_path):
    module, x = torch.nn.LSTM(4, 5, 3), sequence(4)
    np.savez(tmp_path / "weights.npz", **arrays_of(module))
    report, found = chunked(tmp_path / "weights.npz", [x[:4], x[4:]], streaming=True, runtime=True)
    assert_close(np.concatenate(found), output_of(module, x))
    assert [state.shape for state in report.states] == [[3, "batch", 5]] * 2


def test_an_onnx_source_streams_its_stack(chunked, tmp_path):
    module, x = torch.nn.GRU(4, 5), sequence(4)
    np.savez(tmp_path / "weights.npz", **arrays_of(module))
    cudnn_convert.convert(tmp_path / "weights.npz", tmp_path / "source.onnx")
    _, found = chunked(tmp_path / "source.onnx", [x[:4], x[4:]], streaming=True)
    assert_close(np.concatenate(found), output_of(module, x))


def test_the_module_passes_a_stacks_states_whole(tmp_path):
    np.savez(tmp_path / "weights.npz", **arrays_of(torch.nn.LSTM(4, 5, 3), "rnn."))
    to_module(tmp_path / "weights.npz", tmp_path, streaming=True)
    text = (tmp_path / "model.py").read_text()
    assert "x, (h, c) = self.rnn(inputs, (rnn_h, rnn_c))\n        return x, h, c\n" in text


def test_masks_with_holes_and_an_empty_chunk(chunked):
    x = steps(4)
    x[0, :3] = x[1, 2:4] = x[2, 4:] = 0
    recurrent = layers.LSTM(5, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 4)), layers.Masking(), recurrent])
    _, found = chunked(model, np.split(x, 3, 1), streaming=True)
    assert_close(np.concatenate(found, 1), model(x))


def test_layers_that_work_within_each_step(chunked):
    frames = [layers.Conv1D(3, 2), layers.MaxPooling1D(), layers.Bidirectional(layers.GRU(2))]
    inner = keras.Sequential([keras.Input((None, 4)), layers.SimpleRNN(5, return_sequences=True)])
    model = keras.Sequential(
        [
            keras.Input((None, 7, 2)),
            *map(layers.TimeDistributed, frames),
            inner,
            layers.Conv1D(4, 1),
            layers.LayerNormalization(),
            layers.BatchNormalization(),
            layers.Dense(2, "softmax"),
        ]
    )
    x = steps(7, 2)
    report, found = chunked(model, np.split(x, [2], 1), streaming=True)
    assert_close(np.concatenate(found, 1), model(x))
    assert len(report.states) == 1


def test_a_stateful_layer_keeps_its_state_without_the_flag(chunked):
    model = keras.Sequential(
        [
            keras.Input(batch_shape=(BATCH, 2, 4)),
            layers.Masking(),
            layers.LSTM(5, return_sequences=True, stateful=True),
            layers.Bidirectional(layers.GRU(2, return_sequences=True)),
        ]
    )
    x = steps(4)
    x[0, 2] = 0
    report, found = chunked(model, chunks := np.split(x, 3, 1))
    assert_close(found, [model(chunk) for chunk in chunks])
    assert len(report.states) == 2


def test_old_keras_repeats_the_kept_state_at_masked_steps(chunked):
    """Keras 2.2.4 ran the three chunks in turn. It restarts a stateful Bidirectional for each."""
    folder = DATA / "keras/stateful_chunks"
    recorded = np.load(folder / "chunks.npz")
    _, found = chunked(folder / "model.h5", np.split(recorded["x"], 3, 1))
    assert_close(np.concatenate(found, 1), recorded["y"])


def test_a_stateful_module_may_be_called_without_states(tmp_path):
    recorded = case("keras/backwards_stateful")
    y, state = run_module(to_module(recorded.entry, tmp_path)[1], recorded.probes["model.x"])
    assert_close(y, recorded.probes["model.y"])
    assert state.shape[:2] == (1, BATCH)


def test_a_backward_direction_is_refused(tmp_path):
    with pytest.raises(Refused, match="backwards looks across time: it has a backward direction"):
        cudnn_convert.convert(
            case("keras/backwards_stateful").entry, tmp_path / "model.onnx", streaming=True
        )


def test_the_comparison_refuses_what_the_rules_would_miss(tmp_path):
    recurrent = layers.GRU(5, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 4)), recurrent, layers.Softmax(axis=1)])
    model.save(tmp_path / "source.keras")
    blind = {"Softmax": lambda rules, node, x, steps: steps}
    with (
        mock.patch.dict(time_rules._WITH_ONE_INPUT, blind),
        pytest.raises(Refused, match="two chunks and one call differ"),
    ):
        cudnn_convert.convert(tmp_path / "source.keras", tmp_path / "model.onnx", streaming=True)
    assert not (tmp_path / "model.onnx").exists()


def test_the_flag_needs_a_target_that_runs(tmp_path):
    with pytest.raises(UsageError, match="--streaming applies only to"):
        cudnn_convert.convert(
            case("keras/cudnn_lstm_model").entry, tmp_path / "weights.npz", streaming=True
        )
