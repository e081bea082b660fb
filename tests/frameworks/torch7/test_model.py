import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.torch7.file.objects import LuaFunction
from tests.cases import assert_close, cases
from tests.frameworks.torch7.assembling import (
    chain,
    cudnn_rnn,
    forward,
    graph,
    linear,
    module,
    onnx_session,
    recurrence,
    run,
    save,
    seq_lstm,
    window,
)
from tests.frameworks.torch7.model_layers import LAYERS, RECORDING, each, numbers, sequencer

RECORDED = [
    pytest.param(recorded, path, id=f"{recorded}/{path.name}")
    for recorded in cases("torch7")
    for path in (recorded.entry, recorded.folder / "reference_gemm.t7")
    if path.exists()
]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def lowered(tmp_path):
    """Saves the objects, and gives the ONNX model as a function."""

    def lower(root, **options):
        session = onnx_session(save(root, tmp_path / "model.t7"), tmp_path, **options)
        return lambda *inputs: run(session, *inputs)

    return lower


@pytest.mark.parametrize(("recorded", "path"), RECORDED)
def test_the_model_gives_the_recorded_output(recorded, path, tmp_path):
    y = forward(path, tmp_path, recorded.probes["model.x"])
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)
    onnx.checker.check_model(tmp_path / "lowered.onnx", full_check=True)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_what_torch7_did_at_any_size(name, lowered):
    layer, shapes = LAYERS[name]
    free = tuple(first if first == second else None for first, second in zip(*shapes, strict=True))
    model, recorded = lowered(layer, input_shapes=[free]), np.load(RECORDING)
    for index, shape in enumerate(shapes, 1):
        assert_close(model(numbers(*shape)), recorded[f"{name}.{index}"])


def test_whether_a_free_axis_is_squeezed_can_be_open(lowered):
    root, x, shapes = module("Squeeze", dim=2), numbers(2, 1, 3), [(None, None, 3)]
    with pytest.raises(Refused, match="removes_axis"):
        lowered(root, input_shapes=shapes)
    assert_close(lowered(root, input_shapes=shapes, facts={"removes_axis": True})(x), x[:, 0])


def test_a_batch_axis_that_view_may_drop_is_open_only_where_it_matters(lowered):
    view, x, shapes = module("View", size=(2, 3)), torch.randn(1, 6), [(None, 6)]
    harmless = chain(view, module("Tanh"), module("Sum", dimension=1, nInputDims=2))
    assert_close(lowered(harmless, input_shapes=shapes)(x), x.view(1, 2, 3).tanh().sum(1))
    for layer in (module("SoftMax"), module("Sum", dimension=2)):
        with pytest.raises(Refused, match="adds_batch_axis"):
            lowered(chain(view, module("Tanh"), layer), input_shapes=shapes)
    lone = lowered(chain(view, module("SoftMax")), input_shapes=[(1, 6)])
    assert_close(lone(x), x.view(2, 3).softmax(1))


def test_no_rank_is_chosen_at_which_softmax_would_mix_the_batch(lowered):
    fields = {"weight": numbers(4, 10), "kW": 2, "dW": 1, "inputFrameSize": 5}
    with pytest.raises(Refused, match="--input-shape"):
        lowered(chain(module("TemporalConvolution", **fields), module("SoftMax")))


def test_ids_are_integers_from_one_and_the_last_step_is_selected(tmp_path):
    table, rnn, dense = nn.Embedding(11, 5, max_norm=1.5), nn.RNN(5, 7), nn.Linear(7, 3)
    root = chain(
        module("LookupTable", weight=table.weight.clone(), maxNorm=1.5),
        module("SplitTable", dimension=1),
        module("Sequencer", recurrence(rnn)),
        module("SelectTable", index=-1),
        linear(dense),
    )
    session, ids = onnx_session(save(root, tmp_path / "a.t7"), tmp_path), torch.randint(11, (6, 3))
    assert session.get_inputs()[0].type == "tensor(int64)"
    assert_close(run(session, ids + 1), dense(rnn(table(ids))[0][-1]))
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        run(session, ids * 0)


