from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.torch7.file.objects import Encoding, TensorView
from cudnn_convert.frameworks.torch7.rewrite import rewriter
from cudnn_convert.frameworks.torch7.rewrite.rewriter import check_structure
from tests.cases import assert_close, assert_recorded_outputs, case, cases
from tests.frameworks.torch7.assembling import (
    IN_CEIL_MODE,
    SOFTMAX_SHAPES,
    WINDOWS,
    batch_brnn,
    chain,
    cudnn_rnn,
    forward,
    instances,
    linear,
    load,
    log_softmax_of_samples,
    lua,
    module,
    recurrence,
    save,
    seq_lstm,
    window,
    windowed,
)
from tests.modules import output_of, sequence

EXACT = [recorded for recorded in cases("torch7") if not recorded.refuse]


def rewritten(source, tmp_path, name="out.t7", **options):
    """`source` is a path, or the objects to save."""
    path = source if hasattr(source, "exists") else save(source, tmp_path / "source.t7")
    report = cudnn_convert.convert(path, tmp_path / name, force=True, **options)
    assert report.checked == ["parameters", "structure"]
    return tmp_path / name, report


def warnings(report):
    return [note.kind for note in report.notes if note.is_warning]


@pytest.mark.parametrize("recorded", EXACT, ids=str)
def test_there_and_back_the_model_gives_the_recorded_output(recorded, tmp_path):
    on_cpu, _ = rewritten(recorded.entry, tmp_path)
    assert b"Cuda" not in on_cpu.read_bytes()
    assert b"cudnn." not in on_cpu.read_bytes()
    on_gpu, _ = rewritten(on_cpu, tmp_path, "gpu.t7", layout="cudnn")
    assert {stack.layout for stack in cudnn_convert.load(on_gpu).stacks} <= {"cudnn"}
    for path in (on_cpu, on_gpu):
        y = forward(path, tmp_path, recorded.probes["model.x"])
        assert_close(y, recorded.probes["model.y"], recorded.tolerance)
    if recorded.stacks:
        assert_recorded_outputs(recorded, on_gpu, tmp_path)


@pytest.mark.parametrize(
    "name", ["cudnn_lstm_single", "cudnn_blstm_batch_first", "temporal_conv_padded"]
)
def test_the_modules_are_those_that_torch7_makes_itself(name, tmp_path):
    recorded = case(f"torch7/{name}")
    ours = instances(rewritten(recorded.entry, tmp_path)[0])
    for found, due in zip(ours, instances(recorded.folder / "reference_gemm.t7"), strict=True):
        assert found.name == due.name
        for key, value in due.fields.items():
            assert key in found.fields or key == "train", (due.name, key)
            if key in ("weight", "bias"):
                assert_close(found.tensor(key).load(), value.tensor().load(), 1e-7)
            elif isinstance(value, float):
                assert found.get(key) == value, (due.name, key)


def test_temporal_convolution_gets_cudnns_fields_back(tmp_path):
    source = case("torch7/temporal_conv_padded").entry
    back, _ = rewritten(rewritten(source, tmp_path)[0], tmp_path, "back.t7", layout="cudnn")
    keys = ("kW", "kH", "dW", "dH", "padW", "padH", "nInputPlane", "nOutputPlane", "_type")
    due, found = (
        [[layer.get(key) for key in keys] for layer in instances(path, "cudnn.TemporalConvolution")]
        for path in (source, back)
    )
    assert found == due


def test_a_checkpoint_keeps_all_but_what_went_stale(tmp_path):
    source = case("torch7/cudnn_lstm_checkpoint").entry
    path, report = rewritten(source, tmp_path)
    old, new = load(source), load(path)
    assert set(old) - set(new) == {"params"}
    assert dict(new["optim"]) == {"learningRate": 0.01, "t": 480}
    assert new["schedule"].code == old["schedule"].code
    assert new["opt"]["vocab"].sequence() == old["opt"]["vocab"].sequence()
    assert any(note.kind == "dropped" and "optim.m" in note.message for note in report.notes)
    lookup = new["model"].child()
    assert lookup.get("weight").storage.data.size == 13 * 5 + 8 * 13
    assert (lookup.get("_input").element.dtype, lookup.get("_count").element.dtype) == ("i8", "i4")


