import numpy as np
import pytest

import cudnn_convert
from cudnn_convert import CheckFailed, Refused, UsageError
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.cntk.rewrite import rewriter
from tests.cases import assert_close, assert_recorded_outputs, case, convertible
from tests.frameworks.cntk.recorded import (
    altered,
    assert_computes,
    document_of,
    functions,
    model,
    run_as_onnx,
)

CUDNN = [c for c in convertible("cntk") if c.stacks[0]["layout"] == "cudnn" and "v1" not in str(c)]
WITH_NODES = ["computed_weights", "weights_as_argument", "used_twice", "unbound", "stacked"]
PLAIN = ["tagger", "frames", "inside_blocks", "shared_layers", "per_gate_cell", "stabilised_lstm"]


def rewritten(source, scratch, **options):
    path = scratch / f"{len(list(scratch.iterdir()))}.cntk"
    assert cudnn_convert.convert(source, path, **options).checked == ["parameters", "structure"]
    return path


def weights_of(path):
    return [v for v in document_of(path)["inputs"] if "value" in v and v["value"].size > 1]


@pytest.mark.parametrize("recorded", CUDNN, ids=str)
def test_every_node_is_replaced_and_the_model_computes_the_same(recorded, tmp_path):
    path = rewritten(recorded.entry, tmp_path)
    assert not functions(document_of(path), 49)
    report = assert_recorded_outputs(recorded, path, tmp_path)
    assert [stack.name for stack in report.stacks] == [stack["name"] for stack in recorded.stacks]
    y = run_as_onnx(path, tmp_path, [recorded.probes["model.x"]])[0]
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)


@pytest.mark.parametrize("name", ["lstm_bi_3", "tanh_bi_2", "embedding_tagger", "shared_parameter"])
def test_the_parameters_are_those_of_cntks_own_converter(name, tmp_path):
    recorded = case(f"cntk/{name}")
    ours, theirs = (
        sorted((v["name"], v["shape"], v["value"].load().tobytes()) for v in weights_of(path))
        for path in (rewritten(recorded.entry, tmp_path), recorded.folder / "reference_gemm.model")
    )
    assert ours == theirs


@pytest.mark.parametrize("name", WITH_NODES + PLAIN)
def test_there_and_back(name, tmp_path):
    packed = rewritten(model(name), tmp_path, layout="cudnn")
    assert {stack.layout for stack in cudnn_convert.load(packed).stacks} == {"cudnn"}
    assert_computes(packed, name, tmp_path)
    assert_computes(rewritten(packed, tmp_path), name, tmp_path)


def test_shared_recurrences_get_one_buffer(tmp_path):
    path = rewritten(model("shared_layers"), tmp_path, layout="cudnn")
    assert (len(functions(document_of(path), 49)), len(weights_of(path))) == (2, 1)


def test_frozen_weights_stay_constants_and_names_stay(tmp_path):
    path = rewritten(case("cntk/frozen").entry, tmp_path)
    assert {variable["kind"] for variable in weights_of(path)} == {3}
    for output in (path, rewritten(path, tmp_path, layout="cudnn")):
        names = [function.get("name") for function in document_of(output)["primitive_functions"]]
        assert names.count("encoder") == 1


def test_an_inferred_input_gets_its_size(tmp_path):
    variables = document_of(rewritten(case("cntk/inferred_input").entry, tmp_path))["inputs"]
    assert [variable["shape"] for variable in variables if variable["kind"] == 0] == [(5,)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (case("cntk/gemm_gru").entry, "reset gate"),
        (case("cntk/gemm_peepholes").entry, "peepholes"),
        (case("cntk/gemm_lstm_projection").entry, "projection"),
        (case("cntk/gemm_rnnstep").entry, "only backwards"),
        (case("cntk/wrong_size").entry, "420 values"),
        (model("states"), "not zero"),
        (model("cell_sequence"), "cell state"),
        (model("halves"), "one direction"),
        (model("false_lstm"), "no LSTM"),
        (model("rows"), "not a vector"),
    ],
)
def test_what_the_node_cannot_express_is_refused(source, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "out.cntk", layout="cudnn")


