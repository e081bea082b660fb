import os
from pathlib import Path

import msgpack
import pytest
import torch

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.frameworks.flax import file
from tests.cases import assert_close, assert_recorded_outputs, case
from tests.frameworks.exported import Trials
from tests.frameworks.torch7.assembling import chain, module, save

TRAIN_STATE = case("flax/train_state")


def test_cells_give_flaxs_outputs(tmp_path):
    report = assert_recorded_outputs(TRAIN_STATE, TRAIN_STATE.entry, tmp_path)
    assert [stack.name for stack in report.stacks] == ["back", "both", "relu"]
    assert report.modules == {"out": "nn.Linear(4, 4)"}


def test_the_cells_arguments_are_open(tmp_path):
    with pytest.raises(Refused, match=r"(?s)activation_fn.*gate_fn.*residual"):
        cudnn_convert.convert(TRAIN_STATE.entry, tmp_path / "out.pt")


def test_torchs_weights_become_what_flax_saved(tmp_path):
    cudnn_convert.convert(TRAIN_STATE.entry, tmp_path / "torch.npz", facts=TRAIN_STATE.facts)
    report = cudnn_convert.convert(tmp_path / "torch.npz", tmp_path / "out.msgpack")
    saved = msgpack.unpackb(TRAIN_STATE.entry.read_bytes())
    assert msgpack.unpackb((tmp_path / "out.msgpack").read_bytes()) == {"params": saved["params"]}
    assert report.stacks[0].usage == "nn.RNN(nn.GRUCell(4), reverse=True, keep_order=True)"
    assert "msgpack_restore(open('out.msgpack'" in report.notes[-1].message


def test_an_embeddings_max_norm_is_applied_to_its_table(tmp_path):
    table = torch.nn.Embedding(9, 4)
    root = module("LookupTable", weight=table.weight.clone(), maxNorm=1.5)
    save(chain(root), tmp_path / "in.t7")
    cudnn_convert.convert(tmp_path / "in.t7", tmp_path / "out.msgpack")
    (found,) = file.read_leaves(tmp_path / "out.msgpack").values()
    table.max_norm = 1.5
    assert_close(found.load(), table(torch.arange(9)).detach())


def test_a_dropped_number_is_in_the_report(tmp_path):
    tree = msgpack.unpackb(TRAIN_STATE.entry.read_bytes()) | {"mean": -4.25}
    (tmp_path / "in.msgpack").write_bytes(msgpack.packb(tree))
    assert "mean=-4.25" in str(cudnn_convert.inspect(tmp_path / "in.msgpack").notes[0])


def test_deep_stacks_and_chunks_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "CHUNK_BYTES", 40)
    recorded, path = case("raw/bilstm_3layer"), tmp_path / "out.msgpack"
    cudnn_convert.convert(recorded.entry, path, facts=recorded.facts)
    assert b"__msgpack_chunked_array__" in path.read_bytes()
    assert_recorded_outputs(recorded, path, tmp_path, facts={}, assume_defaults=True)


def test_what_the_source_leaves_open_is_not_stated(tmp_path):
    report = cudnn_convert.convert(case("chainer/snapshot_npz").entry, tmp_path / "out.msgpack")
    assert report.stacks[1].usage == "nn.RNN(nn.SimpleCell(3, activation_fn=...))"


@pytest.mark.parametrize(
    ("name", "cause"), [("paddle/stacks", "a projection"), ("chainer/cells/unbiased_gru", "reset")]
)
def test_cells_that_flax_lacks_are_refused(name, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(case(name).entry, tmp_path / "out.msgpack")


def test_a_cell_with_a_part_missing_is_refused(tmp_path):
    tree = msgpack.unpackb(TRAIN_STATE.entry.read_bytes())
    del tree["params"]["back"]["cell"]["hn"]["bias"]
    (tmp_path / "in").write_bytes(msgpack.packb(tree))
    with pytest.raises(Refused, match="lacks back/cell/hn/bias"):
        cudnn_convert.convert(tmp_path / "in", tmp_path / "out.pt", assume_defaults=True)


def test_half_a_file_is_unreadable(tmp_path):
    data = TRAIN_STATE.entry.read_bytes()
    (tmp_path / "half").write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableSource, match="cut off"):
        cudnn_convert.load(tmp_path / "half")


@pytest.mark.skipif("FLAX_PYTHON" not in os.environ, reason="FLAX_PYTHON is not set")
def test_in_flax(tmp_path):
    trials = Trials(tmp_path)
    for name in ("chainer/n_step", "paddle/cells", "keras/plain_hard_sigmoid"):
        trials.add_stacks(case(name), ".msgpack")
    trials.add_layers(FORMATS["flax"])
    trials.check("FLAX_PYTHON", Path(__file__).parent / "run_in_flax.py")