def test_a_mask_clears_output_and_state(lowered):
    table, lstm, dense = nn.Embedding(11, 5), nn.LSTM(5, 7), nn.Linear(7, 3)
    model = lowered(
        chain(
            module("LookupTableMaskZero", weight=table.weight),
            seq_lstm(lstm, maskzero=True),
            sequencer(module("MaskZero", linear(dense), nInputDim=1)),
        )
    )
    ids = torch.tensor([[4, 2, 0, 9, 1, 3]]).T
    before, after = (dense(lstm(table(part))[0]) for part in (ids[:2], ids[3:]))
    assert_close(model(ids), torch.cat([before, torch.zeros(1, 1, 3), after]))


def test_initial_states_are_inputs_whose_ranks_the_layers_settle(lowered):
    lstm, (h, c), x = nn.LSTM(5, 7), torch.randn(2, 3, 7), torch.randn(6, 3, 5)
    inputs = module("ParallelTable", *(module("Identity") for _ in range(3)))
    model = lowered(chain(inputs, seq_lstm(lstm)))
    assert_close(model(c, h, x), lstm(x, (h[None], c[None]))[0])


def test_a_graph_that_takes_a_table_apart_has_an_input_for_each_entry(lowered):
    first, second = nn.Linear(5, 2), nn.Linear(7, 2)
    x, y, z = torch.randn(3, 5), torch.randn(3, 7), torch.randn(3, 2)
    root = graph(
        ({"nSplitOutputs": 2}, 0),
        ({"selectindex": 1}, 1),
        ({"selectindex": 2}, 1),
        ({"module": chain(module("SelectTable", index=1), linear(first))}, 2),
        ({"module": chain(module("SelectTable", index=2), linear(second))}, 2),
        ({"module": module("CAddTable")}, 4, 5, 3),
    )
    assert_close(lowered(root)(x, y, z), first(x) + second(y) + z)


def test_two_directions_over_a_table_of_steps(lowered):
    ahead, behind = nn.RNN(5, 7), nn.RNN(5, 7)
    turned = (
        module("ReverseTable"),
        module("Sequencer", recurrence(behind)),
        module("ReverseTable"),
    )
    both = each(module("Sequencer", recurrence(ahead)), chain(*turned))
    merge = sequencer(module("JoinTable", dimension=1, nInputDims=1))
    model = lowered(module("BiSequencer", chain(both, module("ZipTable"), merge)))
    x = torch.randn(6, 3, 5)
    assert_close(model(x), torch.cat([ahead(x)[0], behind(x.flip(0))[0].flip(0)], 2))


def test_steps_that_are_tables_become_one_input_per_entry(lowered):
    dense, rnn = nn.Linear(2, 3), nn.RNN(7, 5)
    inputs = module("ParallelTable", module("OneHot", outputSize=4), linear(dense))
    model = lowered(sequencer(inputs, module("JoinTable", dimension=2), recurrence(rnn)))
    ids, x = torch.randint(4, (6, 3)), torch.randn(6, 3, 2)
    assert_close(model(ids + 1, x), rnn(torch.cat([functional.one_hot(ids, 4), dense(x)], 2))[0])


def test_a_model_that_was_called_step_by_step_takes_all_steps(lowered):
    rnn, dense, x = nn.RNN(5, 7), nn.Linear(7, 2), torch.randn(6, 3, 5)
    assert_close(lowered(chain(recurrence(rnn), linear(dense)))(x), dense(rnn(x)[0]))


def test_views_that_a_language_model_resizes_stay_free(lowered):
    table, lstm, dense = nn.Embedding(11, 5), nn.LSTM(5, 7, batch_first=True), nn.Linear(7, 11)
    views = {"view1": module("View", size=(50, -1)), "view2": module("View", size=(5, 10, -1))}
    cell = seq_lstm(lstm, input_dim=5)
    cell.name = "nn.LSTM"
    lookup = module("LookupTable", weight=table.weight)
    net = chain(lookup, cell, views["view1"], linear(dense), views["view2"])
    model, ids = lowered(module("LanguageModel", net=net, **views)), torch.randint(11, (3, 6))
    assert_close(model(ids + 1), dense(lstm(table(ids))[0]))


