"""The attention rule. Each tile of weights is computed again, once, for all the gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded, largest, rounded
from jaxops._numerics.tiles import Tile
from jaxops.forward import attention as forward
from jaxops.forward._scores import (
    KEYS,
    LETTERS,
    QUERIES,
    ROWS,
    SCORES,
    Floats,
    Inputs,
    Options,
    Scores,
    finite,
    over_tiles,
    poison,
)

# The bfloat16 numbers whose sum has all the digits of a float32.
_PARTS = 3


class _Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    scale: Array


class _Leak(NamedTuple):
    """What rounding adds to the gradients of a row of scores, whose true sum is known, and where that ends up.

    Attributes:
        size: Their sum, less the true one. Where it cancels with `rounding`, neither is added up.
        rounding: The negative of their exact sum under the cap. The product with the keys gives the rounded one.
        query, scale: How much the gradients of these grow with the leak.
    """

    size: Array
    rounding: Array
    query: Array
    scale: Array


class _Upstream:
    """The upstream gradient of a tile of queries, and what it makes of a tile of values.

    Attributes:
        level: For each query, its product with the result, less the gradient of the log-sum-exp.
    """

    def __init__(self, scores: Scores, grad: Array, level: Array) -> None:
        self.scores, self.level, self.most = scores, level, largest(grad)
        self.by_key = Bounded(scores.features_first(grad), self.most)
        self.grad = grad if scores.operands == jnp.float16 else grad.astype(scores.operands)
        self.is_folded = scores.weights_dtype == jnp.bfloat16 and not scores.options.dropout_rate
        self.is_folded &= scores.inputs.scale is None  # whose gradient is one number, which no rounding averages out of
        if self.is_folded:
            parts, rest = [], level
            for _ in range(_PARTS):
                parts.append(rounded(rest, jnp.bfloat16))
                rest -= parts[-1]
            self.grad = _extended(self.grad, jnp.stack(parts, -1))

    def excess(self, tile: Tile, value: Array) -> Array:
        """Its product with each value, less the level.

        In bfloat16 the product takes the level away itself, through further features. What is left may then be rounded,
        which halves its traffic.
        """
        if not self.is_folded:
            return (
                self.scores.dropped(tile, self.scores.pairs(Bounded(self.grad, self.most), value))
                - self.level[..., None]
            )
        value = _extended(value, jnp.full((*value.shape[:-1], _PARTS), -1, value.dtype))
        return lax.optimization_barrier(self.scores.pairs(self.grad, value).astype(jnp.bfloat16)).astype(
            self.scores.wide
        )

    def bound(self, value: Array) -> Array:
        """One on the excess over these values."""
        length = jnp.sqrt(largest((value.astype(self.scores.wide) ** 2).sum(-1)))
        return self.scores.kept * self.most * value.shape[-1] ** 0.5 * length + largest(self.level)


def _extended(x: Array, more: Array) -> Array:
    """`x` with more features, and zeros up to the multiple of 8 that a GPU's products want."""
    x = jnp.concatenate([x, more.astype(x.dtype)], -1)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])


