import json
import shutil

import h5py
import numpy as np
import onnx
import pytest

import cudnn_convert
from tests.cases import DATA, assert_close, case
from tests.frameworks.keras.model.samples import IDS, numbers
from tests.frameworks.onnx.running import run_onnx, session_of
from tests.frameworks.pytorch.module.running import run_module, to_module

RECORDED = [
    *("backwards_stateful", "bidirectional", "float16", "float64", "keras21_sequential"),
    *("keras3_archive", "keras3_legacy_h5", "multi_gpu", "nested_model", "odd_names"),
    *("plain_gru_reset_before", "plain_hard_sigmoid", "plain_no_bias", "seq2seq", "shared_layer"),
    *("tfkeras1_crnn", "tfkeras2_crnn", "time_distributed"),
]


def edited(name, folder, change):
    """A copy of a recorded model whose list of layers went through `change`."""
    path = shutil.copy(case(f"keras/{name}").entry, folder / "edited.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"])
        file.attrs["model_config"] = json.dumps(config)
    return path


def input_shapes(path):
    return [port.shape for port in session_of(path).get_inputs()]


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_outputs(name, tmp_path):
    recorded = case(f"keras/{name}")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "model.onnx", facts=recorded.facts)
    xs, ys = (
        [recorded.probes[key] for key in sorted(recorded.probes) if key.startswith(f"model.{side}")]
        for side in "xy"
    )
    for state in report.states:  # of a stateful layer, which the recording starts from zeros
        cells, _, size = state.shape
        xs.append(np.zeros((cells, len(xs[0]), size), "float32"))
    _, model = to_module(recorded.entry, tmp_path, facts=recorded.facts)
    dtype = "float64" if name == "float64" else "float32"
    widened = [x.astype(dtype) if x.dtype.kind == "f" else x for x in xs]
    for outputs in (run_onnx(tmp_path / "model.onnx", *xs), run_module(model, *widened)):
        assert len(outputs) == len(ys) + len(report.states)
        for found, expected in zip(outputs, ys, strict=False):
            assert_close(found, expected, recorded.tolerance)


@pytest.mark.parametrize(
    "name", ["keras_2_2_masks", "keras_2_2_nested_mask_off", "tf_1_15_masks", "tf_1_15_operations"]
)
def test_old_releases_compute_as_they_did(name, tmp_path):
    """Keras 2.2.4 and TensorFlow 1.15 wrote these models and computed their outputs."""
    path = DATA / "onnx" / "from_keras" / name
    cudnn_convert.convert(path.with_suffix(".h5"), tmp_path / "model.onnx")
    probes = np.load(path.with_suffix(".npz"))
    xs, ys = ([probes[key] for key in sorted(probes) if key[0] == side] for side in "xy")
    _, model = to_module(path.with_suffix(".h5"), tmp_path)
    for outputs in (run_onnx(tmp_path / "model.onnx", *xs), run_module(model, *xs)):
        for found, expected in zip(outputs, ys, strict=True):
            assert_close(found, expected)


def test_stacks_that_were_written_as_a_keras_model(tmp_path):
    recorded = case("keras/backwards_stateful")
    cudnn_convert.convert(recorded.entry, tmp_path / "stacks.keras", stacks_only=True)
    cudnn_convert.convert(tmp_path / "stacks.keras", tmp_path / "model.onnx")
    xs, ys = zip(*map(recorded.probe, range(len(recorded.stacks))), strict=True)
    found = run_onnx(tmp_path / "model.onnx", *(x.swapaxes(0, 1) for x in xs))
    for ours, expected in zip(found, ys, strict=True):
        assert_close(ours.swapaxes(0, 1), expected)


def test_the_same_input_gives_the_same_bytes(tmp_path, command):
    for name in ("a.onnx", "b.onnx"):
        command("convert", case("keras/seq2seq").entry, tmp_path / name)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_nested_and_shared_layers_keep_one_copy_of_their_weights(keras, nn, compare, tmp_path):
    inner = keras.Input((None, 4))
    encoder = keras.Model(inner, nn.LSTM(4, return_sequences=True, return_state=True)(inner))
    head = keras.Sequential([nn.Dense(3), nn.BatchNormalization()])
    a, b = keras.Input((None, 4), name="a"), keras.Input((None, 4), name="b")
    y, h, _ = encoder(a)
    _, _, c = encoder(nn.Add()([y, b]))
    compare(keras.Model([a, b], [head(h), head(c)]), numbers(2, 5, 4), numbers(3, 5, 4)[1:])
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [node.op_type for node in graph.node].count("LSTM") == 2
    assert len(graph.initializer) == 3 + 2 + 4
    assert [port.name for port in graph.input] == ["a", "b"]


def test_a_stated_time_axis_is_freed_where_the_layers_allow(keras, nn, compare, tmp_path):
    ids, window, start = keras.Input((6,)), keras.Input((7, 2), batch_size=5), keras.Input((3,))
    text = nn.GRU(3, name="text")(nn.Embedding(9, 4)(ids), initial_state=start)
    model = keras.Model([ids, window, start], [text, nn.Dense(2)(nn.Flatten()(window))])
    compare(model, IDS.astype("f"), numbers(5, 7, 2), numbers(5, 3))
    assert input_shapes(tmp_path / "model.onnx") == [
        ["batch", "time"],
        ["batch", 7, 2],
        ["batch", 3],
    ]
    assert session_of(tmp_path / "model.onnx").get_outputs()[0].name == "text"


