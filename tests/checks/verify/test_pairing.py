import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.rnn.stack import Shape
from tests.cases import case, convertible
from tests.checks.verify.ports import FAULTS, findings, mismatch, ported, saved
from tests.modules import arrays_of, torch_module


def part(state, *suffixes):
    """Some cells as a stack of their own, one layer for each suffix."""
    return {
        f"{leaf}_l{layer}": state[leaf + suffix]
        for layer, suffix in enumerate(suffixes)
        for leaf in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    }


@pytest.mark.parametrize("recorded", convertible(), ids=str)
def test_every_case_agrees_with_its_conversion(tmp_path, recorded):
    output = tmp_path / "out.safetensors"
    cudnn_convert.convert(recorded.entry, output, facts=recorded.facts, verify=False)
    report = cudnn_convert.verify(recorded.entry, output, facts=recorded.facts)
    assert report.comparisons
    assert report.unpaired_weights == []


@pytest.mark.parametrize(
    "name", ["m.onnx", "m.keras", "m.h5", "m.ckpt", "m.t7", "m.cntk", "m.params", "m.npy", "m.zip"]
)
def test_a_stack_agrees_with_itself_in_every_format(tmp_path, name):
    source, output = case("raw/bilstm_3layer"), tmp_path / name
    to = "singa" if name == "m.zip" else None
    written = cudnn_convert.convert(source.entry, output, to=to, facts=source.facts, verify=False)
    (path, *_) = (
        [output] if name == "m.ckpt" else [f for f in written.target.files if name[1:] in f]
    )
    assert len(cudnn_convert.verify(source.entry, path, facts=source.facts).comparisons) == 1
    assert len(cudnn_convert.verify(path, source.entry, facts_b=source.facts).comparisons) == 1


def test_a_layer_that_onnx_calls_twice(tmp_path):
    source = case("keras/shared_layer").entry
    assert len(cudnn_convert.convert(source, tmp_path / "m.onnx").stacks) == 1
    assert len(cudnn_convert.verify(source, tmp_path / "m.onnx").stacks_b) == 2


def test_shared_stacks_that_keras_holds_as_one_layer(tmp_path):
    source = case("cntk/shared_parameter").entry
    assert len(cudnn_convert.convert(source, tmp_path / "m.h5", stacks_only=True).stacks) == 2
    assert cudnn_convert.verify(source, tmp_path / "m.h5").ok


@pytest.mark.parametrize("name", ["b.onnx", "b.keras"])
def test_a_projection_that_was_folded_in(tmp_path, name):
    shape = Shape("lstm", 5, 7, 2, True, 3)
    state = arrays_of(torch_module(shape))
    source = saved(tmp_path / "a.safetensors", rnn=state)
    cudnn_convert.convert(source, tmp_path / name)
    assert cudnn_convert.verify(source, tmp_path / name).ok
    # The same product R Q, but another output.
    scaled = {"weight_hr_l1": state["weight_hr_l1"] * 2, "weight_hh_l1": state["weight_hh_l1"] / 2}
    report = mismatch(saved(source, rnn=state | scaled), tmp_path / name)
    assert report.unpaired == ["A: the projection of rnn, layer 1"]


def test_stacks_pair_across_grouping_order_and_names(tmp_path):
    state = arrays_of(torch_module(Shape("gru", 6, 6, 4)))
    a = saved(tmp_path / "a", low=part(state, "_l0", "_l1", "_l2"), top=part(state, "_l3"))
    b = saved(
        tmp_path / "b", a=part(state, "_l2", "_l3"), b=part(state, "_l1"), c=part(state, "_l0")
    )
    report = cudnn_convert.verify(a, b)
    pairs = [(c.stacks, c.partners) for c in report.comparisons]
    assert pairs == [(["low"], ["c", "b", "a"]), (["top"], ["a"])]


def test_directions_may_be_stacks_of_their_own(tmp_path):
    state = arrays_of(torch_module(Shape("lstm", 5, 7, 1, True)))
    a = saved(tmp_path / "a", rnn=state)
    b = saved(tmp_path / "b", bw=part(state, "_l0_reverse"), fw=part(state, "_l0"))
    assert cudnn_convert.verify(a, b, facts_b={"bw:go_backwards": True}).ok
    assert cudnn_convert.verify(b, a, facts={"bw:go_backwards": True}).ok
    assert findings(mismatch(a, b)) == [("direction_reversed", 0, "backward")]
    swapped = mismatch(b, a, facts={"fw:go_backwards": True})
    assert findings(swapped) == [("directions_swapped", 0, "forward")]