@pytest.mark.parametrize("name", ["lstm_uni_1", "embedding_tagger"])
def test_a_node_that_takes_no_sequence_is_refused(name, tmp_path):
    """CNTK builds such a node, but does not load a recurrence in its place."""

    def drop_time(document):
        for variable in document["inputs"]:
            variable["dynamic_axis"] = [a for a in variable["dynamic_axis"] if not a.ordered]

    source = altered(case(f"cntk/{name}").entry, tmp_path / "model", drop_time)
    with pytest.raises(Refused, match="without a sequence axis"):
        rewritten(source, tmp_path)
    assert cudnn_convert.convert(source, tmp_path / "out.cntk", stacks_only=True).checked


def test_an_unknown_loop_is_kept(tmp_path):
    assert rewritten(model("attention"), tmp_path).read_bytes() == model("attention").read_bytes()


def test_a_node_without_a_cpu_kernel_is_named(tmp_path):
    assert "dilated convolution" in cudnn_convert.load(model("dilated")).gpu_only[0]
    with pytest.raises(Refused, match=r"only on a GPU; write \.onnx"):
        rewritten(model("dilated"), tmp_path)
    with pytest.raises(Refused, match="float16 convolution"):
        rewritten(model("frames"), tmp_path, dtype="float16")


@pytest.mark.parametrize("name", ["tagger", "stabilised", "used_twice"])
def test_dtype_reaches_every_variable(name, tmp_path):
    wide = rewritten(model(name), tmp_path, dtype="float64")
    assert {variable["data_type"] for variable in document_of(wide)["inputs"]} <= {0, 2}
    assert_computes(rewritten(wide, tmp_path, dtype="float16"), name, tmp_path, 1e-2)
    with pytest.raises(UsageError, match="bfloat16"):
        rewritten(wide, tmp_path, dtype="bfloat16")


def test_stale_learner_state_is_reported(tmp_path):
    report = cudnn_convert.convert(case("cntk/trainer_checkpoint").entry, tmp_path / "out.cntk")
    assert ("dropped", "model.cntk.ckp") in [(note.kind, note.where) for note in report.notes]


def test_the_same_input_gives_the_same_bytes(tmp_path):
    source = case("cntk/two_stacks").entry
    assert rewritten(source, tmp_path).read_bytes() == rewritten(source, tmp_path).read_bytes()


def change_constant(document):
    two = next(v for v in document["inputs"] if v["kind"] == 3 and v["value"].load().any())
    two["value"] = Tensor.of(np.zeros(two["value"].shape, "f"))


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (case("cntk/nested_block").entry, lambda d: functions(d, 10)[0].update(op=11)),
        (case("cntk/nested_block").entry, lambda d: functions(d, 57)[-1].update(name="other")),
        (case("cntk/shared_parameter").entry, lambda d: functions(d, 43)[0]["inputs"].reverse()),
        (case("cntk/two_stacks").entry, change_constant),
    ],
)
def test_the_structure_check_compares(source, change, tmp_path):
    spoilt = altered(rewritten(source, tmp_path), tmp_path / "spoilt", change)
    with pytest.raises(CheckFailed, match="had to keep"):
        rewriter.check_structure(*map(cudnn_convert.load, (source, spoilt)), Options(layout="gemm"))


def test_custom_attributes_of_a_replaced_node_stay(tmp_path):
    def label(document):
        functions(document, 49)[0]["attributes"]["customAttributes"] = {"labels": "cat,dog"}

    def labels(path):
        found = document_of(path)["primitive_functions"]
        return [f["attributes"] for f in found if "customAttributes" in f["attributes"]]

    source = altered(case("cntk/lstm_uni_1").entry, tmp_path / "source.cntk", label)
    cudnn_convert.convert(source, tmp_path / "cpu.cntk")
    assert labels(tmp_path / "cpu.cntk") == [{"customAttributes": {"labels": "cat,dog"}}]

    def strip(document):
        for function in document["primitive_functions"]:
            function["attributes"].pop("customAttributes", None)

    stripped = cudnn_convert.load(altered(tmp_path / "cpu.cntk", tmp_path / "bare.cntk", strip))
    with pytest.raises(CheckFailed, match="custom attributes"):
        rewriter.check_structure(cudnn_convert.load(source), stripped, Options(layout="gemm"))


def test_inspect_suggests_a_command_that_works(tmp_path):
    assert cudnn_convert.inspect(model("dilated")).next_command.endswith(".onnx")
    assert cudnn_convert.inspect(model("beside_unknown_loop")).next_command.endswith(".cntk")
    assert_computes(
        rewritten(model("beside_unknown_loop"), tmp_path), "beside_unknown_loop", tmp_path
    )
