# Written by .ci/stubs.py from the ops' declarations.
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core.validate import ArrayLike, Axes, Shape
from jaxops.forward.distance import Metric
from jaxops.forward.graph import Reduce
from jaxops.forward.linalg import Side
from jaxops.ops._window import Padding, Steps
from jaxops.ops.conv import DimensionNumbers
from jaxops import tsne as tsne
from jaxops._core.checking import checking as checking
from jaxops._core.tracing import OpRecord as OpRecord
from jaxops._core.tracing import record_ops as record_ops
from jaxops.gradcheck import GradientReport as GradientReport
from jaxops.gradcheck import assert_gradients as assert_gradients
from jaxops.gradcheck import check_gradients as check_gradients
from jaxops.libnd4j.table import execute as execute
from jaxops.libnd4j.table import list_ops as list_ops
from jaxops.libnd4j.table import output_shapes as output_shapes
from jaxops.ops.activation import gelu as gelu
from jaxops.ops.activation import silu as silu
from jaxops.ops.activation import softplus as softplus
from jaxops.ops.activation import log_sigmoid as log_sigmoid
from jaxops.ops.activation import mish as mish
from jaxops.ops.attention import dot_product_attention as dot_product_attention
from jaxops.ops.attention import flax_attention as flax_attention
from jaxops.ops.clip import clip_by_global_norm as clip_by_global_norm
from jaxops.ops.conv import conv as conv
from jaxops.ops.conv import conv_transpose as conv_transpose
from jaxops.ops.conv import conv_general_dilated as conv_general_dilated
from jaxops.ops.ctc import ctc_loss as ctc_loss
from jaxops.ops.distance import pairwise_distances as pairwise_distances
from jaxops.ops.distance import cosine_similarity as cosine_similarity
from jaxops.ops.gather import gather as gather
from jaxops.ops.gather import gather_nd as gather_nd
from jaxops.ops.gather import take_along_axis as take_along_axis
from jaxops.ops.graph import aggregate as aggregate
from jaxops.ops.graph import edge_dot as edge_dot
from jaxops.ops.graph import embedding_bag as embedding_bag
from jaxops.ops.head import linear_cross_entropy as linear_cross_entropy
from jaxops.ops.linalg import det as det
from jaxops.ops.linalg import slogdet as slogdet
from jaxops.ops.linalg import matrix_function as matrix_function
from jaxops.ops.linalg import sqrtm as sqrtm
from jaxops.ops.linalg import polar as polar
from jaxops.ops.loss import cross_entropy as cross_entropy
from jaxops.ops.loss import sigmoid_cross_entropy as sigmoid_cross_entropy
from jaxops.ops.matrix import eye as eye
from jaxops.ops.matrix import diag as diag
from jaxops.ops.matrix import diag_part as diag_part
from jaxops.ops.matrix import matrix_diag as matrix_diag
from jaxops.ops.matrix import matrix_diag_part as matrix_diag_part
from jaxops.ops.matrix import matrix_set_diag as matrix_set_diag
from jaxops.ops.matrix import matrix_band_part as matrix_band_part
from jaxops.ops.matrix import trace as trace
from jaxops.ops.norm import reduce_norm as reduce_norm
from jaxops.ops.norm import reduce_asum as reduce_asum
from jaxops.ops.norm import reduce_amax as reduce_amax
from jaxops.ops.norm import reduce_amin as reduce_amin
from jaxops.ops.norm import reduce_norm1 as reduce_norm1
from jaxops.ops.norm import reduce_norm2 as reduce_norm2
from jaxops.ops.norm import reduce_norm_max as reduce_norm_max
from jaxops.ops.norm import reduce_sqnorm as reduce_sqnorm
from jaxops.ops.norm import reduce_variance as reduce_variance
from jaxops.ops.norm import reduce_stdev as reduce_stdev
from jaxops.ops.normalise import batch_norm as batch_norm
from jaxops.ops.normalise import layer_norm as layer_norm
from jaxops.ops.normalise import rms_norm as rms_norm
from jaxops.ops.normalise import group_norm as group_norm
from jaxops.ops.normalise import l2_normalize as l2_normalize
from jaxops.ops.pool import max_pool as max_pool
from jaxops.ops.pool import avg_pool as avg_pool
from jaxops.ops.pool import pnorm_pool as pnorm_pool
from jaxops.ops.position import argmax as argmax
from jaxops.ops.position import argmin as argmin
from jaxops.ops.position import argamax as argamax
from jaxops.ops.position import argamin as argamin
from jaxops.ops.reduce import reduce_sum as reduce_sum
from jaxops.ops.reduce import reduce_mean as reduce_mean
from jaxops.ops.reduce import reduce_prod as reduce_prod
from jaxops.ops.reduce import reduce_max as reduce_max
from jaxops.ops.reduce import reduce_min as reduce_min
from jaxops.ops.reduce import reduce_logsumexp as reduce_logsumexp
from jaxops.ops.reduce import reduce_same as reduce_same
from jaxops.ops.scan import cumsum as cumsum
from jaxops.ops.scan import cumprod as cumprod
from jaxops.ops.scan import linear_recurrence as linear_recurrence
from jaxops.ops.scatter import scatter_add as scatter_add
from jaxops.ops.scatter import scatter_sub as scatter_sub
from jaxops.ops.scatter import scatter_mul as scatter_mul
from jaxops.ops.scatter import scatter_div as scatter_div
from jaxops.ops.scatter import scatter_max as scatter_max
from jaxops.ops.scatter import scatter_min as scatter_min
from jaxops.ops.scatter import scatter_upd as scatter_upd
from jaxops.ops.scatter import scatter_nd_add as scatter_nd_add
from jaxops.ops.scatter import scatter_nd_sub as scatter_nd_sub
from jaxops.ops.scatter import scatter_nd_update as scatter_nd_update
from jaxops.ops.scatter import scatter_nd as scatter_nd
from jaxops.ops.segment import segment_sum as segment_sum
from jaxops.ops.segment import segment_mean as segment_mean
from jaxops.ops.segment import segment_sqrt_n as segment_sqrt_n
from jaxops.ops.segment import segment_variance as segment_variance
from jaxops.ops.segment import segment_stdev as segment_stdev
from jaxops.ops.segment import segment_max as segment_max
from jaxops.ops.segment import segment_min as segment_min
from jaxops.ops.segment import segment_prod as segment_prod
from jaxops.ops.segment import segment_logsumexp as segment_logsumexp
from jaxops.ops.segment import segment_softmax as segment_softmax
from jaxops.ops.softmax import softmax as softmax
from jaxops.ops.softmax import log_softmax as log_softmax
from jaxops.ops.sparse import barnes_symmetrized as barnes_symmetrized
from jaxops.ops.sparse import barnes_row_count as barnes_row_count
from jaxops.ops.sparse import barnes_edge_forces as barnes_edge_forces
from jaxops.ops.sparse import barnes_gains as barnes_gains
from jaxops.ops.sparse import cell_contains as cell_contains
from jaxops.ops.tile import tile_to_shape as tile_to_shape
from jaxops.ops.tile import tile as tile
from jaxops.ops.tile import broadcast_to as broadcast_to
from jaxops.ops.tile import repeat as repeat

