"""Attention.

One op, with the signature of `jax.nn` and with that of Flax.
"""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.closure import Closure
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import ANY, CACHE, FLOAT
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Integer, Key, Mask, Values, Weights
from jaxops._numerics.blocks import is_known
from jaxops.forward._attention_call import Inputs, Options
from jaxops.forward._sight import reads
from jaxops.ops import _attending
from jaxops.ops._attending import Shared

ScoreMod = Callable[[Array, Array, Array, Array, Array], ArrayLike]
MaskMod = Callable[[Array, Array, Array, Array], ArrayLike]
Window = int | Array | tuple[int | Array, int | Array]

_SHARED = {
    "query": Values(FLOAT),
    "key": Values(CACHE),
    "value": Values(CACHE),
    "bias": Values(FLOAT),
    "query_offset": Integer(),
    "segment_ids": Integer(pair=True),
    "sinks": Weights(),
}


def _dropout(rate: object, name: str, key: Array | None) -> float:
    if (rate := check.fraction("dropout_rate", rate)) and key is None:
        raise ValueError(f"{name} must be given with a dropout_rate of {rate}, got None")
    return rate


def _opening_options(call: Call, run: Run) -> Tree:
    """`jax.nn` takes a scale that is learnt, or merely computed under jit."""
    if isinstance(scale := call.options["scale"], jax.core.Tracer) and scale.ndim == 0:
        call.arrays["scale"] = jnp.asarray(call.options.pop("scale"), _attending.score_dtype(call))
    if isinstance(offset := call.arrays["query_offset"], np.ndarray) and not offset.shape and offset == 0:
        call.arrays["query_offset"] = None
    if (kept := call.options["dropout_mask"]) is not None and not callable(kept):
        call.arrays["dropout_mask"] = Mask().accept("dropout_mask", call.options.pop("dropout_mask"))
    _attending.open_options(call)
    return run(call)


