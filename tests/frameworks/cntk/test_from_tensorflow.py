"""A TensorFlow 1 bidirectional BasicLSTMCell goes to CNTK's cuDNN layout and back."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import cudnn_convert
from tests.cases import assert_close, run_in_torch

EXAMPLE = Path(__file__).parents[3] / "examples" / "tensorflow-to-cntk"


@pytest.mark.parametrize("through_crosstalk", [False, True])
def test_every_step_gives_tensorflows_output(through_crosstalk, tmp_path):
    import tensorflow as tf

    x, y = (np.load(EXAMPLE / f"{side}.npy") for side in "xy")
    route = [("cudnn.cntk", {"layout": "cudnn"})]
    route += [("0_birnn.pkl", {"to": "crosstalk"}), ("gemm.cntk", {})] * through_crosstalk
    source = EXAMPLE / "birnn.ckpt"
    for name, options in route:
        cudnn_convert.convert(source, source := tmp_path / name, **options)
        report = cudnn_convert.convert(source, tmp_path / "judged.safetensors", force=True)
        state = load_file(tmp_path / "judged.safetensors")
        assert_close(run_in_torch(state, report.stacks[0], x), y)
    assert cudnn_convert.load(tmp_path / "cudnn.cntk").gpu_only

    cudnn_convert.convert(source, tmp_path / "back.ckpt", target_forget_bias=1)
    back = tf.train.load_checkpoint(str(tmp_path / "back.ckpt"))
    halves = []
    for direction, order in (("/fw/", 1), ("/bw/", -1)):
        names = sorted(name for name in back.get_variable_to_shape_map() if direction in name)
        bias, kernel = map(back.get_tensor, names)
        zeros = np.zeros((3, 7), "f")
        # The kernel of TensorFlow's fused cell, which has BasicLSTMCell's layout and forget bias.
        unused = dict.fromkeys(("wci", "wcf", "wco"), zeros[0])
        states = {"cs_prev": zeros, "h_prev": zeros}
        found = tf.raw_ops.BlockLSTM(
            seq_len_max=len(x), x=x[::order], w=kernel, b=bias, cell_clip=-1, **states, **unused
        )
        halves.append(found.h.numpy()[::order])
    assert_close(np.concatenate(halves, axis=2), y)
