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
from jaxops.ops.arg_extreme import argmax as argmax
from jaxops.ops.arg_extreme import argmin as argmin
from jaxops.ops.arg_extreme import argamax as argamax
from jaxops.ops.arg_extreme import argamin as argamin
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
from jaxops.ops.linalg import det as det
from jaxops.ops.linalg import slogdet as slogdet
from jaxops.ops.linalg import matrix_function as matrix_function
from jaxops.ops.linalg import sqrtm as sqrtm
from jaxops.ops.linalg import polar as polar
from jaxops.ops.linear_loss import linear_cross_entropy as linear_cross_entropy
from jaxops.ops.loss import cross_entropy as cross_entropy
from jaxops.ops.loss import sigmoid_cross_entropy as sigmoid_cross_entropy
from jaxops.ops.magnitude import reduce_norm as reduce_norm
from jaxops.ops.magnitude import reduce_asum as reduce_asum
from jaxops.ops.magnitude import reduce_amax as reduce_amax
from jaxops.ops.magnitude import reduce_amin as reduce_amin
from jaxops.ops.magnitude import reduce_norm1 as reduce_norm1
from jaxops.ops.magnitude import reduce_norm2 as reduce_norm2
from jaxops.ops.magnitude import reduce_norm_max as reduce_norm_max
from jaxops.ops.magnitude import reduce_sqnorm as reduce_sqnorm
from jaxops.ops.magnitude import reduce_variance as reduce_variance
from jaxops.ops.magnitude import reduce_stdev as reduce_stdev
from jaxops.ops.matrix import eye as eye
from jaxops.ops.matrix import diag as diag
from jaxops.ops.matrix import diag_part as diag_part
from jaxops.ops.matrix import matrix_diag as matrix_diag
from jaxops.ops.matrix import matrix_diag_part as matrix_diag_part
from jaxops.ops.matrix import matrix_set_diag as matrix_set_diag
from jaxops.ops.matrix import matrix_band_part as matrix_band_part
from jaxops.ops.matrix import trace as trace
from jaxops.ops.normalise import batch_norm as batch_norm
from jaxops.ops.normalise import layer_norm as layer_norm
from jaxops.ops.normalise import rms_norm as rms_norm
from jaxops.ops.normalise import group_norm as group_norm
from jaxops.ops.normalise import l2_normalize as l2_normalize
from jaxops.ops.pool import max_pool as max_pool
from jaxops.ops.pool import avg_pool as avg_pool
from jaxops.ops.pool import pnorm_pool as pnorm_pool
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
    """Return `grad * (cdf(x) + x * pdf(x))`, which is 0 at -inf and `grad` at +inf.

    This is the rule of `gelu`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `gelu`.
        approximate: Whether to use the paper's tanh form of the distribution, and not the error function.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def silu_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x) * (1 + x * sigmoid(-x))`, which is 0 at -inf and `grad` at +inf.

    This is the rule of `silu`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `silu`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def softplus_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(x)`. Its own derivative stays accurate where the sigmoid rounds to 1.

    This is the rule of `softplus`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `softplus`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def log_sigmoid_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad * sigmoid(-x)`.

    This is the rule of `log_sigmoid`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `log_sigmoid`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def mish_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the slope, which is 0 at -inf, 0.6 at 0 and 1 at +inf.

    This is the rule of `mish`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `mish`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def dot_product_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, scale: float | Array | None = None, is_causal: bool = False, query_seq_lengths: ArrayLike | None = None, key_value_seq_lengths: ArrayLike | None = None, local_window_size: int | tuple[int, int] | None = None, implementation: Literal['xla', 'cudnn'] | None = None, return_residual: bool = False, segment_ids: ArrayLike | None = None, logit_cap: float | None = None, dropout_rate: float = 0.0, dropout_key: Array | None = None, precision: lax.PrecisionLike = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

    This is the rule of `dot_product_attention`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        query: Floats of shape (batch..., queries, heads, features). Half precision accumulates in float32.
        key: Shape (batch..., keys, key heads, features). Each key head serves as many consecutive heads of `query`.
        value: The shape of `key`, but with any number of features.
        bias: Terms of the scores that broadcast to (batch..., heads, queries, keys). A key at -inf is not seen.
        mask: Bools that broadcast likewise, False where a key is not seen.
        grad: The upstream gradient: that of the result or, with `return_residual`, a pair for both outputs in which
            None is a zero.
        scale: A factor of the products; by default `features ** -0.5`. It may be traced, and so learnt.
        is_causal: Whether query i sees only the keys up to i.
        query_seq_lengths: For each sequence, how many queries are real. The others see nothing.
        key_value_seq_lengths: For each sequence, how many keys are real.
        local_window_size: With `(left, right)`, query i sees only the keys from `i - left` to `i + right`. An int
            stands for both.
        implementation: None or "xla" for the tiles. "cudnn" asks for NVIDIA's kernel through `jax.nn`, without the
            guarantees above and the arguments below. jaxops has never run it on a GPU.
        return_residual: Whether to return the log-sum-exp of each query's scores too, of shape
            (batch..., queries, heads). It is -inf for a query that sees nothing. Unlike that of `jax.nn`, it is in
            float32 or wider, and has a gradient.
        segment_ids: For packed sequences, an integer for each place, of shape (batch..., length). A query sees only the
            keys with its own id, and a negative id is padding. Ids that rise along the sequence skip the most.
        logit_cap: Bounds the scaled products, before the bias, as `cap * tanh(product / cap)`.
        dropout_rate: The chance that a weight is set to 0. The others are divided by `1 - dropout_rate`.
        dropout_key: A PRNG key, if `dropout_rate` is not 0. It draws the same weights on every backend.
        precision: That of the matrix products, as in `jnp.dot`.

    Returns:
        A tuple of the gradients of `query`, `key`, `value` and `bias`, each with the shape and dtype of its
        argument. That of `bias` is None if the argument is.

    Kinks:
        A query that sees no key gives 0, with gradient 0."""