def test_input_shape_fixes_free_axes_and_cannot_contradict(tmp_path):
    source, output = case("keras/plain_hard_sigmoid").entry, tmp_path / "model.onnx"
    _, steps, size = case("keras/plain_hard_sigmoid").probes["model.x"].shape
    cudnn_convert.convert(source, output, input_shapes=[(1, steps, None)])
    assert input_shapes(output) == [[1, steps, size]]
    for shapes in ([(1, steps, size + 1)], [(1, size)], [(1, steps, size)] * 2):
        with pytest.raises(cudnn_convert.UsageError, match="--input-shape"):
            cudnn_convert.convert(source, output, input_shapes=shapes, force=True)


def test_the_layers_settle_the_rank_of_an_unstated_input(tmp_path):
    path = edited("bidirectional", tmp_path, lambda ls: ls[0]["config"].pop("batch_input_shape"))
    cudnn_convert.convert(path, tmp_path / "model.onnx")
    probes = case("keras/bidirectional").probes
    assert_close(run_onnx(tmp_path / "model.onnx", probes["model.x"])[0], probes["model.y"])


def test_half_precision_keeps_large_ids_exact(keras, nn, compare):
    model = keras.Sequential([keras.Input((3,)), nn.Embedding(5000, 4), nn.LSTM(3), nn.Dense(2)])
    compare(model, np.array([[4097, 2049, 4999]], "f"), dtype="float16", tolerance=3e-3)


def test_a_loop_is_not_written_in_half_precision(keras, nn, compare):
    model = keras.Sequential([keras.Input((None, 4)), nn.GRU(2, activation="gelu")])
    report = compare(model, numbers(3, 6, 4), dtype="float16")
    assert any("widened to float32" in note.message for note in report.notes)


def test_every_unsupported_layer_is_named(keras, nn, saved, tmp_path):
    x = keras.Input((6, 4))
    y = nn.Lambda(lambda t: t * 2, name="doubling")(x)
    y = nn.Bidirectional(nn.LSTM(3, return_sequences=True))(y)
    y = nn.TimeDistributed(nn.EinsumDense("ab,bc->ac", 6), name="einsum")(y)
    y = nn.Dropout(0.5, name="sampling")(nn.Dense(3)(y), training=True)
    y = nn.UpSampling2D(interpolation="bicubic", name="smooth")(nn.Reshape((6, 3, 1))(y))
    path = saved(keras.Model(x, y))
    with pytest.raises(cudnn_convert.Refused, match=r"(?s)4 layers .*--stacks-only") as refusal:
        cudnn_convert.convert(path, tmp_path / "model.onnx")
    for name in ("doubling (Lambda)", "(EinsumDense)", "training=True", "bicubic"):
        assert name in str(refusal.value)
    cudnn_convert.convert(path, tmp_path / "model.onnx", stacks_only=True)
    assert run_onnx(tmp_path / "model.onnx", numbers(7, 2, 4))[0].shape == (7, 2, 6)


def test_a_constant_input_is_not_passed_over(keras, nn, ops, saved, tmp_path):
    x = keras.Input((6, 4), batch_size=1)
    y = nn.Add()([nn.GRU(3)(x), ops.ones((1, 3))])
    with pytest.raises(cudnn_convert.Refused, match="a constant among its inputs"):
        cudnn_convert.convert(saved(keras.Model(x, y)), tmp_path / "model.onnx")


def test_a_custom_class_with_a_known_name_is_not_taken_for_it(tmp_path):
    def change(layers):
        layers.append({"class_name": "Attention", "config": {"name": "pooling"}})

    with pytest.raises(cudnn_convert.Refused, match=r"pooling \(Attention\)"):
        cudnn_convert.convert(edited("plain_hard_sigmoid", tmp_path, change), tmp_path / "m.onnx")


def test_an_option_that_the_config_leaves_out_has_its_default(keras, nn, tmp_path):
    """Up to Keras 3.10, the config of `ELU()` has no alpha."""
    elu = {"class_name": "ELU", "config": {"name": "elu"}}
    path = edited("plain_hard_sigmoid", tmp_path, lambda layers: layers.append(elu))
    cudnn_convert.convert(path, tmp_path / "model.onnx")
    probes = case("keras/plain_hard_sigmoid").probes
    expected = nn.ELU()(probes["model.y"]).numpy()
    assert_close(run_onnx(tmp_path / "model.onnx", probes["model.x"])[0], expected)


@pytest.mark.parametrize("index", [0, -1])
def test_an_unknown_option_is_never_ignored(index, tmp_path):
    path = edited("plain_hard_sigmoid", tmp_path, lambda ls: ls[index]["config"].update(gain=0))
    with pytest.raises(cudnn_convert.Refused, match="gain=0"):
        cudnn_convert.convert(path, tmp_path / "model.onnx")


def test_keras_2_0_gives_an_embedding_the_type_of_its_ids(tmp_path):
    source = edited(
        "cudnn_lstm_model", tmp_path, lambda found: found[0]["config"].update(dtype="int32")
    )
    cudnn_convert.convert(source, tmp_path / "model.onnx")
    probes = case("keras/cudnn_lstm_model").probes
    (y,) = run_onnx(tmp_path / "model.onnx", probes["model.x"].astype("int32"))
    assert_close(y, probes["model.y"])
