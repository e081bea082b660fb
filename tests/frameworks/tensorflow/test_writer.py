import numpy as np
import pytest
import tensorflow as tf

import cudnn_convert
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.tensorflow.file import bundle
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, case
from tests.frameworks.tensorflow.graphs import (
    buffer_of,
    in_tensorflow_1,
    needs_tensorflow_1,
    stored,
)
from tests.modules import CELLS, arrays_of, output_of, sequence, torch_module

# Builds the layers that the report printed, and restores them with a default Saver.
RESTORE = """
import sys, numpy as np, tensorflow as tf
for prefix, usage in zip(sys.argv[1::2], sys.argv[2::2]):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.constant(np.load(prefix + ".x.npy"))
        if "cudnn_rnn.Cudnn" in usage and "Compatible" not in usage:
            eval(usage)(x)
            names = tf.train.Saver().saver_def and tf.get_default_graph().get_tensor_by_name(
                "save/RestoreV2/tensor_names:0").op.get_attr("value").string_val
            np.save(prefix + ".y.npy", sorted(name.decode() for name in names))
            continue
        y = eval(usage)[0]
        tf.train.Saver().restore(session, prefix)
        np.save(prefix + ".y.npy", session.run(y))
"""


def written(folder, module, name="model.ckpt", others=(), **options):
    np.savez(folder / "source.npz", **arrays_of(module, "encoder."), **dict(others))
    facts = {"cell": module.mode.lower()}
    report = cudnn_convert.convert(folder / "source.npz", folder / name, facts=facts, **options)
    return folder / name, report.stacks[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cudnn_gru_shared", {"layout": "cudnn"}),
        ("cudnn_tanh_relu", {"layout": "cudnn"}),
        ("saved_model_cudnn_lstm", {}),
        ("lstm_projection", {"target_forget_bias": 1}),
        ("lstm_peepholes", {"target_forget_bias": 1}),
        ("gru_reset_before", {}),
    ],
)
def test_the_variables_are_those_that_tensorflow_1_wrote(name, options, tmp_path):
    entry = case(f"tensorflow/{name}").entry
    cudnn_convert.convert(entry, tmp_path / "out.ckpt", stacks_only=True, **options)
    due = stored(entry / "variables/variables" if entry.is_dir() else entry)

    def short(key):
        return key.replace("rnn/rnn/", "rnn/").replace("multi_rnn_cell/cell_0/", "")

    due = {short(key): array for key, array in due.items()}
    found = stored(tmp_path / "out.ckpt")
    assert found
    for key, array in found.items():
        assert_close(array, due[short(key)], 1e-6)


@pytest.mark.parametrize("forget_bias", [None, 1.0])
def test_the_block_op_computes_the_source(forget_bias, tmp_path):
    module, x = torch_module(Shape("lstm", 5, 7)), sequence(5)
    path, _ = written(tmp_path, module, target_forget_bias=forget_bias)
    cell = "basic_lstm_cell" if forget_bias else "cudnn_compatible_lstm_cell"
    w, b = (
        stored(path)[f"encoder/rnn/multi_rnn_cell/cell_0/{cell}/{leaf}"]
        for leaf in ("kernel", "bias")
    )
    state, none = tf.zeros([3, 7]), tf.zeros([7])
    arguments = {"cs_prev": state, "h_prev": state, "wci": none, "wcf": none, "wco": none}
    y = tf.raw_ops.BlockLSTM(
        seq_len_max=6, x=x, w=w, b=b, forget_bias=forget_bias or 0.0, cell_clip=-1, **arguments
    )[6]
    assert_close(y, output_of(module, x))


@pytest.mark.parametrize("limit", [("_SHARD_BYTES", 4096), ("_SHARD_TENSORS", 2)])
def test_the_opaque_buffer_and_other_tensors_in_shards(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(bundle, *limit)
    module = torch_module(Shape("lstm", 5, 7, 2, True))
    others = {"ids": np.arange(5), "flag": np.array(True), "table": np.eye(3).T}
    found = stored(written(tmp_path, module, others=others, layout="cudnn")[0])
    assert len(list(tmp_path.glob("model.ckpt.data-*"))) > 1
    for name, array in (others | {"encoder/opaque_kernel": buffer_of(module)}).items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_an_older_checkpoints_companions_go(tmp_path):
    module = torch_module(Shape("gru", 5, 7))
    for suffix in (".meta", ".data-00001-of-00002"):
        (tmp_path / f"model.ckpt{suffix}").write_bytes(b"old")
    with pytest.raises(UsageError, match="--force"):
        written(tmp_path, module)
    written(tmp_path, module, force=True)
    assert {path.suffix for path in tmp_path.glob("model*")} == {".index", ".data-00000-of-00001"}


def test_a_checkpoint_is_not_called_pb(tmp_path):
    with pytest.raises(UsageError, match=r"model\.ckpt"):
        written(tmp_path, torch_module(Shape("gru", 5, 7)), "model.pb")


@needs_tensorflow_1
def test_tensorflow_1_restores_into_the_printed_layers(tmp_path):
    shapes = [Shape(cell, 5, 7, 2, both) for cell in CELLS for both in (False, True)]
    jobs = [(shape, options) for shape in shapes for options in ({}, {"layout": "cudnn"})]
    jobs += [(shape, {"target_forget_bias": 1}) for shape in shapes[:2]]
    jobs += [(Shape("lstm", 5, 7, 2, True, 3), {"target_forget_bias": bias}) for bias in (None, 1)]
    words, due = [], {}
    for number, (shape, options) in enumerate(jobs):
        module = torch_module(shape)
        path, stack = written(tmp_path, module, f"{number}.ckpt", **options)
        np.save(f"{path}.x.npy", sequence(5))
        words += [path, stack.usage]
        due[path] = sorted(stored(path)) if "layout" in options else output_of(module, sequence(5))
    in_tensorflow_1(RESTORE, *words)
    for path, expected in due.items():
        found = np.load(f"{path}.y.npy")
        if isinstance(expected, list):
            assert found.tolist() == expected
        else:
            assert_close(found, expected)


def test_small_tensors_of_one_shape_keep_their_own_values(tmp_path):
    others = {f"t{n}": np.full((2,) * (n % 3), n, ("f", "i")[n % 2]) for n in range(20)}
    found = stored(written(tmp_path, torch_module(Shape("gru", 5, 7)), others=others)[0])
    for name, array in others.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