def test_a_cpu_model_keeps_its_bytes(tmp_path):
    source = case("torch7/fastlstm_sequencer").entry
    assert rewritten(source, tmp_path)[0].read_bytes() == source.read_bytes()


@pytest.mark.parametrize("encoding", [Encoding(ascii=True), Encoding(long_bytes=4)], ids=str)
def test_the_encoding_stays_and_the_bytes_repeat(encoding, tmp_path):
    source = save(load(case("torch7/cudnn_bgru").entry), tmp_path / "source.t7", encoding)
    first, second = (rewritten(source, tmp_path, name)[0] for name in ("a.t7", "b.t7"))
    assert first.read_bytes() == second.read_bytes()
    assert cudnn_convert.load(first).form == f"module, {encoding}"


def test_shared_weights_and_their_gradients_stay_shared(tmp_path):
    path, _ = rewritten(case("torch7/nngraph_shared_lstm").entry, tmp_path)
    cells = instances(path, "nn.SeqLSTM")
    for key in ("weight", "gradWeight"):
        assert (len(cells), len({cell.get(key).storage for cell in cells})) == (4, 2)


def test_float_index_buffers_go(tmp_path):
    path, _ = rewritten(case("torch7/seqbrnn_sum_cuda").entry, tmp_path)
    assert [m.get("outputIndices") for m in instances(path, "nn.SeqReverseSequence")] == [None] * 2


@pytest.mark.parametrize(("dtype", "due"), [(None, "float32"), ("float64", "float64")])
def test_all_floats_get_one_type(dtype, due, tmp_path):
    path, _ = rewritten(case("torch7/convnet_half").entry, tmp_path, dtype=dtype)
    fields = [value for layer in instances(path) for value in layer.fields.values()]
    assert {view.element.dtype.name for view in fields if isinstance(view, TensorView)} == {due}
    assert {layer.get("_type") for layer in instances(path)} == {
        "torch.DoubleTensor" if dtype else "torch.FloatTensor"
    }
    with pytest.raises(UsageError, match="float32 and float64"):
        rewritten(path, tmp_path, "half.t7", dtype="float16")


@pytest.mark.parametrize("leave_out", [(), ("weight_ih_l0", "weight_ih_l0_reverse")])
def test_batch_brnn_takes_any_time_and_batch(leave_out, tmp_path):
    dense, norm = nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7)
    rnn = nn.RNN(7, 7, nonlinearity="relu", bidirectional=True)
    facts = {} if leave_out else {"skip_input_bias": True}
    path, report = rewritten(batch_brnn(dense, norm, rnn, leave_out), tmp_path, facts=facts)
    assert warnings(report) == []
    for x in (torch.randn(6, 3, 5), torch.randn(9, 1, 5)):
        y = rnn(norm(dense(x).flatten(0, 1)).view(*x.shape[:2], 7))[0].clamp(0, 2)
        for model in (path, tmp_path / "source.t7"):
            assert_close(forward(model, tmp_path, x, facts=facts), y[..., :7] + y[..., 7:])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_stored_initial_state_is_built_in(kind, tmp_path):
    rnn, (h, c) = kind(5, 7, 2, bidirectional=True), torch.randn(2, 4, 3, 7)
    path, report = rewritten(cudnn_rnn(rnn, hiddenInput=h, cellInput=c), tmp_path)
    x = torch.randn(6, 3, 5)
    assert_close(forward(path, tmp_path, x), rnn(x, (h, c) if kind is nn.LSTM else h)[0])
    assert warnings(report) == []


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_state_that_the_last_call_left_survives_both_rewrites(kind, tmp_path):
    states = dict(zip(("hiddenOutput", "cellOutput"), torch.randn(2, 4, 3, 7), strict=True))
    root = cudnn_rnn(kind(5, 7, 2, bidirectional=True), rememberStates=True, **states)
    path, _ = rewritten(root, tmp_path)
    modules = instances(rewritten(path, tmp_path, "back.t7", layout="cudnn")[0])
    (back,) = (each for each in modules if each.name.startswith("cudnn."))
    for key in list(states)[: 2 if kind is nn.LSTM else 1]:
        assert_close(back.tensor(key).load(), states[key])


