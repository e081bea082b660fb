"""From each Torch7 class to the function that adds it to the graph."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from cudnn_convert.frameworks.torch7.model import arithmetic, containers, recurrent, reshaping
from cudnn_convert.frameworks.torch7.model.arithmetic import activation, learned, pointwise
from cudnn_convert.frameworks.torch7.model.walk import STACK, Converter, as_tensor, mapped
from cudnn_convert.frameworks.torch7.read.classes import (
    BATCH_BRNNS,
    LOOKUP_TABLES,
    MASKING,
    STEP_CELLS,
)
from cudnn_convert.frameworks.torch7.read.containers import ROUTES
from cudnn_convert.frameworks.torch7.read.layers import (
    BATCH_NORMS,
    CONVOLUTIONS,
    POOLINGS,
    root_offset,
)
from cudnn_convert.graph import functional


def _nn(function: Converter, *kinds: str) -> dict[str, Converter]:
    return {f"nn.{kind}": function for kind in kinds}


def _both(function: Converter, kinds: Iterable[str]) -> dict[str, Converter]:
    return {f"{package}.{kind}": function for package in ("nn", "cudnn") for kind in kinds}


MERGES: dict[str, Converter] = {
    "nn.CAddTable": partial(containers.merge, "Add", "Sum"),
    "nn.CMulTable": partial(containers.merge, "Mul", "Prod"),
    "nn.CMaxTable": partial(containers.merge, "Max", "Max"),
    "nn.CMinTable": partial(containers.merge, "Min", "Min"),
    "nn.CSubTable": partial(containers.merge, "Sub", None),
    "nn.CDivTable": partial(containers.merge, "Div", None),
}
_FOLDING = partial(containers.with_resized_views, ("view_in",), ("view_out",))
_SOFTMAXES = [
    f"{space}{log}SoftMax" for space in ("", "Spatial", "Volumetric") for log in ("", "Log")
]

LAYERS: dict[str, Converter] = {
    # Recurrence
    STACK: recurrent.known_stack,
    **dict.fromkeys(STEP_CELLS, recurrent.unknown_cell),
    "nn.Sequencer": recurrent.sequencer,
    "nn.Repeater": recurrent.repeater,
    "nn.BiSequencerLM": recurrent.bi_sequencer_lm,
    # Containers and tables
    **dict.fromkeys(ROUTES, containers.routed),
    **_nn(containers.in_a_row, "LayerNormalization", "Maxout"),
    **_nn(containers.concat, "Concat", "DepthConcat"),
    "nn.gModule": containers.graph,
    "nn.Parallel": containers.parallel,
    "nn.ParallelTable": containers.parallel_table,
    "nn.MapTable": containers.map_table,
    "nn.Bottle": containers.bottle,
    **dict.fromkeys(MASKING, containers.mask_zero),
    **dict.fromkeys((*BATCH_BRNNS, "nn.TemporalAdapter"), _FOLDING),
    "nn.LanguageModel": partial(
        containers.with_resized_views, ("view1", "bn_view_in"), ("view2", "bn_view_out")
    ),
    "nn.SplitTable": containers.split_table,
    "nn.JoinTable": containers.join_table,
    "nn.SelectTable": containers.select_table,
    "nn.NarrowTable": containers.narrow_table,
    "nn.ZipTable": containers.zip_table,
    **_nn(containers.reverse_table, "ReverseTable", "ReverseSequence"),
    **MERGES,
    **_nn(containers.matrix_product, "MM", "MV"),
    "nn.DotProduct": containers.dot_product,
    "nn.CosineDistance": containers.cosine_distance,
    "nn.PairwiseDistance": containers.pairwise_distance,
    # Shapes
    "nn.View": reshaping.view,
    "nn.Reshape": reshaping.reshape,
    "nn.Collapse": reshaping.collapse,
    "nn.Transpose": reshaping.transpose,
    "nn.Select": reshaping.select,
    "nn.Narrow": reshaping.narrow,
    "nn.Squeeze": reshaping.squeeze,
    "nn.Unsqueeze": reshaping.unsqueeze,
    "nn.Replicate": reshaping.replicate,
    "nn.SeqReverseSequence": reshaping.reverse_sequence,
    "nn.Padding": reshaping.padding,
    "nn.SpatialZeroPadding": partial(reshaping.spatial_padding, "constant"),
    "nn.SpatialReflectionPadding": partial(reshaping.spatial_padding, "reflect"),
    "nn.SpatialReplicationPadding": partial(reshaping.spatial_padding, "edge"),
    "nn.SpatialUpSamplingNearest": reshaping.upsample,
    "nn.Copy": reshaping.copy,
    "nn.Convert": reshaping.convert,
    **_nn(lambda _, __, x: as_tensor(x), "Contiguous", "GradientReversal", "L1Penalty"),
    **_nn(lambda _, __, x: x, "CopyGrad", "NormStabilizer"),
    "nn.ZeroGrad": lambda _, __, x: mapped(lambda y: functional.activation(y, "stop_gradient"), x),
    # Weights
    **_nn(arithmetic.linear, "Linear", "LinearNoBias"),
    **dict.fromkeys(LOOKUP_TABLES, arithmetic.lookup),
    **dict.fromkeys(("nn.OneHot", "OneHot"), arithmetic.one_hot),  # the second is char-rnn's
    **_both(arithmetic.convolution, CONVOLUTIONS),
    **_both(arithmetic.batch_norm, BATCH_NORMS),
    **_nn(partial(learned, "bias", "Add"), "Add", "CAdd"),
    **_nn(partial(learned, "weight", "Mul"), "Mul", "CMul"),
    "nn.PReLU": arithmetic.prelu,
    "nn.Constant": arithmetic.constant,
    # Pooling, reductions and normalisation
    **_both(arithmetic.pooling, POOLINGS),
    "nn.TemporalMaxPooling": arithmetic.temporal_max_pooling,
    **_nn(
        arithmetic.adaptive_pooling, "SpatialAdaptiveMaxPooling", "SpatialAdaptiveAveragePooling"
    ),
    **_nn(arithmetic.reduction, "Sum", "Mean", "Max", "Min"),
    "nn.Normalize": arithmetic.normalize,
    **_both(arithmetic.response_norm, ["SpatialCrossMapLRN"]),
    **_both(arithmetic.softmax, _SOFTMAXES),
    "nn.SoftMin": arithmetic.softmax,
    "nn.GatedLinearUnit": arithmetic.gated_linear_unit,
    # Element by element
    **_nn(arithmetic.dropout, "Dropout", "SpatialDropout", "VolumetricDropout"),
    **_nn(pointwise(arithmetic.threshold), "ReLU", "Threshold"),
    "cudnn.ReLU": activation("relu"),
    **_both(activation("tanh"), ["Tanh"]),
    **_both(activation("sigmoid"), ["Sigmoid"]),
    "nn.ReLU6": activation("relu6"),
    "nn.LogSigmoid": activation("log_sigmoid"),
    "nn.SoftSign": activation("softsign"),
    "nn.TanhShrink": activation("tanh_shrink"),
    "nn.Exp": activation("exponential"),
    "nn.SoftPlus": pointwise(arithmetic.softplus),
    **_nn(pointwise(arithmetic.shrink), "HardShrink", "SoftShrink"),
    **_nn(
        pointwise(lambda m, x: functional.clip(x, m.number("min_val", -1), m.number("max_val", 1))),
        *("HardTanh", "Clamp"),
    ),
    "cudnn.ClippedReLU": pointwise(lambda m, x: functional.clip(x, 0, m.number("ceiling"))),
    "nn.ELU": pointwise(lambda m, x: x.op("Elu", alpha=m.number("alpha", 1))),
    "nn.LeakyReLU": pointwise(lambda m, x: x.op("LeakyRelu", alpha=m.number("negval"))),
    "nn.RReLU": pointwise(
        lambda m, x: x.op("LeakyRelu", alpha=(m.number("lower") + m.number("upper")) / 2)
    ),
    "nn.WhiteNoise": arithmetic.white_noise,
    "nn.Abs": pointwise(lambda _, x: x.op("Abs")),
    "nn.Log": pointwise(lambda _, x: x.op("Log")),
    "nn.Sqrt": pointwise(lambda m, x: (x + root_offset(m)).op("Sqrt")),
    "nn.Square": pointwise(lambda _, x: x * x),
    "nn.Power": pointwise(lambda m, x: x.op("Pow", x.like(m.number("pow")))),
    "nn.MulConstant": pointwise(lambda m, x: x * m.number("constant_scalar")),
    "nn.AddConstant": pointwise(arithmetic.add_constant),
    "nn.SAdd": pointwise(arithmetic.shifted),
}
