"""The attributes of the operators in the table. Any other might change a result."""

from __future__ import annotations

from cudnn_convert.formats.mxnet.fused import RNN_ATTRIBUTES
from cudnn_convert.formats.mxnet.symbol import Node
from cudnn_convert.formats.onnx.graph import Unsupported

_READ = """
    a_max a_min act_type adj alpha axes axis begin beta constant_value count_include_pad depth
    dilate dim dim1 dim2 dtype end eps exclude fix_gamma flatten global_pool indices infer_range
    is_ascend k keep_highest keepdims kernel knorm layout lhs_axes lhs_begin lhs_end lower_bound
    mode multi_output newshape nsize num_group num_groups num_outputs off_value on_value ord order
    output_size pad pad_width pool_type pooling_convention preserve_shape repeat repeats reps
    ret_typ reverse rhs_axes rhs_begin rhs_end sample_type scalar scale sections shape size slope
    squeeze_axis start step stop stride target_shape temperature transpose_a transpose_b
    upper_bound use_length use_sequence_length value
"""
_IMPLIED = "input_dim input_length no_bias num_args num_filter num_hidden output_dim"
"""By a node's inputs."""
_IDLE = """
    cast_narrow ctx cudnn_off cudnn_tune forward_stype grad_scale ignore_label is_int key
    label_length margin momentum multi_input_mode ndev normalization out_dtype out_grad
    output_mean_var p_value penalty regularization_coefficient smooth_alpha sparse_grad
    sparseness_target use_global_stats use_ignore use_linear valid_thresh workspace
"""
"""For training, for speed, or for a form that is refused on other grounds."""
_KNOWN = {*_READ.split(), *_IMPLIED.split(), *_IDLE.split(), *RNN_ATTRIBUTES}


def require_known_attributes(node: Node) -> None:
    if unknown := node.unknown_attributes(_KNOWN):
        raise Unsupported(f"the attribute {unknown[0]}")
