import itertools

import pytest

from cudnn_convert.rnn.evidence import Neighbours, ranked
from cudnn_convert.rnn.infer import shapes_that_fit
from cudnn_convert.rnn.stack import BufferShape
from tests.modules import CELLS, random_shape, torch_module

USUAL = {"biases": "both", "skip_input": False}


def usual_shapes(length, known):
    """With both biases and every matrix, as torch.nn's modules have them."""
    return shapes_that_fit(length, known | USUAL)


def length_of(shape):
    return sum(parameter.numel() for parameter in torch_module(shape).parameters())


@pytest.mark.parametrize("seed", range(12))
def test_the_true_shape_is_among_those_that_fit(seed):
    shape = BufferShape.of(random_shape(seed))
    found = usual_shapes(length_of(shape), {"proj_size": shape.proj_size})
    assert shape in found
    assert {length_of(other) for other in found[:5]} == {length_of(shape)}


def test_no_shape_is_missed():
    def length(cell, inputs, hidden, layers, ways):
        rows = {"lstm": 4, "gru": 3}.get(cell, 1) * hidden
        widths = [inputs] + [ways * hidden] * (layers - 1)
        return sum(ways * rows * (width + hidden + 2) for width in widths)

    every = itertools.product(CELLS, range(1, 120), range(1, 11), range(1, 9), (1, 2))
    due = {BufferShape(*sizes, ways == 2) for *sizes, ways in every if length(*sizes, ways) == 120}
    assert set(usual_shapes(120, {})) == due


@pytest.mark.parametrize(
    ("shape", "open_"),
    [
        (BufferShape("lstm", 5, 7, 2, True, 3), "proj_size"),
        (BufferShape("gru", 5, 7, 11), "num_layers"),
    ],
)
def test_a_projection_or_a_great_depth_is_solved_for(shape, open_):
    known = {key: value for key, value in vars(shape).items() if key not in (open_, "proj_size")}
    assert usual_shapes(length_of(shape), known) == [shape]


def test_huge_lengths_and_sizes():
    shape = BufferShape("lstm", 4096, 65536, 8, True)
    length = 2 * 4 * 65536 * (4096 + 7 * 2 * 65536 + 8 * (65536 + 2))
    assert shape in usual_shapes(length, {})
    assert usual_shapes(length, {"num_layers": 10**40}) == []


def narrowed(shape, neighbours, **known):
    candidates = usual_shapes(length_of(shape), known | {"proj_size": 0})
    assert len(candidates) > 1
    return Neighbours(neighbours).narrow(candidates, known)[0]


@pytest.mark.parametrize("head", [(14, 3), (3, 14)])
@pytest.mark.parametrize("front", [{"embed.W": (50, 5)}, {"in.W": (9, 5), "in.b": (5,)}])
def test_a_layer_on_each_side_settles_it(front, head):
    shape = BufferShape("lstm", 5, 7, 2, True)
    assert narrowed(shape, {**front, "out.W": head, "out.b": (3,)}) == [shape]


def test_a_head_settles_it_once_the_input_is_known():
    shape = BufferShape("gru", 8, 4, 1, True)
    head = {"out.W": (8, 30), "out.b": (30,)}
    assert len(narrowed(shape, head, input_size=8)) > 1
    shape = BufferShape("lstm", 8, 2, 6)
    assert narrowed(
        shape, {"out.W": (2, 30), "out.b": (30,)}, input_size=8, bidirectional=False
    ) == [shape]


@pytest.mark.parametrize(
    ("shape", "known", "neighbours"),
    [
        # The head takes mean and maximum pooling, which looks like two directions.
        (BufferShape("lstm", 30, 8), {"cell": "lstm"}, {"out.W": (16, 3), "out.b": (3,)}),
        # The number of classes happens to be another candidate's input size.
        (
            BufferShape("lstm", 5, 7),
            {},
            {"a.W": (7, 47), "a.b": (47,), "b.W": (47, 2), "b.b": (2,)},
        ),
        # The embedding feeds a convolution, and the head takes a flattened sequence.
        (
            BufferShape("lstm", 5, 7),
            {},
            {"embed": (50, 34), "c.W": (5, 34, 3), "c.b": (5,), "o.W": (70, 2), "o.b": (2,)},
        ),
        # The embedding and the head belong to another buffer.
        (
            BufferShape("lstm", 5, 7),
            {},
            {"embed": (50, 19), "o.W": (4, 2), "o.b": (2,), "x.W": (300,)},
        ),
    ],
)
def test_misleading_neighbours_do_not_exclude_the_true_shape(shape, known, neighbours):
    assert shape in narrowed(shape, neighbours, **known)


def test_the_name_ranks():
    shapes = usual_shapes(336, {"input_size": 8})
    for cell in ("lstm", "gru"):
        assert ranked(shapes, f"encoder/cudnn_{cell}/kernel", Neighbours({}))[0].cell == cell
