"""The other names under which MXNet's releases and interfaces write an operator."""

_SCALAR_OPS = ("plus", "minus", "mul", "div", "power", "maximum", "minimum")

_OLD = {
    **dict.fromkeys(("identity", "_copyto", "_CrossDeviceCopy"), "_copy"),
    **dict.fromkeys(("IdentityAttachKLSparseReg", "_contrib_gradientmultiplier"), "BlockGrad"),
    **dict.fromkeys(("_Plus", "_plus", "_add"), "elemwise_add"),
    **dict.fromkeys(("_Minus", "_minus", "_sub"), "elemwise_sub"),
    **dict.fromkeys(("_Mul", "_mul"), "elemwise_mul"),
    **dict.fromkeys(("_Div", "_div"), "elemwise_div"),
    **dict.fromkeys(("concat", "_rnn_param_concat"), "Concat"),
    **dict.fromkeys(("BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm"), "BatchNorm"),
    **dict.fromkeys(("cast", "amp_cast"), "Cast"),
    **{f"_{op.title()}Scalar": f"_{op}_scalar" for op in _SCALAR_OPS},
    **{f"_R{op.title()}Scalar": f"_r{op}_scalar" for op in ("minus", "div", "power")},
    **{f"_{op.title()}": f"_{op}" for op in ("maximum", "minimum", "power")},
    **{f"{op}_axis": op for op in ("sum", "max", "min")},
    **{f"{op}_v1": op for op in ("Convolution", "Pooling")},
    **{op.lower(): op for op in ("Flatten", "Pad", "Reshape")},
    "_contrib_SparseEmbedding": "Embedding",
    "ElementWiseSum": "add_n",
    "Softmax": "SoftmaxOutput",
    "broadcast_axes": "broadcast_axis",
    "crop": "slice",
    "flip": "reverse",
    "linalg_gemm2": "_linalg_gemm2",
    "make_loss": "MakeLoss",
    "split": "SliceChannel",
    "stop_gradient": "BlockGrad",
    "swapaxes": "SwapAxis",
}

_NUMPY_ARITHMETIC = {"add": "plus", "subtract": "minus", "multiply": "mul", "true_divide": "div"}
_NUMPY = {
    **{f"_npi_{op}": f"broadcast_{old}" for op, old in _NUMPY_ARITHMETIC.items()},
    **{f"_npi_{op}_scalar": f"_{old}_scalar" for op, old in _NUMPY_ARITHMETIC.items()},
    **{f"_npi_r{op}_scalar": f"_r{old}_scalar" for op, old in _NUMPY_ARITHMETIC.items()},
    **{f"_np_{op}": op for op in ("sum", "max", "min", "squeeze", "transpose")},
    **{f"_npi_{op}": op for op in ("mean", "stack", "tanh", "exp", "log", "sqrt", "square")},
    **{f"_npx_{op}": op for op in ("relu", "sigmoid")},
    **{f"_npi_{op}": f"broadcast_{op}" for op in ("maximum", "minimum", "power")},
    **{f"_npi_{op}_scalar": f"_{op}_scalar" for op in ("maximum", "minimum", "power")},
    "_npi_absolute": "abs",
    "_npi_negative": "negative",
    "_np_copy": "_copy",
    "_np_reshape": "Reshape",
    "_npi_concatenate": "Concat",
}

KINDS = _OLD | _NUMPY
ATTRIBUTES = {("_np_reshape", "shape"): "newshape", ("_npi_concatenate", "dim"): "axis"}
"""Where another name of an operator goes with another name of an attribute."""
