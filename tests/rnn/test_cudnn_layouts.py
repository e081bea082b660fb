"""Every buffer that cuDNN can make, against the addresses that cuDNN 7, 8 and 9 reported."""

import json
import shlex

import numpy as np
import pytest
import torch

import cudnn_convert
from tests.cases import DATA, assert_close

LAYOUTS = json.loads((DATA / "cudnn/layouts.json").read_text())["layouts"]
SIZES = ("cell", "input_size", "hidden_size", "num_layers", "bidirectional")
FACTS = (*SIZES, "proj_size", "biases", "skip_input")
each_layout = pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda layout: "-".join(str(layout[k]) for k in (*FACTS, "dtype"))
)


def saved_buffer(layout, folder):
    buffer = np.random.default_rng(0).uniform(-0.5, 0.5, layout["length"]).astype(layout["dtype"])
    np.save(folder / "w.npy", buffer)
    return buffer


def state_at_cudnns_addresses(layout, buffer):
    """torch.nn's tensors, gate by gate from where cuDNN says that they are."""
    gates = {"lstm": 4, "gru": 3}.get(layout["cell"], 1)
    hidden, ways = layout["hidden_size"], 1 + layout["bidirectional"]
    width = layout["proj_size"] or hidden

    def block(start, *shape):
        return buffer[start : start + np.prod(shape)].reshape(shape)

    def matrix(starts, columns):
        return np.vstack(
            [np.eye(hidden) if s is None else block(s, hidden, columns) for s in starts]
        )

    def bias(starts):
        return np.hstack([np.zeros(hidden) if s is None else block(s, hidden) for s in starts])

    state = {}
    rows = zip(layout["matrices"], layout["bias_vectors"], strict=True)
    for index, (matrices, biases) in enumerate(rows):
        end = f"_l{index // ways}{'_reverse' * (index % ways)}"
        inputs = ways * width if index >= ways else layout["input_size"]
        state["weight_ih" + end] = matrix(matrices[:gates], inputs)
        state["weight_hh" + end] = matrix(matrices[gates : 2 * gates], width)
        state["bias_ih" + end] = bias(biases[:gates])
        state["bias_hh" + end] = bias(biases[gates : 2 * gates])
        if layout["proj_size"]:
            state["weight_hr" + end] = block(matrices[2 * gates], width, hidden)
    return state


def run_in_torch(layout, state, x):
    kind, _, activation = layout["cell"].partition("_")
    options = {"nonlinearity": activation} if activation else {}
    options |= {key: layout[key] for key in (*SIZES[1:], "proj_size") if layout[key]}
    module = getattr(torch.nn, kind.upper())(**options, dtype=torch.float64)
    module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return module(torch.tensor(x))[0].detach().numpy()


def exported_state(folder, **options):
    report = cudnn_convert.convert(folder / "w.npy", folder / "out.npz", force=True, **options)
    return report, {k.removeprefix("w."): v for k, v in np.load(folder / "out.npz").items()}


def test_the_fixture_is_whole():
    assert len(LAYOUTS) == 116


@each_layout
def test_it_is_read_and_written_back(layout, tmp_path):
    buffer, facts = saved_buffer(layout, tmp_path), {key: layout[key] for key in FACTS}
    _, found = exported_state(tmp_path, facts=facts, strict=True)
    expected = state_at_cudnns_addresses(layout, buffer)
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)

    report = cudnn_convert.convert(tmp_path / "w.npy", tmp_path / "back.npy", facts=facts)
    assert np.load(tmp_path / "back.npy").tobytes() == buffer.tobytes()
    printed = shlex.split(report.stacks[0].usage)[1::2]
    assert exported_state(tmp_path, facts=printed, strict=True)[1].keys() == expected.keys()


@each_layout
@pytest.mark.parametrize("given", [("input_size",), ("cell", "input_size"), SIZES])
def test_with_few_facts_it_is_right_or_refused(layout, given, tmp_path):
    buffer = saved_buffer(layout, tmp_path)
    try:
        _, found = exported_state(tmp_path, facts={key: layout[key] for key in given})
    except cudnn_convert.Refused as refusal:
        assert "--set" in str(refusal)
        return
    x = np.random.default_rng(1).standard_normal((4, 2, layout["input_size"]))
    expected = run_in_torch(layout, state_at_cudnns_addresses(layout, buffer), x)
    assert_close(run_in_torch(layout, found, x), expected, 1e-12)


@pytest.mark.parametrize("layout", [one for one in LAYOUTS if one["dtype"] == "float32"][::3])
def test_a_recording_finds_all_of_its_facts(layout, tmp_path):
    buffer = saved_buffer(layout, tmp_path)
    x = np.random.default_rng(1).standard_normal((4, 2, layout["input_size"]))
    y = run_in_torch(layout, state_at_cudnns_addresses(layout, buffer), x)
    report, found = exported_state(tmp_path, inputs=x, expect=y, strict=True)
    assert (report.stacks[0].cell, report.stacks[0].origins["cell"]) == (layout["cell"], "inferred")
    assert_close(run_in_torch(layout, found, x), y, 1e-12)


def test_assuming_the_defaults_means_both_biases_and_no_skip_input(tmp_path):
    layout = next(one for one in LAYOUTS if one["cell"] == "lstm" and one["biases"] == "both")
    saved_buffer(layout, tmp_path)
    report, _ = exported_state(tmp_path, facts={"input_size": 5}, assume_defaults=True)
    assert report.stacks[0].hidden_size == layout["hidden_size"]
    assert report.stacks[0].origins["biases"] == "assumed"