def test_the_shape_is_asked_for_only_where_the_layers_leave_it_open(lowered):
    dense, x = nn.Linear(5, 3), torch.randn(2, 4, 5)
    root = module("Bottle", linear(dense), nInputDim=2, nOutputDim=2)
    with pytest.raises(Refused, match="--input-shape"):
        lowered(root)
    assert_close(lowered(root, input_shapes=[(None, None, 5)])(x), dense(x))
    assert_close(lowered(linear(dense), input_shapes=[(5,)])(x[0, 0]), dense(x[0, 0]))
    with pytest.raises(Refused, match="Check --input-shape"):
        lowered(linear(dense), input_shapes=[(None, None, 5)])


def test_among_several_models_the_user_chooses(lowered):
    gru, x = nn.GRU(5, 7), torch.randn(6, 3, 5)
    root = {"my.encoder": cudnn_rnn(gru), "loss": module("MSECriterion")}
    assert_close(lowered(root)(x), gru(x)[0])
    root["decoder"] = cudnn_rnn(nn.LSTM(7, 3))
    with pytest.raises(Refused, match=r"--model decoder, --model my\.encoder"):
        lowered(root)
    assert_close(lowered(root, model="my.encoder")(x), gru(x)[0])
    with pytest.raises(UsageError, match="names no module"):
        lowered(root, model="encoder")


def test_every_unsupported_layer_is_named(lowered):
    root = chain(
        module("my.Warp"),
        each(module("Bilinear"), module("Tanh", updateOutput=LuaFunction(8, b"", [None]))),
        module("SpatialDropout", p=0.5, stochastic_inference=True),
    )
    with pytest.raises(Refused, match=r"4 layers(.|\n)*--stacks-only") as caught:
        lowered(root)
    assert all(name in str(caught.value) for name in ("my.Warp", "Bilinear", "Lua code", "random"))


def test_a_cell_of_the_users_own_runs_in_a_scan(lowered):
    table, dense = nn.Embedding(11, 7), nn.Linear(7, 7)
    terms = module("ParallelTable", module("LookupTable", weight=table.weight), linear(dense))
    step = chain(terms, module("CAddTable"), module("SoftSign"))
    model = lowered(sequencer(module("Recurrence", step, outputSize=[7])))
    ids, steps = torch.randint(11, (6, 3)), [torch.zeros(3, 7)]
    for row in ids:
        steps.append(functional.softsign(table(row) + dense(steps[-1])))
    assert_close(model(ids + 1), torch.stack(steps[1:]))


def test_recurrent_has_a_first_step_of_its_own(lowered):
    rnn, start, x = nn.RNN(5, 7), torch.randn(7), torch.randn(6, 3, 5)
    driven = module("Linear", weight=rnn.weight_ih_l0, bias=rnn.bias_ih_l0)
    initial, step = (
        chain(driven, module("Add", bias=start), module("Tanh")),
        recurrence(rnn).child(),
    )
    model = lowered(sequencer(module("Recurrent", step, initialModule=initial)))
    first = (functional.linear(x[:1], rnn.weight_ih_l0, rnn.bias_ih_l0) + start).tanh()
    assert_close(model(x), torch.cat([first, rnn(x[1:], first)[0]]))
    assert_close(model(x[:1]), first)


def test_a_language_model_in_both_directions_does_not_see_the_step_itself(lowered):
    ahead, behind, x = nn.RNN(5, 7), nn.RNN(5, 7), torch.randn(6, 3, 5)
    turned = chain(module("ReverseTable"), sequencer(recurrence(behind)), module("ReverseTable"))
    merge = chain(module("ZipTable"), sequencer(module("JoinTable", dimension=2)))
    model = lowered(module("BiSequencerLM", sequencer(recurrence(ahead)), turned, merge))
    zeros = torch.zeros(1, 3, 7)
    before = torch.cat([zeros, ahead(x[:-1])[0]])
    after = torch.cat([behind(x[1:].flip(0))[0].flip(0), zeros])
    assert_close(model(x), torch.cat([before, after], 2))


def test_a_loop_over_sequences_and_views_beside_its_cell(lowered):
    words, sentences, x = nn.LSTM(5, 7), nn.RNN(7, 4), torch.randn(6, 2, 3, 5)
    last, flat = module("Select", dimension=1, index=-1), module("View", size=(-1,))
    model = lowered(sequencer(seq_lstm(words), last, recurrence(sentences), flat))
    assert_close(model(x), sentences(torch.stack([words(s)[0][-1] for s in x]))[0].flatten(1))


