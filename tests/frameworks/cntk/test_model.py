import numpy as np
import onnx
import pytest

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from cudnn_convert.frameworks.cntk.file.ops import UNKNOWN_AXES
from cudnn_convert.frameworks.cntk.file.schema import Axis, Dims
from tests.cases import assert_close, case, cases
from tests.frameworks.cntk.recorded import (
    NAMES,
    altered,
    arrays,
    assert_computes,
    functions,
    model,
    run_as_onnx,
)

RUNNABLE = [c for c in cases("cntk") if "model.y" in c.probes and "v1" not in str(c)]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("recorded", RUNNABLE, ids=str)
def test_a_stack_in_its_surroundings(recorded, tmp_path):
    (y,) = run_as_onnx(recorded.entry, tmp_path, [recorded.probes["model.x"]])
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)
    assert "Scan" not in operators(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "unsupported"])
def test_onnxruntime_computes_what_cntk_did(name, tmp_path):
    assert_computes(model(name), name, tmp_path)


def test_final_states_come_from_native_nodes(tmp_path):
    cudnn_convert.convert(model("states"), tmp_path / "out.onnx")
    found = operators(tmp_path / "out.onnx")
    assert (found.count("LSTM"), found.count("GRU"), found.count("Scan")) == (3, 1, 0)


@pytest.mark.parametrize("name", ["tagger", "false_lstm", "frames"])
def test_batch_and_time_are_free(name, tmp_path):
    (x,), (y,) = arrays(name, "x"), arrays(name, "y")
    assert_close(run_as_onnx(model(name), tmp_path, [x[:1, :2]])[0], y[:1, :2])


def test_every_unsupported_layer_is_named(tmp_path):
    with pytest.raises(Refused, match=r"(?s)unpool \(Unpooling.*crop \(Crop\).*--stacks-only"):
        cudnn_convert.convert(model("unsupported"), tmp_path / "out.onnx")


def test_a_user_function_is_named_whichever_output_is_used(tmp_path):
    def use_second_output(document):
        (stack,), (own,) = functions(document, 49), functions(document, 2)
        del own["op"]
        own["name"], stack["inputs"][0] = "mine", own["uid"] + "_Output_1"

    source = altered(model("unbound"), tmp_path / "model", use_second_output)
    with pytest.raises(Refused, match="the user function mine"):
        cudnn_convert.convert(source, tmp_path / "out.onnx")


def test_a_huge_rank_is_refused_before_it_is_built(tmp_path):
    def widen(document):
        functions(document, 31)[-1]["attributes"]["outputRank"] = 2**40

    source = altered(model("tagger"), tmp_path / "model", widen)
    with pytest.raises(UnreadableSource, match=r"rank is .* past the limit"):
        cudnn_convert.convert(source, tmp_path / "out.onnx")


def test_an_unbound_input_is_a_sequence_if_its_second_axis_is_given_as_free(tmp_path):
    def unbind(document):
        (x,) = (variable for variable in document["inputs"] if variable["kind"] == 0)
        x |= {"kind": 4, "shape": Dims([-2]), "dynamic_axis": [Axis(UNKNOWN_AXES, "", False)]}

    source = altered(model("shapes"), tmp_path / "model", unbind)
    assert_computes(source, "shapes", tmp_path, input_shapes=[(None, None, 2, 3, 4)])


def test_a_trainers_losses_are_dropped_with_a_note(tmp_path):
    report = cudnn_convert.convert(case("cntk/trainer_checkpoint").entry, tmp_path / "out.onnx")
    assert any(note.kind == "dropped" and "training" in note.message for note in report.notes)


def test_an_input_shape_is_asked_for_only_if_no_layer_settles_it(tmp_path):
    def exponential_first(document):
        functions(document, 2)[0]["op"] = 4

    source = altered(model("unbound"), tmp_path / "model", exponential_first)
    with pytest.raises(Refused, match="--input-shape"):
        cudnn_convert.convert(source, tmp_path / "out.onnx")
    x = np.log(np.tanh(np.abs(arrays("unbound", "x")[0])))
    (y,) = run_as_onnx(source, tmp_path, [x], input_shapes=[(None, None, 5)])
    assert_close(y, run_as_onnx(model("unbound"), tmp_path, [np.abs(arrays("unbound", "x")[0])])[0])


def test_a_convolution_whose_groups_cntk_mixes_up_is_refused(tmp_path):
    """In CNTK 2.7 every group then reads the channels of the first."""

    def step_by_one(document):
        functions(document, 33)[0]["attributes"]["strides"] = Dims([1, 1, 2])

    source = altered(model("even_groups"), tmp_path / "model", step_by_one)
    with pytest.raises(Refused, match="mixes up the groups"):
        cudnn_convert.convert(source, tmp_path / "out.onnx")
    assert len(cudnn_convert.load(model("even_groups")).layers) == 1
    assert cudnn_convert.load(source).layers == []
