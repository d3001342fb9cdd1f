"""The attention kernel: a softmax that runs over tiles of keys (Milakov and Gimelshein, 2018; Dao et al., 2022)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.plan import Tree
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tiles import Tile
from jaxops.forward._scores import (
    QUERIES,
    ROWS,
    Floats,
    Inputs,
    Options,
    Scores,
    finite,
    over_tiles,
    poison,
)

State = tuple[Array, Array, Array]


def is_empty(inputs: Inputs) -> bool:
    """Whether there are no scores."""
    return 0 in (*inputs.query.shape[:-1], inputs.key.shape[-3])


def _attend(scores: Scores) -> tuple[Array, Exponentials]:
    """The result is in float32 or wider, since the rule takes differences of it."""
    inputs, features = scores.inputs, scores.inputs.value.shape[-1]

    def for_queries(rows: Tile, results: State) -> State:
        given = scores.of_queries(rows, inputs.query)
        query, shape = finite(given), given.shape[:-1]

        def for_keys(tile: Tile, state: State) -> State:
            before, total, mixed = state
            logits = scores.tile(tile, query, finite(scores.of_keys(tile, inputs.key))).values
            peak = jnp.maximum(before, lax.stop_gradient(logits).max(-1))
            weights, decay = jnp.exp(logits - peak[..., None]), jnp.exp(before - peak)
            part = scores.by_query(scores.dropped(tile, weights), finite(scores.of_keys(tile, inputs.value)))
            return peak, total * decay + weights.sum(-1), mixed * decay[..., None] + part

        start = scores.zeros(shape) + jnp.finfo(scores.wide).min, scores.zeros(shape), scores.zeros((*shape, features))
        peak, total, mixed = scores.over_keys(rows, for_keys, start)
        total = jnp.where(total == 0, 0, total + poison(given).astype(scores.wide))
        mixed = jnp.moveaxis(mixed * (1 / Exponentials(peak, total).divisor())[..., None], -2, -5)
        out, peaks, totals = results
        return (
            rows.added(out, QUERIES, mixed),
            rows.added(peaks, ROWS, jnp.where(total == 0, 0, peak)),
            rows.added(totals, ROWS, total),
        )

    out = scores.zeros(scores.like_queries(inputs.value))
    out, *sums = scores.over_queries(for_queries, (out, scores.zeros(scores.rows), scores.zeros(scores.rows)))
    return out.reshape(*inputs.query.shape[:-1], features), Exponentials(*map(scores.by_head, sums))


def attended(inputs: Inputs, options: Options) -> tuple[Array, Exponentials]:
    if not is_empty(inputs):
        return over_tiles(_attend, options, inputs)
    rows, wide = inputs.query.shape[:-1], wide_dtype(options.dtype)
    nothing = jnp.zeros(rows, wide).swapaxes(-1, -2)
    return jnp.zeros((*rows, inputs.value.shape[-1]), wide), Exponentials(nothing, nothing)


def attention(*arrays: Array, options: Options) -> tuple[Array | tuple[Array, Array], Exponentials]:
    """The peak and the total stay apart, since one log-sum-exp would lose the total beside a large peak."""
    out, sums = attended(Inputs(*arrays), options)
    return (out, (sums.peak + jnp.log(sums.total)).swapaxes(-1, -2)) if options.with_logsumexp else out, sums


def exponentials(*arrays: Array, options: Options) -> Exponentials:
    return attended(Inputs(*arrays), options)[1]


def without_residuals(*arrays: Array, options: Options) -> Array:
    return attended(Inputs(*arrays), options)[0].astype(options.dtype)


def by_cudnn(*arrays: Tree, options: Options) -> Array:
    """NVIDIA's kernel. It has one batch axis, a window only to the left, and a bias for every query and key."""
    inputs = Inputs(*arrays)
    *batch, queries, heads, _ = inputs.query.shape
    count, keys = math.prod(batch), inputs.key.shape[-3]
    query = inputs.query if inputs.scale is None else (widen(inputs.query) * inputs.scale).astype(options.dtype)

    def as_scores(x: Array | None) -> Array | None:
        if x is None:
            return None
        own = batch if any(size != 1 for size in x.shape[:-3]) else x.shape[:-3]
        return jnp.broadcast_to(x, (*own, x.shape[-3], queries, keys)).reshape(-1, x.shape[-3], queries, keys)

    def as_lengths(x: Array | None, most: int) -> Array | None:
        return None if x is None else jnp.clip(x.astype(jnp.int32), 0, most).reshape(count)

    out = jax.nn.dot_product_attention(
        *(x.reshape(count, *x.shape[-3:]) for x in (query, inputs.key, inputs.value)),
        *map(as_scores, (inputs.bias, inputs.mask)),
        scale=options.scale,
        is_causal=options.right == 0,
        query_seq_lengths=as_lengths(inputs.query_lengths, queries),
        key_value_seq_lengths=as_lengths(inputs.key_lengths, keys),
        local_window_size=None if options.left is None else (options.left, 0),
        implementation="cudnn",
    )
    return out.reshape(*batch, queries, heads, out.shape[-1])


def by_cudnn_for_training(*arrays: Array, options: Options) -> Array:
    """The very call with which the rule begins, so that XLA makes it once for both."""
    inputs = Inputs(*arrays)
    odd = inputs.query.shape[-3] % 2 != 0 or inputs.key.shape[-3] % 2 != 0
    if odd and (inputs.bias is not None or inputs.mask is not None):  # cuDNN then has a result, but no gradient
        return by_cudnn(*arrays, options=options)
    return cudnn_and_pullback(inputs, options)[0]


def cudnn_and_pullback(inputs: Inputs, options: Options) -> tuple[Array, Callable[[Array], tuple[Floats]]]:
    floats = Floats(*(getattr(inputs, name) for name in Floats._fields))
    return jax.vjp(lambda floats: by_cudnn(*inputs._replace(**floats._asdict()), options=options), floats)
