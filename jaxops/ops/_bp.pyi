# Written by .ci/stubs.py from the ops' signatures.
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core.convert import ArrayLike, Axes, Shape
from jaxops.forward.distance import Metric
from jaxops.forward.graph import Reduce
from jaxops.forward.linalg import Side
from jaxops.ops._window import Padding, Steps
from jaxops.ops.attention import MaskMod, ScoreMod, Window
from jaxops.ops.conv import DimensionNumbers

def aggregate_bp(x: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, num_nodes: int | None = None, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `weights`, with None for weights that are not given."""
def avg_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', count_include_pad: bool = True, *, dilation: Steps = None, divisor: int | None = None) -> Array:
    """Return, for each element, the sum of `grad` over the divisor of each window that holds it."""
def barnes_edge_forces_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, y: ArrayLike, grad: ArrayLike, n: int | None = None, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `val_p` and `y`."""
def barnes_symmetrized_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, grad: ArrayLike, n: int | None = None, *, size: int | None = None, check_indices: bool = False) -> Array:
    """Return the gradient of `val_p`: for each entry, the mean of `grad` at its place and at its mirror image."""
def batch_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, mean: ArrayLike | None = None, variance: ArrayLike | None = None, eps: float = 1e-05, axis_name: Hashable | None = None, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None, Array | None, Array | None]:
    """Return the gradients of `x`, `scale`, `bias`, `mean` and `variance`, with None for one that is not given."""
def broadcast_to_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the added and the stretched axes."""
def causal_conv_bp(x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, initial: ArrayLike | None = None, segment_ids: ArrayLike | None = None, initial_id: ArrayLike | None = None) -> tuple[Array, Array, Array | None, Array | None]:
    """Return the gradients of `x`, `kernel`, `bias` and `initial`. `grad` is that of `y`, or a pair for both results."""
def clip_by_global_norm_bp(tree: Any, grad: Any, max_norm: float | Array) -> Any:
    """Return the gradient of `tree`, with its structure."""
def conv_bp(x: ArrayLike, kernel: ArrayLike, grad: ArrayLike, strides: Steps = None, padding: Padding = 'SAME', *, dilation: Steps = None, groups: int = 1, precision: lax.PrecisionLike = None) -> tuple[Array, Array]:
    """Return the gradients of `x` and `kernel`."""
def conv_general_dilated_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, window_strides: Steps, padding: Padding, lhs_dilation: Steps = None, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, feature_group_count: int = 1, batch_group_count: int = 1, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, out_sharding: NamedSharding | PartitionSpec | None = None) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`."""
def conv_transpose_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, strides: Steps, padding: Padding, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, transpose_kernel: bool = False, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, use_consistent_padding: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`."""
def cosine_similarity_bp(x: ArrayLike, y: ArrayLike, grad: ArrayLike, axis: int = -1) -> tuple[Array, Array]:
    """Return the gradients of `x` and `y`."""
def cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, label_smoothing: float = 0.0, where: ArrayLike | None = None, check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `logits` and `labels`, with None for integer labels."""
def ctc_loss_bp(logits: ArrayLike, logit_paddings: ArrayLike, labels: ArrayLike, label_paddings: ArrayLike, grad: ArrayLike, *, blank_id: int = 0, log_epsilon: float = -100000.0, check_indices: bool = False) -> Array:
    """Return `grad` times the softmax of `logits`, less the chance that each frame emits each class."""
def cumprod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return, for each element, the sum of `grad` times the other factors over the products that hold it."""
def cumsum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return the running sums of `grad` in the opposite direction."""
def delta_rule_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, beta: ArrayLike, log_decay: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, scale: float | None = None, initial: ArrayLike | None = None, segment_ids: ArrayLike | None = None, initial_id: ArrayLike | None = None, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array, Array | None, Array | None]:
    """Return the gradients of `query`, `key`, `value`, `beta`, `log_decay` and `initial`, as far as they are given."""
def det_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the matrix of cofactors."""
def diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of `grad`."""
def diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonal of zeros shaped like `x`."""
def dot_product_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, scale: float | Array | None = None, is_causal: bool = False, query_seq_lengths: ArrayLike | None = None, key_value_seq_lengths: ArrayLike | None = None, local_window_size: Window | None = None, implementation: Literal['xla', 'cudnn'] | None = None, return_residual: bool = False, query_offset: ArrayLike = 0, segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None, sinks: ArrayLike | None = None, score_mod: ScoreMod | None = None, mask_mod: MaskMod | None = None, axis_name: Hashable | None = None, logit_cap: float | None = None, dropout_rate: float = 0.0, dropout_key: Array | None = None, dropout_mask: ArrayLike | MaskMod | None = None, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given."""
def edge_dot_bp(a: ArrayLike, b: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `a` and `b`."""
def embedding_bag_bp(table: ArrayLike, ids: ArrayLike, grad: ArrayLike, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `table` and `weights`, with None for weights that are not given."""
def flax_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike, broadcast_dropout: bool = True, dropout_rng: Array | None = None, dropout_rate: float = 0.0, deterministic: bool = False, dtype: DTypeLike | None = None, precision: lax.PrecisionLike = None, module: None = None, *, is_causal: bool = False, force_fp32_for_softmax: bool = False, qk_attn_weights_einsum: None = None, attn_weights_value_einsum: None = None, query_offset: ArrayLike | None = None, local_window_size: Window | None = None, segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None, sinks: ArrayLike | None = None, score_mod: ScoreMod | None = None, mask_mod: MaskMod | None = None, axis_name: Hashable | None = None, logit_cap: float | None = None, implementation: Literal['xla', 'cudnn'] | None = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given."""
def gather_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int = 0, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its index."""
def gather_nd_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its tuple."""
def gelu_bp(x: ArrayLike, grad: ArrayLike, approximate: bool = True) -> Array:
    """Return `grad * (cdf(x) + x * pdf(x))`, which is 0 at -inf and `grad` at +inf."""
def group_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, groups: int, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given."""
def grouped_matmul_bp(x: ArrayLike, w: ArrayLike, group_sizes: ArrayLike, grad: ArrayLike, *, precision: lax.PrecisionLike = None) -> tuple[Array, Array]:
    """Return the gradients of `x` and `w`. A group's rows add to that of its own matrix alone."""
def l2_normalize_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1) -> Array:
    """Return the part of `grad` that is orthogonal to `x`, divided by the norm."""
def layer_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given."""
def linear_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, log_decay: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, scale: float | None = None, initial: ArrayLike | None = None, segment_ids: ArrayLike | None = None, initial_id: ArrayLike | None = None, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array | None, Array | None]:
    """Return the gradients of `query`, `key`, `value`, `log_decay` and `initial`, as far as they are given."""
def linear_cross_entropy_bp(x: ArrayLike, w: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, bias: ArrayLike | None = None, weights: ArrayLike | None = None, terms: Mapping[str, ArrayLike] | None = None, reduce: Literal['sum', 'mean'] | None = None, label_smoothing: float = 0.0, z_loss: float = 0.0, logit_cap: float | None = None, transposed: bool = False, precision: lax.PrecisionLike = None, check_indices: bool = False, return_residual: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given."""
def linear_divergence_bp(x: ArrayLike, w: ArrayLike, teacher_x: ArrayLike, teacher_w: ArrayLike, grad: ArrayLike, *, kind: Literal['kl', 'reverse_kl', 'js'] = 'kl', temperature: float = 1.0, where: ArrayLike | None = None, reduce: Literal['sum', 'mean'] | None = None, transposed: bool | tuple[bool, bool] = False, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array]:
    """Return the gradients of all four arrays. Under `jax.jit`, one that you do not use costs nothing."""
def linear_log_probs_bp(x: ArrayLike, w: ArrayLike, labels: ArrayLike, grad: ArrayLike | tuple[ArrayLike | None, ...], *, bias: ArrayLike | None = None, temperature: float = 1.0, logit_cap: float | None = None, transposed: bool = False, precision: lax.PrecisionLike = None, check_indices: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given."""
def linear_recurrence_bp(a: ArrayLike, b: ArrayLike, grad: ArrayLike, *, axis: int = 0, initial: ArrayLike | None = None, reverse: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `a`, `b` and `initial`, with None for an initial state that is not given."""
def log_sigmoid_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(-x)`."""
def log_softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `grad - y * s`, where y is the softmax and s sums `grad` over the slice."""
def matrix_band_part_bp(x: ArrayLike, grad: ArrayLike, lower: int, upper: int) -> Array:
    """Return `grad` inside the band, and 0 outside it."""
