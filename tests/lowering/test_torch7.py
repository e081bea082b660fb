import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.formats.torch7.objects import Function
from tests.cases import assert_close, cases
from tests.formats.torch7.assembling import (
    batch_norm,
    chain,
    cudnn_rnn,
    forward,
    linear,
    module,
    onnx_session,
    recurrence,
    run,
    save,
    seq_lstm,
    window,
)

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


def each(*branches):
    return module("ConcatTable", *branches)


def sequencer(*layers):
    return module("Sequencer", module("Recursor", chain(*layers)))


@pytest.mark.parametrize(("recorded", "path"), RECORDED)
def test_the_model_gives_the_recorded_output(recorded, path, tmp_path):
    y = forward(path, tmp_path, recorded.probes["model.x"])
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)
    onnx.checker.check_model(tmp_path / "lowered.onnx", full_check=True)


ON_SEQUENCES = [
    (module("Narrow", dimension=1, index=2, length=-2), lambda x: x[1:-1]),
    (module("Narrow", dimension=-1, index=2, length=3), lambda x: x[..., 1:4]),
    (module("Select", dimension=1, index=-1), lambda x: x[-1]),
    (module("View", size=(-1, 6)), lambda x: x.view(-1, 6)),
    (module("View", size=(2, 3), numInputDims=1), lambda x: x.view(-1, 2, 3)),
    (module("View", size=(-1,), numInputDims=2), lambda x: x.flatten(1)),
    (module("Reshape", size=(-1, 3), batchMode=True), lambda x: x.view(len(x), -1, 3)),
    (module("Collapse", nInputDim=2), lambda x: x.flatten(1)),
    (module("Transpose", permutations=[[1, 3], [1, 2]]), lambda x: x.permute(1, 2, 0)),
    (module("Unsqueeze", pos=2, numInputDims=2), lambda x: x[:, :, None]),
    (chain(module("Unsqueeze", pos=1), module("Squeeze", dim=1)), lambda x: x),
    (module("Replicate", nfeatures=2, dim=2), lambda x: torch.stack([x, x], 1)),
    (module("SeqReverseSequence", dim=2), lambda x: x.flip(1)),
    (
        module("Padding", dim=1, pad=-2, nInputDim=2, value=0.5),
        lambda x: functional.pad(x, (0, 0, 2, 0), value=0.5),
    ),
    (module("Sum", dimension=-1), lambda x: x.sum(-1)),
    (module("Mean", dimension=1, nInputDims=2), lambda x: x.mean(1)),
    (module("Max", dimension=1), lambda x: x.amax(0)),
    (module("SoftMax"), lambda x: x.softmax(0)),
    (module("TemporalMaxPooling", kW=2, dW=1), lambda x: functional.max_pool1d(x.mT, 2, 1).mT),
    (module("Bottle", module("LogSoftMax"), nInputDim=2, nOutputDim=2), lambda x: x.log_softmax(2)),
    (sequencer(module("Normalize", p=2, eps=0)), lambda x: functional.normalize(x, dim=2)),
    (sequencer(module("Sum", dimension=1)), lambda x: x.sum(1)),
    (sequencer(module("View", size=(1, -1, 6))), lambda x: x[:, None]),
    (module("GatedLinearUnit"), functional.glu),
    (module("Dropout", p=0.25, v2=True), lambda x: x),
    (module("Dropout", p=0.25), lambda x: x * 0.75),
    (module("ELU", alpha=0.7), lambda x: functional.elu(x, 0.7)),
    (module("SoftPlus", beta=2), lambda x: functional.softplus(x, 2)),
    (module("Threshold", threshold=0.1, val=-2), lambda x: functional.threshold(x, 0.1, -2)),
    (module("RReLU", lower=0.1, upper=0.3), lambda x: functional.rrelu(x, 0.1, 0.3)),
    (module("SoftShrink", **{"lambda": 0.2}), lambda x: functional.softshrink(x, 0.2)),
    (module("Clamp", min_val=-0.2, max_val=0.3), lambda x: x.clamp(-0.2, 0.3)),
    (chain(each(module("Tanh"), module("Exp")), module("CDivTable")), lambda x: x.tanh() / x.exp()),
    (
        module("Concat", module("Abs"), module("Square"), dimension=3),
        lambda x: torch.cat([x.abs(), x * x], 2),
    ),
    (
        chain(each(module("Identity"), module("Tanh")), module("MM", transB=True)),
        lambda x: x @ x.tanh().mT,
    ),
    (
        chain(
            module("SplitTable", dimension=1),
            module("ReverseTable"),
            module("NarrowTable", offset=2, length=2),
            module("MapTable", module("Sigmoid")),
            module("JoinTable", dimension=2),
        ),
        lambda x: torch.cat([x[-2], x[-3]], 1).sigmoid(),
    ),
    (chain(module("SplitTable", dimension=2), module("CMaxTable")), lambda x: x.amax(1)),
    (
        chain(each(module("ReLU", inplace=True), module("Identity")), module("CAddTable")),
        lambda x: 2 * x.relu(),
    ),
]


