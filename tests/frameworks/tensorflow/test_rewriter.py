import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.tensorflow.rewrite import rewriter
from cudnn_convert.frameworks.tensorflow.run import TensorFlowModel
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, assert_recorded_outputs, case, cases
from tests.frameworks.tensorflow import graphs
from tests.frameworks.tensorflow.graphs import feeds_of, read_graph, session_of, stored, v1
from tests.modules import output_of, sequence, torch_module

CUDNN = [c for c in cases("tensorflow", "tf2export") if c.stacks[0]["layout"] == "cudnn"]
EXPORTS = [recorded for recorded in CUDNN if "signature" in recorded.about]

RUN = """
import os, sys, numpy as np, tensorflow as tf
for path, output in zip(sys.argv[1::2], sys.argv[2::2]):
    with tf.Graph().as_default(), tf.Session() as session:
        if tf.saved_model.contains_saved_model(path):
            tf.saved_model.load(session, ["serve"], path)
        elif path.endswith(".pb"):
            tf.import_graph_def(tf.GraphDef.FromString(open(path, "rb").read()), name="")
        else:
            prefix = tf.train.latest_checkpoint(path) if os.path.isdir(path) else path
            tf.train.import_meta_graph(prefix + ".meta").restore(session, prefix)
        np.save(path + ".y.npy", session.run(output, dict(np.load(path + ".x.npz"))))
"""


def rewritten(recorded, folder, **options):
    path = folder / recorded.entry.name
    report = cudnn_convert.convert(
        recorded.entry, path, to="tensorflow", facts=recorded.facts, **options
    )
    return path, report


def assert_signature(serve, dtype_of, recorded):
    found = serve(**{name: x.astype(dtype_of(name)) for name, x in feeds_of(recorded).items()})
    due = {recorded.about["output"]: "model.y", **recorded.about.get("fetches", {})}
    for name, key in due.items():
        assert_close(found[name], recorded.probes[key])


def assert_served(path, recorded):
    loaded = tf.saved_model.load(path)
    serve = loaded.signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    assert_signature(serve, lambda name: specs[name].dtype.as_numpy_dtype, recorded)
    return loaded


@pytest.mark.parametrize("recorded", CUDNN, ids=str)
def test_the_whole_model_runs_on_the_cpu(recorded, tmp_path):
    path, _ = rewritten(recorded, tmp_path)
    assert not cudnn_convert.load(path, facts=recorded.facts).needs_cudnn
    assert_recorded_outputs(recorded, path, tmp_path)
    if recorded in EXPORTS:
        assert_served(path, recorded)
    elif "output" in recorded.about:
        with session_of(path) as session:
            found = session.run(recorded.about["output"], feeds_of(recorded))
        assert_close(found, recorded.probes["model.y"])


@graphs.needs_tensorflow_1
def test_tensorflow_1_runs_what_it_wrote(tmp_path):
    due = {}
    for recorded in CUDNN:
        if recorded.folder.parent.name == "tensorflow" and "output" in recorded.about:
            (tmp_path / recorded.folder.name).mkdir()
            path, _ = rewritten(recorded, tmp_path / recorded.folder.name)
            np.savez(f"{path}.x.npz", **feeds_of(recorded))
            due[path] = recorded
    words = (word for path, recorded in due.items() for word in (path, recorded.about["output"]))
    graphs.in_tensorflow_1(RUN, *words)
    for path, recorded in due.items():
        assert_close(np.load(f"{path}.y.npy"), recorded.probes["model.y"])


@pytest.mark.parametrize("name", ["masked_classifier", "states"])
def test_a_rewritten_export_converts_to_tflite_builtins(name, tmp_path):
    recorded = case(f"tf2export/{name}")
    path, _ = rewritten(recorded, tmp_path)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path), ["serving_default"])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    serve = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    assert_signature(serve, lambda name: serve.get_input_details()[name]["dtype"], recorded)


def test_a_rewritten_export_can_be_saved_again(tmp_path):
    recorded = case("tf2export/rocm_gate_order")
    loaded = assert_served(rewritten(recorded, tmp_path)[0], recorded)
    tf.saved_model.save(loaded, tmp_path / "again", loaded.signatures)
    assert_served(tmp_path / "again", recorded)
    assert_recorded_outputs(recorded, tmp_path / "again", tmp_path)