def flax_attention_bp(query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None, mask: ArrayLike | None, grad: ArrayLike, broadcast_dropout: bool = True, dropout_rng: Array | None = None, dropout_rate: float = 0.0, deterministic: bool = False, dtype: DTypeLike | None = None, precision: lax.PrecisionLike = None, module: None = None, *, is_causal: bool = False, force_fp32_for_softmax: bool = False, qk_attn_weights_einsum: None = None, attn_weights_value_einsum: None = None) -> tuple[Array, Array, Array, Array | None]:
    """Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

    This is the rule of `flax_attention`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        query: Floats of shape (batch..., queries, heads, features).
        key: Shape (batch..., keys, key heads, features).
        value: The shape of `key`, but with any number of features.
        bias: Terms of the scores that broadcast to (batch..., heads, queries, keys).
        mask: Broadcasts likewise, and is False or 0 where a key is not seen.
        grad: The upstream gradient: floats in the shape of the result of `flax_attention`.
        broadcast_dropout: Whether all sequences and heads drop the same weights.
        dropout_rng: A PRNG key. It draws other weights than it does in Flax.
        dropout_rate: The chance that a weight is set to 0.
        deterministic: True turns dropout off.
        dtype: That of the products' operands and of the result; by default the common one of the first three arrays.
        precision: That of the matrix products, as in `jnp.dot`.
        module: Must be None: there are no weights to sow.
        is_causal: Whether query i sees only the keys up to i. It saves building a mask.
        force_fp32_for_softmax: Has no effect, since the softmax is always in float32 or wider.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.

    Returns:
        A tuple of the gradients of `query`, `key`, `value` and `bias`, each with the shape and dtype of its
        argument. That of `bias` is None if the argument is.

    Kinks:
        A query that sees no key gives 0, with gradient 0, where Flax averages all the values."""

def clip_by_global_norm_bp(tree: Any, grad: Any, max_norm: float | Array) -> Any:
    """Return the gradient of `tree`, with its structure.

    This is the rule of `clip_by_global_norm`. All but `grad` are the arguments of the call to differentiate.

    Args:
        tree: A pytree of float arrays, whose dtypes may differ. A list of plain numbers counts as one array.
        grad: The upstream gradient: that of the clipped tree, or a pair for both outputs in which None is a zero.
        max_norm: A number from 0 to inf. It may be traced, and then has a gradient, and gives NaN if it is negative.

    Returns:
        The gradient of `tree`, with its structure, shapes and dtypes.

    Kinks:
        A norm of exactly `max_norm` counts as clipped, so the gradient has no part along the tree. At a tree of zeros,
        the norm has gradient 0."""

def conv_bp(x: ArrayLike, kernel: ArrayLike, grad: ArrayLike, strides: Steps = None, padding: Padding = 'SAME', *, dilation: Steps = None, groups: int = 1, precision: lax.PrecisionLike = None) -> tuple[Array, Array]:
    """Return the gradients of `x` and `kernel`.

    This is the rule of `conv`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats of shape (batch..., places..., channels), with any number of batch axes.
        kernel: Floats of shape (taps..., channels / groups, outputs), with an axis of taps for each spatial axis.
        grad: The upstream gradient: floats in the shape of the result of `conv`.
        strides: The step along each spatial axis, or one for all; by default 1.
        padding: The zeros around `x`, as in `max_pool`. A negative number crops it.
        dilation: The distance between the taps along each axis, or one for all; by default 1.
        groups: Into how many runs the channels and the outputs are cut. Each run of outputs sees only its own run of
            channels. With one for each channel, the convolution is depthwise.
        precision: That of the products on an accelerator, as in `lax`.

    Returns:
        A tuple of the gradients of `x` and `kernel`, each with the shape and dtype of its argument."""

