"""The attention rule. Each tile of weights is computed again, once, for all the gradients."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded, largest, rounded
from jaxops._numerics.tiles import Tile
from jaxops.backward._rounding import Leaky, Upstream, extended, mended
from jaxops.forward import _ring
from jaxops.forward._attention_call import Floats, Inputs, Options
from jaxops.forward._grid import KEYS, ROWS, SCORES
from jaxops.forward._passes import letters_of, over_tiles
from jaxops.forward._scores import Logits, Scores, finite, poison


class _Row(NamedTuple):
    """The sums over the keys for a tile of queries.

    Attributes:
        query: The gradient and, where the tiles round, the sum of the rounded slopes as one more feature.
        total, slopes: The exact sums of the scores' gradients and of the slopes, unless they are equal and so cancel.
    """

    query: Array
    query_slope: Array
    scale: Array
    scale_slope: Array
    total: Array
    slopes: Array


def _only(wanted: Floats, floats: Floats) -> Floats:
    return jax.tree.map(lambda flag, x: x if flag else None, wanted, floats)


def _added(tile: Tile, total: Array | None, axes: str, part: Array) -> Array | None:
    return None if total is None else tile.added(total, axes, part)


def _of_captured(scores: Scores, tile: Tile, logits: Logits, of_logits: Array, so_far: Tree) -> Tree:
    """Add a tile's part to the gradients of the floats that `score_mod` closed over."""

    def added(total: Array, part: Array) -> Array:
        """XLA would scatter straight into the total. That spares a large array a pass, but costs a table its digits."""
        return total + (lax.optimization_barrier(part) if part.size < of_logits.size else part).astype(total.dtype)

    score_mod = scores.inputs.score_mod
    if score_mod is None or not jax.tree.leaves(so_far):
        return so_far
    (parts,) = jax.vjp(scores.by_captured(tile, logits), list(map(widen, score_mod.floats)))[1](of_logits)
    pairs = zip(so_far.floats, parts, strict=True)
    return dataclasses.replace(so_far, floats=[None if total is None else added(total, part) for total, part in pairs])


def _pull(wanted: Floats, scores: Scores, out: Array, sums: Exponentials, of_out: Array, of_logsumexp: Array) -> Floats:
    """With weights p, the gradient of a row of scores is `p * (grad @ value.T - grad @ out + of_logsumexp)`.

    The scale has a gradient for each query. In a ring more keys are to come, so all stay wide and no leak is mended.
    """
    inputs, options, rounds = scores.inputs, scores.options, scores.tiling.rounds
    is_whole, is_bent = options.axis_name is None, options.cap is not None or scores.reshaping is not None
    # Both terms of the difference must meet the same gradient, and so that is rounded as for a product.
    of_out = rounded(of_out.astype(scores.wide), scores.operands)
    levels, rises = (x.mT.reshape(scores.rows) for x in ((of_out * out).sum(-1), of_logsumexp))

    def for_queries(rows: Tile, gradients: Floats) -> Floats:
        query, row = finite(scores.query(rows)), scores.of_rows(rows, sums)
        grad = jnp.where(row.total[..., None] == 0, 0, scores.of_queries(rows, of_out))
        rise = jnp.where(row.total == 0, 0, rows.of(rises, ROWS))
        if rounds:  # in one pass before the loop, after which the result can be freed
            level = jnp.where(row.total == 0, 0, rows.of(levels, ROWS)) - rise
        else:  # XLA's CPU library runs this sum slowly without a selection, and with one it stores the terms
            level = jnp.where(row.total[..., None] == 0, 0, grad * scores.of_queries(rows, out)).sum(-1) - rise
        # A key with all the weight sets the level, but is rounded otherwise. So its excess is given, NaN included.
        # Arithmetic picks it out, since XLA would store the result of a comparison for a whole tile.
        alone = (rise + poison(level[..., None]))[..., None]
        queries, upstream = scores.features_first(query), Upstream(scores, grad, level)

        def for_keys(tile: Tile, state: tuple[_Row, Floats]) -> tuple[_Row, Floats]:
            (of_query, query_slope, of_scale, scale_slope, total, of_slopes), shared = state
            (logits, key, value), dropped = scores.tile(tile, query), scores.dropout(tile)
            weights, excess = logits.weights(row), upstream.excess(value, dropped)
            of_logits = logits.seen(weights * (excess + jnp.floor(weights) * (alone - excess)))
            steepest = largest(jnp.asarray(logits.bend)) if scores.reshaping else 1.0
            bound = steepest * upstream.bound(jnp.where(scores.visible_keys(logits), value, 0))
            slopes = Bounded(of_logits * logits.bend, bound)
            if wanted.scale:
                of_scale += logits.dot(of_logits, logits.by_scale)
                scale_slope += logits.dot(weights, logits.by_scale)
            if wanted.scale or (rounds and is_bent):
                total, of_slopes = total + of_logits.sum(-1), of_slopes + slopes.array.sum(-1)
            if rounds:
                # XLA would store the weights wide for their two uses, but it computes two copies of them in passing.
                weights = logits.weights(lax.optimization_barrier(row))
                query_slope += scores.by_query(Bounded(weights * logits.bend, steepest), key)
                key = extended(key, jnp.ones((*key.shape[:-1], 1), key.dtype))
            of_value = scores.by_key(Bounded(dropped(weights), scores.kept), upstream.by_key)
            own = _Row(of_query + scores.by_query(slopes, key), query_slope, of_scale, scale_slope, total, of_slopes)
            return own, Floats(
                key=_added(tile, shared.key, KEYS, scores.by_key(slopes, queries) * scores.scale),
                value=_added(tile, shared.value, KEYS, of_value),
                bias=_added(tile, shared.bias, SCORES, of_logits * logits.by_bias),
                score_mod=_of_captured(scores, tile, logits, of_logits, shared.score_mod),
            )

        features, vectors, numbers = query.shape[-1], scores.zeros(query.shape), scores.zeros(level.shape)
        start = _Row(extended(vectors, numbers[..., None]) if rounds else vectors, vectors, *[numbers] * 4)
        own, shared = scores.sight.over_keys(rows, for_keys, (start, gradients._replace(query=None, scale=None)))
        of_query: Tree = own.query[..., :features] * scores.scale
        if rounds:
            total = own.total - own.slopes + own.query[..., features]
            of_query = Leaky(of_query, total[..., None], own.query_slope * scores.scale)
        elif not is_whole:  # a ring's sums have one form on every backend
            of_query = Leaky(of_query, numbers[..., None], vectors)
        of_scale = Leaky(own.scale[..., None], own.total[..., None], own.scale_slope[..., None])
        parts = of_query if wanted.query else None, of_scale if wanted.scale else None
        of_query, of_scale = jax.tree.map(
            lambda so_far, part: scores.added_to_queries(rows, so_far, jnp.where(row.total[..., None] == 0, 0, part)),
            (gradients.query, gradients.scale),
            mended(parts, rise) if is_whole else parts,
        )
        return shared._replace(query=of_query, scale=of_scale)

    def zeros(shape: tuple[int, ...], like: Array, *, once: bool) -> Array:
        """An accelerator keeps a gradient in its own dtype, if no part of it is added to twice."""
        return scores.zeros(shape).astype(like.dtype if once and rounds and is_whole else scores.wide)

    def finished(gradient: Array | None, like: Array) -> Array | None:
        dtype = like.dtype if is_whole else scores.wide
        return None if gradient is None else gradient.reshape(like.shape).astype(dtype)

    once, of_query = scores.cuts["T"].runs == 1, zeros(scores.like_queries(inputs.query), inputs.query, once=True)
    numbers = scores.zeros((*of_query.shape[:-1], 1))
    start = Floats(
        of_query if is_whole else Leaky(of_query, numbers, of_query),
        zeros(scores.like_keys(inputs.key), inputs.key, once=once),
        zeros(scores.like_keys(inputs.value), inputs.value, once=once),
        None if scores.bias is None else scores.zeros(scores.bias.shape),
        None if inputs.scale is None else numbers if is_whole else Leaky(numbers, numbers, numbers),
        jax.tree.map(lambda x: scores.zeros(x.shape), inputs.floats().score_mod),
    )
    found = scores.over_queries(for_queries, _only(wanted, start))
    return found._replace(
        query=finished(found.query, inputs.query) if is_whole else jax.tree.map(scores.by_place, found.query),
        key=finished(found.key, inputs.key),
        value=finished(found.value, inputs.value),
        bias=None if inputs.bias is None else finished(found.bias, inputs.bias),
        scale=jax.tree.map(scores.by_place, found.scale),
    )


