import re

import keras
import numpy as np
import pytest
import tf_keras
import torch
from keras import layers
from safetensors.torch import load_file
from torch import nn

import cudnn_convert
from tests.cases import assert_close, case

pytestmark = pytest.mark.filterwarnings("ignore")


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2d = nn.Conv2d(1, 3, 3, padding="same")
        self.batch_normalization = nn.BatchNorm2d(3, eps=1e-3)
        self.bidirectional = nn.GRU(6, 7, bidirectional=True, batch_first=True)
        self.cu_dnnlstm = nn.LSTM(14, 11, batch_first=True)
        self.dense = nn.Linear(11, 13)

    def forward(self, x):
        x = self.batch_normalization(self.conv2d(x.permute(0, 3, 1, 2)).relu())
        x = nn.functional.max_pool2d(x, (1, 2)).permute(0, 2, 3, 1).flatten(2)
        return self.dense(self.cu_dnnlstm(self.bidirectional(x)[0])[0]).softmax(-1)


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding_1 = nn.Embedding(13, 5)
        self.cu_dnnlstm_1 = nn.LSTM(5, 7, batch_first=True)
        self.cu_dnnlstm_2 = nn.LSTM(7, 11, batch_first=True)
        self.dense_1 = nn.Linear(11, 13)

    def forward(self, x):
        x = self.cu_dnnlstm_2(self.cu_dnnlstm_1(self.embedding_1(x.long()))[0])[0]
        return self.dense_1(x[:, -1]).softmax(-1)


@pytest.mark.parametrize(
    ("name", "module"), [("tfkeras2_crnn", Recogniser), ("cudnn_lstm_model", Writer)]
)
def test_a_whole_model_loads_into_a_hand_written_module(name, module, tmp_path):
    recorded, path = case(f"keras/{name}"), tmp_path / "model.safetensors"
    cudnn_convert.convert(recorded.entry, path, strict=True)
    model = module().eval()
    model.load_state_dict(load_file(path))
    with torch.no_grad():
        y = model(torch.from_numpy(recorded.probes["model.x"]))
    assert_close(y, recorded.probes["model.y"])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.Conv1D(6, 4, padding="same", dilation_rate=3, groups=2), (9, 4)),
        (lambda: layers.Conv2D(5, (2, 3), strides=(2, 1), use_bias=False), (7, 6, 4)),
        (lambda: layers.Conv3D(5, (2, 3, 1)), (4, 5, 3, 2)),
        (lambda: layers.Conv2DTranspose(5, (2, 3), strides=2), (3, 4, 2)),
        (lambda: layers.Conv2DTranspose(5, (2, 5), strides=(4, 2)), (3, 4, 2)),
        (lambda: layers.Conv2DTranspose(5, (4, 2), strides=(2, 3), padding="same"), (3, 4, 2)),
        (lambda: layers.Conv1DTranspose(2, 3, padding="same"), (5, 2)),
        (lambda: layers.Conv1DTranspose(2, 2, strides=3, output_padding=2), (5, 2)),
        (lambda: layers.DepthwiseConv2D((2, 3), depth_multiplier=2), (5, 6, 3)),
        (lambda: layers.SeparableConv1D(5, 2, depth_multiplier=2), (6, 3)),
        (lambda: layers.BatchNormalization(scale=False, epsilon=0.1), (5, 6, 3)),
        (lambda: layers.GroupNormalization(2), (5, 6)),
        (lambda: layers.LayerNormalization(center=False), (6,)),
    ],
)
def test_the_printed_module_computes_what_the_layer_does(make, shape, tmp_path):
    dice = np.random.default_rng(0)
    model = keras.Sequential([keras.Input(shape), make()])
    model.set_weights([dice.uniform(0.1, 1, weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    report = cudnn_convert.convert(tmp_path / "model.keras", tmp_path / "model.safetensors")
    state = load_file(tmp_path / "model.safetensors")
    x = dice.normal(size=(2, *shape)).astype(np.float32)
    y = torch.from_numpy(x).movedim(-1, 1)
    for name, code in report.modules.items():
        module = eval(code, {"nn": nn}).eval()
        own = {k.removeprefix(f"{name}."): v for k, v in state.items() if k.startswith(name)}
        module.load_state_dict(own)
        y = module(y).detach()
    assert_close(y.movedim(1, -1), model(x))


def printed(library, parts, path):
    model = library.Sequential([library.Input((6, 4)), *parts])
    (model.save_weights if "weights" in path.name else model.save)(path)
    report = cudnn_convert.convert(path, path.with_name("out.npz"), assume_defaults=True)
    return list(report.modules.values())


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(2, 3, padding="causal"),
        lambda: layers.Conv1D(2, 3, padding="same", strides=2),
        lambda: layers.Conv1DTranspose(2, 3, padding="same", strides=2),
    ],
)
def test_a_padding_that_torch_lacks_is_explained(make, tmp_path):
    keras.Sequential([keras.Input((6, 4)), make()]).save(tmp_path / "m.keras")
    report = cudnn_convert.convert(tmp_path / "m.keras", tmp_path / "out.npz")
    (code,) = report.modules.values()
    assert "padding" not in code
    assert any(re.search("pad its input|crop its output", n.message) for n in report.notes)


def test_bare_weights_do_not_show_groups(tmp_path):
    (code,) = printed(tf_keras, [tf_keras.layers.Conv1D(6, 3, groups=2)], tmp_path / "weights.h5")
    assert code == "nn.Conv1d(..., 6, 3, stride=..., padding=..., dilation=..., groups=...)"


def test_lora_in_an_h5_is_merged_into_its_kernel(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="head", lora_rank=2)])
    dice = np.random.default_rng(0)
    model.set_weights([dice.normal(size=weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.h5")
    cudnn_convert.convert(tmp_path / "model.h5", tmp_path / "model.safetensors")
    state, x = load_file(tmp_path / "model.safetensors"), dice.normal(size=(2, 4)).astype("f")
    assert state.keys() == {"head.weight", "head.bias"}
    assert_close(torch.from_numpy(x) @ state["head.weight"].T + state["head.bias"], model(x))


def test_bare_weights_state_no_stride_padding_or_epsilon(tmp_path):
    kinds = tf_keras.layers
    parts = [kinds.Conv1DTranspose(4, 3, strides=2), kinds.BatchNormalization(epsilon=0.1)]
    assert printed(tf_keras, parts, tmp_path / "weights.h5") == [
        "nn.ConvTranspose1d(4, 4, 3, stride=..., padding=..., dilation=...)",
        "nn.BatchNorm1d(4, eps=...)",
    ]


@pytest.mark.parametrize(("library", "name"), [(keras, "m.keras"), (tf_keras, "m.h5")])
def test_only_a_norm_over_the_last_axes_is_a_layer_norm(library, name, tmp_path):
    kinds = library.layers
    over_time, over_features = (kinds.LayerNormalization(axis=1) for _ in range(2))
    parts = [over_time, kinds.LayerNormalization(), kinds.GRU(3), over_features]
    assert printed(library, parts, tmp_path / name) == [
        "nn.LayerNorm(4, eps=0.001)",
        "nn.LayerNorm(3, eps=0.001)",
    ]


def test_a_square_kernel_under_a_name_of_the_users_may_be_transposed(tmp_path):
    parts = [tf_keras.layers.Conv1DTranspose(4, 3, name="up")]
    (code,) = printed(tf_keras, parts, tmp_path / "weights.h5")
    assert eval(code) is ...
    assert "or nn.ConvTranspose1d(4, 4, 3" in code
