import json
import shutil

import pytest

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks.mxnet.rewrite.rewriter import check_structure
from tests.cases import assert_recorded_outputs, case, cases
from tests.frameworks.mxnet.models import (
    FOLDER,
    altered,
    assert_computes,
    onnx_session,
    params,
    with_attributes,
)

FUSED = case("mxnet/fused_bilstm_lm")


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
@pytest.mark.parametrize("recorded", cases("mxnet"), ids=str)
def test_stacks_change_their_layout_and_keep_their_names(recorded, layout, tmp_path):
    target = tmp_path / recorded.entry.name
    report = cudnn_convert.convert(recorded.entry, target, layout=layout, facts=recorded.facts)
    assert report.checked == ["parameters", "structure"]
    sizes = ("cell", "input_size", "hidden_size", "num_layers", "bidirectional")
    facts = {f"{stack['name']}:{key}": stack[key] for stack in recorded.stacks for key in sizes}
    again = assert_recorded_outputs(recorded, target, tmp_path, facts)
    assert [(s.name, s.layout) for s in again.stacks] == [(s.name, layout) for s in report.stacks]


@pytest.mark.parametrize(
    "name", ["fused_bilstm_lm", "gluon_export_projection_gru", "gluon_relu_half"]
)
def test_there_and_back_gives_the_file_that_mxnet_wrote(name, tmp_path):
    recorded = case(f"mxnet/{name}")
    stack, there, back = recorded.stacks[0], tmp_path / "a-0000.params", tmp_path / "b-0000.params"
    other = "gemm" if stack["layout"] == "cudnn" else "cudnn"
    facts = {key: stack[key] for key in ("cell", "input_size", "hidden_size", "num_layers")}
    cudnn_convert.convert(recorded.entry, there, layout=other)
    cudnn_convert.convert(there, back, layout=stack["layout"], facts=facts)
    old, new = (cudnn_convert.load(path).document.entries for path in (recorded.entry, back))
    assert {e.key: e.tensor.load().tobytes() for e in old} == {
        e.key: e.tensor.load().tobytes() for e in new
    }


@pytest.mark.parametrize("name", ["unfused_bilstm", "mixed_cells", "hand_written", "input_feeding"])
def test_unrolled_cells_become_rnn_nodes(name, tmp_path):
    cudnn_convert.convert(params(name), tmp_path / "packed-0000.params", layout="cudnn")
    nodes = json.loads((tmp_path / "packed-symbol.json").read_text())["nodes"]
    assert "FullyConnected" not in {node["op"] for node in nodes}
    assert_computes(onnx_session(tmp_path / "packed-0000.params", tmp_path), name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("valid_length", "also uses"), ("gluon_cells", "softsign"), ("leaky_state", "its steps")],
)
def test_cells_without_a_packed_form_are_refused(name, message, tmp_path):
    with pytest.raises(Refused, match=message):
        cudnn_convert.convert(params(name), tmp_path / "out-0000.params", layout="cudnn")


@pytest.mark.parametrize(
    ("source", "target"), [("model", "new"), ("model-symbol.json", "new-symbol.json")]
)
def test_the_destination_has_the_sources_form(source, target, tmp_path):
    cudnn_convert.convert(FUSED.folder / source, tmp_path / target)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["new-0003.params", "new-symbol.json"]


def test_an_old_symbol_does_not_stay_beside_new_weights(tmp_path):
    recorded = case("mxnet/params_alone_packed")
    shutil.copy(FUSED.folder / "model-symbol.json", tmp_path)
    target = tmp_path / "model-0000.params"
    cudnn_convert.convert(recorded.entry, target, facts=recorded.facts, force=True)
    assert list(tmp_path.iterdir()) == [target]


def test_dtype_reaches_the_graph_but_not_batch_norm(tmp_path):
    cudnn_convert.convert(FUSED.entry, tmp_path / "half-0000.params", dtype="float16")
    nodes = json.loads((tmp_path / "half-symbol.json").read_text())["nodes"]
    assert {n["attrs"]["dtype"] for n in nodes if n["op"] in ("_zeros", "Embedding")} == {"float16"}
    tensors = cudnn_convert.load(tmp_path / "half-0000.params").tensors
    wide = {name for name, tensor in tensors.items() if tensor.dtype == "float32"}
    assert wide == {f"norm_{role}" for role in ("gamma", "beta", "moving_mean", "moving_var")}


