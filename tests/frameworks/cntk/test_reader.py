import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from cudnn_convert.frameworks.cntk.file.schema import Dims
from cudnn_convert.frameworks.cntk.read.graph import BLOCK_KEYS
from cudnn_convert.rnn.forward import run_stack
from tests.cases import assert_close, assert_recorded_outputs, case, convertible
from tests.frameworks.cntk.recorded import FOLDER, altered, arrays, functions, model


@pytest.mark.parametrize("recorded", convertible("cntk"), ids=str)
def test_torch_gives_the_recorded_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    keys = ("name", "cell", "layout", "input_size", "hidden_size", "num_layers", "bidirectional")
    found = [{key: getattr(stack, key) for key in keys} for stack in report.stacks]
    assert found == [{key: stack[key] for key in keys} for stack in recorded.stacks]


@pytest.mark.parametrize(
    "source", sorted(FOLDER.parent.glob("*/*_gemm.model")), ids=lambda path: path.parent.name
)
def test_what_cntk_itself_converted_is_read(source, tmp_path):
    recorded = case(f"cntk/{source.parent.name}")
    # CNTK's converter names every use of a shared parameter after the first.
    names = ["left", "left_1"] if source.parent.name == "shared_parameter" else None
    report = assert_recorded_outputs(recorded, source, tmp_path, names=names)
    assert len(report.stacks) == len(recorded.stacks)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gemm_gru", "reset gate applied before"),
        ("gemm_peepholes", "peepholes"),
        ("uninitialised", "never initialised"),
        ("wrong_size", "420 values.* takes 392"),
    ],
)
def test_what_torch_cannot_hold_is_described_but_not_exported(name, cause, tmp_path):
    source = case(f"cntk/{name}").entry
    checkpoint = cudnn_convert.load(source)
    assert checkpoint.stacks or checkpoint.gpu_only == ["encoder"]
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    "name", ["variants", "per_gate_cell", "fused_cells", "stabilised_lstm", "computed_weights"]
)
def test_cells_are_read_from_their_arithmetic(name):
    stacks = cudnn_convert.load(model(name)).stacks
    (x,) = arrays(name, "x")
    for stack, y in zip(stacks, arrays(name, "y"), strict=True):
        assert_close(run_stack(stack, x.swapaxes(0, 1)).swapaxes(0, 1), y)


@pytest.mark.parametrize(("name", "count"), [("false_lstm", 1), ("other_loops", 2)])
def test_a_weighted_loop_that_is_no_known_cell_stops_an_export(name, count, tmp_path):
    checkpoint = cudnn_convert.load(model(name))
    assert (checkpoint.stacks, len(checkpoint.refusals)) == ([], count)
    with pytest.raises(Refused, match="is no LSTM, GRU or plain RNN"):
        cudnn_convert.convert(model(name), tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        lambda d: functions(d, 37)[0]["attributes"].update(offset=2),
        lambda d: functions(d, 37)[0].update(op=38),
        lambda d: functions(d, 75)[0].update(op=2),
        lambda d: functions(d, 2)[0].update(op=3),
        lambda d: functions(d, 19)[0].update(op=20),
        lambda d: functions(d, 14)[0]["attributes"].update(sliceStrides=2),
    ],
)
def test_one_changed_node_in_a_body_is_noticed(change, tmp_path):
    source = altered(model("tagger"), tmp_path / "model", change)
    assert not cudnn_convert.load(source).stacks
    assert cudnn_convert.load(source).refusals


def test_a_learned_state_and_a_folded_stabiliser_are_reported(tmp_path):
    notes = cudnn_convert.load(model("states")).export_notes
    assert [(note.kind, note.where) for note in notes] == [
        ("surroundings", name) for name in ("decoder", "given", "learned")
    ]
    report = cudnn_convert.convert(model("stabilised_lstm"), tmp_path / "out.npz", strict=True)
    assert [note.kind for note in report.notes] == ["merged"]


@pytest.mark.parametrize("source", [model("shared_layers"), case("cntk/shared_parameter").entry])
def test_shared_weights_are_known(source):
    first, second = cudnn_convert.load(source).stacks
    assert first.layers == second.layers


def torch_modules(name, scratch):
    """The constructors of the report, holding all of the exported state."""
    report = cudnn_convert.convert(model(name), scratch / "out.safetensors", strict=True)
    texts = report.modules | {stack.target_name: stack.usage for stack in report.stacks}
    modules = torch.nn.ModuleDict({k: eval(text, {"nn": torch.nn}) for k, text in texts.items()})
    modules.load_state_dict(load_file(scratch / "out.safetensors"))
    return modules.eval().requires_grad_(False), torch.from_numpy(arrays(name, "x")[0])


def test_embedding_normalisation_and_dense_load_into_torch(tmp_path):
    net, x = torch_modules("tagger", tmp_path)
    normal = net.norm((x @ net.embed.weight).transpose(1, 2)).transpose(1, 2)
    assert_close(net.tags(net.encoder(normal)[0]), arrays("tagger", "y")[0])