def conv_transpose_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, strides: Steps, padding: Padding, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, transpose_kernel: bool = False, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, use_consistent_padding: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`.

    This is the rule of `conv_transpose`. All but `grad` are the arguments of the call to differentiate.

    Args:
        lhs: Floats, by default of shape (batch, places..., channels).
        rhs: The kernel, by default of shape (taps..., channels, outputs).
        grad: The upstream gradient: floats in the shape of the result of `conv_transpose`.
        strides: By how much each spatial axis grows.
        padding: "SAME" or "VALID", which undo the shape of such a convolution; or the zeros around the spread input.
        rhs_dilation: The distance between the taps.
        dimension_numbers: Another layout, as in `conv_general_dilated`.
        transpose_kernel: Whether to reverse the taps, and swap channels and outputs. Only then is this the transpose of
            a convolution with `rhs`, which is what PyTorch's and Keras's layers compute.
        precision: That of the products on an accelerator.
        preferred_element_type: The float dtype of the result.
        use_consistent_padding: Whether numbers in `padding` are those of the convolution that is undone, as in PyTorch.

    Returns:
        A tuple of the gradients of `lhs` and `rhs`, each with the shape and dtype of its argument."""

def conv_general_dilated_bp(lhs: ArrayLike, rhs: ArrayLike, grad: ArrayLike, window_strides: Steps, padding: Padding, lhs_dilation: Steps = None, rhs_dilation: Steps = None, dimension_numbers: DimensionNumbers = None, feature_group_count: int = 1, batch_group_count: int = 1, precision: lax.PrecisionLike = None, preferred_element_type: DTypeLike | None = None, out_sharding: NamedSharding | PartitionSpec | None = None) -> tuple[Array, Array]:
    """Return the gradients of `lhs` and `rhs`.

    This is the rule of `conv_general_dilated`. All but `grad` are the arguments of the call to differentiate.

    Args:
        lhs: The input, by default of shape (batch, channels, places...).
        rhs: The kernel, by default of shape (outputs, channels / groups, taps...).
        grad: The upstream gradient: floats in the shape of the result of `conv_general_dilated`.
        window_strides: The step along each spatial axis.
        padding: As in `conv`. It must be in numbers if `lhs` is dilated.
        lhs_dilation: The distance between the places of the input, with zeros between them.
        rhs_dilation: The distance between the taps.
        dimension_numbers: The layouts of `lhs`, `rhs` and the result, such as ("NHWC", "HWIO", "NHWC").
        feature_group_count: The `groups` of `conv`.
        batch_group_count: Into how many runs the batch is cut, each with its own run of the outputs.
        precision: That of the products on an accelerator.
        preferred_element_type: The float dtype of the result.
        out_sharding: How the result is sharded, if the inputs are on an explicit mesh.

    Returns:
        A tuple of the gradients of `lhs` and `rhs`, each with the shape and dtype of its argument."""

def ctc_loss_bp(logits: ArrayLike, logit_paddings: ArrayLike, labels: ArrayLike, label_paddings: ArrayLike, grad: ArrayLike, *, blank_id: int = 0, log_epsilon: float = -100000.0, check_indices: bool = False) -> Array:
    """Return `grad` times the softmax of `logits`, less the chance that each frame emits each class.

    This is the rule of `ctc_loss`. All but `grad` are the arguments of the call to differentiate.

    Args:
        logits: Floats of shape (batch, frames, classes), which may hold -inf. Half precision is computed in float32.
        logit_paddings: Shape (batch, frames); True or 1 for a frame that is absent, even if it holds NaN.
        labels: Integers of shape (batch, length). A negative one is padding. One that is the blank, or `classes` or
            more, is a mistake that makes its sequence's loss and gradient NaN.
        label_paddings: Shape (batch, length); True or 1 for a label that is absent, whatever it holds. Padding may
            stand anywhere.
        grad: The upstream gradient: floats in the shape of the result of `ctc_loss`.
        blank_id: The class of the blank.
        log_epsilon: Optax's stand-in for log(0). It has no effect, since none is needed.
        check_indices: Whether a label that would give NaN raises IndexError.

    Returns:
        The gradient of `logits`, with its shape and dtype.

    Kinks:
        A sequence with no alignment has loss inf and gradient 0."""

def pairwise_distances_bp(x: ArrayLike, y: ArrayLike | None, grad: ArrayLike, metric: Metric = 'euclidean') -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `y`, with None for a `y` that is not given.

    This is the rule of `pairwise_distances`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        x: Floats of shape (..., n, features).
        y: Floats of shape (..., m, features); by default `x`.
        grad: The upstream gradient: floats in the shape of the result of `pairwise_distances`.
        metric: "euclidean", "sqeuclidean", "manhattan" or "cosine", which is `1 - cosine_similarity`.

    Returns:
        A tuple of the gradients of `x` and `y`, each with the shape and dtype of its argument. That of `y` is
        None if the argument is.

    Kinks:
        Equal points are at a distance of exactly 0, with gradient 0. So is each equal feature in the Manhattan
        distance. But a point of zeros is at a cosine distance of 1 from every point, itself included, with gradient 0."""

def cosine_similarity_bp(x: ArrayLike, y: ArrayLike, grad: ArrayLike, axis: int = -1) -> tuple[Array, Array]:
    """Return the gradients of `x` and `y`.

    This is the rule of `cosine_similarity`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        y: Floats with the size of `x` along `axis`. The other axes broadcast.
        grad: The upstream gradient: floats in the shape of the result of `cosine_similarity`.
        axis: That of the vectors, in the broadcast shape.

    Returns:
        A tuple of the gradients of `x` and `y`, each with the shape and dtype of its argument.

    Kinks:
        If either vector is 0, so are the result and both gradients."""

def gather_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int = 0, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its index.

    This is the rule of `gather`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `gather`, but only floats.
        indices: Integers of any shape. One outside `[0, x.shape[axis])` is padding, and passes no gradient.
        grad: The upstream gradient: floats in the shape of the result of `gather`.
        axis: The axis that they index.
        indices_are_sorted: A promise, which is not checked, that the indices do not decrease; see `segment_sum`.
        check_indices: Whether padding raises IndexError.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def gather_nd_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its tuple.

    This is the rule of `gather_nd`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `gather_nd`, but only floats.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding and gives 0.
        grad: The upstream gradient: floats in the shape of the result of `gather_nd`.
        check_indices: Whether padding raises IndexError.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def take_along_axis_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int | None = -1, *, check_indices: bool = False) -> Array:
    """Add each element of `grad` into zeros shaped like `x`, at its index in its line.

    This is the rule of `take_along_axis`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `take_along_axis`, but only floats.
        indices: Integers with the rank of `x`, which broadcast with it along the other axes. One out of range is
            padding and gives 0, and unlike in NumPy so does a negative one.
        grad: The upstream gradient: floats in the shape of the result of `take_along_axis`.
        axis: The axis that they index. None flattens `x`.
        check_indices: Whether padding raises IndexError.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def aggregate_bp(x: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, num_nodes: int | None = None, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `weights`, with None for weights that are not given.

    This is the rule of `aggregate`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats of shape (nodes, features...). Half precision is added in float32.
        senders: For each edge, the row of `x` that it sends.
        receivers: For each edge, the row of the result that receives it. An edge with either out of range is dropped.
        grad: The upstream gradient: floats in the shape of the result of `aggregate`.
        num_nodes: As in `aggregate`, but by default it follows from the shape of `grad`.
        weights: Of shape (edges,); or (edges, heads) if `x` has shape (nodes, heads, features).
        reduce: "sum", "mean", "max" or "min". The mean divides by the number of edges, whatever their weights. A node
            that receives nothing gets 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `x` and `weights`, each with the shape and dtype of its argument. That of
        `weights` is None if the argument is.

    Kinks:
        With "max" or "min", the edges that tie share the gradient evenly. It is 0 at a maximum of -inf or a minimum of
        +inf."""

def edge_dot_bp(a: ArrayLike, b: ArrayLike, senders: ArrayLike, receivers: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `a` and `b`.

    This is the rule of `edge_dot`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: Floats of shape (nodes, features), or (nodes, heads, features).
        b: The same, perhaps for another number of nodes.
        senders: For each edge, its row of `a`.
        receivers: For each edge, its row of `b`. An edge with either out of range scores 0.
        grad: The upstream gradient: floats in the shape of the result of `edge_dot`.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `a` and `b`, each with the shape and dtype of its argument."""

def embedding_bag_bp(table: ArrayLike, ids: ArrayLike, grad: ArrayLike, *, weights: ArrayLike | None = None, reduce: Reduce = 'sum', check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `table` and `weights`, with None for weights that are not given.

    This is the rule of `embedding_bag`. All but `grad` are the arguments of the call to differentiate.

    Args:
        table: Floats of shape (rows, features...). Half precision is added in float32, forward and backward.
        ids: Integers of shape (bags..., length). Fill a shorter bag with -1, which is dropped.
        grad: The upstream gradient: floats in the shape of the result of `embedding_bag`.
        weights: Floats of the shape of `ids`.
        reduce: As in `aggregate`. An empty bag gives 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `table` and `weights`, each with the shape and dtype of its argument. That of
        `weights` is None if the argument is.

    Kinks:
        With "max" or "min", the entries that tie share the gradient evenly, as in `aggregate`."""

def det_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` times the matrix of cofactors.

    This is the rule of `det`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: As in `det`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `det`.

    Returns:
        The gradient of `a`, with its shape and dtype."""

def slogdet_bp(a: ArrayLike, grad: ArrayLike, *, method: Literal['lu', 'qr'] | None = None) -> Array:
    """Return `grad` times the transposed inverse.

    This is the rule of `slogdet`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: As in `slogdet`, but only floats.
        grad: The upstream gradient: that of `logabsdet`, of shape (...). The sign has no gradient.
        method: Accepted as in JAX. Either way the factorisation is LU.

    Returns:
        The gradient of `a`, with its shape and dtype.

    Kinks:
        A singular matrix gives 0 and -inf, and all its derivatives are 0. If rounding leaves it a tiny pivot, the value
        is finite and the gradient huge."""

def matrix_function_bp(a: ArrayLike, grad: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """Return the gradient of `a`, which is symmetric.

    In the basis of the eigenvectors it is `grad` times the divided differences of `f` (Daleckii and Krein, 1965).

    This is the rule of `matrix_function`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: As in `matrix_function`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `matrix_function`.
        f: A JAX function from one number to one number, in float32 or wider. It may close over traced arrays, and
            they get their gradients. Functions with equal traces share one compiled program.

    Returns:
        The gradient of `a`, with its shape and dtype.

    Kinks:
        If a kink of `f` lies on an eigenvalue, the derivative uses the slope that JAX gives `f` there. Where that is
        not finite, as for `jnp.sqrt` at 0, neither is the gradient."""

def sqrtm_bp(a: ArrayLike, grad: ArrayLike) -> Array:
    """Return the symmetric `y` with `x @ y + y @ x` equal to the symmetric part of `grad`, where `x` is the root.

    If `x` is singular, it is the least-squares solution of least norm.

    This is the rule of `sqrtm`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: As in `sqrtm`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `sqrtm`.

    Returns:
        The gradient of `a`, with its shape and dtype.

    Kinks:
        At a singular matrix the derivatives are finite, and right for the changes that keep its rank. The infinite
        slope out of the null space counts as 0."""

def polar_bp(a: ArrayLike, grad: ArrayLike | tuple[ArrayLike | None, ...], side: Side = 'right', *, method: Literal['svd', 'qdwh'] = 'svd') -> Array:
    """Return the gradient of `a`.

    This is the rule of `polar`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: As in `polar`, but only floats.
        grad: The upstream gradient: that of `u`, or a pair for both outputs in which None is a zero.
        side: "right" for `a = u @ p`, or "left" for `a = p @ u`.
        method: Accepted as in JAX. Either way the factors come from an SVD.

    Returns:
        The gradient of `a`, with its shape and dtype.

    Kinks:
        Below full rank `u` is one of many. The derivatives are finite, since the infinite slope of `u` within the null
        space counts as 0."""

def linear_cross_entropy_bp(x: ArrayLike, w: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, bias: ArrayLike | None = None, label_smoothing: float = 0.0, logit_cap: float | None = None, transposed: bool = False, check_indices: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given.

    This is the rule of `linear_cross_entropy`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats of shape (..., features).
        w: Floats of shape (features, classes).
        labels: Integers of shape (...). A negative one is padding: its loss and gradient are 0, even if its row of `x`
            holds NaN. One of `classes` or more is a mistake: its loss and the gradients are NaN.
        grad: The upstream gradient: floats in the shape of the result of `linear_cross_entropy`.
        bias: A term for each class. One at -inf rules its class out, even if its weights hold NaN.
        label_smoothing: The share of the probability that is taken from the label, and spread over the classes that
            are not ruled out.
        logit_cap: Bounds the logits, bias included, as `cap * tanh(logit / cap)`.
        transposed: Whether `w` has shape (classes, features), as a tied embedding has. Passing `w.T` would copy it.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        A tuple of the gradients of `x`, `w` and `bias`, each with the shape and dtype of its argument. That of
        `bias` is None if the argument is.

    Kinks:
        A label whose class is ruled out has loss inf and a finite gradient. If all are ruled out, both are 0."""

def cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike, *, label_smoothing: float = 0.0, where: ArrayLike | None = None, check_indices: bool = False) -> tuple[Array, Array | None]:
    """Return the gradients of `logits` and `labels`, with None for integer labels.

    The first is `grad` times the softmax less the labels.

    This is the rule of `cross_entropy`. All but `grad` are the arguments of the call to differentiate.

    Args:
        logits: Floats of shape (..., classes). Half precision is computed in float32.
        labels: Integers of shape (...), of which a negative one is padding, and one of `classes` or more is a mistake
            that makes its row's loss and gradient NaN. Or floats with the shape of `logits`, the probabilities of the
            classes; one that is 0 adds nothing, even at a logit of -inf.
        grad: The upstream gradient: floats in the shape of the result of `cross_entropy`.
        label_smoothing: The share of the probability that is taken from the labels, and spread over the classes that
            are neither masked nor at a logit of -inf.
        where: Bools that broadcast to the shape of `logits`. A class where it is False is absent.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        A tuple of the gradients of `logits` and `labels`, each with the shape and dtype of its argument. That of
        `labels` is None for integers.

    Kinks:
        A row of logits that are all -inf has loss 0 and gradient 0. Otherwise a label at a logit of -inf has loss inf
        and a finite gradient. A probability has gradient 0 at such a logit."""

def sigmoid_cross_entropy_bp(logits: ArrayLike, labels: ArrayLike, grad: ArrayLike) -> tuple[Array, Array]:
    """Return the gradients of `logits` and of float `labels`.

    They are `grad * (sigmoid(logits) - labels)` and `-grad * logits`.

    This is the rule of `sigmoid_cross_entropy`. All but `grad` are the arguments of the call to differentiate.

    Args:
        logits: Floats. Half precision is computed in float32.
        labels: As in `sigmoid_cross_entropy`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `sigmoid_cross_entropy`.

    Returns:
        A tuple of the gradients of `logits` and `labels`, each with the shape and dtype of its argument.

    Kinks:
        It is smooth at a logit of 0. At an infinite logit, the gradient of the label is 0."""