def test_memory_dropout_and_a_users_name_survive(tmp_path):
    root = cudnn_rnn(nn.LSTM(5, 7, 2), rememberStates=True, dropout=0.25)
    root.fields["name"] = "encoder"
    path, _ = rewritten(root, tmp_path)
    assert load(path).get("name") == "encoder"
    (back,) = instances(rewritten(path, tmp_path, "back.t7", layout="cudnn")[0], "cudnn.LSTM")
    assert [back.get(key) for key in ("rememberStates", "dropout", "numLayers")] == [True, 0.25, 2]


@pytest.mark.parametrize("kind", WINDOWS)
def test_windows(kind, tmp_path):
    layer, source, x = windowed(kind)
    path, _ = rewritten(source, tmp_path)
    assert_close(forward(path, tmp_path, x, input_shapes=[(None,) * x.ndim]), layer(x))


def test_tanh_in_place_is_refused_only_if_another_layer_sees_it(tmp_path):
    dense, tanh = linear(nn.Linear(2, 2)), module("cudnn.Tanh", inplace=True)
    for root in (chain(dense, tanh), tanh):
        assert warnings(rewritten(root, tmp_path)[1]) == []
    branches = module("ConcatTable", chain(module("View", size=(2,)), tanh), module("Identity"))
    for root in (
        chain(dense, branches),
        module("Sequencer", chain(recurrence(nn.RNN(2, 2)), tanh)),
    ):
        with pytest.raises(Refused, match="what another layer reads"):
            rewritten(root, tmp_path)
    for root in (chain(module("SelectTable", index=1), tanh), module("my.Residual", tanh)):
        with pytest.raises(Refused, match="input_reused"):
            rewritten(root, tmp_path)
        rewritten(root, tmp_path, facts={"input_reused": False})


@pytest.mark.parametrize("on_gpu", [True, False])
def test_sqrt_heeds_its_eps_only_on_a_gpu(on_gpu, tmp_path):
    root, x = module("Sqrt", eps=0.5, output=lua(torch.ones(1), on_gpu)), torch.rand(3, 2)
    moved, _ = rewritten(root, tmp_path, layout="gemm" if on_gpu else "cudnn")
    for path in (tmp_path / "source.t7", moved):
        assert_close(forward(path, tmp_path, x, input_shapes=[(3, 2)]), (x + on_gpu / 2).sqrt())


@pytest.mark.parametrize("name", ["out.t7", "out.onnx"])
def test_packed_input_is_refused_unless_the_user_gives_it_up(name, tmp_path):
    source = save(cudnn_rnn(nn.LSTM(5, 7), inputPacked=True), tmp_path / "source.t7")
    with pytest.raises(Refused, match="--set rnn:packed_input=false"):
        cudnn_convert.convert(source, tmp_path / name)
    cudnn_convert.convert(source, tmp_path / name, facts={"packed_input": False}, strict=True)


@pytest.mark.parametrize("shape", SOFTMAX_SHAPES, ids=str)
def test_softmax_covers_the_whole_sample_at_every_rank(shape, tmp_path):
    x, last = torch.randn(shape), torch.ones(2, 2)
    path, report = rewritten(module("cudnn.LogSoftMax", output=last), tmp_path)
    assert_close(forward(path, tmp_path, x, input_shapes=[shape]), log_softmax_of_samples(x))
    assert warnings(report) == []