@pytest.mark.parametrize(
    ("layer", "expected"), ON_SEQUENCES, ids=lambda value: getattr(value, "name", "")
)
def test_a_layer_on_sequences_of_any_length(layer, expected, lowered):
    model = lowered(layer, input_shapes=[(None, None, 6)])
    for x in (torch.randn(5, 3, 6), torch.randn(8, 2, 6)):
        assert_close(model(x), expected(x))


def test_layers_on_images_of_any_size(lowered):
    slopes, norm = torch.rand(3), nn.BatchNorm2d(3)
    pool = nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False)
    pairs = [
        (batch_norm("SpatialBatchNormalization", norm), norm),
        (
            module("SpatialAveragePooling", **window(pool), divide=True, count_include_pad=False),
            pool,
        ),
        (module("SpatialAdaptiveMaxPooling", H=1, W=1), nn.AdaptiveMaxPool2d(1)),
        (
            module("SpatialCrossMapLRN", size=3, alpha=0.5, beta=0.7, k=2),
            nn.LocalResponseNorm(3, 0.5, 0.7, 2),
        ),
        (module("SpatialUpSamplingNearest", scale_factor=2), nn.Upsample(scale_factor=2)),
        (
            module("SpatialReflectionPadding", pad_l=1, pad_r=2, pad_t=0, pad_b=3),
            nn.ReflectionPad2d((1, 2, 0, 3)),
        ),
        (module("PReLU", weight=slopes), lambda x: functional.prelu(x, slopes)),
        (module("CMul", weight=slopes.view(1, 3, 1, 1)), lambda x: x * slopes.view(3, 1, 1)),
        (module("cudnn.LogSoftMax"), lambda x: x.flatten(1).log_softmax(1).view_as(x)),
    ]
    model = lowered(each(*(layer for layer, _ in pairs)))
    for x in (torch.randn(2, 3, 6, 7), torch.randn(1, 3, 9, 8)):
        for y, (_, expected) in zip(model(x), pairs, strict=True):
            assert_close(y, expected(x))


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
        each(module("Bilinear"), module("Tanh", updateOutput=Function(8, b"", [None]))),
        module("SpatialDropout", p=0.5, stochastic_inference=True),
    )
    with pytest.raises(Refused, match=r"4 layers(.|\n)*--stacks-only") as caught:
        lowered(root)
    assert all(name in str(caught.value) for name in ("my.Warp", "Bilinear", "Lua code", "random"))


@pytest.mark.parametrize(
    "layer", [seq_lstm(nn.LSTM(5, 7)), module("SoftMax"), module("Padding", dim=1, pad=1)]
)
def test_what_would_mix_the_steps_of_a_loop_is_refused(layer, lowered):
    with pytest.raises(Refused, match=r"inside nn\.Sequencer"):
        lowered(sequencer(layer), input_shapes=[(None, None, None, 5)])


def test_a_container_that_holds_itself_is_refused(lowered):
    root = chain(module("Tanh"), module("Tanh"))
    root.get("modules")[3] = root
    with pytest.raises(Refused, match="contain themselves"):
        lowered(root)