def reduce_norm_bp(x: ArrayLike, grad: ArrayLike, p: float = 2, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x) * (abs(x) / norm) ** (p - 1)`.

    This is the rule of `reduce_norm`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_norm`.
        p: A static number above 0; or inf or -inf, for the largest or the smallest magnitude.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        The gradient is 0 at each element that is 0, also for a `p` below 1, where the slope is infinite. For an
        infinite `p`, ties share it evenly."""

def reduce_asum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`.

    This is the rule of `reduce_asum`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_asum`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_asum`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        The gradient is 0 at each element that is 0."""

def reduce_amax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes, with their signs.

    This is the rule of `reduce_amax`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_amax`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_amax`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly, and a slice of zeros has gradient 0."""

def reduce_amin_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest magnitudes, with their signs.

    This is the rule of `reduce_amin`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_amin`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_amin`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly. It is 0 where the result is 0 or infinite."""

def reduce_norm1_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * sign(x)`.

    This is the rule of `reduce_norm1`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_norm1`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_norm1`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        The gradient is 0 at each element that is 0."""

def reduce_norm2_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad * x / norm`.

    This is the rule of `reduce_norm2`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_norm2`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        A slice that is empty or all 0 has norm 0 and gradient 0."""

def reduce_norm_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest magnitudes of each slice, with their signs.

    This is the rule of `reduce_norm_max`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_norm_max`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_norm_max`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly, and a slice of zeros has gradient 0."""

def reduce_sqnorm_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * x`.

    This is the rule of `reduce_sqnorm`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_sqnorm`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def reduce_variance_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `2 * grad * (x - mean) / (n - ddof)`.

    This is the rule of `reduce_variance`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_variance`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        ddof: What is taken from the count n in the divisor: 1 gives the unbiased variance. It must be below the size of
            a slice, unless that is 0 or 1.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def reduce_stdev_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None) -> Array:
    """Return `grad * (x - mean) / ((n - ddof) * stdev)`.

    This is the rule of `reduce_stdev`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_stdev`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        ddof: As in `reduce_variance`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Equal values, or a single one, give exactly 0, with gradient 0."""

def diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of `grad`.

    This is the rule of `diag`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `diag`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `diag`.
        offset: For a vector only, the diagonal to fill, as in `matrix_diag`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonal of zeros shaped like `x`.

    This is the rule of `diag_part`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `diag_part`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `diag_part`.
        offset: For a matrix only, the diagonal to read, as in `matrix_diag_part`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def matrix_diag_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return the diagonal of each matrix in `grad`.

    This is the rule of `matrix_diag`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `matrix_diag`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `matrix_diag`.
        offset: How far above the main diagonal they lie, or below it if negative.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def matrix_diag_part_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> Array:
    """Return `grad` on the diagonals of zeros shaped like `x`.

    This is the rule of `matrix_diag_part`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `matrix_diag_part`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `matrix_diag_part`.
        offset: Which diagonals to read: those that far above the main one, or below it if negative.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def matrix_set_diag_bp(x: ArrayLike, diagonal: ArrayLike, grad: ArrayLike, *, offset: int = 0) -> tuple[Array, Array]:
    """Return the gradients of `x` and `diagonal`: `grad` off the diagonals, and on them.

    This is the rule of `matrix_set_diag`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `matrix_set_diag`, but only floats.
        diagonal: As in `matrix_set_diag`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `matrix_set_diag`.
        offset: How far above the main diagonal they lie, or below it if negative.

    Returns:
        A tuple of the gradients of `x` and `diagonal`, each with the shape and dtype of its argument."""

def matrix_band_part_bp(x: ArrayLike, grad: ArrayLike, lower: int, upper: int) -> Array:
    """Return `grad` inside the band, and 0 outside it.

    This is the rule of `matrix_band_part`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `matrix_band_part`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `matrix_band_part`.
        lower: How many diagonals to keep below the main one. It is static, and a negative number keeps all.
        upper: The same above it.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def trace_bp(x: ArrayLike, grad: ArrayLike, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` along the diagonals of zeros shaped like `x`.

    This is the rule of `trace`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `trace`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `trace`.
        offset: Which diagonal to sum, as in `matrix_diag_part`.
        dtype: That in which to add, as in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def batch_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike | tuple[ArrayLike | None, ...], *, mean: ArrayLike | None = None, variance: ArrayLike | None = None, eps: float = 1e-05, axis_name: Hashable | None = None, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None, Array | None, Array | None]:
    """Return the gradients of `x`, `scale`, `bias`, `mean` and `variance`, with None for one that is not given.

    This is the rule of `batch_norm`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        x: Floats of shape (..., channels). Half precision is computed in float32.
        scale: A factor for each channel, or None for 1.
        bias: A term for each channel, or None for 0.
        grad: The upstream gradient: that of the result, or a tuple for all three outputs in which None is a zero. Along
            a named axis, each member passes its own `grad` and receives its own share of the gradients of `scale`
            and `bias`.
        mean: With `variance`, the statistics to use in place of those of the batch, as for inference.
        variance: See `mean`.
        eps: A static number, 0 or more.
        axis_name: An axis of a vmap or a `shard_map`, or a tuple of them, whose members together form the batch.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent: it does not count, its
            result and its gradient are 0, and a NaN there reaches nothing. A channel with no element has statistics 0.

    Returns:
        A tuple of the gradients of `x`, `scale`, `bias`, `mean` and `variance`, each with the shape and dtype of
        its argument. That of `scale`, `bias`, `mean` or `variance` is None if the argument is.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`."""

def layer_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given.

    This is the rule of `layer_norm`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        x: Floats. Half precision is computed in float32.
        scale: Factors that broadcast to the sizes of `axis`; or, if they have all the axes of `x`, to its shape.
        bias: Terms, likewise.
        grad: The upstream gradient: floats in the shape of the result of `layer_norm`.
        axis: An int, a sequence of ints, or None for all axes.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent: it does not count, its
            result and its gradient are 0, and a NaN there reaches nothing.

    Returns:
        A tuple of the gradients of `x`, `scale` and `bias`, each with the shape and dtype of its argument. That
        of `scale` or `bias` is None if the argument is.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`."""

def rms_norm_bp(x: ArrayLike, scale: ArrayLike | None, grad: ArrayLike, *, axis: Axes = -1, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None]:
    """Return the gradients of `x` and `scale`, with None for a scale that is not given.

    This is the rule of `rms_norm`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        x: Floats. Half precision is computed in float32.
        scale: Factors that broadcast to the sizes of `axis`; or, if they have all the axes of `x`, to its shape.
        grad: The upstream gradient: floats in the shape of the result of `rms_norm`.
        axis: An int, a sequence of ints, or None for all axes.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`, False where an element is absent, as in `layer_norm`.

    Returns:
        A tuple of the gradients of `x` and `scale`, each with the shape and dtype of its argument. That of
        `scale` is None if the argument is.

    Kinks:
        With an `eps` of 0, a slice of zeros gives 0, with gradient 0."""

def group_norm_bp(x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, grad: ArrayLike, *, groups: int, eps: float = 1e-06, where: ArrayLike | None = None) -> tuple[Array, Array | None, Array | None]:
    """Return the gradients of `x`, `scale` and `bias`, with None for one that is not given.

    This is the rule of `group_norm`. All but `grad` are the arguments of the call to differentiate.
    Give None for an array before `grad` that the call leaves out.

    Args:
        x: Floats of shape (batch, ..., channels). Half precision is computed in float32.
        scale: A factor for each channel, or None for 1.
        bias: A term for each channel, or None for 0.
        grad: The upstream gradient: floats in the shape of the result of `group_norm`.
        groups: How many groups of neighbouring channels there are. It divides the channels.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`, False where an element is absent, as in `layer_norm`.

    Returns:
        A tuple of the gradients of `x`, `scale` and `bias`, each with the shape and dtype of its argument. That
        of `scale` or `bias` is None if the argument is.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`."""

def l2_normalize_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1) -> Array:
    """Return the part of `grad` that is orthogonal to `x`, divided by the norm.

    This is the rule of `l2_normalize`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `l2_normalize`.
        axis: An int, a sequence of ints, or None for all axes.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        A slice of zeros gives 0, with gradient 0."""