def matrix_diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of each matrix in `grad`."""
def matrix_diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonals of zeros shaped like `x`."""
def matrix_function_bp(a: ArrayLike, grad: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """Return the gradient of `a`, which is symmetric."""
def matrix_set_diag_bp(x: ArrayLike, diagonal: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> tuple[Array, Array]:
    """Return the gradients of `x` and `diagonal`: `grad` off the diagonals, and on them."""
def max_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', *, dilation: Steps = None, ties: Literal['share', 'first'] = 'share') -> Array:
    """Share `grad` evenly among the largest elements of each window, or give it to the first of them."""
def mish_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the slope, which is 0 at -inf, 0.6 at 0 and 1 at +inf."""
def mixture_of_experts_bp(x: ArrayLike, experts: ArrayLike, weights: ArrayLike, gate: ArrayLike | None, up: ArrayLike, down: ArrayLike, grad: ArrayLike, *, activation: Callable[[Array], Array] = ..., precision: lax.PrecisionLike = None, check_indices: bool = False) -> tuple[Array, Array, Array | None, Array, Array]:
    """Return the gradients of `x`, `weights`, `gate`, `up` and `down`, with None for a gate that is None."""
def pairwise_distances_bp(x: ArrayLike, y: ArrayLike | None, grad: ArrayLike, metric: Metric = 'euclidean') -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `y`, with None for a `y` that is not given."""
def pnorm_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', p: float = 2, *, dilation: Steps = None) -> Array:
    """Return, for each element, the sum of `grad * sign(x) * (abs(x) / norm) ** (p - 1)` over its windows."""
def polar_bp(a: ArrayLike, grad: ArrayLike | tuple[ArrayLike | None, ...], side: Side = 'right', *, method: Literal['svd', 'qdwh'] = 'svd') -> Array:
    """Return the gradient of `a`."""
def reduce_amax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes, with their signs."""
def reduce_amin_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest magnitudes, with their signs."""
def reduce_asum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`."""
def reduce_logsumexp_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad` times the softmax of each slice."""
def reduce_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest elements of each slice."""
def reduce_mean_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad / n` at each of the n elements of its slice."""
def reduce_min_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest elements of each slice."""
def reduce_norm1_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`."""
def reduce_norm2_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * x / norm`."""
def reduce_norm_bp(x: ArrayLike, grad: ArrayLike, p: float = 2, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x) * (abs(x) / norm) ** (p - 1)`."""
def reduce_norm_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes of each slice, with their signs."""
def reduce_prod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` times the product of the other elements of the slice."""
def reduce_same_bp(x: ArrayLike, grad: ArrayLike, op: str | int, axis: Axes = None, *, keepdims: bool = False, old_format: bool = False, where: ArrayLike | None = None) -> Array:
    """Run the rule of the reduction that `op` names or numbers."""
def reduce_sqnorm_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * x`."""
def reduce_stdev_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `grad * (x - mean) / ((n - ddof) * stdev)`."""
def reduce_sum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` at every element of its slice."""
def reduce_variance_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * (x - mean) / (n - ddof)`."""
def repeat_bp(x: ArrayLike, grad: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Sum `grad` over the repeats of each slice of `x`."""
def rms_norm_bp(x: ArrayLike, scale: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `scale`, with None for a scale that is not given."""
def rope_bp(x: ArrayLike, positions: ArrayLike, grad: ArrayLike, *, base: float = 10000.0, frequencies: ArrayLike | None = None, interleaved: bool = False) -> Array:
    """Return `grad`, turned back by the same angles."""
def scatter_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its rows at `indices`."""
def scatter_div_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad / divisors`, and `-grad * result / updates`."""
def scatter_max_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the maximum."""
def scatter_min_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the minimum."""
def scatter_mul_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: for each, `grad` times the other factors of its row."""
def scatter_nd_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its slices at `indices`."""
def scatter_nd_bp(indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, shape: Shape | None = None, *, check_indices: bool = False) -> Array:
    """Return the gradient of `updates`: the slices of `grad`, whose shape is that of the result, at `indices`."""
def scatter_nd_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its slices at `indices`."""
def scatter_nd_update_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each slice."""
def scatter_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its rows at `indices`."""
def scatter_upd_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each row."""
def segment_logsumexp_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment times its `segment_softmax`."""
def segment_max_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the largest elements of each segment."""
def segment_mean_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the size of that segment."""
def segment_min_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the smallest elements of each segment."""
def segment_prod_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` times the product of the other rows of its segment."""
def segment_softmax_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the segment."""
def segment_sqrt_n_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the square root of that segment's size."""
def segment_stdev_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad * (row - mean) / ((n - ddof) * stdev)` of its segment."""
def segment_sum_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, dtype: DTypeLike | None = None, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment; 0 for padding."""
def segment_variance_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `2 * grad * (row - mean) / (n - ddof)` of its segment."""
def selective_scan_bp(x: ArrayLike, dt: ArrayLike, a: ArrayLike, b: ArrayLike, c: ArrayLike, grad: ArrayLike | tuple[ArrayLike | None, ...], *, initial: ArrayLike | None = None, segment_ids: ArrayLike | None = None, initial_id: ArrayLike | None = None) -> tuple[Array, Array, Array, Array, Array, Array | None]:
    """Return the gradients of `x`, `dt`, `a`, `b`, `c` and `initial`."""
def sigmoid_cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike) -> tuple[Array, Array]:
    """Return the gradients of `logits` and of float `labels`."""
def silu_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x) * (1 + x * sigmoid(-x))`, which is 0 at -inf and `grad` at +inf."""
def slogdet_bp(a: ArrayLike, grad: ArrayLike, *, method: Literal['lu', 'qr'] | None = None) -> Array:
    """Return `grad` times the transposed inverse."""
def softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the slice."""
def softplus_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x)`. Its own derivative stays accurate where the sigmoid rounds to 1."""
def sqrtm_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return the symmetric `y` with `x @ y + y @ x` equal to the symmetric part of `grad`, where `x` is the root."""
def take_along_axis_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int | None = -1, *, check_indices: bool = False) -> Array:
    """Add each element of `grad` into zeros shaped like `x`, at its index in its line."""
def tile_bp(x: ArrayLike, grad: ArrayLike, reps: Shape | None = None) -> Array:
    """Sum `grad` over the copies of each element of `x`. `reps`, if given, is checked against its shape."""
def tile_to_shape_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the copies of each element of `x`."""
def trace_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` along the diagonals of zeros shaped like `x`."""
