"""Each fault, planted in torch.nn's tensors or recorded by a real library, gets its name."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import cudnn_convert
from cudnn_convert.rnn.stack import Shape
from tests.checks.verify.ports import (
    ALL,
    FAULTS,
    GATED,
    findings,
    mismatch,
    output_with,
    ported,
    recorded_input,
    saved,
)
from tests.modules import arrays_of, output_of, torch_module

PLANTED = [(name, cell) for name, (_, cells, _) in FAULTS.items() for cell in cells]
ONE_OF_EACH = ["rotated order", "input kernel reshaped", "no bias", "sum in both"]


def between(folder, original, port, cell):
    facts = {"cell": cell}
    a, b = saved(folder / "a.safetensors", rnn=original), saved(folder / "b.safetensors", rnn=port)
    return mismatch(a, b, facts=facts, facts_b=facts)


def against(folder, state, cell, x, y, **options):
    path = saved(folder / "port.safetensors", rnn=state)
    return mismatch(path, facts={"cell": cell}, inputs=x, expect=y, **options)


@pytest.mark.parametrize(("name", "cell"), PLANTED)
def test_a_fault_is_named_between_checkpoints(tmp_path, name, cell):
    kind, _, fault = FAULTS[name]
    module = torch_module(Shape(cell, 5, 7, 2, True))
    report = between(tmp_path, module, ported(module, fault), cell)
    assert findings(report) == [(kind, 0, "forward")]
    assert len(report.comparisons[0].diagnoses[0].places) == 4


@pytest.mark.parametrize(("name", "cell"), [p for p in PLANTED if p[1] in GATED])
def test_a_fault_in_one_later_cell_is_placed(tmp_path, name, cell):
    kind, _, fault = FAULTS[name]
    module = torch_module(Shape(cell, 5, 7, 3, True))
    port = ported(module, fault, only=lambda suffix: suffix == "_l1_reverse")
    a, b = saved(tmp_path / "a.safetensors", rnn=module), saved(tmp_path / "b.safetensors", r=port)
    report = mismatch(a, b, facts={"cell": cell}, facts_b={"cell": cell}, tolerance=1e-6)
    assert findings(report) == [(kind, 1, "backward")]
    assert "layer 1, backward" in report.error.message


@pytest.mark.parametrize(("name", "cell"), [p for p in PLANTED if FAULTS[p[0]][0] != "precision"])
def test_a_fault_is_named_against_the_originals_recording(tmp_path, name, cell):
    kind, _, fault = FAULTS[name]
    module, x = torch_module(Shape(cell, 5, 24)), recorded_input(5)
    report = against(tmp_path, ported(module, fault), cell, x, output_of(module, x))
    assert findings(report) == [(kind, 0, "forward")]
    assert "the checkpoint" in report.error.message


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("suffix", ["_l0_reverse", "_l1"])
def test_a_recording_places_a_fault(tmp_path, name, suffix):
    kind, _, fault = FAULTS[name]
    module, x = torch_module(Shape("gru", 5, 4, 2, True)), recorded_input(5, 8, 6)
    report = against(
        tmp_path, ported(module, fault, only=suffix.__eq__), "gru", x, output_of(module, x)
    )
    assert findings(report) == [
        (kind, int(suffix[2]), "backward" if "rev" in suffix else "forward")
    ]


@pytest.mark.parametrize("name", ["second bias dropped", "gru biases summed", "bfloat16"])
def test_the_faulty_side_may_be_a_or_the_recording(tmp_path, name):
    kind, _, fault = FAULTS[name]
    shape, x = Shape("gru", 5, 7), recorded_input(5)
    module = torch_module(shape)
    port = ported(module, fault)
    for report, side in (
        (between(tmp_path, port, module, "gru"), " A "),
        (against(tmp_path, module, "gru", x, output_with(shape, port, x)), "the recorded model"),
    ):
        assert findings(report) == [(kind, 0, "forward")]
        assert side in report.comparisons[0].diagnoses[0].message


def test_the_gate_order_is_spelled_out(tmp_path):
    module, x = torch_module(Shape("lstm", 5, 7)), recorded_input(5)
    port = ported(module, FAULTS["rotated order"][2])
    for report in (
        between(tmp_path, module, port, "lstm"),
        against(tmp_path, port, "lstm", x, output_of(module, x)),
    ):
        assert "has o, g, i, f (output, candidate, input, forget)" in report.error.message


@pytest.mark.parametrize(
    "names",
    [
        ("forget bias missing", "tensorflow order"),
        ("both kernels reshaped", "tensorflow order"),
        ("rotated order", "both kernels reshaped"),
        ("sum in both", "tensorflow order"),
    ],
)
def test_two_faults_at_once(tmp_path, names):
    module, x = torch_module(Shape("lstm", 5, 7)), recorded_input(5)
    port = ported(module, *(FAULTS[name][2] for name in names))
    for report in (
        between(tmp_path, module, port, "lstm"),
        against(tmp_path, port, "lstm", x, output_of(module, x)),
    ):
        assert {kind for kind, *_ in findings(report)} == {FAULTS[name][0] for name in names}


@pytest.mark.parametrize("cell", ALL)
def test_unrelated_weights_get_no_diagnosis(tmp_path, cell):
    shape, x = Shape(cell, 5, 7, 1, True), recorded_input(5)
    module, other = torch_module(shape), torch_module(shape, seed=1)
    for report in (
        between(tmp_path, module, other, cell),
        against(tmp_path, other, cell, x, output_of(module, x)),
    ):
        assert findings(report) == []
        assert "the cause is unknown; it starts in layer 0, forward" in report.error.message


def test_a_fault_that_explains_only_part_is_not_named(tmp_path):
    module = torch_module(Shape("lstm", 5, 7, 2))
    port = ported(module, FAULTS["forget bias added"][2])
    port["weight_hh_l1"][3, 2] += 0.5
    assert findings(between(tmp_path, module, port, "lstm")) == []


def test_noise_is_not_precision_loss(tmp_path):
    module, dice = torch_module(Shape("gru", 5, 7)), np.random.default_rng(0)
    noisy = {
        k: v * dice.normal(1, 1e-3, v.shape).astype("f4") for k, v in arrays_of(module).items()
    }
    assert findings(between(tmp_path, module, noisy, "gru")) == []


def test_a_recording_cannot_prove_that_the_checkpoint_was_rounded(tmp_path):
    module, x = torch_module(Shape("gru", 5, 7)), recorded_input(5)
    port = ported(module, FAULTS["bfloat16"][2])
    report = against(tmp_path, port, "gru", x, output_of(module, x))
    assert findings(report) == []
    assert "precision loss is likely" in report.comparisons[0].remark


@pytest.mark.parametrize("cell", ALL)
@pytest.mark.parametrize("layer", [0, 1])
def test_directions_swapped(tmp_path, cell, layer):
    module, x = torch_module(Shape(cell, 5, 3, 2, True)), recorded_input(5, 5, 2)
    state = arrays_of(module)
    port = {
        key: state[key.removesuffix("_reverse") if "reverse" in key else f"{key}_reverse"]
        if f"_l{layer}" in key
        else array
        for key, array in state.items()
    }
    for report in (
        between(tmp_path, module, port, cell),
        against(tmp_path, port, cell, x, output_of(module, x)),
    ):
        assert findings(report) == [("directions_swapped", layer, "forward")]


@pytest.mark.parametrize("cell", ALL)
def test_a_direction_missing(tmp_path, cell):
    module, x = torch_module(Shape(cell, 5, 7, 1, True)), recorded_input(5)
    state, y = arrays_of(module), output_of(module, x)
    forward = {key: array for key, array in state.items() if "reverse" not in key}
    copied = {key: state[key.removesuffix("_reverse")] for key in state}
    zeros = {key: array * ("reverse" not in key) for key, array in state.items()}
    reports = [against(tmp_path, state, cell, x, y[..., :7])]
    for port in (forward, copied, zeros):
        reports += [between(tmp_path, state, port, cell), against(tmp_path, port, cell, x, y)]
    for report in [*reports, between(tmp_path, forward, state, cell)]:
        assert findings(report) == [("direction_missing", 0, "backward")]


def test_a_direction_missing_from_a_deep_stack(tmp_path):
    state = arrays_of(torch_module(Shape("lstm", 5, 7, 2, True)))
    port = {key: array for key, array in state.items() if "reverse" not in key}
    port["weight_ih_l1"] = port["weight_ih_l1"][:, :7]
    assert findings(between(tmp_path, state, port, "lstm")) == [
        ("direction_missing", 0, "backward")
    ]


@pytest.mark.parametrize(("cell", "other"), [("rnn_tanh", "rnn_relu"), ("rnn_relu", "rnn_tanh")])
def test_tanh_against_relu(tmp_path, cell, other):
    module, x = torch_module(Shape(cell, 5, 7, 2)), recorded_input(5)
    path = saved(tmp_path / "a.safetensors", rnn=module)
    for report in (
        mismatch(path, path, facts={"cell": cell}, facts_b={"cell": other}),
        against(tmp_path, module, other, x, output_of(module, x)),
    ):
        assert findings(report) == [("activation", 0, "forward")]


def onnx_port(path, module, x, **attributes):
    """The module's weights in an ONNX node with other equations, and onnxruntime's output."""
    order = [0, 3, 1, 2] if module.mode == "LSTM" else [1, 0, 2]
    w, r, bw, br = (
        np.concatenate([np.split(array, len(order))[index] for index in order])[None]
        for array in arrays_of(module).values()
    )
    tensors = [*map(numpy_helper.from_array, (w, r, np.hstack([bw, br])), "wrb")]
    node = helper.make_node(module.mode, [*"xwrb"], ["y"], "rnn", hidden_size=7, **attributes)
    ports = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph([node], "port", *ports, tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8), path
    )
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0][:, 0]


def hard_gates(cell, slope):
    activations = ["HardSigmoid", "Tanh", "Tanh"][: 3 if cell == "lstm" else 2]
    after = {"linear_before_reset": 1} if cell == "gru" else {}
    return {
        "activations": activations,
        "activation_alpha": [slope],
        "activation_beta": [0.5],
    } | after


@pytest.mark.parametrize(
    ("kind", "cell", "attributes"),
    [
        ("reset_before", "gru", {"linear_before_reset": 0}),
        *(("hard_sigmoid", c, hard_gates(c, slope)) for c in GATED for slope in (0.2, 1 / 6)),
    ],
)
def test_other_equations(tmp_path, kind, cell, attributes):
    module, x = torch_module(Shape(cell, 5, 7)), recorded_input(5)
    plain, other = saved(tmp_path / "a.safetensors", rnn=module), tmp_path / "b.onnx"
    y = onnx_port(other, module, x, **attributes)
    assert cudnn_convert.verify(other, inputs=x, expect=y).ok
    for report in (
        mismatch(plain, other),
        mismatch(other, plain),
        mismatch(plain, inputs=x, expect=y),
        mismatch(other, inputs=x, expect=output_of(module, x)),
    ):
        assert findings(report) == [(kind, 0, "forward")]


def test_a_fault_is_found_through_the_noise_of_float16(tmp_path):
    module = torch_module(Shape("lstm", 5, 7, 2))
    port = ported(module, FAULTS["forget bias added"][2], only="_l1".__eq__)
    half = {key: array.astype(np.float16) for key, array in port.items()}
    assert findings(between(tmp_path, module, half, "lstm")) == [("forget_bias", 1, "forward")]


def test_mistakes_in_the_recording(tmp_path):
    module, x = torch_module(Shape("gru", 5, 7, 1, True)), recorded_input(5)
    y, one_way = output_of(module, x), torch_module(Shape("gru", 5, 7))
    backward = output_of(one_way, torch.from_numpy(x).flip(0).numpy())[::-1]
    for kind, report in {
        "batch_first": against(tmp_path, module, "gru", x.swapaxes(0, 1), y.swapaxes(0, 1)),
        "padding": against(tmp_path, module, "gru", x, y, lengths=[10, 4, 7, 2]),
        "merge": against(tmp_path, module, "gru", x, y[..., :7] + y[..., 7:]),
        "direction_reversed": against(tmp_path, one_way, "gru", x, backward),
    }.items():
        assert [found[0] for found in findings(report)] == [kind]


def test_the_tolerance_of_a_coarse_type_hides_no_lost_bias(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.LSTM(40, 256)
    right = saved(tmp_path / "right.safetensors", rnn=module)
    wrong = saved(
        tmp_path / "port.safetensors", rnn=ported(module, FAULTS["second bias dropped"][2])
    )
    for source in (right, wrong):
        cudnn_convert.convert(source, source.with_suffix(".pt"), dtype="bfloat16")
    assert cudnn_convert.verify(right, right.with_suffix(".pt")).ok
    report = mismatch(right, wrong.with_suffix(".pt"))
    assert report.comparisons[0].difference < 0.08
    assert findings(report) == [("bias_dropped", 0, "forward")]