def max_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', *, dilation: Steps = None) -> Array:
    """Share `grad` evenly among the largest elements of each window.

    This is the rule of `max_pool`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `max_pool`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `max_pool`.
        window_shape: The size of the window along each of 1 to 3 spatial axes.
        strides: Its step along each axis, or one for all. By default 1, as in Flax, and not the size of the window.
        padding: "VALID" for none; "SAME" or "SAME_LOWER" for `ceil(places / stride)` results, with an odd unit last or
            first; "CAUSAL" for all of it first; an integer; or an integer or a (low, high) pair for each axis.
        dilation: The distance between the window's elements along each axis, or one for all; by default 1.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly, and a window that is all -inf has gradient 0."""

def avg_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', count_include_pad: bool = True, *, dilation: Steps = None) -> Array:
    """Return, for each element, the sum of `grad` over the divisor of each window that holds it.

    This is the rule of `avg_pool`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `avg_pool`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `avg_pool`.
        window_shape: As in `max_pool`.
        strides: As in `max_pool`.
        padding: As in `max_pool`.
        count_include_pad: Whether padding counts as zeros, or not at all.
        dilation: As in `max_pool`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def pnorm_pool_bp(x: ArrayLike, grad: ArrayLike, window_shape: Sequence[int], strides: Steps = None, padding: Padding = 'VALID', p: float = 2, *, dilation: Steps = None) -> Array:
    """Return, for each element, the sum of `grad * sign(x) * (abs(x) / norm) ** (p - 1)` over its windows.

    This is the rule of `pnorm_pool`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats of shape (batch..., places..., channels).
        grad: The upstream gradient: floats in the shape of the result of `pnorm_pool`.
        window_shape: As in `max_pool`.
        strides: As in `max_pool`.
        padding: As in `max_pool`.
        p: A static, finite number, 1 or more.
        dilation: As in `max_pool`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        The gradient is 0 at each element that is 0, and so in a window of zeros."""

def reduce_sum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` at every element of its slice.

    This is the rule of `reduce_sum`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_sum`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_sum`.
        axis: The axes to reduce: an int, a sequence of ints, or None for all. An empty sequence reduces nothing.
        keepdims: Whether the reduced axes stay, at size 1.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent, even if it holds NaN,
            and has gradient 0.
        dtype: That in which to add. By default half precision is added in float32, and bools and narrow integers in the
            default integer dtype, unsigned if they are. An integer one is refused for floats.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def reduce_mean_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad / n` at each of the n elements of its slice.

    This is the rule of `reduce_mean`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_mean`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.
        dtype: The float dtype in which to add, as in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def reduce_prod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None, dtype: DTypeLike | None = None) -> Array:
    """Return `grad` times the product of the other elements of the slice.

    This is the rule of `reduce_prod`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_prod`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_prod`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.
        dtype: That in which to multiply, as in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def reduce_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the largest elements of each slice.

    This is the rule of `reduce_max`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_max`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_max`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly. A slice that is all -inf has gradient 0."""

def reduce_min_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Share `grad` evenly among the smallest elements of each slice.

    This is the rule of `reduce_min`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_min`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_min`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly. A slice that is all +inf has gradient 0."""

