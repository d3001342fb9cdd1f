"""The tangent of attention, over the same tiles as its kernel."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tiles import Tile
from jaxops.forward import attention as forward
from jaxops.forward._scores import (
    LETTERS,
    QUERIES,
    ROWS,
    SCORES,
    Floats,
    Inputs,
    Logits,
    Options,
    Scores,
    finite,
    over_tiles,
    poison,
)


def _of_logits(scores: Scores, tile: Tile, logits: Logits, query: Array, key: Array, moved: Floats) -> Array:
    """How a tile of scores moves. It is 0 where a key is not seen."""
    total = jnp.zeros_like(logits.values)
    if moved.query is not None:
        total += logits.seen(scores.pairs(scores.of_queries(tile, moved.query), key))
    if moved.key is not None:
        total += logits.seen(scores.pairs(query, scores.of_keys(tile, moved.key)))
    total *= logits.bend * scores.scale
    if moved.scale is not None:
        total += logits.by_scale * moved.scale.astype(scores.wide)
    if moved.bias is not None:
        total += logits.seen(tile.of(scores.as_scores(moved.bias), SCORES).astype(scores.wide))
    if moved.value is not None:
        total += logits.seen(scores.along_keys(poison(scores.of_keys(tile, moved.value))).astype(scores.wide))
    return total


def _push(scores: Scores, sums: Exponentials, moved: Floats) -> tuple[Array, Array]:
    """With weights p and scores that move by d, the result moves by `(p * (d - p @ d)) @ value + p @ moved.value`.

    The level `p @ d` is known only after the last tile. Each tile is centred on its own level first, since an offset
    of the keys moves all the scores alike, and would drown the rest when they are rounded for the product.
    """
    inputs, mix = scores.inputs, scores.by_query

    def for_queries(rows: Tile, results: tuple[Array, Array]) -> tuple[Array, Array]:
        query, row = finite(scores.of_queries(rows, inputs.query)), scores.of_rows(rows, sums)

        def for_keys(tile: Tile, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (of_out, level, out), key = state, finite(scores.of_keys(tile, inputs.key))
            logits, value = scores.tile(tile, query, key), finite(scores.of_keys(tile, inputs.value))
            weights, change = logits.weights(row), _of_logits(scores, tile, logits, query, key, moved)
            mass, rise = weights.sum(-1), logits.dot(weights, change)
            centre = lax.stop_gradient(rise / jnp.where(mass == 0, 1, mass))[..., None]
            part = mix(scores.dropped(tile, weights), value)
            of_out += mix(scores.dropped(tile, weights * (change - centre)), value) + centre * part
            if moved.value is not None:
                of_out += mix(scores.dropped(tile, weights), finite(scores.of_keys(tile, moved.value)))
            return of_out, level + rise, out + part

        zeros = scores.zeros((*row.total.shape, inputs.value.shape[-1]))
        of_out, level, out = scores.over_keys(rows, for_keys, (zeros, scores.zeros(row.total.shape), zeros))
        of_out = jnp.moveaxis(of_out - level[..., None] * out, -2, -5)
        return rows.added(results[0], QUERIES, of_out), rows.added(results[1], ROWS, level)

    start = scores.zeros(scores.like_queries(inputs.value)), scores.zeros(scores.rows)
    of_out, level = scores.over_queries(for_queries, start)
    return of_out.reshape(*inputs.query.shape[:-1], of_out.shape[-1]), scores.by_head(level).swapaxes(-1, -2)


def attention(
    inputs: Inputs,
    directions: Inputs,
    *,
    out: Tree,
    saved: Exponentials,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Tree:
    slopes: Tree = None, None
    if not forward.is_empty(inputs):
        letters = ("nt", LETTERS.floats()), ("tnv", "tn")
        slopes = over_tiles(_push, options, mesh_axes, inputs, saved, directions.floats(), letters=letters)
    return slopes if options.with_logsumexp else slopes[0]