def gelu_bp(x: ArrayLike, grad: ArrayLike, approximate: bool = True) -> Array:
    """Return `grad * (cdf(x) + x * pdf(x))`, which is 0 at -inf and `grad` at +inf."""

def silu_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x) * (1 + x * sigmoid(-x))`, which is 0 at -inf and `grad` at +inf."""

def softplus_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x)`. Its own derivative stays accurate where the sigmoid rounds to 1."""

def log_sigmoid_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(-x)`."""

def mish_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the slope, which is 0 at -inf, 0.6 at 0 and 1 at +inf."""

def dot_product_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, scale: float | Array | None = None, is_causal: bool = False, query_seq_lengths: ArrayLike | None = None, key_value_seq_lengths: ArrayLike | None = None, local_window_size: int | tuple[int, int] | None = None, implementation: Literal['xla', 'cudnn'] | None = None, return_residual: bool = False, segment_ids: ArrayLike | None = None, logit_cap: float | None = None, dropout_rate: float = 0.0, dropout_key: Array | None = None, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

    With `return_residual`, `grad` may be a pair in which None is a zero."""

def flax_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike, broadcast_dropout: bool = True, dropout_rng: Array | None = None, dropout_rate: float = 0.0, deterministic: bool = False, dtype: DTypeLike | None = None, precision: lax.PrecisionLike = None, module: None = None, *, is_causal: bool = False, force_fp32_for_softmax: bool = False, qk_attn_weights_einsum: None = None, attn_weights_value_einsum: None = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given."""

def clip_by_global_norm_bp(tree: Any, grad: Any, max_norm: float) -> Any:
    """Return the gradient of `tree`, with its structure.

    `grad` is that of the clipped tree, or a pair for both outputs in which None is a zero. A norm of exactly
    `max_norm` counts as clipped."""

def conv_bp(x: ArrayLike, kernel: ArrayLike, grad: ArrayLike, strides: Steps = None, padding: Padding = 'SAME', *, dilation: Steps = None, groups: int = 1, precision: lax.PrecisionLike = None) -> tuple[Array, Array]:
    """Return the gradients of `x` and `kernel`."""

def conv_transpose_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, strides: Steps, padding: Padding, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, transpose_kernel: bool = False, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, use_consistent_padding: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`."""

