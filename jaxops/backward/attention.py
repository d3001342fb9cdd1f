"""The attention rule. Each tile of weights is computed again, once, for all the gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tiles import Tile, operand_dtype
from jaxops.forward import attention as forward
from jaxops.forward._scores import (
    KEYS,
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


class _Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    scale: Array


class _Leak(NamedTuple):
    """What rounding adds to the gradients of a row of scores, whose true sum is known, and where that ends up.

    Attributes:
        size: Their sum, less the true one.
        query, scale: How much the gradients of these grow with that size.
    """

    size: Array
    query: Array
    scale: Array


def _pull(scores: Scores, out: Array, sums: Exponentials, of_out: Array, of_logsumexp: Array | None) -> _Gradients:
    """With weights p, the gradient of a row of scores is `p * (grad @ value.T - grad @ out + of_logsumexp)`.

    That row sums to `of_logsumexp`, and so an offset of the keys cancels in the query's gradient. Where rounding spoils
    the sum, the offset would multiply the leak, which is therefore measured and taken back. The same goes for the scale
    and an offset of the scores.
    """
    inputs, operands = scores.inputs, jnp.finfo(operand_dtype(scores.options.dtype))

    def rounded(x: Array) -> Array:
        return x if x.dtype == operands.dtype else lax.reduce_precision(x, operands.nexp, operands.nmant)

    # Both terms of the difference must meet the same gradient, and so that is rounded as for a product.
    of_out = rounded(of_out.astype(scores.wide))
    rises = scores.zeros(out.shape[:-1]) if of_logsumexp is None else of_logsumexp
    levels, rises = (x.swapaxes(-1, -2).reshape(scores.rows) for x in ((of_out * out).sum(-1) - rises, rises))

    def for_queries(rows: Tile, gradients: _Gradients) -> _Gradients:
        query, row = finite(scores.of_queries(rows, inputs.query)), scores.of_rows(rows, sums)
        grad = jnp.where(row.total[..., None] == 0, 0, scores.of_queries(rows, of_out))
        level, rise = (jnp.where(row.total == 0, 0, rows.of(x, ROWS)) for x in (levels, rises))
        # A key with all the weight sets the level, but is rounded otherwise. So its excess is given, NaN included.
        alone = rise + poison(level[..., None])
        queries, grads, grad = scores.features_first(query), scores.features_first(grad), grad.astype(operands.dtype)

        def for_keys(tile: Tile, state: tuple[_Gradients, _Leak]) -> tuple[_Gradients, _Leak]:
            (of_query, of_key, of_value, of_bias, of_scale), (size, to_query, to_scale) = state
            key, value = finite(scores.of_keys(tile, inputs.key)), finite(scores.of_keys(tile, inputs.value))
            logits = scores.tile(tile, query, key)
            weights = logits.weights(row)
            of_weights = scores.dropped(tile, scores.pairs(grad, value))
            excess = jnp.where(weights == 1, alone[..., None], of_weights - level[..., None])
            of_logits = jnp.where(weights == 0, 0, weights * excess)
            of_products = of_logits * logits.bend
            if scores.tiling.rounds:
                exact, of_products = of_products, rounded(of_products)
                of_logits = of_products if scores.options.cap is None else of_logits + (of_products - exact)
                # Without the barrier, XLA would copy both tiles into one to multiply them by the keys.
                to_query += scores.by_query(weights * logits.bend, lax.optimization_barrier(key))
            if scores.tiling.rounds or inputs.scale is not None:
                size += of_logits.sum(-1)
            if inputs.scale is not None:
                of_scale += logits.dot(of_logits, logits.by_scale)
                to_scale += logits.dot(weights, logits.by_scale)
            return _Gradients(
                of_query + scores.by_query(of_products, key),
                tile.added(of_key, KEYS, scores.by_key(of_products, queries) * scores.scale),
                tile.added(of_value, KEYS, scores.by_key(scores.dropped(tile, weights), grads)),
                None if of_bias is None else tile.added(of_bias, SCORES, of_logits),
                of_scale,
            ), _Leak(size, to_query, to_scale)

        vectors, numbers = scores.zeros(query.shape), scores.zeros(level.shape)
        start = gradients._replace(query=vectors, scale=numbers), _Leak(-rise, vectors, numbers)
        own, leak = scores.over_keys(rows, for_keys, start)
        of_query = own.query - leak.size[..., None] * leak.query if scores.tiling.rounds else own.query
        of_query = jnp.where(row.total[..., None] == 0, 0, of_query * scores.scale)
        return own._replace(
            query=rows.added(gradients.query, QUERIES, jnp.moveaxis(of_query, -2, -5)),
            scale=rows.added(gradients.scale, ROWS, own.scale - leak.size * leak.scale),
        )

    start = _Gradients(
        scores.zeros(scores.like_queries(inputs.query)),
        scores.zeros(scores.like_keys(inputs.key)),
        scores.zeros(scores.like_keys(inputs.value)),
        None if scores.bias is None else scores.zeros(scores.bias.shape),
        scores.zeros(scores.rows),
    )
    gradients = scores.over_queries(for_queries, start)
    return gradients._replace(scale=gradients.scale.sum())


def attention_bp(
    inputs: Inputs, grad: Tree, *, out: Tree, saved: Exponentials, options: Options
) -> tuple[Array | None, ...]:
    (out, _), (of_out, of_logsumexp) = (out, grad) if options.with_logsumexp else ((out, None), (grad, None))
    if forward.is_empty(inputs):
        return Floats()
    return over_tiles(
        _pull, options, inputs, out, saved, jnp.zeros_like(out) if of_out is None else of_out, of_logsumexp
    )