def test_image_layers_load_into_torch(tmp_path):
    net, x = torch_modules("frames", tmp_path)
    features = net.flat(net.norm(net.conv(x.flatten(0, 1))).flatten(1))
    assert_close(net.encoder(features.unflatten(0, x.shape[:2]))[0], arrays("frames", "y")[0])


def test_convolutions_along_time_load_into_torch(tmp_path):
    net, x = torch_modules("sentence", tmp_path)
    y = net.native(net.valid(net.same(x.transpose(1, 2)))).transpose(1, 2)
    assert_close(y, arrays("sentence", "y")[0])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_padding_is_printed_only_where_it_is_exact(tmp_path):
    report = cudnn_convert.convert(model("paddings"), tmp_path / "out.safetensors")
    modules = report.modules
    state, x = load_file(tmp_path / "out.safetensors"), torch.from_numpy(arrays("paddings", "x")[0])
    for name, y in zip(("even", "same", "transposed"), arrays("paddings", "y"), strict=False):
        layer = eval(modules[name], {"nn": torch.nn}).requires_grad_(False)
        layer.load_state_dict({key: state[f"{name}.{key}"] for key in ("weight", "bias")})
        assert_close(layer(x), y)
    assert "padding=..." in modules["shifted"]
    (advice,) = (note.message for note in report.notes if note.where == "uneven")
    assert "pad its input with zeros: [(0, 1), (0, 1)]" in advice


def test_what_the_model_computes_besides_its_stacks_is_listed(tmp_path):
    for source in (model("tagger"), FOLDER / "tagger.dnn"):
        assert cudnn_convert.load(source).other_computation
    assert "tags (Dense)" in cudnn_convert.load(model("tagger")).other_computation
    for layout in ("gemm", "cudnn"):
        source = case("cntk/gru_bi_2").entry
        cudnn_convert.convert(source, tmp_path / f"{layout}.cntk", layout=layout, stacks_only=True)
        assert cudnn_convert.load(tmp_path / f"{layout}.cntk").other_computation == []


def test_a_layer_without_weights_is_not_left_out_silently(tmp_path):
    def add_softmax(document):
        last = document["primitive_functions"][-1]
        inputs = [f"{last['uid']}_Output_0"]
        softmax = last | {"uid": "top", "name": "", "op": 10, "inputs": inputs, "attributes": {}}
        document["primitive_functions"].append(softmax)
        document["root"] = "top"

    source = altered(case("cntk/lstm_uni_1").entry, tmp_path / "model", add_softmax)
    with pytest.raises(Refused, match=r"Softmax.*--stacks-only"):
        cudnn_convert.convert(source, tmp_path / "out.t7")


def test_a_transposed_convolution_with_a_given_output_shape_is_reported(tmp_path):
    def lengthen(document):
        for attributes in (function["attributes"] for function in functions(document, 33)):
            if attributes["transpose"] and not any(attributes["autoPadding"]):
                attributes["outputShape"] = Dims((18, 20, 2))

    sources = model("convolutions"), altered(model("convolutions"), tmp_path / "model", lengthen)
    before, after = (set(cudnn_convert.load(source).export_notes) for source in sources)
    assert ["no `padding`" in note.message for note in after - before] == [True]


def test_an_argument_of_a_block_must_be_a_placeholder_of_its_own(tmp_path):
    def take_an_output(document):
        block = functions(document, 57)[-1]
        block[BLOCK_KEYS][0] = functions(document, 37)[0]["uid"] + "_Output_0"

    with pytest.raises(UnreadableSource, match="cannot be an argument"):
        cudnn_convert.load(altered(model("tagger"), tmp_path / "model", take_an_output))


def test_v1_holds_the_stacks_and_tensors_of_its_v2_twin():
    old, (x,) = cudnn_convert.load(FOLDER / "stacked.dnn"), arrays("stacked", "x")
    assert len({stack.name for stack in old.stacks}) == 2
    y = run_stack(old.stacks[1], run_stack(old.stacks[0], x.swapaxes(0, 1)))
    assert_close(y.swapaxes(0, 1), arrays("stacked", "y")[0])
    old, new = (cudnn_convert.load(FOLDER / f"tagger.{form}") for form in ("dnn", "cntk"))
    assert np.array_equal(old.tensors["E"].load(), new.tensors["embed.E"].load())


def test_v1_says_how_to_become_v2(tmp_path):
    with pytest.raises(Refused, match=r"is a recurrence.*load_model"):
        cudnn_convert.convert(FOLDER / "tagger.dnn", tmp_path / "out.safetensors")
    with pytest.raises(Refused, match=r"cannot be rewritten.*load_model"):
        cudnn_convert.convert(FOLDER / "stacked.dnn", tmp_path / "out.cntk")


def test_learner_state_names_its_model():
    source = case("cntk/trainer_checkpoint").folder / "model.cntk.ckp"
    with pytest.raises(UnreadableSource, match=r"learner state.*model\.cntk'?$"):
        cudnn_convert.load(source)
