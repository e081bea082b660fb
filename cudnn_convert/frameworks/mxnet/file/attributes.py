"""The attributes of each operator that we compute. Any other one might change its result."""

from __future__ import annotations

import re

from cudnn_convert.frameworks.mxnet.file.symbol import SymbolNode

_ANNOTATION = re.compile(
    r"__.*__|.*(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage|profiler_scope)"
)
"""For training or placement, on any node."""

# The operators, by kind; then the attributes that change a result; then those that cannot at
# inference: they are for training or speed, or repeat what the node's inputs show.
_OPERATORS = [
    (
        "RNN",
        "mode state_size num_layers bidirectional projection_size use_sequence_length "
        "lstm_state_clip_min lstm_state_clip_max",
        "state_outputs lstm_state_clip_nan p lstm_q lstm_q_ pkeep pkeep_",
    ),
    ("SequenceLast SequenceReverse", "use_sequence_length axis", ""),
    ("SequenceMask", "use_sequence_length axis value", ""),
    ("FullyConnected", "flatten", "num_hidden no_bias"),
    ("Embedding", "", "input_dim output_dim dtype sparse_grad deterministic"),
    (
        "Convolution Deconvolution",
        "kernel stride dilate pad num_group layout",
        "num_filter no_bias workspace cudnn_tune cudnn_off",
    ),
    ("Deconvolution", "adj target_shape", ""),
    (
        "Pooling",
        "kernel pool_type global_pool pooling_convention stride pad count_include_pad layout",
        "cudnn_off p_value",  # p_value is for the kind lp, which is refused
    ),
    ("_contrib_AdaptiveAvgPooling2D", "output_size", ""),
    ("UpSampling", "scale sample_type", "num_filter multi_input_mode num_args workspace"),
    (
        "BatchNorm _contrib_BatchNormWithReLU",
        "eps fix_gamma axis",
        "momentum use_global_stats output_mean_var cudnn_off ndev key",
    ),
    ("LayerNorm", "eps axis", "output_mean_var"),
    ("GroupNorm", "eps num_groups", "output_mean_var"),
    ("InstanceNorm", "eps", ""),
    ("L2Normalization", "eps mode", ""),
    ("LRN", "alpha beta knorm nsize", ""),
    ("Dropout", "mode", "p axes cudnn_off"),
    ("Activation", "act_type", ""),
    ("LeakyReLU", "act_type slope lower_bound upper_bound", ""),
    ("hard_sigmoid", "alpha beta", ""),
    ("clip", "a_min a_max", ""),
    ("softmax log_softmax softmin", "axis temperature dtype use_length", ""),
    ("SoftmaxActivation", "mode", ""),
    (
        "SoftmaxOutput",
        "multi_output preserve_shape",
        "grad_scale ignore_label use_ignore normalization out_grad smooth_alpha",
    ),
    ("LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput", "", "grad_scale"),
    ("SVMOutput", "", "margin regularization_coefficient use_linear"),
    ("WarpCTC", "", "label_length input_length"),
    ("MakeLoss", "", "grad_scale valid_thresh normalization"),
    ("BlockGrad", "", "sparseness_target penalty momentum scalar is_int"),
    ("Cast", "dtype", ""),
    ("amp_multicast", "", "num_outputs cast_narrow"),
    ("add_n", "", "num_args"),
    ("sum mean max min prod", "axis keepdims exclude dtype", ""),
    ("norm", "ord axis keepdims out_dtype", ""),
    ("argmax argmin", "axis keepdims", ""),
    ("topk", "axis k ret_typ is_ascend dtype", ""),
    ("dot batch_dot", "transpose_a transpose_b", "forward_stype"),
    ("_linalg_gemm2", "transpose_a transpose_b alpha axis", ""),
    ("broadcast_to", "shape", ""),
    ("broadcast_axis", "axis size", ""),
    ("broadcast_like", "lhs_axes rhs_axes", ""),
    ("_zeros _ones _full", "shape dtype", "ctx"),
    ("_full", "value", ""),
    ("_arange", "start stop step repeat infer_range dtype", "ctx"),
    ("_contrib_arange_like", "start step repeat axis", "ctx"),
    ("Reshape", "shape reverse target_shape keep_highest newshape order", ""),
    ("reshape_like", "lhs_begin lhs_end rhs_begin rhs_end", ""),
    ("transpose slice_like", "axes", ""),
    ("SwapAxis", "dim1 dim2", ""),
    ("reverse expand_dims squeeze", "axis", ""),
    ("slice", "begin end step", ""),
    ("slice_axis", "axis begin end", ""),
    ("SliceChannel", "num_outputs axis squeeze_axis", ""),
    ("_split_v2", "indices sections axis squeeze_axis", ""),
    ("Concat", "dim", "num_args"),
    ("_npi_concatenate", "axis", ""),
    ("stack", "axis", "num_args"),
    ("Pad", "mode pad_width constant_value", ""),
    ("tile", "reps", ""),
    ("repeat", "repeats axis", ""),
    ("take", "axis mode", ""),
    ("pick", "axis keepdims mode", ""),
    ("one_hot", "depth on_value off_value dtype", ""),
]
_KNOWN = {
    (kind, key)
    for kinds, read, idle in _OPERATORS
    for kind in kinds.split()
    for key in f"{read} {idle}".split()
}


def unknown_attributes(node: SymbolNode) -> list[str]:
    """Those that are set, and that this operator is not known to have."""
    scalar = ("scalar", "is_int") if node.kind.endswith("_scalar") else ()
    return [
        key
        for key in node.attrs
        if (node.kind, key) not in _KNOWN
        and (node.op, key) not in _KNOWN
        and key not in scalar
        and node.text(key)
        and not _ANNOTATION.fullmatch(key)
    ]