def test_training_nodes_and_gpu_pins_go(tmp_path):
    module = torch_module(Shape("lstm", 5, 7, 2))
    buffer, prefix = graphs.buffer_of(module), tmp_path / "gpu.ckpt"
    with tf.Graph().as_default():
        with tf.device("/gpu:0"):
            params = tf.Variable(buffer, name="params")
            y = graphs.cudnn_op(module, params, tf.float32, dropout=0.5)[0]
            looped = v1.while_loop(
                lambda v: tf.reduce_sum(v) < 1, tf.exp, [y], maximum_iterations=2
            )
            v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(looped), name="train")
        v1.train.Saver().export_meta_graph(f"{prefix}.meta")
    graphs.save(prefix, {"params": buffer})
    report = cudnn_convert.convert(prefix, tmp_path / "cpu.ckpt")
    assert "device /device:GPU:0" in report.gpu_only
    dropped = " ".join(note.message for note in report.notes if note.kind == "dropped")
    assert "dropout" in dropped
    assert "training node" in dropped
    x, state = sequence(5), np.zeros((2, 3, 7), np.float32)
    with session_of(tmp_path / "cpu.ckpt") as session:
        assert_close(
            session.run("y:0", {"x:0": x, "h:0": state, "c:0": state}), output_of(module, x)
        )
        assert not v1.get_collection("train_op")


def test_a_rewritten_graph_still_initialises_and_saves(tmp_path):
    recorded = case("tensorflow/cudnn_gru_shared")
    with session_of(rewritten(recorded, tmp_path)[0]) as session:
        session.run("save/control_dependency:0", {"save/Const:0": str(tmp_path / "again")})
        session.run(v1.global_variables_initializer())
    again = stored(tmp_path / "again")
    for name, array in stored(recorded.entry).items():
        if not name.endswith("opaque_kernel"):  # restoring splits the summed biases anew
            assert_close(again[name], array, 1e-6)


def test_a_text_graph_stays_text(tmp_path):
    recorded = case("tensorflow/frozen_cudnn_lstm")
    (tmp_path / "gpu.txt").write_text(str(read_graph(recorded.entry)))
    cudnn_convert.convert(tmp_path / "gpu.txt", tmp_path / "cpu.txt")
    cudnn_convert.convert(tmp_path / "gpu.txt", tmp_path / "cpu.pb")
    found = text_format.Parse((tmp_path / "cpu.txt").read_text(), v1.GraphDef())
    assert found == read_graph(tmp_path / "cpu.pb")


