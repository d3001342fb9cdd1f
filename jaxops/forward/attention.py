"""The attention kernel: a softmax that runs over tiles of keys (Milakov and Gimelshein, 2018; Dao et al., 2022)."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Tile
from jaxops.forward._scores import (
    QUERIES,
    ROWS,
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
            key, value = scores.of_keys(tile, inputs.key), scores.of_keys(tile, inputs.value)
            if scores.is_decoding:  # a NaN that is seen may show in the products, and so the cache is read only once
                logits = scores.tile(tile, query, key, cleaned=False)
                value = jnp.where(scores.visible_keys(logits), value, 0)
            else:
                logits, value = scores.tile(tile, query, finite(key)), finite(value)
            peak = jnp.maximum(before, lax.stop_gradient(logits.values).max(-1))
            weights, decay = jnp.exp(logits.values - peak[..., None]), jnp.exp(before - peak)
            part = scores.by_query(Bounded(scores.dropped(tile, weights), scores.kept), value)
            return peak, total * decay + weights.sum(-1), mixed * decay[..., None] + part

        start = scores.zeros(shape) + jnp.finfo(scores.wide).min, scores.zeros(shape), scores.zeros((*shape, features))
        peak, total, mixed = scores.over_keys(rows, for_keys, start)
        spoilt = poison(given).astype(scores.wide) + (poison(mixed) if scores.is_decoding else 0)
        total = jnp.where(total == 0, 0, total + spoilt)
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


def attended(inputs: Inputs, options: Options, mesh_axes: list[MeshAxes] | None) -> tuple[Array, Exponentials]:
    if not is_empty(inputs):
        return over_tiles(_attend, options, mesh_axes, inputs, letters=((), ("tnv", "nt")))
    rows, wide = inputs.query.shape[:-1], wide_dtype(options.dtype)
    nothing = jnp.zeros(rows, wide).swapaxes(-1, -2)
    return jnp.zeros((*rows, inputs.value.shape[-1]), wide), Exponentials(nothing, nothing)


def attention(
    inputs: Inputs, *, options: Options, mesh_axes: list[MeshAxes] | None
) -> tuple[Array | tuple[Array, Array], Exponentials]:
    """The peak and the total stay apart, since one log-sum-exp would lose the total beside a large peak."""
    out, sums = attended(inputs, options, mesh_axes)
    return (out, (sums.peak + jnp.log(sums.total)).swapaxes(-1, -2)) if options.with_logsumexp else out, sums


def exponentials(inputs: Inputs, *, options: Options, mesh_axes: list[MeshAxes] | None) -> Exponentials:
    return attended(inputs, options, mesh_axes)[1]