def _pull(scores: Scores, out: Array, sums: Exponentials, of_out: Array, of_logsumexp: Array | None) -> Floats:
    """With weights p, the gradient of a row of scores is `p * (grad @ value.T - grad @ out + of_logsumexp)`.

    That row sums to `of_logsumexp`, and so an offset of the keys cancels in the query's gradient. Where rounding spoils
    the sum, the offset would multiply the leak, which is therefore measured and taken back. The same goes for the scale
    and an offset of the scores.
    """
    inputs, rounds = scores.inputs, scores.tiling.rounds
    # Both terms of the difference must meet the same gradient, and so that is rounded as for a product.
    of_out = rounded(of_out.astype(scores.wide), scores.operands)
    rises = scores.zeros(out.shape[:-1]) if of_logsumexp is None else of_logsumexp
    levels, rises = (x.swapaxes(-1, -2).reshape(scores.rows) for x in ((of_out * out).sum(-1) - rises, rises))

    def for_queries(rows: Tile, gradients: _Gradients) -> _Gradients:
        query, row = finite(scores.of_queries(rows, inputs.query)), scores.of_rows(rows, sums)
        grad = jnp.where(row.total[..., None] == 0, 0, scores.of_queries(rows, of_out))
        level, rise = (jnp.where(row.total == 0, 0, rows.of(x, ROWS)) for x in (levels, rises))
        # A key with all the weight sets the level, but is rounded otherwise. So its excess is given, NaN included.
        # Arithmetic picks it out, since XLA would store the result of a comparison for a whole tile.
        alone = (rise + poison(level[..., None]))[..., None]
        queries, upstream = scores.features_first(query), _Upstream(scores, grad, level)

        def for_keys(tile: Tile, state: tuple[_Gradients, _Leak]) -> tuple[_Gradients, _Leak]:
            (of_query, of_key, of_value, of_bias, of_scale), (size, rounding, to_query, to_scale) = state
            key, value = finite(scores.of_keys(tile, inputs.key)), finite(scores.of_keys(tile, inputs.value))
            logits = scores.tile(tile, query, key)
            weights, excess = logits.weights(row), upstream.excess(tile, value)
            of_logits = logits.seen(weights * (excess + jnp.floor(weights) * (alone - excess)))
            slopes = Bounded(of_logits * logits.bend, upstream.bound(jnp.where(scores.visible_keys(logits), value, 0)))
            if inputs.scale is not None:
                of_scale += logits.dot(of_logits, logits.by_scale)
                to_scale += logits.dot(weights, logits.by_scale)
            if inputs.scale is not None or (rounds and scores.options.cap is not None):
                size, rounding = size + of_logits.sum(-1), rounding - slopes.array.sum(-1)
            if rounds:
                # XLA would store the weights wide for their two uses, but it computes two copies of them in passing.
                weights = logits.weights(lax.optimization_barrier(row))
                to_query += scores.by_query(Bounded(weights * logits.bend, 1.0), key)
                key = _extended(
                    key, jnp.ones((*key.shape[:-1], 1), key.dtype)
                )  # so that the product also adds up the slopes
            return _Gradients(
                of_query + scores.by_query(slopes, key),
                tile.added(of_key, KEYS, scores.by_key(slopes, queries) * scores.scale),
                tile.added(
                    of_value, KEYS, scores.by_key(Bounded(scores.dropped(tile, weights), scores.kept), upstream.by_key)
                ),
                None if of_bias is None else tile.added(of_bias, SCORES, of_logits),
                of_scale,
            ), _Leak(size, rounding, to_query, to_scale)

        features, vectors, numbers = query.shape[-1], scores.zeros(query.shape), scores.zeros(level.shape)
        start = gradients._replace(query=_extended(vectors, numbers[..., None]) if rounds else vectors, scale=numbers)
        own, leak = scores.over_keys(rows, for_keys, (start, _Leak(-rise, numbers, vectors, numbers)))
        of_query = own.query[..., :features]
        if rounds:
            of_query -= (leak.size + leak.rounding + own.query[..., features])[..., None] * leak.query
        of_query = jnp.where(row.total[..., None] == 0, 0, of_query * scores.scale)
        return own._replace(
            query=rows.added(gradients.query, QUERIES, jnp.moveaxis(of_query, -2, -5)),
            scale=rows.added(gradients.scale, ROWS, own.scale - leak.size * leak.scale),
        )

    def zeros(shape: tuple[int, ...], like: Array, *, once: bool) -> Array:
        """An accelerator keeps a gradient in its own dtype, if no part of it is added to twice."""
        return scores.zeros(shape).astype(like.dtype if once and rounds else scores.wide)

    given, once = scores.given, scores.cuts["T"].runs == 1
    start = _Gradients(
        zeros(scores.like_queries(given.query), given.query, once=True),
        zeros(scores.like_keys(given.key), given.key, once=once),
        zeros(scores.like_keys(given.value), given.value, once=once),
        None if scores.bias is None else scores.zeros(scores.bias.shape),
        scores.zeros(scores.rows),
    )
    found = scores.over_queries(for_queries, start)
    gradients = Floats(*found[:4], None if given.scale is None else found.scale.sum())
    return jax.tree.map(lambda gradient, x: gradient.reshape(x.shape).astype(x.dtype), gradients, given.floats())


def attention_bp(
    inputs: Inputs, grad: Tree, *, out: Tree, saved: Exponentials, options: Options, mesh_axes: list[MeshAxes] | None
) -> Floats:
    (out, _), (of_out, of_logsumexp) = (out, grad) if options.with_logsumexp else ((out, None), (grad, None))
    if forward.is_empty(inputs):
        return Floats()
    operands = out, saved, jnp.zeros_like(out) if of_out is None else of_out, of_logsumexp
    letters = ("tnv", "nt", "tnv", "tn"), LETTERS.floats()
    return over_tiles(_pull, options, mesh_axes, inputs, *operands, letters=letters)
