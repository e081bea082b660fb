"""Diagnoses that could mislead, and the limits of the search."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import cudnn_convert
from cudnn_convert.checks.verify import against_recording, network
from cudnn_convert.checks.verify.diagnosis import from_checkpoints, from_recording
from cudnn_convert.checks.verify.mistakes import mistakes_of
from cudnn_convert.checks.verify.mistakes.mistake import FIXES
from cudnn_convert.checks.verify.stacks.outputs import compare
from cudnn_convert.checks.verify.stacks.pairing import pair
from cudnn_convert.rnn.compare import rows_of
from cudnn_convert.rnn.stack import Shape, Variant
from tests.checks.verify.ports import (
    FAULTS,
    findings,
    mismatch,
    output_with,
    ported,
    recorded_input,
    saved,
)
from tests.modules import arrays_of, output_of, torch_module


def trained_like_cudnn(forget_bias, noise=0.0):
    """Both biases start at zero, or at the forget bias, and then get the same gradients."""
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(5, 100), recorded_input(5, 3, 1)  # too short to fit biases to
    with torch.no_grad():
        module.bias_ih_l0.zero_()
        module.bias_hh_l0.zero_()[100:200] = forget_bias
    optimizer = torch.optim.Adam([module.bias_ih_l0, module.bias_hh_l0], 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (module(torch.from_numpy(x))[0] - 0.5).square().sum().backward()
        optimizer.step()
    with torch.no_grad():
        module.bias_hh_l0 += noise * torch.randn(400)
    return module, x


@pytest.mark.parametrize("forget_bias", [0, 1])
def test_one_of_two_equal_biases_dropped(tmp_path, forget_bias):
    module, x = trained_like_cudnn(forget_bias)
    port = saved(tmp_path / "b", rnn=ported(module, FAULTS["second bias dropped"][2]))
    for side, report in (
        ("the checkpoint", mismatch(port, inputs=x, expect=output_of(module, x))),
        ("B", mismatch(saved(tmp_path / "a", rnn=module), port)),
    ):
        (found,) = report.comparisons[0].diagnoses
        assert f"{side} lacks the recurrent bias (bias_hh). Fix: copy both" in found.message


def test_one_of_two_similar_biases_dropped(tmp_path):
    module, x = trained_like_cudnn(1, noise=1e-3)
    port = saved(tmp_path / "b", rnn=ported(module, FAULTS["second bias dropped"][2]))
    assert (
        "a dropped bias is likely"
        in mismatch(port, inputs=x, expect=output_of(module, x)).error.message
    )


@pytest.mark.parametrize("inputs", [7, 5])
def test_swapped_matrices(tmp_path, inputs):
    module, x = torch_module(Shape("lstm", inputs, 7)), recorded_input(inputs)
    state = arrays_of(module)
    kernel = np.hstack([state["weight_ih_l0"], state["weight_hh_l0"]])
    swapped = {"weight_hh_l0": kernel[:, :7], "weight_ih_l0": kernel[:, 7:]}
    port = saved(tmp_path / "b", rnn=state | swapped)
    for side, report in (
        ("the checkpoint", mismatch(port, inputs=x, expect=output_of(module, x))),
        ("B", mismatch(saved(tmp_path / "a", rnn=module), port)),
    ):
        assert f"weight_ih and weight_hh are swapped in {side}." in report.error.message


def test_a_port_without_batch_first(tmp_path):
    module, x = torch_module(Shape("gru", 5, 7)), recorded_input(5)
    path = saved(tmp_path / "a", rnn=module)
    report = mismatch(path, inputs=x, expect=output_of(module, x), batch_first=True)
    assert "build the port with batch_first=True" in report.error.message


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("steps", [2, 4, 10])
@pytest.mark.parametrize(("layers", "both"), [(1, False), (1, True), (2, False), (2, True)])
def test_the_final_state_of_torch(tmp_path, monkeypatch, layers, both, steps, batch_first):
    monkeypatch.setattr(against_recording, "diagnose", lambda *_: None)  # only the verdict matters
    module, x = torch_module(Shape("gru", 5, 7, layers, both)), recorded_input(5, steps)
    path = saved(tmp_path / "a", rnn=module)
    h_n = module(torch.from_numpy(x))[1].detach().numpy()
    options = {"inputs": x.swapaxes(0, 1) if batch_first else x, "batch_first": batch_first}
    assert cudnn_convert.verify(path, expect=h_n, **options).ok
    h_n[0, 1, 2] += 0.01
    assert mismatch(path, expect=h_n, **options).comparisons[0].difference > 0.005


def test_other_equations_differ_even_if_the_seeded_input_hides_them(tmp_path):
    path = saved(tmp_path / "a", rnn=torch_module(Shape("lstm", 5, 7)))
    (match,) = pair(cudnn_convert.load(path).stacks, cudnn_convert.load(path).stacks).matches
    clipped = replace(match.b[0][0].stack, variant=Variant(cell_clip=50.0))
    result = compare(replace(match, b=rows_of(clipped)), None)
    assert (result.ok, result.difference) == (False, 0)
    assert "clipped at 50" in result.remark


def test_every_kind_has_a_fix():
    assert {found.kind for cell in ("lstm", "gru") for found in mistakes_of(cell)} <= set(FIXES)


@pytest.mark.parametrize(
    "shape", [Shape("lstm", 24, 48, 2), Shape("lstm", 24, 48, 2, True)], ids=str
)
@pytest.mark.parametrize(
    "names", [("forget bias missing", "tensorflow order"), ("reshaped in another order",)]
)
def test_the_quick_look_keeps_the_right_candidates(tmp_path, shape, names):
    module, x = torch_module(shape), recorded_input(24, 10, 2)
    state = {name: array / 3 for name, array in arrays_of(module).items()}
    module.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    port = saved(tmp_path / "b", rnn=ported(module, *(FAULTS[name][2] for name in names)))
    report = mismatch(port, inputs=x, expect=output_with(shape, state, x))
    assert {kind for kind, *_ in findings(report)} == {FAULTS[name][0] for name in names}


def test_an_unrelated_recording_is_given_up_early(tmp_path, monkeypatch):
    torch.manual_seed(0)
    ours, theirs, x = torch.nn.LSTM(16, 64), torch.nn.LSTM(16, 64), recorded_input(16, 50)
    steps, run = [], network.run_cell
    monkeypatch.setattr(network, "run_cell", lambda *a: steps.append(a[3][..., 0].size) or run(*a))
    assert not findings(
        mismatch(saved(tmp_path / "a", rnn=ours), inputs=x, expect=output_of(theirs, x))
    )
    assert sum(steps) < 20_000


def test_the_search_needs_little_memory(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.LSTM(512, 512)
    a = saved(tmp_path / "a", rnn=module)
    b = saved(tmp_path / "b", rnn=ported(module, FAULTS["tensorflow order"][2], FAULTS["twice"][2]))
    tracemalloc.start()
    report = mismatch(a, b)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(findings(report)) == 2
    assert peak < 4 * a.stat().st_size


def test_a_large_stack_is_compared_without_a_copy_in_float64(tmp_path):
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(1024, 1024), recorded_input(1024, 4, 2)
    a, y = saved(tmp_path / "a", rnn=module), output_of(module, x)
    tracemalloc.start()
    assert cudnn_convert.verify(a, a).ok
    assert cudnn_convert.verify(a, inputs=x, expect=y).ok
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.stat().st_size


def test_biases_are_fitted_in_a_stack_that_runs_in_float32(tmp_path):
    torch.manual_seed(0)
    module, x = torch.nn.GRU(600, 64), recorded_input(600)
    port = saved(tmp_path / "b", rnn=ported(module, FAULTS["no bias"][2]))
    report = mismatch(port, inputs=x, expect=output_of(module, x))
    assert findings(report) == [("bias_dropped", 0, "forward")]


def test_the_verdict_outlives_the_search(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(from_checkpoints, "search", fail)
    monkeypatch.setattr(from_recording, "rounds", fail)
    first, second = (torch_module(Shape("gru", 5, 7), seed) for seed in (0, 1))
    a, x = saved(tmp_path / "a", rnn=first), recorded_input(5)
    for report in (
        mismatch(a, saved(tmp_path / "b", rnn=second)),
        mismatch(a, inputs=x, expect=output_of(second, x)),
    ):
        assert report.comparisons[0].difference > 0.1
        assert "given up: out of memory" in report.error.message
