"""Layers whose outputs a real Torch7 computed. To record them again, set TORCH7 to a `th` and run

python -m tests.frameworks.torch7.model_layers
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.cases import DATA
from tests.frameworks.torch7.assembling import chain, load, module, save

RECORDING = DATA / "torch7" / "recorded" / "layers.npz"


def numbers(*shape):
    """The same on every machine."""
    return np.random.RandomState(sum(shape)).standard_normal(shape).astype(np.float32)


def each(*branches):
    return module("ConcatTable", *branches)


def sequencer(*layers):
    return module("Sequencer", module("Recursor", chain(*layers)))


def pooling(kind, window, stride, pad=(0, 0), **fields):
    sizes = zip(("kH", "kW", "dH", "dW", "padH", "padW"), (*window, *stride, *pad), strict=True)
    return module(f"Spatial{kind}Pooling", **dict(sizes), **{"ceil_mode": False} | fields)


ON_SEQUENCES = {
    "narrow_from_both_ends": module("Narrow", dimension=1, index=2, length=-2),
    "narrow_last_axis": module("Narrow", dimension=-1, index=2, length=3),
    "select_last": module("Select", dimension=1, index=-1),
    "view_rows": module("View", size=(-1, 6)),
    "view_of_samples": module("View", size=(2, 3), numInputDims=1),
    "view_flat": module("View", size=(-1,), numInputDims=2),
    "reshape": module("Reshape", size=(-1, 3), batchMode=True),
    "collapse": module("Collapse", nInputDim=2),
    "transpose": module("Transpose", permutations=[[1, 3], [1, 2]]),
    "unsqueeze": module("Unsqueeze", pos=2, numInputDims=2),
    "squeeze": chain(module("Unsqueeze", pos=1), module("Squeeze", dim=1)),
    "replicate": module("Replicate", nfeatures=2, dim=2),
    "reverse": module("SeqReverseSequence", dim=2),
    "padding": module("Padding", dim=1, pad=-2, nInputDim=2, value=0.5),
    "sum": module("Sum", dimension=-1),
    "mean": module("Mean", dimension=1, nInputDims=2),
    "max": module("Max", dimension=1),
    "softmax": module("SoftMax"),
    "temporal_max_pooling": module("TemporalMaxPooling", kW=2, dW=1),
    "bottle": module("Bottle", module("LogSoftMax"), nInputDim=2, nOutputDim=2),
    "normalize_steps": sequencer(module("Normalize", p=2, eps=0)),
    "sum_of_steps": sequencer(module("Sum", dimension=1)),
    "view_of_steps": sequencer(module("View", size=(1, -1, 6))),
    "convert_order": module("Convert", inputShape="fbh", outputShape="bhf"),
    "convert_to_rows": module("Convert", inputShape="fbh", outputShape="bf"),
    "white_noise": module("WhiteNoise", mean=0.5, std=1),
    "cosine_distance": sequencer(each(module("Tanh"), module("Exp")), module("CosineDistance")),
    "pairwise_distance": sequencer(
        each(module("Tanh"), module("Exp")), module("PairwiseDistance", norm=3)
    ),
    "repeater": module("Repeater", module("Tanh"), rho=2),
    "tanh_ignores_inplace": chain(
        each(module("Tanh", inplace=True), module("Identity")), module("CAddTable")
    ),
    "gated_linear_unit": module("GatedLinearUnit"),
    "dropout": module("Dropout", p=0.25, v2=True),
    "first_dropout": module("Dropout", p=0.25),
    "elu": module("ELU", alpha=0.7),
    "softplus": module("SoftPlus", beta=2),
    "threshold": module("Threshold", threshold=0.1, val=-2),
    "rrelu": module("RReLU", lower=0.1, upper=0.3),
    "soft_shrink": module("SoftShrink", **{"lambda": 0.2}),
    "clamp": module("Clamp", min_val=-0.2, max_val=0.3),
    "divide": chain(each(module("Tanh"), module("Exp")), module("CDivTable")),
    "concat": module("Concat", module("Abs"), module("Square"), dimension=3),
    "matrix_product": chain(each(module("Identity"), module("Tanh")), module("MM", transB=True)),
    "table_of_steps": chain(
        module("SplitTable", dimension=1),
        module("ReverseTable"),
        module("NarrowTable", offset=2, length=2),
        module("MapTable", module("Sigmoid")),
        module("JoinTable", dimension=2),
    ),
    "max_of_steps": chain(module("SplitTable", dimension=2), module("CMaxTable")),
    "relu_in_place": chain(
        each(module("ReLU", inplace=True), module("Identity")), module("CAddTable")
    ),
    "copy_to_integers": chain(
        module("MulConstant", constant_scalar=3), module("Copy", output=np.zeros(1, np.int64))
    ),
    "view_of_rows": module("View", size=(6, 1), numInputDims=3, output=numbers(2, 6, 1)),
    "pad_inside": module("Padding", dim=3, pad=2, index=2, value=0.5),
    "pad_inside_front": module("Padding", dim=3, pad=-1, index=3, value=0.5),
    "narrow_negative_index": module("Narrow", dimension=3, index=-1, length=2),
    "squeeze_all": chain(module("Sum", dimension=2), module("Unsqueeze", pos=2), module("Squeeze")),
    "parallel": module(
        "Parallel",
        *[module("Tanh") for _ in range(6)],
        inputDimension=3,
        outputDimension=2,
        size=(),
    ),
    "shifted": module("SAdd", addend=0.5, negate=True),
    "scalar_factor": module("Mul", weight=numbers(1)),
    "constant": module("Constant", value=numbers(2), nInputDim=2),
    "matrix_vector": chain(each(module("Tanh"), module("Sum", dimension=2)), module("MV")),
    "listed_steps": chain(
        each(module("Tanh"), module("Exp")), sequencer(module("Abs")), module("CSubTable")
    ),
}
ON_IMAGES = {
    "batch_norm": module(
        "SpatialBatchNormalization",
        weight=numbers(3),
        bias=numbers(3)[::-1].copy(),
        running_mean=numbers(4)[1:],
        running_var=numbers(3) ** 2,
        eps=1e-3,
        momentum=0.1,
    ),
    "max_in_ceil_mode": pooling("Max", (2, 3), (2, 2), (1, 0), ceil_mode=True),
    "average_in_ceil_mode": pooling(
        "Average", (3, 2), (2, 2), (1, 0), ceil_mode=True, divide=True, count_include_pad=False
    ),
    "padded_average_in_ceil_mode": pooling(
        "Average", (3, 3), (2, 3), (1, 1), ceil_mode=True, divide=True, count_include_pad=True
    ),
    "depth_concat": module(
        "DepthConcat", pooling("Max", (1, 4), (1, 1)), pooling("Max", (2, 1), (2, 1)), dimension=2
    ),
    "adaptive_pooling": module("SpatialAdaptiveMaxPooling", H=1, W=1),
    "response_norm": module("SpatialCrossMapLRN", size=3, alpha=0.5, beta=0.7, k=2),
    "upsampling": module(
        "SpatialUpSamplingNearest", scale_factor=2, inputSize=(0,) * 4, outputSize=(0,) * 4
    ),
    "reflection": module("SpatialReflectionPadding", pad_l=1, pad_r=2, pad_t=0, pad_b=3),
    "prelu": module("PReLU", weight=numbers(3), nOutputPlane=3),
    "scale": module("CMul", weight=numbers(1, 3, 1, 1)),
    "softmax_of_channels": module("SoftMax"),
    "squeeze_of_a_longer_axis": chain(
        module("Tanh", output=numbers(1, 3, 2, 2)), module("Squeeze", dim=3)
    ),
}

LAYERS = {
    **{name: (layer, [(5, 3, 6), (8, 2, 6)]) for name, layer in ON_SEQUENCES.items()},
    **{name: (layer, [(2, 3, 6, 7), (1, 3, 9, 8)]) for name, layer in ON_IMAGES.items()},
}
"""With the shapes of two inputs."""


def record():
    jobs = {
        name: {"layer": layer, "inputs": [numbers(*shape) for shape in shapes]}
        for name, (layer, shapes) in LAYERS.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        source, result = save(jobs, Path(folder) / "jobs.t7"), Path(folder) / "outputs.t7"
        script = Path(__file__).with_suffix(".lua")
        subprocess.run([os.environ["TORCH7"], script, source, result], check=True)
        outputs = {name: view.tensor().load() for name, view in sorted(load(result).items())}
        RECORDING.parent.mkdir(exist_ok=True)
        np.savez_compressed(RECORDING, **outputs)


if __name__ == "__main__":
    record()