def reduce_logsumexp_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return `grad` times the softmax of each slice.

    This is the rule of `reduce_logsumexp`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_logsumexp`.
        axis: As in `reduce_sum`.
        keepdims: As in `reduce_sum`.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        A slice that is empty or all -inf gives -inf, with gradient 0. Elements at +inf share the gradient evenly."""

def reduce_same_bp(x: ArrayLike, grad: ArrayLike, op: str | int, axis: Axes = None, *, keepdims: bool = False, old_format: bool = False, where: ArrayLike | None = None) -> Array:
    """Run the rule of the reduction that `op` names or numbers.

    This is the rule of `reduce_same`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `reduce_same`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `reduce_same`.
        op: "sum" (0), "max" (1), "min" (2), "prod" (3), "asum" (4), "amax" (5) or "amin" (6). Each behaves as the
            function `reduce_NAME` does, except that narrow integers wrap around and a sum of bools is their "or".
        axis: As in `reduce_sum`, and libnd4j's `2**31 - 1` means None.
        keepdims: As in `reduce_sum`.
        old_format: Whether, without `keepdims`, a scalar result has shape (1, 1), and a vector has shape (1, n) if axis
            0 was reduced and (n, 1) otherwise.
        where: As in `reduce_sum`.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        Those of the chosen reduction: ties share the gradient evenly, and a magnitude has gradient 0 at 0."""

def cumsum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return the running sums of `grad` in the opposite direction.

    This is the rule of `cumsum`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `cumsum`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `cumsum`.
        axis: An int; or a sequence of ints, which are scanned as one axis, in C order. None flattens `x`, as in NumPy.
        exclusive: Whether each element is left out of its own sum.
        reverse: Whether to start from the end.
        dtype: That in which to add. By default, as in `jnp.cumsum`, bools are counted in the default integer dtype,
            and narrow integers keep theirs and may wrap around. Half precision is added in float32.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def cumprod_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None) -> Array:
    """Return, for each element, the sum of `grad` times the other factors over the products that hold it.

    This is the rule of `cumprod`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `cumprod`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `cumprod`.
        axis: As in `cumsum`.
        exclusive: As in `cumsum`.
        reverse: As in `cumsum`.
        dtype: That in which to multiply, as in `cumsum`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def linear_recurrence_bp(a: ArrayLike, b: ArrayLike, grad: ArrayLike, *, axis: int = 0, initial: ArrayLike | None = None, reverse: bool = False) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `a`, `b` and `initial`, with None for an initial state that is not given.

    This is the rule of `linear_recurrence`. All but `grad` are the arguments of the call to differentiate.

    Args:
        a: The gates: floats that broadcast to the shape of `b`.
        b: The inputs. Half precision is carried in float32.
        grad: The upstream gradient: floats in the shape of the result of `linear_recurrence`.
        axis: That of the steps, in `b`.
        initial: The state before the first step, which broadcasts to the shape of `b` without `axis`; by default 0.
        reverse: Whether to start from the end, with `h[t] = a[t] * h[t + 1] + b[t]`.

    Returns:
        A tuple of the gradients of `a`, `b` and `initial`, each with the shape and dtype of its argument. That of
        `initial` is None if the argument is."""

def scatter_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its rows at `indices`.

    This is the rule of `scatter_add`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_add`, but only floats.
        indices: Integers of any shape. One outside `[0, x.shape[axis])` is padding: its update is dropped and has
            gradient 0.
        updates: As in `scatter_add`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_add`.
        axis: The axis that is indexed. Any but the first costs a transpose of `x`.
        indices_are_sorted: A promise, which is not checked, that the indices do not decrease; see `segment_sum`.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its rows at `indices`.

    This is the rule of `scatter_sub`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_sub`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_sub`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_sub`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_mul_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: for each, `grad` times the other factors of its row.

    This is the rule of `scatter_mul`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_mul`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_mul`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_mul`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_div_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad / divisors`, and `-grad * result / updates`.

    This is the rule of `scatter_div`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_div`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_div`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_div`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument.

    Kinks:
        A float divisor of 0 is not guarded: the result and the gradients are infinite or NaN there."""

def scatter_max_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the maximum.

    This is the rule of `scatter_max`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_max`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_max`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_max`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument.

    Kinks:
        `x` and the updates that tie share the gradient evenly. If all are -inf, it is 0."""

def scatter_min_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the minimum.

    This is the rule of `scatter_min`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_min`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_min`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_min`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument.

    Kinks:
        `x` and the updates that tie share the gradient evenly. If all are +inf, it is 0."""