@op(
    _opening_options,
    **_SHARED,
    mask=Mask(),
    dropout_key=Key(),
    query_seq_lengths=Integer(),
    key_value_seq_lengths=Integer(),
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
    local_window_size: Window | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    axis_name: Hashable | None = None,
    logit_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dropout_mask: ArrayLike | MaskMod | None = None,
    precision: lax.PrecisionLike = None,
) -> Any:
    """Return `softmax(query @ key.T * scale + bias) @ value` for each head, as `jax.nn.dot_product_attention` does.

    It works on tiles of the scores, as FlashAttention does (Dao et al., 2022). So memory grows with the lengths and not
    with their product, and it skips the tiles in which no query sees a key.

    A key that a query does not see is absent for it, even if the key or its value holds NaN. A query that sees a NaN or
    an infinity gives NaN in all its features.

    Args:
        query: Floats of shape (batch..., queries, heads, features). Half precision accumulates in float32.
        key: Shape (batch..., keys, key heads, features). Each key head serves as many consecutive heads of `query`.
            Its dtype, and that of `value`, may be narrower than the query's, down to float8.
        value: The shape of `key`, but with any number of features.
        bias: Terms of the scores that broadcast to (batch..., heads, queries, keys). A key at -inf is not seen.
        mask: Bools that broadcast likewise, False where a key is not seen.
        scale: A factor of the products; by default `features ** -0.5`. It may be traced, and so learnt.
        is_causal: Whether query i sees only the keys up to `query_offset + i`.
        query_seq_lengths: For each sequence or for all, how many queries are real. The others see nothing.
        key_value_seq_lengths: Likewise, how many keys are real.
        local_window_size: With `(left, right)`, a query at i sees only the keys from `i - left` to `i + right`. One
            number stands for both. They may be traced, and a negative one then gives NaN.
        implementation: "xla" for the tiles, or "cudnn" for NVIDIA's kernel, around which the guarantees above are
            kept. By default an NVIDIA GPU takes cuDNN for half precision with a causal flag, a window, lengths or
            grouped heads, and from Hopper on with a mask or a bias of the query's dtype. All else takes the tiles.
        return_residual: Whether to return the log-sum-exp of each query's scores too, of shape
            (batch..., queries, heads). It is -inf for a query that sees nothing. Unlike that of `jax.nn`, it is in
            float32 or wider, and has a gradient.
        query_offset: Query i stands at `query_offset + i` for the causal flag, the window and the functions, as
            when the keys are a cache. It may be traced, and one for each sequence.
        segment_ids: For packed sequences, an integer for each place, of shape (batch..., length); or a tuple of those
            for the queries and those for the keys. A query sees only the keys with its own id, and a negative id is
            padding. Ids that rise along the sequence skip the most.
        sinks: A score for each head, of shape (heads,), which joins the softmax and the log-sum-exp, and has no value.
        score_mod: `score_mod(score, batch, head, query, key)` maps these five numbers to a new score, after the scale,
            the cap and the bias. At -inf the key is not seen. `batch` counts through all the batch axes. Arrays that
            the function closes over get their gradients.
        mask_mod: `mask_mod(batch, head, query, key)` says whether a key is seen. A tile that it hides is skipped.
        axis_name: An axis of a `shard_map` or a vmap, along which the queries and the keys are split in order. Keys and
            values then go round a ring. Positions and lengths count through the whole sequence, and a `bias` or a
            `mask` has this device's queries and all the keys.
        logit_cap: Bounds the scaled products, before the bias, as `cap * tanh(product / cap)`.
        dropout_rate: The chance that a weight is set to 0. The others are divided by `1 - dropout_rate`.
        dropout_key: A PRNG key, if `dropout_rate` is not 0. It draws the same weights on every backend.
        dropout_mask: Your own dropout, in place of `dropout_key`: bools that broadcast as `mask` does, or a function
            like `mask_mod`. Where it is False, a weight is set to 0 after the softmax. The others are still divided by
            `1 - dropout_rate`.
        precision: That of the matrix products, as in `jnp.dot`.

    Returns:
        An array of shape (batch..., queries, heads, features of `value`) in the dtype of `query`; or, with
        `return_residual`, that and the log-sum-exp.

    Gradient:
        Return the gradients of `query`, `key`, `value` and `bias`, with None for a bias that is not given.

        `grad` is that of the result or, with `return_residual`, a pair for both outputs in which None is a zero.
        `jax.grad` also gives those of `scale`, `sinks` and the arrays of `score_mod`.

    Kinks:
        A query that sees no key gives 0, with gradient 0.

    Examples:
        >>> x = jnp.array([1.0, 2.0, jnp.nan]).reshape(3, 1, 1)
        >>> dot_product_attention(jnp.zeros_like(x), x, x, is_causal=True).ravel().tolist()
        [1.0, 1.5, nan]
        >>> dot_product_attention(x, x, x, segment_ids=[0, 1, -1]).ravel().tolist()
        [1.0, 2.0, 0.0]
        >>> dot_product_attention(0 * x[:1], x, x, is_causal=True, query_offset=1).item()
        1.5
        >>> dot_product_attention(x[:2], x, x, mask_mod=lambda b, h, query, key: key == 1 - query).ravel().tolist()
        [2.0, 1.0]
        >>> dot_product_attention_bp([[[0.0]]], [[[1.0]]] * 2, [[[5.0]]] * 2, None, None, [[[1.0]]])[2].ravel().tolist()
        [0.5, 0.5]
    """
    if dropout_mask is None:
        rate = _dropout(dropout_rate, "dropout_key", dropout_key)
    elif dropout_key is None:
        rate = check.fraction("dropout_rate", dropout_rate)
    else:
        raise ValueError("dropout_key must be None with a dropout_mask, got both")
    traced_scale = scale if isinstance(scale, Array) else None
    options = Options(
        query.dtype,
        check.scale(scale, query) if traced_scale is None else 1.0,
        cap=check.cap("logit_cap", logit_cap),
        dropout_rate=rate,
        broadcast_dropout=False,
        precision=check.precision(precision),
        with_logsumexp=check.flag("return_residual", return_residual),
    )
    _attending.check_shapes(query, key, value)
    if not all(x.dtype == query.dtype or x.dtype.itemsize < query.dtype.itemsize for x in (key, value)):
        given = f"got {key.dtype}, {value.dtype}"
        raise TypeError(f"key and value must have query's dtype {query.dtype} or a narrower one, {given}")
    lengths = (
        _attending.for_each_sequence("query_seq_lengths", query_seq_lengths, query),
        _attending.for_each_sequence("key_value_seq_lengths", key_value_seq_lengths, query),
    )
    kept: dict[str, Any] = {"dropout_mod" if isinstance(dropout_mask, Closure) else "dropout_mask": dropout_mask}
    inputs = Inputs(query, key, value, bias, mask, dropout_key, *lengths, scale=traced_scale, **kept)
    places = is_causal, query_offset, local_window_size, segment_ids
    return _attending.attend(inputs, options, Shared(*places, sinks, score_mod, mask_mod, axis_name, implementation))


