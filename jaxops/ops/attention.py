"""Attention.

One op, with the signature of `jax.nn` and with that of Flax.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import ANY, FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Integer, Key, Mask, Values
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import attention as backward
from jaxops.forward import attention as forward
from jaxops.forward._scores import Inputs, Options
from jaxops.ops import _cudnn
from jaxops.tangent import attention as tangent

# A window this wide hides nothing, and still leaves room in an int32 for a position.
_WIDEST = 2**30

_UNDER_VMAP = {
    **dict.fromkeys(("query", "key", "value"), Joins.MAPPED),
    **dict.fromkeys(("bias", "mask"), Joins.BROADCAST),
    **dict.fromkeys(("query_lengths", "key_lengths", "segment_ids"), Joins.REPEATED),
}
_TILED = Method(
    forward.attention,
    backward.attention_bp,
    tangent=tangent.attention,
    residuals=forward.exponentials,
    uses_output=True,
    precision="own",
    by_shard=True,
    batch=Batch((Inputs._make(_UNDER_VMAP.get(field, Joins.FIXED) for field in Inputs._fields),)),
)


def _checked(inputs: Inputs, options: Options, key_name: str) -> Inputs:
    """Check what the two signatures share, and give the bias and the mask all the axes of the scores."""
    query, key, value = inputs[:3]
    check.rank("query", query, 3)
    *batch, queries, heads, features = query.shape
    if key.ndim != query.ndim or key.shape[:-3] != query.shape[:-3] or key.shape[-1] != features:
        expected = ", ".join(map(str, (*batch, "keys", "heads", features)))
        raise ValueError(f"key must have shape ({expected}) for query's shape {query.shape}, got {key.shape}")
    check.shape("value", value, key.shape[:-1] + value.shape[-1:], "that of key, but for the features")
    keys, key_heads = key.shape[-3:-1]
    if heads != key_heads and (key_heads == 0 or heads % key_heads != 0):
        raise ValueError(f"key must have a number of heads that divides query's {heads}, got {key_heads}")

    def as_scores(name: str, x: Array | None) -> Any:
        if x is None:
            return None
        # Without a batch axis, jax.nn still takes one of size 1 here.
        own = x.shape[1:] if not batch and x.ndim == 4 and x.shape[0] == 1 else x.shape
        check.broadcasts(name, x.reshape(own), (*batch, heads, queries, keys))
        return Reshaped(x, (1,) * (query.ndim - len(own)) + own)

    inputs = inputs._replace(bias=as_scores("bias", inputs.bias), mask=as_scores("mask", inputs.mask))
    if options.dropout_rate and inputs.dropout_key is None:
        raise ValueError(f"{key_name} must be given with a dropout_rate of {options.dropout_rate}, got None")
    return inputs


def _attend(inputs: Inputs, options: Options, implementation: object) -> Any:
    query, method = inputs.query, _TILED.but(implementations=_cudnn.implementations(implementation, inputs, options))
    out = Output((*query.shape[:-1], inputs.value.shape[-1]), (*mesh_axes(query)[:-1], None), dtype=options.dtype)
    logsumexp = Output(out.shape[:-1], out.mesh_axes[:-1], dtype=wide_dtype(options.dtype))
    if options.dropout_rate:  # the members of a vmap that share a key drop the same weights, unlike those of a batch
        method = method.but(batch=None)
    return method(inputs, options=options, out=(out, logsumexp) if options.with_logsumexp else out)


def _scale(scale: object, query: Array) -> float:
    if scale is None:
        return 1 / math.sqrt(max(query.shape[-1], 1)) if query.ndim else 1.0
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number or None, got {scale!r}")
    return float(scale)


def _window(size: object, is_causal: object) -> tuple[int | None, int | None]:
    sizes = () if size is None else check.sizes("local_window_size", size)
    if isinstance(size, tuple) and len(sizes) != 2:
        raise ValueError(f"local_window_size must be one size or a pair (left, right), got {size}")
    left, right = (min(sizes[0], _WIDEST), min(sizes[-1], _WIDEST)) if sizes else (None, None)
    return left, 0 if check.flag("is_causal", is_causal) else right


def _lengths(name: str, x: Array | None, batch: tuple[int, ...]) -> Array | None:
    if x is not None and (batch or x.shape != (1,)):
        check.shape(name, x, batch, "one length for each sequence")
    return None if x is None else x.reshape(batch)


def _taking_a_traced_scale(call: Call, run: Run) -> Tree:
    """`jax.nn` takes a scale that is learnt, or merely computed under jit."""
    if isinstance(scale := call.options["scale"], jax.core.Tracer) and scale.ndim == 0:
        call.arrays["scale"] = jnp.asarray(call.options.pop("scale"), wide_dtype(jnp.result_type(call.arrays["query"])))
    return run(call)


_FLOATS = dict.fromkeys(("query", "key", "value", "bias"), Values(FLOAT))


@op(
    _taking_a_traced_scale,
    **_FLOATS,
    mask=Mask(),
    dropout_key=Key(),
    query_seq_lengths=Integer(),
    key_value_seq_lengths=Integer(),
    segment_ids=Integer(),
)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | None = None,
    logit_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    precision: lax.PrecisionLike = None,
) -> Any:
    """Return `softmax(query @ key.T * scale + bias) @ value` for each head, as `jax.nn.dot_product_attention` does.

    It works on tiles of the scores, as FlashAttention does (Dao et al., 2022). So memory grows with the lengths and not
    with their product, and it skips the keys before the first and after the last that a tile of queries may see.

    A key that a query does not see is absent for it, even if the key or its value holds NaN. A query that sees a NaN or
    an infinity gives NaN in all its features.

    Args:
        query: Floats of shape (batch..., queries, heads, features). Half precision accumulates in float32.
        key: Shape (batch..., keys, key heads, features). Each key head serves as many consecutive heads of `query`.
        value: The shape of `key`, but with any number of features.
        bias: Terms of the scores that broadcast to (batch..., heads, queries, keys). A key at -inf is not seen.
        mask: Bools that broadcast likewise, False where a key is not seen.
        scale: A factor of the products; by default `features ** -0.5`. It may be traced, and so learnt.
        is_causal: Whether query i sees only the keys up to i.
        query_seq_lengths: For each sequence, how many queries are real. The others see nothing.
        key_value_seq_lengths: For each sequence, how many keys are real.
        local_window_size: With `(left, right)`, query i sees only the keys from `i - left` to `i + right`. An int
            stands for both.
        implementation: "xla" for the tiles, or "cudnn" for NVIDIA's kernel, around which the guarantees above are
            kept. By default an NVIDIA GPU takes cuDNN for half precision with a causal flag, a window, lengths or
            grouped heads, and the tiles for anything else.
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
        An array of shape (batch..., queries, heads, features of `value`) in the dtype of `query`; or, with
        `return_residual`, that and the log-sum-exp.

    Gradient:
        Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

        `grad` is that of the result or, with `return_residual`, a pair for both outputs in which None is a zero.

    Kinks:
        A query that sees no key gives 0, with gradient 0.

    Examples:
        >>> x = jnp.array([1.0, 2.0, jnp.nan]).reshape(3, 1, 1)
        >>> dot_product_attention(jnp.zeros_like(x), x, x, is_causal=True).ravel().tolist()
        [1.0, 1.5, nan]
        >>> dot_product_attention(x, x, x, segment_ids=[0, 1, -1]).ravel().tolist()
        [1.0, 2.0, 0.0]
        >>> dot_product_attention_bp([[[0.0]]], [[[1.0]]] * 2, [[[5.0]]] * 2, None, None, [[[1.0]]])[2].ravel().tolist()
        [0.5, 0.5]
    """
    traced_scale = scale if isinstance(scale, Array) else None
    options = Options(
        query.dtype,
        _scale(scale, query) if traced_scale is None else 1.0,
        *_window(local_window_size, is_causal),
        cap=check.cap("logit_cap", logit_cap),
        dropout_rate=check.fraction("dropout_rate", dropout_rate),
        broadcast_dropout=False,
        precision=check.precision(precision),
        with_logsumexp=check.flag("return_residual", return_residual),
    )
    inputs = _checked(Inputs(query, key, value, bias, mask, dropout_key), options, "dropout_key")
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"key and value must have query's dtype {query.dtype}, got {key.dtype}, {value.dtype}")
    inputs = inputs._replace(
        query_lengths=_lengths("query_seq_lengths", query_seq_lengths, query.shape[:-3]),
        key_lengths=_lengths("key_value_seq_lengths", key_value_seq_lengths, query.shape[:-3]),
        segment_ids=segment_ids,
        scale=traced_scale,
    )
    if segment_ids is not None:
        for name, x in (("query", query), ("key", key)):
            check.shape("segment_ids", segment_ids, x.shape[:-2], f"one for each {name}")
    return _attend(inputs, options, implementation)


def _refusing_hooks(call: Call, run: Run) -> Tree:
    """A Flax module cannot be hashed, and so never reaches the body."""
    for hook in ("module", "qk_attn_weights_einsum", "attn_weights_value_einsum"):
        if (given := call.options[hook]) is not None:
            raise ValueError(
                f"{hook} must be None, since the attention weights are never formed, got a "
                f"{type(given).__name__}; use Flax's own attention_fn to sow them or to replace their products"
            )
    return run(call)


@op(_refusing_hooks, **_FLOATS, mask=Mask(ANY), dropout_rng=Key())
def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: None = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
) -> Array:
    """Run `dot_product_attention` with Flax's arguments, as the `attention_fn` of a Linen or NNX attention layer.

    Args:
        query: Floats of shape (batch..., queries, heads, features).
        key: Shape (batch..., keys, key heads, features).
        value: The shape of `key`, but with any number of features.
        bias: Terms of the scores that broadcast to (batch..., heads, queries, keys).
        mask: Broadcasts likewise, and is False or 0 where a key is not seen.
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
        implementation: As in `dot_product_attention`. By default a call with a `mask` takes the tiles, so prefer
            `is_causal` to a causal mask.

    Returns:
        An array of shape (batch..., queries, heads, features of `value`).

    Gradient:
        Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

    Kinks:
        A query that sees no key gives 0, with gradient 0, where Flax averages all the values.

    Examples:
        >>> flax_attention([[[1.0]]], [[[1.0]], [[2.0]]], [[[10.0]], [[20.0]]], mask=[1.0, 0.0]).tolist()
        [[[10.0]]]
        >>> flax_attention_bp([[[0.0]]], [[[1.0]]] * 2, [[[5.0]]] * 2, None, None, [[[1.0]]])[2].ravel().tolist()
        [0.5, 0.5]
    """
    rate = check.fraction("dropout_rate", dropout_rate)
    dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(query, key, value) if dtype is None else dtype)
    FLOAT.check("the result", dtype)
    options = Options(
        dtype,
        _scale(None, query),
        *_window(None, is_causal),
        cap=None,
        dropout_rate=0 if check.flag("deterministic", deterministic) else rate,
        broadcast_dropout=check.flag("broadcast_dropout", broadcast_dropout),
        precision=check.precision(precision),
        with_logsumexp=False,
    )
    inputs = _checked(Inputs(query, key, value, bias, mask, dropout_rng), options, "dropout_rng")
    return _attend(inputs, options, implementation)