def scatter_upd_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, axis: int = 0, indices_are_sorted: bool = False, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each row.

    This is the rule of `scatter_upd`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_upd`, but only floats.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: As in `scatter_upd`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_upd`.
        axis: As in `scatter_add`.
        indices_are_sorted: As in `scatter_add`.
        check_indices: As in `scatter_add`.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_nd_add_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its slices at `indices`.

    This is the rule of `scatter_nd_add`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_nd_add`, but only floats.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: As in `scatter_nd_add`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_nd_add`.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_nd_sub_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its slices at `indices`.

    This is the rule of `scatter_nd_sub`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_nd_sub`, but only floats.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: As in `scatter_nd_sub`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_nd_sub`.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_nd_update_bp(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each slice.

    This is the rule of `scatter_nd_update`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `scatter_nd_update`, but only floats.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: As in `scatter_nd_update`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_nd_update`.
        check_indices: Whether padding raises IndexError.

    Returns:
        A tuple of the gradients of `x` and `updates`, each with the shape and dtype of its argument."""

def scatter_nd_bp(indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, shape: Shape | None = None, *, check_indices: bool = False) -> Array:
    """Return the gradient of `updates`: the slices of `grad`, whose shape is that of the result, at `indices`.

    This is the rule of `scatter_nd`. All but `grad` are the arguments of the call to differentiate.

    Args:
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: As in `scatter_nd`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `scatter_nd`.
        shape: As in `scatter_nd`, but by default it follows from the shape of `grad`.
        check_indices: Whether padding raises IndexError.

    Returns:
        The gradient of `updates`, with its shape and dtype."""

def segment_sum_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, dtype: DTypeLike | None = None, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment; 0 for padding.

    This is the rule of `segment_sum`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: As in `segment_sum`, but only floats.
        segment_ids: Integers of shape (rows,), in any order; or of the shape of several leading axes of `data`. One
            outside `[0, num_segments)` is padding: its row is dropped and has gradient 0.
        grad: The upstream gradient: floats in the shape of the result of `segment_sum`.
        num_segments: As in `segment_sum`, but by default it follows from the shape of `grad`.
        fill_value: A static number for the empty segments to hold instead.
        indices_are_sorted: Promises XLA that the ids do not decrease, padding included, which may save time on an
            accelerator. As in `jax.ops`, the promise is not checked.
        dtype: That in which to add. By default bools are counted in the default integer dtype, and narrow integers
            keep theirs and may wrap around, as in `jax.ops.segment_sum`. Half precision is added in float32.
        check_indices: Whether padding raises IndexError.

    Returns:
        The gradient of `data`, with its shape and dtype."""

def segment_mean_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the size of that segment.

    This is the rule of `segment_mean`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_mean`.
        num_segments: As in `segment_mean`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype."""

def segment_sqrt_n_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment over the square root of that segment's size.

    This is the rule of `segment_sqrt_n`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_sqrt_n`.
        num_segments: As in `segment_sqrt_n`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype."""

def segment_variance_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `2 * grad * (row - mean) / (n - ddof)` of its segment.

    This is the rule of `segment_variance`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_variance`.
        num_segments: As in `segment_variance`, but by default it follows from the shape of `grad`.
        ddof: What is taken from the count n in the divisor: 1 gives the unbiased variance.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype."""

def segment_stdev_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, ddof: int = 0, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad * (row - mean) / ((n - ddof) * stdev)` of its segment.

    This is the rule of `segment_stdev`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_stdev`.
        num_segments: As in `segment_stdev`, but by default it follows from the shape of `grad`.
        ddof: As in `segment_variance`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype.

    Kinks:
        A segment of equal rows, of one row or of none gives 0, with gradient 0."""

def segment_max_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the largest elements of each segment.

    This is the rule of `segment_max`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: As in `segment_max`, but only floats.
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_max`.
        num_segments: As in `segment_max`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly, and a segment that is all -inf has gradient 0."""

def segment_min_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Share `grad` evenly among the smallest elements of each segment.

    This is the rule of `segment_min`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: As in `segment_min`, but only floats.
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_min`.
        num_segments: As in `segment_min`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype.

    Kinks:
        Ties share the gradient evenly, and a segment that is all +inf has gradient 0."""

def segment_prod_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` times the product of the other rows of its segment.

    This is the rule of `segment_prod`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: As in `segment_prod`, but only floats.
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_prod`.
        num_segments: As in `segment_prod`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype."""

def segment_logsumexp_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, fill_value: float | None = None, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return, for each row, `grad` of its segment times its `segment_softmax`.

    This is the rule of `segment_logsumexp`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_logsumexp`.
        num_segments: As in `segment_logsumexp`, but by default it follows from the shape of `grad`.
        fill_value: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype.

    Kinks:
        A segment that is empty or all -inf holds -inf, with gradient 0. Rows at +inf share the gradient evenly."""

def segment_softmax_bp(data: ArrayLike, segment_ids: ArrayLike, grad: ArrayLike, num_segments: int | None = None, *, indices_are_sorted: bool = False, check_indices: bool = False) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the segment.

    This is the rule of `segment_softmax`. All but `grad` are the arguments of the call to differentiate.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        grad: The upstream gradient: floats in the shape of the result of `segment_softmax`.
        num_segments: As in `segment_sum`.
        indices_are_sorted: As in `segment_sum`.
        check_indices: As in `segment_sum`.

    Returns:
        The gradient of `data`, with its shape and dtype.

    Kinks:
        A segment that is all -inf gives 0, with gradient 0. Rows at +inf share their segment, as in `softmax`."""

def softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the slice.

    This is the rule of `softmax`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `softmax`.
        axis: An int, a sequence of ints, or None for all axes.
        where: Bools that broadcast to the shape of `x`. Where it is False, the result and the gradient are 0, and
            neither `x` nor the upstream gradient is read: a NaN there reaches nothing.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        A slice that is all masked or all -inf gives 0, with gradient 0. Elements at +inf share their slice evenly, and
        have the gradient of equal logits."""

def log_softmax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return `grad - y * s`, where y is the softmax and s sums `grad` over the slice.

    This is the rule of `log_softmax`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: Floats. Half precision is computed in float32.
        grad: The upstream gradient: floats in the shape of the result of `log_softmax`.
        axis: An int, a sequence of ints, or None for all axes.
        where: Bools that broadcast to the shape of `x`. Where it is False, the result is -inf and the gradient 0, and
            neither `x` nor the upstream gradient is read.

    Returns:
        The gradient of `x`, with its shape and dtype.

    Kinks:
        A slice that is all masked or all -inf gives -inf, with gradient 0."""

def barnes_symmetrized_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, grad: ArrayLike, n: int | None = None, *, size: int | None = None, check_indices: bool = False) -> Array:
    """Return the gradient of `val_p`: for each entry, the mean of `grad` at its place and at its mirror image.

    This is the rule of `barnes_symmetrized`. All but `grad` are the arguments of the call to differentiate.

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, n)`.
        val_p: As in `barnes_symmetrized`, but only floats.
        grad: The upstream gradient: that of the resulting values, padded or not.
        n: Use only the first `n` rows. Static; all of them by default.
        size: As in `barnes_symmetrized`, but by default it follows from the shape of `grad`.
        check_indices: Raise on a malformed matrix under jit too.

    Returns:
        The gradient of `val_p`, with its shape and dtype."""

def barnes_edge_forces_bp(row_p: ArrayLike, col_p: ArrayLike, val_p: ArrayLike, y: ArrayLike, grad: ArrayLike, n: int | None = None, *, check_indices: bool = False) -> tuple[Array, Array]:
    """Return the gradients of `val_p` and `y`.

    This is the rule of `barnes_edge_forces`. All but `grad` are the arguments of the call to differentiate.

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, m)`.
        val_p: A float for each column.
        y: The points: floats of shape (m, dimensions), with m at least `n`.
        grad: The upstream gradient: floats in the shape of the result of `barnes_edge_forces`.
        n: Use only the first `n` rows. Static; all of them by default.
        check_indices: Raise on a malformed matrix under jit too.

    Returns:
        A tuple of the gradients of `val_p` and `y`, each with the shape and dtype of its argument."""

def tile_to_shape_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the copies of each element of `x`.

    This is the rule of `tile_to_shape`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `tile_to_shape`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `tile_to_shape`.
        shape: As in `tile_to_shape`, but by default it follows from the shape of `grad`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def tile_bp(x: ArrayLike, grad: ArrayLike, reps: Shape | None = None) -> Array:
    """Sum `grad` over the copies of each element of `x`. `reps`, if given, is checked against its shape.

    This is the rule of `tile`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `tile`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `tile`.
        reps: As in `tile`, but by default it follows from the shape of `grad`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def broadcast_to_bp(x: ArrayLike, grad: ArrayLike, shape: Shape | None = None) -> Array:
    """Sum `grad`, whose shape is the target, over the added and the stretched axes.

    This is the rule of `broadcast_to`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `broadcast_to`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `broadcast_to`.
        shape: As in `broadcast_to`, but by default it follows from the shape of `grad`.

    Returns:
        The gradient of `x`, with its shape and dtype."""

def repeat_bp(x: ArrayLike, grad: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Sum `grad` over the repeats of each slice of `x`.

    This is the rule of `repeat`. All but `grad` are the arguments of the call to differentiate.

    Args:
        x: As in `repeat`, but only floats.
        grad: The upstream gradient: floats in the shape of the result of `repeat`.
        repeats: Static counts: one for all slices, or one for each. A count of 0 drops its slice.
        axis: That of the slices. None flattens `x` first.

    Returns:
        The gradient of `x`, with its shape and dtype."""