def test_softmax_after_a_dense_layer_is_nns_own(tmp_path):
    root = chain(linear(nn.Linear(2, 3)), module("Dropout"), module("cudnn.LogSoftMax"))
    assert load(rewritten(root, tmp_path)[0]).children()[-1].name == "nn.LogSoftMax"


@pytest.mark.parametrize("kind", IN_CEIL_MODE)
def test_ceil_mode_is_exact_where_cudnn_defines_it(kind, tmp_path):
    layer, source, x = windowed(kind)
    path, report = rewritten(source, tmp_path)
    assert warnings(report) == []
    for model in (path, tmp_path / "source.t7"):
        assert_close(forward(model, tmp_path, x, input_shapes=[x.shape]), layer(x))
    for size in (None, 7):
        with pytest.raises(Refused, match="can overhang"):
            forward(model, tmp_path, x, input_shapes=[(*x.shape[:-1], size)])


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda **added: cudnn_rnn(nn.LSTM(5, 7), **added), "gemm"),
        (lambda **added: module("DataParallelTable", linear(nn.Linear(2, 3)), **added), "gemm"),
        (lambda **added: module("cudnn.ReLU", **added), "gemm"),
        (lambda **added: seq_lstm(nn.LSTM(5, 7), **added), "cudnn"),
        (lambda **added: module("Sequencer", recurrence(nn.RNN(5, 7)), **added), "cudnn"),
    ],
)
def test_what_a_user_stored_on_a_replaced_module_stays(make, layout, tmp_path):
    root = make(classes=["cat", "dog"], mean=torch.arange(3.0), _id=7)
    found = load(rewritten(root, tmp_path, layout=layout)[0])
    assert (found.entries("classes"), found.get("_id")) == (["cat", "dog"], 7)
    assert found.tensor("mean").load().tolist() == [0, 1, 2]


def test_the_structure_check_notices_a_field_that_a_replacement_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(rewriter, "keep_added_fields", lambda *_: None)
    with pytest.raises(CheckFailed, match="lost its field classes"):
        rewritten(cudnn_rnn(nn.LSTM(5, 7), classes=["cat"]), tmp_path)


def test_an_optimizers_schedule_stays(tmp_path):
    optim = {"rates": torch.ones(3), "m": torch.ones(392)}
    path, _ = rewritten({"model": cudnn_rnn(nn.LSTM(5, 7)), "optim": optim}, tmp_path)
    assert list(load(path)["optim"]) == ["rates"]


def test_whether_a_sequencer_gets_a_table_can_be_open(tmp_path):
    root = module("Sequencer", recurrence(nn.RNN(5, 7)), output=[])
    with pytest.raises(Refused, match="takes_table"):
        rewritten(root, tmp_path, layout="cudnn")
    path, _ = rewritten(root, tmp_path, layout="cudnn", facts={"takes_table": True})
    assert load(path).children()[-1].name == "nn.SplitTable"
    after_relu = chain(module("ReLU", inplace=True), root)
    assert load(rewritten(after_relu, tmp_path, layout="cudnn")[0]).children()[-1].view("weight")


def test_every_class_without_an_exact_replacement_is_named(tmp_path):
    overhanging = window(nn.AvgPool2d(3, 2, ceil_mode=True)) | {"iSize": (1, 2, 8, 8)}
    layers = [
        module("cudnn.SpatialDivisiveNormalization"),
        module("cudnn.VolumetricSoftMax"),
        module("cudnn.SpatialAveragePooling", **overhanging),
        module("cudnn.SpatialCrossMapLRN", size=4),
        module("cudnn.ReLU", mode="CUDNN_ACTIVATION_TANH"),
    ]
    with pytest.raises(Refused) as caught:
        rewritten(chain(*layers), tmp_path)
    assert all(layer.name in str(caught.value) for layer in layers)


