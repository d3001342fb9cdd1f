"""The `_bp` function of each op that has a rule. `.ci/stubs.py` writes their signatures out for editors."""

import numpy as np

from jaxops._core.op import Call
from jaxops._core.pullback import pullback
from jaxops.forward.tile import copies_and_sizes
from jaxops.ops import (
    activation,
    attention,
    causal_conv,
    clip,
    conv,
    ctc,
    distance,
    divergence,
    experts,
    gather,
    graph,
    linalg,
    linear_attention,
    linear_loss,
    log_probs,
    loss,
    magnitude,
    matrix,
    normalise,
    pool,
    reduce,
    rope,
    scan,
    scatter,
    segment,
    selective_scan,
    softmax,
    sparse,
    tile,
)
from jaxops.ops._csr import length_of_grad


def _shape_of_grad(call: Call) -> tuple[int, ...]:
    return np.shape(call.grad)


def _rows_of_grad(call: Call) -> int:
    return (*np.shape(call.grad), 0)[0]


def _reps_in_grad(call: Call) -> list[int]:
    source, shape = np.shape(call.arrays["x"]), np.shape(call.grad)
    return copies_and_sizes(source, (1,) * (len(source) - len(shape)) + shape)[::2]


gelu_bp = pullback(activation.gelu)
silu_bp = pullback(activation.silu)
softplus_bp = pullback(activation.softplus)
log_sigmoid_bp = pullback(activation.log_sigmoid)
mish_bp = pullback(activation.mish)

dot_product_attention_bp = pullback(attention.dot_product_attention, several=True)
flax_attention_bp = pullback(attention.flax_attention)

clip_by_global_norm_bp = pullback(clip.clip_by_global_norm, several=True)

conv_bp = pullback(conv.conv)
conv_transpose_bp = pullback(conv.conv_transpose)
conv_general_dilated_bp = pullback(conv.conv_general_dilated)

ctc_loss_bp = pullback(ctc.ctc_loss)

pairwise_distances_bp = pullback(distance.pairwise_distances)
cosine_similarity_bp = pullback(distance.cosine_similarity)

gather_bp = pullback(gather.gather)
gather_nd_bp = pullback(gather.gather_nd)
take_along_axis_bp = pullback(gather.take_along_axis)

aggregate_bp = pullback(graph.aggregate, num_nodes=_rows_of_grad)
edge_dot_bp = pullback(graph.edge_dot)
embedding_bag_bp = pullback(graph.embedding_bag)

det_bp = pullback(linalg.det)
slogdet_bp = pullback(linalg.slogdet)
matrix_function_bp = pullback(linalg.matrix_function)
sqrtm_bp = pullback(linalg.sqrtm)
polar_bp = pullback(linalg.polar, several=True)

linear_cross_entropy_bp = pullback(linear_loss.linear_cross_entropy)
linear_log_probs_bp = pullback(log_probs.linear_log_probs, several=True)
linear_divergence_bp = pullback(divergence.linear_divergence)

cross_entropy_bp = pullback(loss.cross_entropy)
sigmoid_cross_entropy_bp = pullback(loss.sigmoid_cross_entropy)

reduce_norm_bp = pullback(magnitude.reduce_norm)
reduce_asum_bp = pullback(magnitude.reduce_asum)
reduce_amax_bp = pullback(magnitude.reduce_amax)
reduce_amin_bp = pullback(magnitude.reduce_amin)
reduce_norm1_bp = pullback(magnitude.reduce_norm1)
reduce_norm2_bp = pullback(magnitude.reduce_norm2)
reduce_norm_max_bp = pullback(magnitude.reduce_norm_max)
reduce_sqnorm_bp = pullback(magnitude.reduce_sqnorm)
reduce_variance_bp = pullback(magnitude.reduce_variance)
reduce_stdev_bp = pullback(magnitude.reduce_stdev)

diag_bp = pullback(matrix.diag)
diag_part_bp = pullback(matrix.diag_part)
matrix_diag_bp = pullback(matrix.matrix_diag)
matrix_diag_part_bp = pullback(matrix.matrix_diag_part)
matrix_set_diag_bp = pullback(matrix.matrix_set_diag)
matrix_band_part_bp = pullback(matrix.matrix_band_part)
trace_bp = pullback(matrix.trace)

