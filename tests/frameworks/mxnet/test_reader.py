import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert.errors import Refused, UnreadableSource, UsageError
from cudnn_convert.frameworks.mxnet.file.params import read_params, write_params
from tests.cases import assert_close, assert_recorded_outputs, case, cases, run_in_torch
from tests.frameworks.mxnet.models import altered, params, runs, with_attributes

FUSED = case("mxnet/fused_bilstm_lm")


def alone(source, folder, rename=lambda key: key):
    """The arrays without their symbol; those renamed to None are left out."""
    entries, _ = read_params(memoryview(source.read_bytes()), "source")
    kept = [replace(entry, key=key) for entry in entries if (key := rename(entry.key))]
    write_params(folder / "alone.params", kept)
    return folder / "alone.params"


def exported(source, folder, **options):
    report = cudnn_convert.convert(source, folder / "out.safetensors", force=True, **options)
    return report, load_file(folder / "out.safetensors")


@pytest.mark.parametrize("recorded", cases("mxnet"), ids=str)
def test_stacks_give_the_recorded_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    found = [(stack.name, stack.layout) for stack in report.stacks]
    assert found == [(stack["name"], stack["layout"]) for stack in recorded.stacks]


@pytest.mark.parametrize("name", ["fused_bigru_unpacked", "gluon_export_projection_gru"])
def test_names_and_shapes_are_enough(name, tmp_path):
    recorded = case(f"mxnet/{name}")
    assert_recorded_outputs(recorded, alone(recorded.entry, tmp_path), tmp_path)


@pytest.mark.parametrize("name", ["model", "model-symbol.json"])
def test_the_symbol_or_the_prefix_stands_for_the_only_epoch(name, tmp_path):
    folder = shutil.copytree(FUSED.folder, tmp_path / "case")
    assert not assert_recorded_outputs(FUSED, folder / name, tmp_path).warnings
    (folder / "model-0002.params").write_bytes(b"an earlier epoch")
    with pytest.raises(Refused, match=r"epoch \(3 by default, 2\)"):
        exported(folder / name, tmp_path)
    (folder / "model-0004.params").write_bytes(b"a later epoch")
    assert not assert_recorded_outputs(FUSED, folder / name, tmp_path, {"epoch": 3}).warnings
    with pytest.raises(UsageError, match=r"there is only model-0002\.params"):
        exported(folder / name, tmp_path, facts={"epoch": 7})


def test_a_symbol_alone_says_what_is_missing(tmp_path):
    shutil.copy(FUSED.folder / "model-symbol.json", tmp_path)
    with pytest.raises(UnreadableSource, match=r"holds no weights.*model-0000\.params"):
        cudnn_convert.load(tmp_path / "model-symbol.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ('{"nodes": [', "cut off"),
        ('{"nodes": [{"op": "relu", "name": "a", "inputs": [[0, 0]]}], "heads": []}', "earlier"),
        ('{"nodes": [{"op": "null", "name": 3, "inputs": []}], "heads": [[0, 0]]}', "damaged"),
        ('{"nodes": [{"op": "null", "name": "a", "inputs": []}], "heads": [[0, 1]]}', "variable"),
        ("[" * 100_000, "past the limit"),
    ],
)
def test_a_bad_symbol_is_named(text, message, tmp_path):
    (tmp_path / "model-symbol.json").write_text(text)
    with pytest.raises(UnreadableSource, match=f"model-symbol.json.*{message}"):
        cudnn_convert.load(shutil.copy(FUSED.entry, tmp_path))


def test_a_linked_symbol_must_lie_in_the_folder(tmp_path):
    (tmp_path / "model-symbol.json").symlink_to(FUSED.folder / "model-symbol.json")
    with pytest.raises(UnreadableSource, match="outside its folder"):
        cudnn_convert.load(shutil.copy(FUSED.entry, tmp_path))


def test_another_models_symbol_is_ignored(tmp_path):
    recorded = case("mxnet/gluon_bilstm_tagger")
    shutil.copy(FUSED.folder / "model-symbol.json", tmp_path / "net-symbol.json")
    report = assert_recorded_outputs(recorded, shutil.copy(recorded.entry, tmp_path), tmp_path)
    assert any("so it is ignored" in note.message for note in report.warnings)


