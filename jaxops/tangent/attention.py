"""The tangent of attention, over the same tiles as its kernel."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import widen
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tiles import Tile
from jaxops.forward import _ring
from jaxops.forward._attention_call import Floats, Inputs, Options
from jaxops.forward._grid import SCORES
from jaxops.forward._passes import letters_of, over_tiles
from jaxops.forward._scores import Logits, Scores, finite, poison

# For each query: the result's tangent before the level is taken away, the level, and the result as this rounds it.
Sums = tuple[Array, Array, Array]


def _of_logits(scores: Scores, tile: Tile, logits: Logits, query: Array, key: Array, moved: Floats) -> Array:
    """How a tile of scores moves. It is 0 where a key is not seen."""
    total = jnp.zeros_like(logits.values)
    if moved.query is not None:
        total += logits.seen(scores.pairs(scores.of_queries(tile, moved.query), key))
    if moved.key is not None:
        total += logits.seen(scores.pairs(query, scores.moved(tile, moved.key)))
    total *= logits.bend * scores.scale
    if moved.scale is not None:
        total += logits.by_scale * moved.scale.astype(scores.wide)
    if moved.bias is not None:
        total += logits.seen(tile.of(scores.as_scores(moved.bias), SCORES).astype(scores.wide) * logits.by_bias)
    if moved.score_mod and scores.inputs.score_mod and jax.tree.leaves(moved.score_mod):
        floats = list(map(widen, scores.inputs.score_mod.floats))
        pairs = zip(floats, moved.score_mod.floats, strict=True)
        directions = [jnp.zeros_like(x) if direction is None else widen(direction) for x, direction in pairs]
        total += logits.seen(jax.jvp(scores.by_captured(tile, logits), [floats], [directions])[1])
    if moved.value is not None:
        total += logits.seen(scores.along_keys(poison(scores.moved(tile, moved.value))).astype(scores.wide))
    return total


def _push(scores: Scores, sums: Exponentials, moved: Floats) -> Sums:
    """With weights p and scores that move by d, the result moves by `(p * (d - p @ d)) @ value + p @ moved.value`.

    The level `p @ d` is known only after the last tile. Each tile is centred on its own level first, since an offset
    of the keys moves all the scores alike, and would drown the rest when they are rounded for the product.
    """
    inputs, mix = scores.inputs, scores.by_query

    def for_queries(rows: Tile, results: Sums) -> Sums:
        query, row = finite(scores.query(rows)), scores.of_rows(rows, sums)

        def for_keys(tile: Tile, state: Sums) -> Sums:
            (of_out, level, out), (logits, key, value) = state, scores.tile(tile, query)
            weights, change = logits.weights(row), _of_logits(scores, tile, logits, query, key, moved)
            mass, rise = weights.sum(-1), logits.dot(weights, change)
            centre = lax.stop_gradient(rise / jnp.where(mass == 0, 1, mass))[..., None]
            dropped = scores.dropout(tile)
            part = mix(dropped(weights), value)
            of_out += mix(dropped(weights * (change - centre)), value) + centre * part
            if moved.value is not None:
                of_out += mix(dropped(weights), finite(scores.moved(tile, moved.value)))
            return of_out, level + rise[..., None], out + part

        found = scores.sight.over_keys(rows, for_keys, zeros(row.total.shape))
        return jax.tree.map(partial(scores.added_to_queries, rows), results, found)

    def zeros(shape: tuple[int, ...]) -> Sums:
        vectors = scores.zeros((*shape, inputs.value.shape[-1]))
        return vectors, scores.zeros((*shape, 1)), vectors

    return jax.tree.map(
        scores.by_place, scores.over_queries(for_queries, zeros(scores.like_queries(inputs.value)[:-1]))
    )


def attention(
    inputs: Inputs,
    directions: Inputs,
    *,
    out: Tree,
    saved: Exponentials,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Tree:
    if inputs.is_empty():
        return (None, None) if options.with_logsumexp else None

    def push(block: Inputs, moved: Floats) -> Sums:
        letters = (".nt", letters_of(block)[1]), ".tnv"
        return over_tiles(_push, options, mesh_axes, block, saved, moved, letters=letters)

    def step(block: Inputs, sums: Sums, load: Tree) -> tuple[Sums, Tree]:
        bias = None if moved.bias is None else _ring.columns(block).of(moved.bias, "S")
        return jax.tree.map(jnp.add, sums, push(block, moved._replace(key=load[0], value=load[1], bias=bias))), load

    moved = directions.floats()
    if options.axis_name is None:
        of_out, level, result = push(inputs, moved)
    else:
        zeros = jnp.zeros_like(out[0] if options.with_logsumexp else out)
        start = zeros, jnp.zeros_like(zeros, shape=(*zeros.shape[:-1], 1)), zeros
        (of_out, level, result), _ = _ring.around(inputs, options, step, start, (moved.key, moved.value))
    of_out -= level * result
    return (of_out, level[..., 0]) if options.with_logsumexp else of_out