def _around(inputs: Inputs, options: Options, wanted: Floats, pull: Callable[[Inputs], Floats]) -> Floats:
    """Add up the gradients of the blocks of a ring. Those of the keys and the values travel with them."""

    def step(block: Inputs, own: Floats, load: Tree) -> tuple[Floats, Tree]:
        part = pull(block)
        of_bias = _added(_ring.columns(block), own.bias, "S", part.bias)
        own = jax.tree.map(jnp.add, own._replace(bias=None), part._replace(key=None, value=None, bias=None))
        return own._replace(bias=of_bias), jax.tree.map(jnp.add, load, (part.key, part.value))

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, wide_dtype(options.dtype)), inputs.floats())
    numbers = jnp.zeros((*inputs.query.shape[:-1], 1), zeros.query.dtype)
    of_scale = None if inputs.scale is None else Leaky(numbers, numbers, numbers)
    start = _only(wanted, zeros._replace(query=Leaky(zeros.query, numbers, zeros.query), scale=of_scale))
    own, load = _ring.around(inputs, options, step, start._replace(key=None, value=None), (start.key, start.value))
    return own._replace(key=load[0], value=load[1])


def attention_bp(
    inputs: Inputs,
    grad: Tree,
    *,
    out: Tree,
    saved: Exponentials,
    wanted: tuple[Inputs],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Floats:
    (out, _), (of_out, rise) = (out, grad) if options.with_logsumexp else ((out, None), (grad, None))
    if inputs.is_empty():
        return Floats()
    of_out = jnp.zeros_like(out) if of_out is None else of_out
    rise = jnp.zeros_like(out, shape=out.shape[:-1]) if rise is None else rise
    flags = wanted[0].floats()

    def pull(block: Inputs) -> Floats:
        letters = (".tnv", ".nt", ".tnv", ".tn"), letters_of(block)[1]._replace(scale=".tn_")
        return over_tiles(partial(_pull, flags), options, mesh_axes, block, out, saved, of_out, rise, letters=letters)

    if options.axis_name is None:
        found = pull(inputs)
    else:
        found = mended(_around(inputs, options, flags, pull), jnp.where(saved.total.mT == 0, 0, rise))
    return found._replace(scale=None if found.scale is None else found.scale.sum())
