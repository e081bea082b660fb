import numpy as np
import onnx
import pytest

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close, case, cases
from tests.frameworks.mxnet.models import (
    MODELS,
    altered,
    assert_computes,
    onnx_session,
    params,
    runs,
    with_attributes,
)

WITH_SYMBOL = [found for found in cases("mxnet") if any(found.folder.glob("*-symbol.json"))]


@pytest.mark.parametrize("name", MODELS)
def test_models_give_mxnets_outputs(name, tmp_path):
    assert_computes(onnx_session(params(name), tmp_path), name)


@pytest.mark.parametrize("recorded", WITH_SYMBOL, ids=str)
def test_cases_give_the_recorded_output_for_any_batch_size(recorded, tmp_path):
    session = onnx_session(recorded.entry, tmp_path)
    x, y = recorded.probes["model.x"], recorded.probes["model.y"]
    assert_close(session.run(None, {"data": x})[0], y)
    assert_close(session.run(None, {"data": x[:, :1]})[0], y[:, :1])


@pytest.mark.parametrize(("name", "batch_axis"), [("stored_state", 1), ("variational", 0)])
def test_a_stored_state_does_not_fix_the_batch_size(name, batch_axis, tmp_path):
    feeds, (y,) = next(runs(name))
    x = np.repeat(feeds["data"], 3, batch_axis)
    found = onnx_session(params(name), tmp_path).run(None, {"data": x})[0]
    assert_close(found, np.repeat(y, 3, 0))


def test_unrolled_cells_become_native_nodes(tmp_path):
    onnx_session(params("unfused_bilstm"), tmp_path)
    kinds = [node.op_type for node in onnx.load(tmp_path / "whole.onnx").graph.node]
    assert (kinds.count("LSTM"), kinds.count("MatMul")) == (2, 0)


def test_lengths_on_the_rnn_node_act_as_if_each_row_ran_alone(tmp_path):
    recorded = case("mxnet/fused_bigru_unpacked")

    def take_lengths(document):
        nodes = document["nodes"]
        rnn = next(node for node in nodes if node["op"] == "RNN")
        attrs = rnn["attrs"] | {"use_sequence_length": "True"}
        nodes.append({"op": "null", "name": "lengths", "inputs": []})
        nodes.append(rnn | {"attrs": attrs, "inputs": [*rnn["inputs"], [len(nodes) - 1, 0, 0]]})
        document["heads"] = [[len(nodes) - 1, 0, 0]]

    x, y = recorded.probe()
    padded = np.concatenate([x, np.ones_like(x)])
    session = onnx_session(altered(recorded.entry, tmp_path, take_lengths), tmp_path)
    (found,) = session.run(None, {"data": padded, "lengths": np.full(3, len(x), np.float32)})
    assert_close(found, np.concatenate([y, np.zeros_like(y)]))


def test_every_unsupported_layer_is_named(tmp_path):
    def spoil(document):
        for node in document["nodes"]:
            node["op"] = {"Pooling": "ROIPooling", "LayerNorm": "Custom"}.get(
                node["op"], node["op"]
            )

    with pytest.raises(Refused, match=r"(?s)2 layers.*ROIPooling.*Custom.*--stacks-only"):
        onnx_session(altered(params("ocr"), tmp_path, spoil), tmp_path)


@pytest.mark.parametrize(
    ("name", "op", "attrs", "message"),
    [
        ("ocr", "Dropout", {"mode": "always"}, "at inference too"),
        ("ocr", "Convolution", {"pad_mode": "reflect"}, "the attribute pad_mode"),
        ("shapes", "_linalg_gemm2", {"axis": "0"}, "last axis but one"),
        ("numpy_style", "_np_sum", {"initial": "1"}, "the attribute initial"),
        ("numpy_style", "_np_sum", {"dtype": "int32"}, "type int32"),
        ("ocr", "Convolution", {"eps": "0.1"}, "the attribute eps"),
        ("shapes", "norm", {"out_dtype": "int32"}, "type int32"),
        ("activations", "clip", {"a_min": "1"}, "above its a_max"),
        ("hand_written", "FullyConnected", {"scale": "2"}, "the attribute scale"),
        ("shapes", "Reshape", {"order": "F"}, "the order F"),
    ],
)
def test_no_attribute_that_changes_a_result_is_ignored(name, op, attrs, message, tmp_path):
    with pytest.raises(Refused, match=message):
        onnx_session(with_attributes(params(name), tmp_path, op, **attrs), tmp_path)


def test_the_first_pooling_operator_pads_in_two_ways(tmp_path):
    def age(document):
        for node in document["nodes"]:
            node["op"] = node["op"].replace("Pooling", "Pooling_v1")

    with pytest.raises(Refused, match="zeros on a CPU"):
        onnx_session(altered(params("windows"), tmp_path, age), tmp_path)


def test_a_squeeze_that_may_take_a_free_axis_needs_the_sizes(tmp_path):
    source = with_attributes(params("shapes"), tmp_path, "squeeze", axis="None")
    with pytest.raises(Refused, match=r"names no axis.*--input-shape"):
        onnx_session(source, tmp_path)
    feeds, expected = next(runs("shapes"))
    session = onnx_session(source, tmp_path, input_shapes=[feeds["data"].shape])
    (index,) = (n for n, port in enumerate(session.get_outputs()) if "squeeze" in port.name)
    assert_close(session.run(None, feeds)[index], expected[index])


def test_a_rank_that_no_layer_settles_is_asked_for(tmp_path):
    def keep_the_head(document):
        head = document["nodes"][-1]
        head["inputs"][0] = [0, 0, 0]

    source = altered(params("ocr"), tmp_path, keep_the_head)
    with pytest.raises(Refused, match=r"does not determine the shape of data.*--input-shape"):
        onnx_session(source, tmp_path)
    session = onnx_session(source, tmp_path, input_shapes=[(None, None, 8)])
    assert session.get_outputs()[0].shape[2] == 5


@pytest.mark.parametrize("name", ["encoder_decoder", "ocr", "sequences", "tagger"])
def test_half_precision_runs_and_keeps_ids_and_lengths_wide(name, tmp_path):
    cudnn_convert.convert(params(name), tmp_path / "half-0000.params", dtype="float16")
    session = onnx_session(tmp_path / "half-0000.params", tmp_path, dtype="float16")
    feeds, expected = next(runs(name))
    feeds = {k: v if k in ("ids", "length") else v.astype(np.float16) for k, v in feeds.items()}
    for found, due in zip(session.run(None, feeds), expected, strict=True):
        assert_close(found, due, 1e-2)