def test_unknown_classes_pass_and_see_the_replacements(tmp_path):
    rnn = cudnn_rnn(nn.GRU(5, 7))
    path, report = rewritten(module("my.Model", net=rnn, parts={rnn: "encoder"}), tmp_path)
    root = load(path)
    assert (root.name, root.get("parts")[root.get("net")]) == ("my.Model", "encoder")
    assert any(note.kind == "carried" and "my.Model" in note.message for note in report.notes)


def test_a_table_of_steps_is_joined_for_cudnn(tmp_path):
    rnn = nn.RNN(5, 7)
    last = module("SelectTable", index=-1)
    root = chain(module("SplitTable", dimension=1), module("Sequencer", recurrence(rnn)), last)
    root.children()[1].fields["output"] = type(root.fields)()
    path, _ = rewritten({"model": root, "mean": np.ones(3)}, tmp_path, layout="cudnn")
    assert [m.name for m in instances(path)].count("nn.SplitTable") == 2
    assert not load(path)["mean"].element.on_gpu
    assert_close(forward(path, tmp_path, sequence(5)), output_of(rnn, sequence(5))[-1])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: load(case("torch7/seqgru_reset_before").entry), "reset gate"),
        (lambda: seq_lstm(nn.LSTM(5, 7), maskzero=True), "masks"),
        (lambda: seq_lstm(nn.LSTM(5, 7), _return_grad_h0=True), "initial state"),
        (lambda: recurrence(nn.RNN(5, 7)), "step by step"),
        (lambda: module("Sequencer", chain(*[recurrence(nn.RNN(5, 5))] * 2)), "step by step"),
        (
            lambda: chain(
                module("ParallelTable", module("Identity"), module("Identity")),
                module("ConcatTable", seq_lstm(nn.LSTM(5, 7))),
            ),
            "initial state",
        ),
    ],
)
def test_what_cudnn_cannot_express_is_refused(make, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        rewritten(make(), tmp_path, layout="cudnn")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: root.update(epoch=13),
        lambda root: root["opt"].pop("name"),
        lambda root: root["model"].children()[2].fields.update(nInputDim=3),
        lambda root: setattr(root["model"].child().get("weight"), "offset", 2),
        lambda root: setattr(root["schedule"], "code", b""),
    ],
)
def test_the_structure_check_notices_a_change(spoil, tmp_path):
    source = case("torch7/cudnn_lstm_checkpoint").entry
    root = load(rewritten(source, tmp_path)[0])
    spoil(root)
    output = cudnn_convert.load(save(root, tmp_path / "spoiled.t7"))
    with pytest.raises(CheckFailed, match="differs"):
        check_structure(cudnn_convert.load(source), output, Options(layout="gemm"))


def test_a_layer_whose_input_may_be_strided_stays_in_nn(tmp_path):
    """cudnn.torch's pooling asserts that its input is contiguous."""
    pool = partial(module, "SpatialMaxPooling", **window(nn.MaxPool2d(2)))
    step = [module("SplitTable", dimension=2), module("SelectTable", index=-1)]
    copies = module("Replicate", nfeatures=2, dim=2)
    root = chain(pool(), *step, pool(), copies, pool(), copies, module("Contiguous"), pool())
    layers = load(rewritten(root, tmp_path, layout="cudnn")[0]).children()
    packages = [layer.name.split(".")[0] for layer in layers if "Pooling" in layer.name]
    assert packages == ["cudnn", "nn", "nn", "cudnn"]


def test_a_cell_that_makes_no_stack_does_not_hide_the_rewrite(tmp_path):
    cell = recurrence(nn.RNN(7, 7), "Exp")
    source = save(chain(cudnn_rnn(nn.LSTM(5, 7)), module("Sequencer", cell)), tmp_path / "a.t7")
    with pytest.raises(Refused, match=r"write \.t7, \.onnx or \.py"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")
    assert cudnn_convert.inspect(source).next_command.endswith(".t7")
    y = forward(rewritten(source, tmp_path)[0], tmp_path, sequence(5)[:2])
    assert_close(y, forward(source, tmp_path, sequence(5)[:2]))