def _refusing_hooks(call: Call, run: Run) -> Tree:
    """A Flax module cannot be hashed, and so never reaches the body."""
    for hook in ("module", "qk_attn_weights_einsum", "attn_weights_value_einsum"):
        if (given := call.options[hook]) is not None:
            raise ValueError(
                f"{hook} must be None, since the attention weights are never formed, got a "
                f"{type(given).__name__}; use Flax's own attention_fn to sow them or to replace their products"
            )
    _attending.open_options(call)
    return run(call)


def _offset_in_cache(inputs: Inputs, shared: Shared) -> Array | None:
    """A Flax layer that decodes does not pass its position on, but its mask ends there."""
    query, key, queries, keys = inputs.query, inputs.key, inputs.query.shape[-3], inputs.key.shape[-3]
    by_function = any(reads(f, "query") for f in (shared.score_mod, shared.mask_mod))
    matters = shared.is_causal or shared.local_window_size is not None or by_function
    if not matters or not all(map(is_known, (queries, keys))) or not 0 < queries < keys:
        return None
    if not (shared.is_causal and queries == 1 and inputs.mask is not None and shared.axis_name is None):
        raise ValueError(
            f"query_offset must say where the {queries} queries stand among the {keys} keys: {keys - queries} for the "
            "end, or 0 for the start; in a Flax layer that decodes, pass is_causal=True, and its mask will tell"
        )
    mask = jnp.expand_dims(inputs.mask, range(query.ndim - inputs.mask.ndim))
    _attending.as_scores("mask", inputs.mask, query, key)
    last = jnp.where(mask, jnp.arange(keys, dtype=jnp.int32), 0).max(range(query.ndim - 3, mask.ndim))
    return last.reshape(()) if last.size == 1 else jnp.broadcast_to(last, query.shape[:-3])


@op(_refusing_hooks, **_SHARED, mask=Mask(ANY), dropout_rng=Key())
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
    query_offset: ArrayLike | None = None,
    local_window_size: Window | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    axis_name: Hashable | None = None,
    logit_cap: float | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
) -> Array:
    """Run `dot_product_attention` with Flax's arguments, as the `attention_fn` of a Linen or NNX attention layer.

    Give the options that Flax does not know with `functools.partial`.

    Args:
        query: Floats of shape (batch..., queries, heads, features).
        key: Shape (batch..., keys, key heads, features). It may be float8, as may `value`.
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
        is_causal: Whether a query sees only the keys up to its own place. It saves building a mask.
        force_fp32_for_softmax: Has no effect, since the softmax is always in float32 or wider.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        query_offset: As in `dot_product_attention`. If places matter and there are fewer queries than keys, it must be
            given. But a single causal query with a mask, as in a layer that decodes, stands at the last key shown.
        local_window_size: As in `dot_product_attention`, like the next six.
        segment_ids: The document of each place.
        sinks: A score for each head that joins the softmax.
        score_mod: Changes each score.
        mask_mod: Says whether a key is seen.
        axis_name: The axis along which the sequence is split.
        logit_cap: Bounds the scaled products.
        implementation: As in `dot_product_attention`. cuDNN skips no key that only a `mask` hides, so prefer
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
    common = jnp.result_type(*(x for x in (query, key, value) if x.dtype in FLOAT.members))
    FLOAT.check("the result", dtype := jax.dtypes.canonicalize_dtype(common if dtype is None else dtype))
    options = Options(
        dtype,
        check.scale(None, query),
        cap=check.cap("logit_cap", logit_cap),
        dropout_rate=_dropout(0 if check.flag("deterministic", deterministic) else rate, "dropout_rng", dropout_rng),
        broadcast_dropout=check.flag("broadcast_dropout", broadcast_dropout),
        precision=check.precision(precision),
        with_logsumexp=False,
    )
    _attending.check_shapes(query, key, value)
    inputs = Inputs(query, key, value, bias, mask, dropout_rng)
    places = is_causal, query_offset, local_window_size, segment_ids
    shared = Shared(*places, sinks, score_mod, mask_mod, axis_name, implementation)
    if query_offset is None:
        shared = shared._replace(query_offset=_offset_in_cache(inputs, shared))
    return _attending.attend(inputs, options, shared)