def test_options_that_the_cpu_ignores_are_not_passed_off_as_converted(tmp_path):
    clip = {"lstm_state_clip_min": "-1", "lstm_state_clip_max": "1"}
    source = with_attributes(FUSED.entry, tmp_path, "RNN", **clip)
    assert cudnn_convert.load(source).gpu_only == ["lstm"]
    with pytest.raises(Refused, match="ignores without an error"):
        cudnn_convert.convert(source, tmp_path / "out-0000.params")


def test_the_structure_check_sees_a_changed_node(tmp_path):
    cudnn_convert.convert(FUSED.entry, tmp_path / "out-0000.params")
    changed = with_attributes(tmp_path / "out-0000.params", tmp_path, "BatchNorm", eps="0.1")
    source, output = cudnn_convert.load(FUSED.entry), cudnn_convert.load(changed)
    with pytest.raises(CheckFailed, match="the node norm has changed"):
        check_structure(source, output, Options(layout="gemm"))


def test_replacing_a_symbol_that_other_epochs_share_is_a_warning(tmp_path):
    folder = shutil.copytree(FUSED.folder, tmp_path / "case")
    report = cudnn_convert.convert(folder / "model", folder / "model-0004.params", force=True)
    assert "no longer fits model-0003.params" in report.warnings[0].message


def test_tanh_or_relu_is_neither_needed_nor_stated(tmp_path):
    recorded, target = case("mxnet/gluon_relu_half"), tmp_path / "packed.params"
    (stack,) = cudnn_convert.convert(recorded.entry, target, layout="cudnn").stacks
    assert "mode=..." in stack.usage
    sizes = {key: recorded.stacks[0][key] for key in ("cell", "input_size", "hidden_size")}
    assert_recorded_outputs(recorded, target, tmp_path, sizes | {"num_layers": 2})


def test_a_cell_is_copied_without_its_facts_but_not_packed(tmp_path):
    source = FOLDER / "saved_cells" / "relu_lstm.params"
    cudnn_convert.convert(source, tmp_path / "copy.params")
    assert (tmp_path / "copy.params").read_bytes() == source.read_bytes()
    with pytest.raises(Refused, match="activation"):
        cudnn_convert.convert(source, tmp_path / "packed.params", layout="cudnn")


def test_what_an_application_added_is_kept(tmp_path):
    def annotate(document):
        document["labels"] = ["cat", "dog"]
        nodes = {node["name"]: node for node in document["nodes"]}
        nodes["norm"]["comment"] = "frozen"
        nodes["lstm_parameters"]["attrs"]["__lr_mult__"] = "0"

    source, target = altered(FUSED.entry, tmp_path, annotate), tmp_path / "out-0000.params"
    source.write_bytes(source.read_bytes() + b"vocabulary")
    cudnn_convert.convert(source, target)
    document = json.loads((tmp_path / "out-symbol.json").read_text())
    nodes = {node["name"]: node for node in document["nodes"]}
    assert (document["labels"], nodes["norm"]["comment"]) == (["cat", "dog"], "frozen")
    assert nodes["lstm_r1_h2h_bias"]["attrs"]["__lr_mult__"] == "0"
    assert target.read_bytes().endswith(b"vocabulary")

    before, options = cudnn_convert.load(source), Options(layout="gemm")
    (other := tmp_path / "other").mkdir()
    unlabelled = altered(target, other, lambda document: document.pop("labels"))
    with pytest.raises(CheckFailed, match="attributes of the output's symbol"):
        check_structure(before, cudnn_convert.load(unlabelled), options)
    target.write_bytes(target.read_bytes()[:-1])
    with pytest.raises(CheckFailed, match="follows the source's arrays"):
        check_structure(before, cudnn_convert.load(target), options)