@pytest.mark.parametrize("spelling", ["attr", "param"])
def test_old_symbols(spelling, tmp_path):
    def age(document):
        del document["attrs"], document["node_row_ptr"]
        for node in document["nodes"]:
            text = json.dumps(node.pop("attrs", {})).replace('"True"', '"1"')
            node[spelling] = json.loads(re.sub(r'(\d)([,)])(?=[ "])', r"\1L\2", text))
            node["inputs"] = [entry[:2] for entry in node["inputs"]]
            node["inputs"] = node["inputs"][: 3 if node["op"] == "BatchNorm" else None]

    report = assert_recorded_outputs(FUSED, altered(FUSED.entry, tmp_path, age), tmp_path)
    assert list(report.modules) == ["embed", "norm", "pred"]


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"lstm_state_clip_min": "-1", "lstm_state_clip_max": "1"}, "clipped at 1"),
        ({"lstm_state_clip_min": "-1", "lstm_state_clip_max": "2"}, "between -1 and 2"),
        ({"peepholes": "True"}, "the attribute peepholes"),
        ({"state_size": "9"}, "fits no input size"),
    ],
)
def test_what_torch_cannot_compute_is_refused(attrs, message, tmp_path):
    with pytest.raises(Refused, match=message):
        exported(with_attributes(FUSED.entry, tmp_path, "RNN", **attrs), tmp_path)


@pytest.mark.parametrize("name", ["gluon_bilstm_tagger", "params_alone_packed"])
def test_a_clip_that_the_user_gives_is_kept_without_a_symbol(name, tmp_path):
    recorded = case(f"mxnet/{name}")
    facts = {**recorded.facts, "cell_clip": 0.5}
    with pytest.raises(Refused, match=r"clipped at 0\.5"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors", facts=facts)
    assert_recorded_outputs(recorded, recorded.entry, tmp_path, facts=facts | {"cell_clip": 0})


def test_a_vector_of_any_name_is_not_luggage(tmp_path):
    recorded = case("mxnet/params_alone_packed")
    for name in ("encoder_lstm_w", "w"):
        source = alone(recorded.entry, tmp_path, lambda k, n=name: k.replace("lstm_parameters", n))
        assert_recorded_outputs(recorded, source, tmp_path)
    source = alone(recorded.entry, tmp_path, lambda key: key.replace("_parameters", "_w"))
    checkpoint = cudnn_convert.load(source)
    assert [found.name for found in (*checkpoint.buffers, *checkpoint.stacks)] == ["lstm_w"]


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("gluon_bilstm_tagger", "1.r_cell.h2h_bias", "lacks encoder._unfused.1.r_cell.h2h_bias"),
        ("gluon_bilstm_tagger", "_unfused.0.", r"has the layers \[1\]"),
        ("gluon_bilstm_tagger", "1.l_cell", "backward half"),
        ("fused_bigru_unpacked", "l0_h2h_z_weight", "lacks gru_l0_h2h_weight"),
    ],
)
def test_an_incomplete_stack_is_refused(name, lost, message, tmp_path):
    source = alone(case(f"mxnet/{name}").entry, tmp_path, lambda key: lost not in key and key)
    with pytest.raises(Refused, match=message):
        exported(source, tmp_path)


def test_plain_cells_have_their_writers_default(tmp_path):
    (layer,) = cudnn_convert.load(case("mxnet/gluon_relu_half").entry, assume_defaults=True).stacks
    assert (layer.cell, layer.origins["cell"]) == ("rnn_relu", "assumed")
    cells = cudnn_convert.load(alone(params("mixed_cells"), tmp_path), assume_defaults=True).stacks
    assert [(s.name, s.cell) for s in cells] == [("layer0", "gru"), ("layer1", "rnn_tanh")]


@pytest.mark.parametrize("with_symbol", [True, False])
def test_the_examples_gate_order_needs_the_symbol_or_a_flag(with_symbol, tmp_path):
    source = alone(params("hand_written"), tmp_path)
    with pytest.raises(Refused, match=r"(?s)hand-written LSTM examples.*rnn:gate_order=igfo"):
        exported(source, tmp_path, assume_defaults=True)
    facts = {} if with_symbol else {"gate_order": "igfo"}
    source = params("hand_written") if with_symbol else source
    _, state = exported(source, tmp_path, rename={"rnn": ""}, facts=facts)
    (lstm := torch.nn.LSTM(4, 3)).load_state_dict(state)
    feeds, (expected,) = next(runs("hand_written"))
    x, h, c = (torch.from_numpy(feeds[name]) for name in ("data", "l0_init_h", "l0_init_c"))
    assert_close(lstm(x, (h[None], c[None]))[0].detach(), expected)


