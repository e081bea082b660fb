import collections
import pickle
import pickletools
import sys
import types

import numpy as np
import pytest
from torch import nn

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from tests.cases import assert_recorded_outputs, case, convertible
from tests.frameworks.torch7.assembling import chain, module, save, seq_lstm

RECORDED = case("crosstalk/birnn_from_cudnn")


@pytest.fixture
def rnn_args(monkeypatch):
    """The named tuple under the name that CNTK gives it, so that pickle itself can be the judge."""
    module = types.ModuleType("cntk.contrib.crosstalk")
    fields = "fw_W fw_H fw_b bw_W bw_H bw_b"
    module.RnnArgs = collections.namedtuple("RnnArgs", fields, module=module.__name__)
    for name in ("cntk", "cntk.contrib", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    return module.RnnArgs


@pytest.mark.parametrize("recorded", convertible("crosstalk"), ids=str)
def test_torch_gives_the_recorded_output(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    assert [stack.name for stack in report.stacks] == [recorded.stacks[0]["name"]]


@pytest.mark.filterwarnings("ignore:numpy.core is deprecated")
@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_is_read(protocol, rnn_args, tmp_path):
    path = tmp_path / "3_birnn.pkl"
    path.write_bytes(pickle.dumps(pickle.loads(RECORDED.entry.read_bytes()), protocol))
    assert_recorded_outputs(RECORDED, path, tmp_path)


@pytest.mark.filterwarnings("ignore:numpy.core is deprecated")
def test_the_written_pickle_holds_what_crosstalk_wrote(rnn_args, tmp_path):
    cudnn_convert.convert(RECORDED.entry, tmp_path / "packed.cntk", layout="cudnn")
    cudnn_convert.convert(tmp_path / "packed.cntk", tmp_path / "0_birnn.pkl", to="crosstalk")
    ours, theirs = (path.read_bytes() for path in (tmp_path / "0_birnn.pkl", RECORDED.entry))
    assert isinstance(pickle.loads(ours), rnn_args)
    assert all(map(np.array_equal, pickle.loads(ours), pickle.loads(theirs)))
    used, known = (
        {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
        for data in (ours, theirs)
    )
    assert used == known


def test_a_name_that_crosstalk_cannot_load_is_a_warning(tmp_path):
    report = cudnn_convert.convert(RECORDED.entry, tmp_path / "birnn.pkl")
    assert [note.kind for note in report.notes] == ["caution"]


@pytest.mark.parametrize("name", ["lstm_uni_1", "lstm_bi_3", "gru_bi_2", "two_stacks"])
def test_any_other_stack_is_refused(name, tmp_path):
    with pytest.raises(Refused, match="crosstalk holds one"):
        cudnn_convert.convert(
            case(f"cntk/{name}").entry, tmp_path / "0_a.pkl", to="crosstalk", stacks_only=True
        )


def test_a_fetched_gru_is_refused(rnn_args, tmp_path):
    half = [np.ones(shape, "f") for shape in ((5, 12), (4, 12), (12,))]
    (tmp_path / "0_gru.pkl").write_bytes(pickle.dumps(rnn_args(*half, *half), 3))
    with pytest.raises(Refused, match="not an LSTM's"):
        cudnn_convert.load(tmp_path / "0_gru.pkl")


def test_missing_arrays_and_watched_outputs_are_named(rnn_args, tmp_path):
    (tmp_path / "0_none.pkl").write_bytes(pickle.dumps(rnn_args(*[None] * 6), 3))
    with pytest.raises(UnreadableSource, match="six arrays"):
        cudnn_convert.load(tmp_path / "0_none.pkl")
    with pytest.raises(UnreadableSource, match="watched output"):
        cudnn_convert.load(next(RECORDED.folder.glob("*_out.pkl")), source_format="crosstalk")


def test_directions_in_the_other_order_are_refused(tmp_path):
    ahead, behind = (seq_lstm(nn.LSTM(5, 7)) for _ in "ab")
    turned = chain(module("SeqReverseSequence", dim=1), behind, module("SeqReverseSequence", dim=1))
    source = save(module("Concat", turned, ahead, dimension=3), tmp_path / "a.t7")
    with pytest.raises(Refused, match="backward direction first"):
        cudnn_convert.convert(source, tmp_path / "0_birnn.pkl", to="crosstalk")
