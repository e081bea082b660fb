"""The v2 container, and damaged files of both versions."""

import random

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert import CheckFailed, ConvertError, UnreadableSource
from cudnn_convert.containers.probe import Probe
from cudnn_convert.containers.protobuf import field_header
from cudnn_convert.frameworks.cntk import CNTK
from cudnn_convert.frameworks.cntk.file import encode as encoding
from cudnn_convert.frameworks.cntk.file.schema import Dims
from tests.cases import assert_recorded_outputs, case, cases
from tests.frameworks.cntk.recorded import FOLDER, altered, document_of, functions, model

SMALL = case("cntk/lstm_uni_1")


@pytest.mark.parametrize("name", ["float16", "float64", "trainer_checkpoint", "split_payload"])
def test_an_untouched_document_is_written_as_cntk_wrote_it(name, tmp_path):
    source = case(f"cntk/{name}").entry
    encoding.encode(document_of(source), tmp_path / "copy", split=name == "split_payload")
    assert (tmp_path / "copy").read_bytes() == source.read_bytes()


def test_past_protobufs_limit_the_tensors_follow_the_message(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PROTOBUF_LIMIT", 1000)
    cudnn_convert.convert(SMALL.entry, tmp_path / "out.cntk")
    assert (tmp_path / "out.cntk").read_bytes().startswith(b"ktnc")
    assert_recorded_outputs(SMALL, tmp_path / "out.cntk", tmp_path)


def test_a_large_payload_is_mapped():
    weights = cudnn_convert.load(case("cntk/lstm_bi_3").entry).stacks[0].layers[0][0].w.load()
    while isinstance(weights, np.ndarray):
        weights = weights.base
    assert type(weights.obj).__name__ == "mmap"


def test_other_protobuf_files_are_not_claimed():
    others = [
        path for c in cases("onnx", "tensorflow", "tf2export") for path in c.folder.rglob("*")
    ]
    assert others
    assert not any(CNTK.recognise(Probe(path)) for path in others)


@pytest.mark.parametrize("name", ["lstm_uni_1", "lstm_bi_3", "split_payload", "legacy_v1"])
def test_every_cut_is_unreadable(name, tmp_path):
    data = case(f"cntk/{name}").entry.read_bytes()
    for length in [*range(1, len(data), len(data) // 40), len(data) - 1]:
        (tmp_path / f"{length}").write_bytes(data[:length])
        with pytest.raises(UnreadableSource):
            cudnn_convert.load(tmp_path / f"{length}")


def alias_of_itself(document):
    (node,) = functions(document, 49)
    node.update(op=62, inputs=[f"{node['uid']}_Output_0"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(root="nothing"), "root is missing"),
        (lambda d: d.pop("inputs"), "no 'inputs'"),
        (lambda d: d["inputs"].pop(), "which it does not hold"),
        (lambda d: d["inputs"].append(dict(d["inputs"][0])), "twice"),
        (lambda d: [v.pop("value", 0) for v in d["inputs"]], "values of .* are missing"),
        (lambda d: functions(d, 49)[0].update(name=7), "not text"),
        (lambda d: functions(d, 49)[0]["attributes"].update(hiddenSize=0), "no units"),
        (lambda d: d["inputs"][0].update(uid=d["root"]), "twice"),
        (lambda d: functions(d, 49)[0]["attributes"].update(numLayers=2**60), "past the limit"),
        (alias_of_itself, "stands for itself"),
    ],
)
def test_a_broken_graph_is_named(change, cause, tmp_path):
    with pytest.raises(UnreadableSource, match=cause):
        cudnn_convert.load(altered(SMALL.entry, tmp_path / "model", change))


def test_a_shape_must_match_its_payload(tmp_path):
    data = SMALL.entry.read_bytes()
    (tmp_path / "model").write_bytes(data.replace(b"\x0a\x02\x07\x38", b"\x0a\x02\x7f\x7f"))
    with pytest.raises(UnreadableSource, match=r"shape \[127, 127\] holds 1,568 bytes"):
        cudnn_convert.load(tmp_path / "model")


def test_deep_nesting_is_past_a_limit(tmp_path):
    value = b"\x42\x80\x40" + bytes(8192)
    for _ in range(5000):
        vector = field_header(1, len(value)) + value
        value = b"\x10\x09" + field_header(11, len(vector)) + vector
    entry = b"\x0a\x04root" + field_header(2, len(value)) + value
    (tmp_path / "model").write_bytes(b"\x08\x02" + field_header(2, len(entry)) + entry)
    with pytest.raises(UnreadableSource, match="nesting"):
        cudnn_convert.load(tmp_path / "model")


def mutate(document, dice):
    """Rewires, retypes or drops one entry, so that the file still parses."""
    records = [*document["inputs"], *document["primitive_functions"]]
    records += [record["attributes"] for record in records if record.get("attributes")]
    record = dice.choice(records)
    key = dice.choice(list(record))
    kin = [other[key] for other in records if key in other]
    if key == "inputs" and record[key]:
        record[key][dice.randrange(len(record[key]))] = dice.choice([u for k in kin for u in k])
    elif dice.random() < 0.2:
        del record[key]
    else:
        record[key] = dice.choice([*kin[:6], dice.choice(kin), dice.randrange(99), "", Dims([3])])


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_model_gets_a_clean_answer(seed, tmp_path):
    dice = random.Random(seed)
    sources = [model("tagger"), model("inside_blocks"), case("cntk/nested_block").entry]
    for index in range(30):
        source = altered(dice.choice(sources), tmp_path / f"{index}", lambda d: mutate(d, dice))
        name, layout = dice.choice([("a.cntk", "gemm"), ("a.cntk", "cudnn"), ("a.onnx", "gemm")])
        try:
            cudnn_convert.convert(source, tmp_path / name, layout=layout, force=True)
        except ConvertError as fault:
            assert not isinstance(fault, CheckFailed)


def test_altered_bytes_get_a_clean_answer(tmp_path):
    dice, refused = random.Random(0), 0
    for index in range(120):
        data = bytearray(dice.choice([FOLDER / "stacked.dnn", model("stacked")]).read_bytes())
        data[dice.randrange(len(data))] = dice.choice([0, 0x7F, 0x80, 0xFF])
        (tmp_path / f"{index}").write_bytes(data)
        try:
            cudnn_convert.convert(tmp_path / f"{index}", tmp_path / "out.npz", force=True)
        except ConvertError:
            refused += 1
    assert 0 < refused < 120