def conv_general_dilated_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, window_strides: Steps, padding: Padding, lhs_dilation: Steps = None, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, feature_group_count: int = 1, batch_group_count: int = 1, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, out_sharding: NamedSharding | PartitionSpec | None = None) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`."""

def ctc_loss_bp(logits: ArrayLike, logit_paddings: ArrayLike, labels: ArrayLike, label_paddings: ArrayLike, grad: ArrayLike, *, blank_id: int = 0, log_epsilon: float = -100000.0) -> Array:
    """Return `grad` times the softmax of `logits`, less the chance that each frame emits each class."""

def pairwise_distances_bp(x: ArrayLike, y: ArrayLike | None, grad: ArrayLike, metric: Metric = 'euclidean') -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `y`, with None for a `y` that is not given."""

def cosine_similarity_bp(x: ArrayLike, y: ArrayLike, grad: ArrayLike, axis: int = -1) -> tuple[Array, Array]:
    """Return the gradients of `x` and `y`."""

def gather_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int = 0, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its index."""

def gather_nd_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its tuple."""

def take_along_axis_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int | None = -1, *, check_indices: bool = False) -> Array:
    """Add each element of `grad` into zeros shaped like `x`, at its index in its line."""

def aggregate_bp(x: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, num_nodes: int | None = None, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `weights`, with None for weights that are not given."""

def edge_dot_bp(a: ArrayLike, b: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `a` and `b`."""

def embedding_bag_bp(table: ArrayLike, ids: ArrayLike, grad: ArrayLike, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `table` and `weights`, with None for weights that are not given."""

def linear_cross_entropy_bp(x: ArrayLike, w: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, bias: ArrayLike | None = None, label_smoothing: float = 0.0, logit_cap: float | None = None, transposed: bool = False, check_indices: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given."""

def det_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the matrix of cofactors."""

def slogdet_bp(a: ArrayLike, grad: ArrayLike, *, method: Literal['lu', 'qr'] | None = None) -> Array:
    """Return `grad`, which is that of `logabsdet`, times the transposed inverse; or 0 for a singular matrix."""

def matrix_function_bp(a: ArrayLike, grad: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """Return the gradient of `a`, which is symmetric.

    In the basis of the eigenvectors it is `grad` times the divided differences of `f` (Daleckii and Krein, 1965)."""

def sqrtm_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return the symmetric `y` with `x @ y + y @ x` equal to the symmetric part of `grad`, where `x` is the root.

    If `x` is singular, it is the least-squares solution of least norm."""

def polar_bp(a: ArrayLike, grad: ArrayLike | tuple[ArrayLike | None, ...], side: Side = 'right', *, method: Literal['svd', 'qdwh'] = 'svd') -> Array:
    """Return the gradient of `a`.

    `grad` is that of `u`, or a pair for both outputs in which None is a zero."""

def cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, label_smoothing: float = 0.0, where: ArrayLike | None = None, check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `logits` and `labels`, with None for integer labels.

    The first is `grad` times the softmax less the labels. The second is 0 at a logit of -inf."""

def sigmoid_cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike) -> tuple[Array, Array]:
    """Return the gradients of `logits` and of float `labels`.

    They are `grad * (sigmoid(logits) - labels)`, and `-grad * logits`, which is 0 at an infinite logit."""

def diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of `grad`."""

def diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonal of zeros shaped like `x`."""

def matrix_diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of each matrix in `grad`."""

def matrix_diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonals of zeros shaped like `x`."""

def matrix_set_diag_bp(x: ArrayLike, diagonal: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> tuple[Array, Array]:
    """Return the gradients of `x` and `diagonal`: `grad` off the diagonals, and on them."""

def matrix_band_part_bp(x: ArrayLike, grad: ArrayLike, lower: int, upper: int) -> Array:
    """Return `grad` inside the band, and 0 outside it."""

def trace_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` along the diagonals of zeros shaped like `x`."""

def reduce_norm_bp(x: ArrayLike, grad: ArrayLike, p: float = 2, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x) * (abs(x) / norm) ** (p - 1)`."""

def reduce_asum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`."""

def reduce_amax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes, with their signs."""

def reduce_amin_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest magnitudes, with their signs."""

def reduce_norm1_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`, which is 0 at 0."""

def reduce_norm2_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * x / norm`, and 0 where the norm is 0."""

def reduce_norm_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes of each slice, with their signs."""

def reduce_sqnorm_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * x`."""

