"""The attention kernel: a softmax that runs over tiles of keys (Milakov and Gimelshein, 2018; Dao et al., 2022)."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Tile
from jaxops.forward import _cache, _ring
from jaxops.forward._attention_call import Inputs, Options
from jaxops.forward._cache import State
from jaxops.forward._grid import ROWS
from jaxops.forward._passes import over_tiles
from jaxops.forward._scores import Scores, finite, poison

# The result is in float32 or wider, since the rule takes differences of it.
Attended = tuple[Array, Exponentials]


def _attend(scores: Scores) -> Attended:
    inputs, features = scores.inputs, scores.inputs.value.shape[-1]

    def for_queries(rows: Tile, results: State) -> State:
        given = scores.query(rows)
        query, shape = finite(given), given.shape[:-1]

        def for_keys(scores: Scores, tile: Tile, state: State) -> State:
            before, total, mixed = state
            logits, *_, value = (scores.tile_of_cache if scores.is_decoding else scores.tile)(tile, query)
            peak = jnp.maximum(before, lax.stop_gradient(logits.values).max(-1))
            weights, decay = jnp.exp(logits.values - peak[..., None]), jnp.exp(before - peak)
            part = scores.by_query(Bounded(scores.dropout(tile)(weights), scores.kept), value)
            return peak, total * decay + weights.sum(-1), mixed * decay[..., None] + part

        start = scores.zeros(shape) + jnp.finfo(scores.wide).min, scores.zeros(shape), scores.zeros((*shape, features))
        peak, total, mixed = _cache.over_keys(scores, rows, for_keys, start)
        spoilt = poison(given).astype(scores.wide) + (poison(mixed) if scores.is_decoding else 0)
        total = jnp.where(scores.sight.is_void, jnp.nan, jnp.where(total == 0, 0, total + spoilt))
        out, peaks, totals = results
        return (
            scores.added_to_queries(rows, out, mixed * (1 / Exponentials(peak, total).divisor())[..., None]),
            rows.added(peaks, ROWS, jnp.where(total == 0, 0, peak)),
            rows.added(totals, ROWS, total),
        )

    out = scores.zeros(scores.like_queries(inputs.value))
    out, *sums = scores.over_queries(for_queries, (out, scores.zeros(scores.rows), scores.zeros(scores.rows)))
    return scores.by_place(out), Exponentials(*map(scores.by_head, sums))


def _merged(*parts: Attended) -> Attended:
    """The attention over the keys of all the parts."""
    peaks = [jnp.where(sums.total == 0, jnp.finfo(out.dtype).min, sums.peak) for out, sums in parts]
    peak = jnp.maximum(*peaks)
    masses = [sums.total * jnp.exp(own - peak) for own, (_, sums) in zip(peaks, parts, strict=True)]
    sums = Exponentials(peak, total := jnp.add(*masses))
    shares = ((mass / sums.divisor()).swapaxes(-1, -2)[..., None] for mass in masses)
    out = jnp.add(*(out * share for (out, _), share in zip(parts, shares, strict=True)))
    return out, Exponentials(jnp.where(total == 0, 0, peak), total)


def attended(inputs: Inputs, options: Options, mesh_axes: list[MeshAxes] | None) -> Attended:
    def of(block: Inputs) -> Attended:
        return over_tiles(_attend, options, mesh_axes, block, letters=((), (".tnv", ".nt")))

    if options.axis_name is None and not inputs.is_empty():
        return of(inputs)
    rows, wide = inputs.query.shape[:-1], wide_dtype(options.dtype)
    nothing = jnp.zeros((*rows, inputs.value.shape[-1]), wide), Exponentials(*[jnp.zeros(rows, wide).mT] * 2)
    if inputs.is_empty():
        return nothing
    return _ring.around(inputs, options, lambda block, so_far, _: (_merged(so_far, of(block)), None), nothing)[0]


def attention(
    inputs: Inputs, *, options: Options, mesh_axes: list[MeshAxes] | None
) -> tuple[Array | tuple[Array, Array], Exponentials]:
    """The peak and the total stay apart, since one log-sum-exp would lose the total beside a large peak."""
    out, sums = attended(inputs, options, mesh_axes)
    return (out, (sums.peak + jnp.log(sums.total)).swapaxes(-1, -2)) if options.with_logsumexp else out, sums


def exponentials(inputs: Inputs, *, options: Options, mesh_axes: list[MeshAxes] | None) -> Exponentials:
    return attended(inputs, options, mesh_axes)[1]
