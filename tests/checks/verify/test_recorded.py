import pickle

import numpy as np
import pytest
import torch

import cudnn_convert
from cudnn_convert.rnn.stack import Shape
from tests.cases import case, cases, convertible
from tests.checks.verify.ports import findings, mismatch, recorded_input, saved
from tests.modules import output_of, torch_module

LENGTHS = [10, 4, 7, 1]


@pytest.fixture
def module():
    return torch_module(Shape("lstm", 5, 7, 2, True))


@pytest.fixture
def path(tmp_path, module):
    return saved(tmp_path / "model.safetensors", rnn=module)


def packed_output(module, x):
    rnn = torch.nn.utils.rnn
    with torch.no_grad():
        y, _ = module(rnn.pack_padded_sequence(torch.from_numpy(x), LENGTHS, enforce_sorted=False))
    return rnn.pad_packed_sequence(y, padding_value=9.0)[0].numpy()


@pytest.mark.parametrize("recorded", convertible(), ids=str)
def test_every_case_reproduces_its_recording(recorded):
    for index in range(len(recorded.stacks)):
        x, y = recorded.probe(index)
        options = {"facts": recorded.facts, "tolerance": recorded.tolerance}
        assert cudnn_convert.verify(recorded.entry, inputs=x, expect=y, **options).ok


def test_layouts_of_a_recording(path, module):
    x = recorded_input(5)
    y = output_of(module, x)
    final = np.hstack([y[-1, :, :7], y[0, :, 7:]])
    for inputs, expect, batch_first in (
        (x.swapaxes(0, 1), y.swapaxes(0, 1), True),
        (x[:, 0], y[:, 0], False),
        (x, y[-1], False),
        (x.swapaxes(0, 1), final, True),
        (x.astype(">f8"), y.astype(">f8"), False),
    ):
        assert cudnn_convert.verify(path, inputs=inputs, expect=expect, batch_first=batch_first).ok


def test_ragged_sequences(tmp_path, path, module):
    x = recorded_input(5)
    y = packed_output(module, x)
    np.save(tmp_path / "lengths.npy", LENGTHS)
    assert cudnn_convert.verify(path, inputs=x, expect=y, lengths=tmp_path / "lengths.npy").ok
    for name, array, protocol in (("x.pkl", x, 2), ("y.pkl", y, 5)):
        rows = [array[:length, row] for row, length in enumerate(LENGTHS)]
        (tmp_path / name).write_bytes(pickle.dumps(rows, protocol))
    assert cudnn_convert.verify(path, inputs=tmp_path / "x.pkl", expect=tmp_path / "y.pkl").ok
    assert cudnn_convert.verify(path, inputs=x, expect=tmp_path / "y.pkl").ok


@pytest.mark.parametrize("recorded", cases("raw"), ids=str)
def test_a_recording_names_a_bare_buffers_shape(tmp_path, recorded):
    x, y = recorded.probe()
    (found,) = cudnn_convert.verify(recorded.entry, inputs=x, expect=y).identified
    facts = found.flags.replace("--set ", "").split()
    (stack,) = cudnn_convert.convert(recorded.entry, tmp_path / "out.npz", facts=facts).stacks
    assert {key: getattr(stack, key) for key in recorded.facts} == recorded.facts


def test_no_shape_is_named_for_a_recording_of_something_else():
    recorded = case("raw/lstm_1layer")
    x, y = recorded.probe()
    report = mismatch(recorded.entry, inputs=x[:3, :1], expect=-y[:3, :1] / 3)
    assert (report.identified, findings(report)) == ([], [])


def test_the_stack_is_found_or_named(tmp_path):
    first, second = (torch_module(Shape("gru", 5, 5), seed) for seed in (0, 1))
    path, x = saved(tmp_path / "model", first=first, second=second), recorded_input(5, 3, 1)

    def used(y, *names):
        return cudnn_convert.verify(path, inputs=x, expect=y, stacks=names).comparisons[0].stacks

    assert used(output_of(second, x)) == ["second"]
    assert used(output_of(first, output_of(second, x)), "second", "first") == ["second", "first"]
    assert mismatch(path, inputs=x, expect=output_of(second, x), stacks=["first"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": np.ones((10, 4, 6))}, "6 features a step, but rnn takes 5"),
        ({"inputs": np.ones((4, 10, 5))}, "--batch-first"),
        ({"inputs": np.ones(5)}, "time, batch, features"),
        ({"inputs": np.ones((0, 4, 5)), "expect": np.ones((0, 4, 14))}, "time, batch, features"),
        ({"inputs": np.full((10, 4, 5), "a")}, "not real numbers"),
        ({"expect": np.full((10, 4, 14), np.nan)}, "NaN"),
        ({"expect": ()}, "go together"),
        ({"lengths": [1, 2]}, "4 lengths"),
        ({"lengths": [11, 1, 1, 1]}, "up to 10 steps"),
        ({"lengths": [0, 0, 0, 0]}, "up to 10 steps"),
        ({"lengths": [1.5, 1, 1, 1]}, "whole numbers"),
        ({"stacks": ["other"]}, "has rnn"),
        ({"tolerance": float("nan")}, "finite"),
    ],
)
def test_unusable_recordings(path, options, message):
    usable = {"inputs": np.ones((10, 4, 5)), "expect": np.ones((10, 4, 14))}
    with pytest.raises(cudnn_convert.UsageError, match=message):
        cudnn_convert.verify(path, **usable | options)


def test_a_pickle_is_data(tmp_path, path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "x.pkl").write_bytes(pickle.dumps([Opens()]))
    with pytest.raises(cudnn_convert.UnreadableSource, match="pickled list"):
        cudnn_convert.verify(path, inputs=tmp_path / "x.pkl", expect=tmp_path / "x.pkl")
    assert not (tmp_path / "made").exists()


def test_keras_leaves_a_backward_layers_output_reversed(tmp_path):
    recorded = case("keras/backwards_stateful")
    arrays = {"inputs": recorded.probes["s1.x"], "expect": recorded.probes["s1.y"]}
    assert cudnn_convert.verify(recorded.entry, **arrays).comparisons[0].stacks == ["backwards"]
    cudnn_convert.convert(recorded.entry, tmp_path / "port.npz")
    assert findings(mismatch(tmp_path / "port.npz", **arrays)) == [
        ("output_reversed", 0, "backward")
    ]