def test_layers_out_of_order_do_not_pass(tmp_path):
    state = arrays_of(torch_module(Shape("gru", 6, 6, 2)))
    a, b = saved(tmp_path / "a", rnn=state), saved(tmp_path / "b", rnn=part(state, "_l1", "_l0"))
    assert mismatch(a, b).unpaired


def test_a_faulty_stack_finds_its_partner_among_look_alikes(tmp_path):
    modules = [torch_module(Shape("lstm", 5, 7), seed) for seed in range(3)]
    faulty = ported(modules[0], FAULTS["both kernels reshaped"][2])
    a = saved(tmp_path / "a", x=modules[0], y=modules[1], z=modules[2])
    report = mismatch(a, saved(tmp_path / "b", x=modules[2], y=modules[1], z=faulty))
    assert [(c.partners, c.ok) for c in report.comparisons] == [
        (["z"], False),
        (["y"], True),
        (["x"], True),
    ]
    assert "not with the stack of its own name" in str(report.warnings[0])


def test_stacks_that_changed_places(tmp_path):
    first, second = (torch_module(Shape("gru", 5, 5), seed) for seed in (0, 1))
    a = saved(tmp_path / "a", rnn1=first, rnn2=second)
    for names in (("rnn1", "rnn2"), ("gru", "gru_1")):
        b = saved(tmp_path / "b", **dict(zip(names, (first, second), strict=True)))
        assert cudnn_convert.verify(a, b).ok
        b = saved(tmp_path / "b", **dict(zip(names, (second, first), strict=True)))
        assert "swap the layers back" in mismatch(a, b).error.message


def test_stacks_that_differ_only_in_their_biases_pair_up(tmp_path):
    first = arrays_of(torch_module(Shape("gru", 5, 7)))
    second = first | {"bias_ih_l0": first["bias_ih_l0"] + 1}
    a, b = saved(tmp_path / "a", a=first, b=second), saved(tmp_path / "b", c=second, d=first)
    assert [c.partners for c in cudnn_convert.verify(a, b).comparisons] == [["d"], ["c"]]


def test_a_stack_without_a_partner_fails_unless_another_is_chosen(tmp_path):
    lstm, gru = torch_module(Shape("lstm", 5, 7)), torch_module(Shape("gru", 7, 3))
    both, one = saved(tmp_path / "a", lstm=lstm, gru=gru), saved(tmp_path / "b", lstm=lstm)
    assert mismatch(both, one).unpaired == ["A: gru (a 1-layer gru of 3 units on 7 inputs)"]
    assert mismatch(one, both).unpaired[0].startswith("B: gru")
    assert cudnn_convert.verify(both, one, stacks=["lstm"]).ok


def test_the_tolerance_follows_the_coarser_dtype(tmp_path):
    state = arrays_of(torch_module(Shape("lstm", 5, 7)))
    a = saved(tmp_path / "a", rnn=state)
    b = saved(tmp_path / "b", rnn={key: array.astype(np.float16) for key, array in state.items()})
    assert cudnn_convert.verify(a, a).comparisons[0].tolerance == 5e-5
    assert 1e-3 < cudnn_convert.verify(a, b).comparisons[0].tolerance <= 1e-2
    assert findings(mismatch(a, b, tolerance=1e-6)) == [("precision", 0, "forward")]


def test_nan_does_not_agree_with_nan(tmp_path):
    state = arrays_of(torch_module(Shape("lstm", 5, 7)))
    state["weight_hh_l0"][0, 0] = np.nan
    path = saved(tmp_path / "a", rnn=state)
    (result,) = mismatch(path, path).comparisons
    assert (result.difference, result.remark) == (None, "A has weights that are NaN or infinite")


def test_a_bare_buffer_takes_its_partners_shape_but_never_its_activation(tmp_path):
    for name in ("bigru_2layer", "bilstm_projection", "birelu_2layer"):
        raw = case(f"raw/{name}")
        cudnn_convert.convert(raw.entry, tmp_path / "a.npz", facts=raw.facts, force=True)
        if "relu" in name:
            with pytest.raises(cudnn_convert.Refused, match="--set-b weights:cell=rnn_relu"):
                cudnn_convert.verify(tmp_path / "a.npz", raw.entry)
        else:
            report = cudnn_convert.verify(tmp_path / "a.npz", raw.entry)
            assert [note.kind for note in report.warnings] == ["inferred"]


def test_what_makes_no_stack_is_not_passed_over(tmp_path):
    state = arrays_of(torch_module(Shape("lstm", 5, 7)))
    path = saved(tmp_path / "a", rnn=state, broken={"weight_ih_l0": state["weight_ih_l0"]})
    with pytest.raises(cudnn_convert.Refused, match="broken is not a complete stack"):
        cudnn_convert.verify(path, path)