def reduce_variance_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * (x - mean) / (n - ddof)`."""

def reduce_stdev_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `grad * (x - mean) / ((n - ddof) * stdev)`, and 0 where the deviation is 0."""

def batch_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, mean: ArrayLike | None = None, variance: ArrayLike | None = None, eps: float = 1e-05, axis_name: Hashable | None = None, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None, Array | None, Array | None]:
    """Return the gradients of `x`, `scale`, `bias`, `mean` and `variance`, with None for one that is not given.

    `grad` is that of the result, or a tuple for all three outputs in which None is a zero. Along a named axis, each
    member passes its own `grad` and receives its own share of the gradients of `scale` and `bias`."""

def layer_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given."""

def rms_norm_bp(x: ArrayLike, scale: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `scale`, with None for a scale that is not given."""

def group_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, groups: int, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given."""

def l2_normalize_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1) -> Array:
    """Return the part of `grad` that is orthogonal to `x`, divided by the norm."""

def max_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', *, dilation: Steps = None) -> Array:
    """Share `grad` evenly among the largest elements of each window."""

def avg_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', count_include_pad: bool = True, *, dilation: Steps = None) -> Array:
    """Return, for each element, the sum of `grad` over the divisor of each window that holds it."""

def pnorm_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', p: float = 2, *, dilation: Steps = None) -> Array:
    """Return, for each element, the sum of `grad * sign(x) * (abs(x) / norm) ** (p - 1)` over its windows."""

def reduce_sum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` at every element of its slice."""

def reduce_mean_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad / n` at each of the n elements of its slice."""

def reduce_prod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` times the product of the other elements of the slice."""

def reduce_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest elements of each slice."""

def reduce_min_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest elements of each slice."""

def reduce_logsumexp_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad` times the softmax of each slice."""

def reduce_same_bp(x: ArrayLike, grad: ArrayLike, op: str | int, axis: Axes = None, *, keepdims: bool = False, old_format: bool = False, where: ArrayLike | None = None) -> Array:
    """Run the rule of the reduction that `op` names or numbers."""

def cumsum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return the running sums of `grad` in the opposite direction."""

def cumprod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return, for each element, the sum of `grad` times the other factors over the products that hold it."""

def linear_recurrence_bp(a: ArrayLike, b: ArrayLike, grad: ArrayLike, *, axis: int = 0, initial: ArrayLike | None = None, reverse: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `a`, `b` and `initial`, with None for an initial state that is not given."""

def scatter_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its rows at `indices`."""

def scatter_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its rows at `indices`."""

def scatter_mul_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: for each, `grad` times the other factors of its row."""

def scatter_div_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad / divisors`, and `-grad * result / updates`."""

def scatter_max_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the maximum."""

def scatter_min_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the minimum."""

def scatter_upd_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each row."""

def scatter_nd_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its slices at `indices`."""

def scatter_nd_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its slices at `indices`."""

def scatter_nd_update_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each slice."""

def scatter_nd_bp(indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, shape: Shape | None = None, *, check_indices: bool = False) -> Array:
    """Return the gradient of `updates`: the slices of `grad`, whose shape is that of the result, at `indices`."""

def segment_sum_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, dtype: DTypeLike | None = None, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment; 0 for padding."""

def segment_mean_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the size of that segment."""

def segment_sqrt_n_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the square root of that segment's size."""

def segment_variance_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `2 * grad * (row - mean) / (n - ddof)` of its segment."""

def segment_stdev_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad * (row - mean) / ((n - ddof) * stdev)` of its segment; 0 where the deviation is 0."""

def segment_max_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the largest elements of each segment."""

def segment_min_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the smallest elements of each segment."""

def segment_prod_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` times the product of the other rows of its segment."""

def segment_logsumexp_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment times its `segment_softmax`."""

def segment_softmax_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the segment."""

def softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the slice."""

def log_softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `grad - y * s`, where y is the softmax and s sums `grad` over the slice."""

def barnes_symmetrized_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, grad: ArrayLike, n: int | None = None, *, size: int | None = None, check_indices: bool = False) -> Array:
    """Return the gradient of `val_p`, given `grad` for the values of `barnes_symmetrized`, padded or not."""

def barnes_edge_forces_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, y: ArrayLike, grad: ArrayLike, n: int | None = None, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `val_p` and `y`, given `grad` for the result of `barnes_edge_forces`."""

def tile_to_shape_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the copies of each element of `x`."""

def tile_bp(x: ArrayLike, grad: ArrayLike, reps: Shape | None = None) -> Array:
    """Sum `grad` over the copies of each element of `x`. `reps`, if given, is checked against its shape."""

def broadcast_to_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the added and the stretched axes."""

def repeat_bp(x: ArrayLike, grad: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Sum `grad` over the repeats of each slice of `x`."""