def test_a_state_that_outlives_a_step_of_an_outer_loop_is_refused(lowered):
    with pytest.raises(Refused, match="outer loop"):
        lowered(sequencer(seq_lstm(nn.LSTM(5, 7), _remember="both")))


@pytest.mark.parametrize("name", ["DataParallelTable", "MapTable"])
def test_copies_of_a_stack_are_no_layers(name, lowered):
    gru, x = nn.GRU(5, 7), torch.randn(6, 3, 5)
    root = module(name, cudnn_rnn(gru), cudnn_rnn(gru))
    if name == "MapTable":
        root = chain(each(module("Identity"), module("Identity")), root, module("CMaxTable"))
    assert_close(lowered(root)(x), gru(x)[0])


def test_a_view_whose_sizes_include_the_batch(lowered, tmp_path):
    x, shapes = torch.randn(6, 4), [(None, 4)]
    root = chain(module("View", size=(2, 3, 4)), module("Sum", dimension=1))
    source = save(root, tmp_path / "a.t7")
    with pytest.raises(Refused, match="adds_batch_axis"):
        onnx_session(source, tmp_path, input_shapes=shapes)
    model = lowered(root, input_shapes=shapes, facts={"adds_batch_axis": False})
    assert_close(model(x), x.view(2, 3, 4).sum(0))
    root = chain(module("View", size=(2, 3, 4), output=x.view(2, 3, 4)), root.children()[1])
    assert_close(lowered(root, input_shapes=shapes)(x), x.view(2, 3, 4).sum(0))


def test_parts_of_one_tensor_are_changed_in_place_one_by_one(lowered):
    branches = (module("ReLU", inplace=True), module("ELU", inplace=True))
    root = chain(module("SplitTable", dimension=2), module("ParallelTable", *branches))
    x = torch.randn(3, 2, 4)
    first, second = lowered(root, input_shapes=[(None, 2, 4)])(x)
    assert_close(first, x[:, 0].relu())
    assert_close(second, functional.elu(x[:, 1]))


IN_PLACE, TWICE = module("ReLU", inplace=True), module("Tanh")


@pytest.mark.parametrize(
    "root",
    [
        each(module("GradientReversal"), IN_PLACE),
        each(module("SplitTable", dimension=2), IN_PLACE),
        each(module("Identity"), sequencer(IN_PLACE)),
        each(module("Identity"), module("Bottle", IN_PLACE, nInputDim=2, nOutputDim=2)),
        each(TWICE, chain(module("Abs"), TWICE)),
        sequencer(recurrence(nn.RNN(5, 5)), IN_PLACE),
        chain(module("Replicate", nfeatures=2), module("ELU", inplace=True)),
        sequencer(*[recurrence(nn.RNN(5, 5))] * 2),
    ],
)
def test_what_reads_overwritten_memory_is_refused(root, lowered):
    with pytest.raises(Refused, match="overwrit"):
        lowered(root, input_shapes=[(None, None, 5)])


def test_a_pooling_window_outside_the_input_is_refused(lowered):
    pool, x = nn.MaxPool2d(1, 2, ceil_mode=True), torch.randn(1, 2, 5, 5)
    root = module("SpatialMaxPooling", **window(pool))
    assert_close(lowered(root, input_shapes=[x.shape])(x), pool(x))
    with pytest.raises(Refused, match="can be empty"):
        lowered(root, input_shapes=[(1, 2, 5, 6)])


@pytest.mark.parametrize("layer", [module("SoftMax"), module("Padding", dim=1, pad=1)])
def test_what_would_mix_the_steps_of_a_loop_is_refused(layer, lowered):
    with pytest.raises(Refused, match=r"inside nn\.Sequencer"):
        lowered(sequencer(layer), input_shapes=[(None, None, None, 5)])


def test_a_container_that_holds_itself_is_refused(lowered):
    root = chain(module("Tanh"), module("Tanh"))
    root.get("modules")[3] = root
    with pytest.raises(Refused, match="contain themselves"):
        lowered(root)
