import shlex
from pathlib import Path

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.checkpoint.buffers import USUAL_PACKING, read_buffer
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_recorded_outputs, case


def refusal(recorded, folder, **options):
    with pytest.raises(cudnn_convert.Refused) as failure:
        cudnn_convert.convert(recorded.entry, folder / "out.npz", **options)
    first, *lines = str(failure.value).split("\n")
    return first, [shlex.split(line)[1::2] for line in lines]


def test_one_answer_is_used_with_one_warning(tmp_path):
    recorded, facts = case("raw/lstm_1layer"), {"input_size": 5, "biases": "both", "cell": "lstm"}
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path, facts)
    (warning,) = report.warnings
    assert warning.kind == "inferred"
    assert "392 values with cell=lstm input_size=5" in warning.message
    assert "1 to 8 layers" in warning.message
    origins = report.stacks[0].origins
    assert (origins["input_size"], origins["hidden_size"]) == ("given", "inferred")
    assert "--strict" in refusal(recorded, tmp_path, facts=facts, strict=True)[0]


def test_a_projection_is_solved_for(tmp_path):
    recorded = case("raw/bilstm_projection")
    facts = {key: value for key, value in recorded.facts.items() if key != "proj_size"}
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path, facts)
    assert report.stacks[0].origins["proj_size"] == "inferred"


def test_several_answers_come_as_flags_that_work(tmp_path):
    recorded = case("raw/lstm_1layer")
    _, choices = refusal(recorded, tmp_path)
    assert len(choices) == 6
    for facts in choices:
        assert not cudnn_convert.convert(
            recorded.entry, tmp_path / "o.npz", facts=facts, force=True
        ).warnings


def test_tanh_against_relu_is_never_inferred(tmp_path):
    recorded = case("raw/birelu_2layer")
    sizes = {key: value for key, value in recorded.facts.items() if key != "cell"}
    sizes["biases"] = "both"
    (stack,) = cudnn_convert.convert(recorded.entry, tmp_path / "out.npz", facts=sizes).stacks
    assert (stack.cell, stack.origins["cell"]) == ("rnn", "unknown")
    with pytest.raises(cudnn_convert.Refused, match="--set weights:cell=rnn_tanh"):
        cudnn_convert.convert(
            recorded.entry, tmp_path / "o.onnx", facts=sizes, assume_defaults=True
        )
    assert_recorded_outputs(recorded, recorded.entry, tmp_path, sizes | {"activation": "relu"})


def test_wrong_facts_get_their_length_and_the_nearest_fit(tmp_path):
    recorded = case("raw/lstm_1layer")
    first, choices = refusal(recorded, tmp_path, facts=recorded.facts | {"hidden_size": 8})
    assert "392 values, but a 1-layer lstm of 8 units on 5 inputs takes 480" in first
    assert "hidden_size=7" in choices[0]


@pytest.mark.parametrize("key", ["input_size", "hidden_size", "num_layers", "proj_size"])
def test_absurd_facts(tmp_path, key):
    recorded = case("raw/lstm_1layer")
    first, _ = refusal(recorded, tmp_path, facts=recorded.facts | {key: 10**4000})
    assert "fewer than one of the sizes given" in first


def test_too_short_for_any_stack(tmp_path):
    np.save(tmp_path / "w.npy", np.zeros(0, np.float32))
    (buffer,) = cudnn_convert.load(tmp_path / "w.npy").buffers
    assert "fit no shape" in buffer.problem


def read(name, **neighbours):
    def unloadable(shape):
        return Tensor(np.dtype("f4"), shape, pytest.fail)

    facts, checkpoint = Facts(), Checkpoint(Path("model.zip"))
    others = {key: unloadable(shape) for key, shape in neighbours.items()}
    read_buffer(
        checkpoint, name, unloadable((392,)), facts, stated=USUAL_PACKING, neighbours=others
    )
    return checkpoint, facts.notes


def test_neighbours_are_named_as_evidence():
    checkpoint, (note,) = read("gru.W", embed_w=(50, 5), out_w=(7, 3), out_b=(3,))
    assert checkpoint.stacks[0].shape == Shape("lstm", 5, 7)
    assert "embed_w [50, 5] gives 5 values and out_w [7, 3] takes 7" in note.message


def test_a_name_decides_nothing_and_is_quoted():
    (buffer,) = read("my lstm; W")[0].buffers
    assert "--set 'my lstm; W:cell=lstm'" in buffer.problem.split("\n")[1]
