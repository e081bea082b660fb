import numpy as np
import pytest

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    find_cells,
    group_cells,
    read_cell,
)
from cudnn_convert.frameworks.tensorflow.file.training_state import lone_averages, training_state


def tensors(shapes):
    return {name: Tensor.of(np.zeros(shape, np.float32)) for name, shape in shapes.items()}


def lstms(*scopes):
    leaves = {"kernel": (14, 28), "bias": (28,)}
    return tensors({f"{scope}/{leaf}": shape for scope in scopes for leaf, shape in leaves.items()})


@pytest.mark.parametrize(
    ("scope", "name", "place", "towers"),
    [
        ("lm/rnn/multi_rnn_cell/cell_10/lstm_cell", "lm/rnn", (10, 0), False),
        ("RNN/MultiRNNCell/Cell1/LSTMCell", "RNN", (1, 0), False),
        ("BiRNN_BW/BasicLSTMCell", "BiRNN", (0, 1), False),
        ("enc/bw/multi_rnn_cell/cell_1/lstm_cell", "enc", (1, 1), True),
        ("enc/cell_1/bidirectional_rnn/bw/lstm_cell", "enc", (1, 1), False),
        ("stack_bidirectional_rnn/cell_2/fw/lstm_cell", "stack_bidirectional_rnn", (2, 0), False),
        ("lstm_fused_cell_1", "lstm_fused_cell_1", (0, 0), False),
        ("rnn/encoder", "rnn", (0, 0), False),
        ("enc/bw/mine", "enc", (0, 1), False),
        ("fw_lstm", "fw_lstm", (0, 0), False),
    ],
)
def test_a_scope_places_its_cell(scope, name, place, towers):
    (group,) = group_cells(find_cells(lstms(scope)))
    assert (group.name, list(group.cells), group.towers) == (name, [place], towers)


def test_a_dense_layer_of_an_lstms_shape_is_no_cell():
    assert not find_cells(lstms("dense", "rnn/dense", "rnn/output_projection_wrapper", "lstm_out"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cell/lstm_cell/state/gamma": (7,)}, "also has"),
        ({"cell/lstm_cell/w_i_diag": (7,)}, "lacks"),
    ],
)
def test_a_cell_with_more_or_less_is_refused(change, cause):
    found = lstms("cell/lstm_cell") | tensors(change)
    with pytest.raises(Refused, match=cause):
        read_cell(find_cells(found)[0], found, 1.0)


def test_slots_are_told_from_weights():
    slots = ["a/kernel/Adam_1", "train/a/kernel/Mine", "training/Adam/a/kernel/m", "global_step"]
    weights = {"a/kernel": (2, 3), "a/kernel/scale": (3,), "b/a/kernel": (2, 3)}
    assert training_state(tensors(weights | dict.fromkeys(slots, (2, 3)))) == set(slots)


def test_the_averages_of_a_hand_written_batch_normalisation_are_weights():
    assert not training_state(tensors({"bn/bn/moments/Squeeze_1/ExponentialMovingAverage": (3,)}))


def test_averages_stand_in_only_for_absent_weights():
    average = {"w/ExponentialMovingAverage": (2, 3)}
    assert lone_averages(tensors(average)) == {"w": "w/ExponentialMovingAverage"}
    assert not lone_averages(tensors(average | {"w": (2, 3)}))