def test_a_buffer_that_no_op_runs_is_refused(tmp_path):
    graph = read_graph(case("tensorflow/frozen_cudnn_lstm").entry)
    next(node for node in graph.node if node.op == "CudnnRNN").op = "AddN"
    (tmp_path / "gpu.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(Refused, match="none to replace"):
        cudnn_convert.convert(tmp_path / "gpu.pb", tmp_path / "cpu.pb")


def test_a_model_that_runs_is_copied(tmp_path):
    recorded = case("tf2export/keras2_both_paths")
    path, report = rewritten(recorded, tmp_path)
    assert "already runs on a CPU" in report.notes[0].message
    assert_served(path, recorded)


def test_keras_cudnn_objects_restore_into_plain_cells(tmp_path):
    recorded = case("tensorflow/objects_keras_cudnn")
    path, _ = rewritten(recorded, tmp_path)
    gru = tf.keras.layers.GRU(11, return_sequences=True)
    gru.build((None, None, 14))
    tf.train.Checkpoint(**{"layer_with_weights-2": gru}).read(str(path)).expect_partial()
    x, y = recorded.probe(1)
    assert_close(gru(x.swapaxes(0, 1)), y.swapaxes(0, 1))
    cudnn_convert.convert(path, tmp_path / "back", layout="cudnn")
    report = assert_recorded_outputs(recorded, tmp_path / "back", tmp_path)
    assert {stack.layout for stack in report.stacks} == {"cudnn"}


@pytest.mark.parametrize(
    "options", [{"layout": "cudnn"}, {"dtype": "float64"}, {"target_forget_bias": 0.0}]
)
def test_options_that_a_graph_cannot_follow(options, tmp_path):
    recorded = case("tensorflow/block_fused_adam")
    path, report = rewritten(recorded, tmp_path, **options)
    assert [note.kind for note in report.warnings] == ["left_out"]
    assert_recorded_outputs(recorded, path, tmp_path, {"forget_bias": 0}, assume_defaults=True)
    with pytest.raises(Refused, match=r"NAME\.ckpt"):
        rewritten(case("tf2export/keras2_both_paths"), tmp_path, **options)


@pytest.mark.parametrize("name", ["tf2export/lstm", "tensorflow/cudnn_gru_shared"])
def test_only_a_frozen_graph_may_be_called_pb(name, tmp_path):
    with pytest.raises(UsageError, match="stays a"):
        cudnn_convert.convert(case(name).entry, tmp_path / "model.pb")


def test_in_place_drops_the_fingerprint_and_keeps_the_rest(tmp_path):
    recorded = case("tf2export/lstm")
    path = shutil.copytree(recorded.entry, tmp_path / "model", copy_function=shutil.copyfile)
    (path / "notes.txt").write_text("mine")
    cudnn_convert.convert(path, path, force=True)
    assert {entry.name for entry in path.iterdir()} == {"notes.txt", "saved_model.pb", "variables"}
    assert_served(path, recorded)


@pytest.mark.parametrize("name", ["tf2export/masked_classifier", "tensorflow/objects_keras_cudnn"])
def test_the_same_bytes_in_another_process(name, tmp_path, command):
    def contents(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    path, _ = rewritten(case(name), first)
    assert command("convert", case(name).entry, second / path.name, "--quiet").stderr == ""
    assert contents(first) == contents(second)


def test_the_structure_check_sees_an_edited_node(tmp_path):
    recorded = case("tensorflow/frozen_cudnn_lstm")
    path, _ = rewritten(recorded, tmp_path)
    graph = read_graph(path)
    next(node for node in graph.node if node.op == "BiasAdd").op = "Sub"
    path.write_bytes(graph.SerializeToString())
    source, output = map(cudnn_convert.load, (recorded.entry, path))
    with pytest.raises(CheckFailed, match="BiasAdd"):
        rewriter.check_structure(source, output, Options(layout="gemm"))


@pytest.mark.parametrize("name", ["tf2export/masked_classifier", "tensorflow/cudnn_tanh_relu"])
def test_the_runner_runs_the_files_own_nodes(name, tmp_path):
    recorded = case(name)
    output = cudnn_convert.load(rewritten(recorded, tmp_path)[0])
    model = TensorFlowModel(output)
    assert [port.name for port in model.inputs] == [recorded.about["input"]]
    ((name, y),) = model.run(feeds_of(recorded)).items()
    assert name == recorded.about["output"]
    assert_close(y, recorded.probes["model.y"])
    runners = {part.label: part.run for part in model.parts()}
    for index, stack in enumerate(output.stacks):
        x, y = recorded.probe(index)
        assert_close(runners[stack.name](x), y)


def test_the_runner_refuses_ops_that_use_files(tmp_path):
    with tf.Graph().as_default() as graph:
        writing = tf.io.write_file(str(tmp_path / "written"), "text")
        with tf.control_dependencies([writing]):
            tf.identity(tf.constant(1.0), "y")
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(Refused, match="WriteFile"):
        TensorFlowModel(cudnn_convert.load(tmp_path / "model.pb")).run({}, ["y:0"])
    assert not (tmp_path / "written").exists()


def test_checkpoints_that_are_converted_one_by_one_keep_their_latest(command, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    run.mkdir()
    for name, recorded in (("gpu", "cudnn_lstm_half_no_meta"), ("cpu", "forget_bias_0_no_meta")):
        graphs.save(run / name, stored(case(f"tensorflow/{recorded}").entry))
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{run / "gpu"}"')
    command("convert", run, "--out-dir", out)
    (latest,) = (path for path in out.rglob("gpu.index"))
    assert tf.train.latest_checkpoint(latest.parent) == str(latest.with_suffix(""))
    assert (latest.parent / "cpu.index").exists()