def test_another_name_leaves_the_gate_order_open(tmp_path):
    source = alone(params("hand_written"), tmp_path, lambda key: key.replace("l0", "forward_l0"))
    with pytest.raises(Refused, match="forward:gate_order=ifgo"):
        exported(source, tmp_path)
    (warning,) = exported(source, tmp_path, assume_defaults=True)[0].warnings
    assert (warning.kind, "gate_order=ifgo" in warning.message) == ("assumed", True)


def test_dropout_masks_on_the_state_change_nothing(tmp_path):
    _, state = exported(params("variational"), tmp_path, stacks_only=True, rename={"gru": ""})
    (gru := torch.nn.GRU(4, 3, batch_first=True)).load_state_dict(state)
    feeds, (expected,) = next(runs("variational"))
    assert_close(gru(torch.from_numpy(feeds["data"]))[0].detach(), expected)


@pytest.mark.parametrize("with_symbol", [True, False])
def test_unfused_cells_are_one_stack(with_symbol, tmp_path):
    source = params("unfused_bilstm")
    report, state = exported(source if with_symbol else alone(source, tmp_path), tmp_path)
    feeds, (expected, *_) = next(runs("unfused_bilstm"))
    (stack,) = report.stacks
    assert_close(run_in_torch(state, stack, feeds["data"]), expected)


@pytest.mark.parametrize(
    ("name", "message"), [("leaky_state", "between its steps"), ("gluon_cells", "softsign")]
)
def test_unrolled_cells_are_held_to_their_equations(name, message, tmp_path):
    with pytest.raises(Refused, match=message):
        exported(params(name), tmp_path)


def test_a_step_that_differs_is_no_stack(tmp_path):
    with pytest.raises(Refused, match="none of MXNet's own cells"):
        exported(
            with_attributes(params("input_feeding"), tmp_path, "Activation", act_type="relu"),
            tmp_path,
        )


def test_directions_and_surroundings():
    assert [s.go_backwards for s in cudnn_convert.load(params("speech")).stacks] == [True]
    assert [s.go_backwards for s in cudnn_convert.load(params("valid_length")).stacks] == [0, 1]
    assert [s.batch_first for s in cudnn_convert.load(params("ocr")).stacks] == [True]
    summed, joined = (cudnn_convert.load(params(n)) for n in ("summed_halves", "unfused_bilstm"))
    assert [s.batch_first for s in (*summed.stacks, *joined.stacks)] == [True, False]
    assert "two directions" in summed.export_notes[0].message
    assert [note.where for note in joined.export_notes] == ["reverse1"]
    (note,) = cudnn_convert.load(params("stored_state")).export_notes
    assert note.message == "takes its initial state from lstm_state, lstm_state_cell"


def whole_module(name, folder):
    report, state = exported(params(name), folder, strict=True)
    calls = report.modules | {stack.target_name: stack.usage for stack in report.stacks}
    net = torch.nn.ModuleDict({key: eval(call, {"nn": torch.nn}) for key, call in calls.items()})
    net.load_state_dict(state)
    feeds, outputs = next(runs(name))
    return net.eval().requires_grad_(False), torch.from_numpy(feeds["data"]), outputs[0]


def test_a_gluon_model_loads_into_torch(tmp_path):
    net, x, expected = whole_module("ocr", tmp_path)
    x = torch.max_pool2d(net.prelu(net.norm(net.conv(x))), 2, ceil_mode=True)
    x = net.lstm(x.permute(0, 3, 1, 2).flatten(2))[0]
    assert_close(net.head(net.layer_norm(x)), expected)


def test_fix_gamma_hides_the_stored_scale(tmp_path):
    net, x, expected = whole_module("speech", tmp_path)
    x = net.gru(net.norm(net.conv(x)).permute(2, 0, 1).flip(0))[0].flip(0)
    assert_close(net.head(x).softmax(-1), expected)


def test_a_tied_decoder_is_a_module_of_its_own(tmp_path):
    report, state = exported(params("states"), tmp_path)
    assert sorted(report.modules.values()) == ["nn.Embedding(7, 3)", "nn.Linear(3, 7)"]
    np.testing.assert_array_equal(*(state[f"{name}.weight"] for name in report.modules))


@pytest.mark.parametrize("prefix", ["lstm", "encoder", "net.lstm.", ""])
def test_any_prefix_survives_a_rewrite(prefix, tmp_path):
    recorded = case("mxnet/params_alone_packed")
    source = alone(recorded.entry, tmp_path, lambda key: key.replace("lstm_", prefix))
    cudnn_convert.convert(source, tmp_path / "out.params", facts=recorded.facts)
    facts = {} if "lstm" in prefix else {"gate_order": "ifgo", "one_stack": True}
    assert_recorded_outputs(recorded, tmp_path / "out.params", tmp_path, facts)