batch_norm_bp = pullback(normalise.batch_norm, several=True)
layer_norm_bp = pullback(normalise.layer_norm)
rms_norm_bp = pullback(normalise.rms_norm)
group_norm_bp = pullback(normalise.group_norm)
l2_normalize_bp = pullback(normalise.l2_normalize)

max_pool_bp = pullback(pool.max_pool)
avg_pool_bp = pullback(pool.avg_pool)
pnorm_pool_bp = pullback(pool.pnorm_pool)

reduce_sum_bp = pullback(reduce.reduce_sum)
reduce_mean_bp = pullback(reduce.reduce_mean)
reduce_prod_bp = pullback(reduce.reduce_prod)
reduce_max_bp = pullback(reduce.reduce_max)
reduce_min_bp = pullback(reduce.reduce_min)
reduce_logsumexp_bp = pullback(reduce.reduce_logsumexp)
reduce_same_bp = pullback(reduce.reduce_same)

grouped_matmul_bp = pullback(experts.grouped_matmul)
mixture_of_experts_bp = pullback(experts.mixture_of_experts)

linear_attention_bp = pullback(linear_attention.linear_attention, several=True)
delta_rule_bp = pullback(linear_attention.delta_rule, several=True)
causal_conv_bp = pullback(causal_conv.causal_conv, several=True)
selective_scan_bp = pullback(selective_scan.selective_scan, several=True)

rope_bp = pullback(rope.rope)

cumsum_bp = pullback(scan.cumsum)
cumprod_bp = pullback(scan.cumprod)
linear_recurrence_bp = pullback(scan.linear_recurrence)

scatter_add_bp = pullback(scatter.scatter_add)
scatter_sub_bp = pullback(scatter.scatter_sub)
scatter_mul_bp = pullback(scatter.scatter_mul)
scatter_div_bp = pullback(scatter.scatter_div)
scatter_max_bp = pullback(scatter.scatter_max)
scatter_min_bp = pullback(scatter.scatter_min)
scatter_upd_bp = pullback(scatter.scatter_upd)
scatter_nd_add_bp = pullback(scatter.scatter_nd_add)
scatter_nd_sub_bp = pullback(scatter.scatter_nd_sub)
scatter_nd_update_bp = pullback(scatter.scatter_nd_update)
scatter_nd_bp = pullback(scatter.scatter_nd, shape=_shape_of_grad)

segment_sum_bp = pullback(segment.segment_sum, num_segments=_rows_of_grad)
segment_mean_bp = pullback(segment.segment_mean, num_segments=_rows_of_grad)
segment_sqrt_n_bp = pullback(segment.segment_sqrt_n, num_segments=_rows_of_grad)
segment_variance_bp = pullback(segment.segment_variance, num_segments=_rows_of_grad)
segment_stdev_bp = pullback(segment.segment_stdev, num_segments=_rows_of_grad)
segment_max_bp = pullback(segment.segment_max, num_segments=_rows_of_grad)
segment_min_bp = pullback(segment.segment_min, num_segments=_rows_of_grad)
segment_prod_bp = pullback(segment.segment_prod, num_segments=_rows_of_grad)
segment_logsumexp_bp = pullback(segment.segment_logsumexp, num_segments=_rows_of_grad)
segment_softmax_bp = pullback(segment.segment_softmax)

softmax_bp = pullback(softmax.softmax)
log_softmax_bp = pullback(softmax.log_softmax)

barnes_symmetrized_bp = pullback(sparse.barnes_symmetrized, size=length_of_grad)
barnes_edge_forces_bp = pullback(sparse.barnes_edge_forces)

tile_to_shape_bp = pullback(tile.tile_to_shape, shape=_shape_of_grad)
tile_bp = pullback(tile.tile, reps=_reps_in_grad)
broadcast_to_bp = pullback(tile.broadcast_to, shape=_shape_of_grad)
repeat_bp = pullback(tile.repeat)

__all__ = [name for name in dir() if name.endswith("_bp")]
