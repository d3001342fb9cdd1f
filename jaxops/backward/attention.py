"""The attention rule. Each tile of weights is computed again, once, for all the gradients."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.plan import Tree
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tiles import Tile, summed_to
from jaxops.forward import attention as forward
from jaxops.forward._scores import KEYS, QUERIES, ROWS, SCORES, TILING, Inputs, Options, Scores, Tiling, finite

Gradients = tuple[Array, Array, Array, Array | None]


def _pull(
    inputs: Inputs,
    out: Array,
    sums: Exponentials,
    of_out: Array,
    of_logsumexp: Array | None,
    tiling: Tiling,
    *,
    options: Options,
    skipping: bool,
) -> Gradients:
    """With weights p, the gradient of a row of scores is `p * (grad @ value.T - grad @ out + of_logsumexp)`."""
    scores = Scores(inputs, options, tiling, skipping=skipping)
    levels = (of_out.astype(scores.wide) * out).sum(-1) - (0 if of_logsumexp is None else of_logsumexp)
    peaks, totals, levels = (x.reshape(scores.rows) for x in (*sums, levels.swapaxes(-1, -2)))

    def for_queries(rows: Tile, gradients: Gradients) -> Gradients:
        query, row = (
            finite(scores.of_queries(rows, inputs.query)),
            Exponentials(rows.of(peaks, ROWS), rows.of(totals, ROWS)),
        )
        grad = jnp.where(row.total[..., None] == 0, 0, scores.of_queries(rows, of_out))
        level, share = rows.of(levels, ROWS), 1 / row.divisor()

        def for_keys(tile: Tile, gradients: Gradients) -> Gradients:
            of_query, of_key, of_value, of_bias = gradients
            key, value = finite(scores.of_keys(tile, inputs.key)), finite(scores.of_keys(tile, inputs.value))
            logits, slope = scores.tile(tile, query, key)
            # Both selections keep the NaN of a spoilt row from the keys that it does not see.
            weights = jnp.where(logits == -jnp.inf, 0, jnp.exp(logits - row.peak[..., None]) * share[..., None])
            of_weights = scores.dropped(tile, scores.product(f"{ROWS}H,{KEYS}->{SCORES}", grad, value))
            of_logits = jnp.where(weights == 0, 0, weights * (of_weights - level[..., None]))
            of_products = of_logits * slope
            return (
                of_query + scores.product(f"{SCORES},{KEYS}->{ROWS}H", of_products, key),
                tile.added(of_key, KEYS, scores.product(f"{ROWS}H,{SCORES}->{KEYS}", query, of_products)),
                tile.added(
                    of_value, KEYS, scores.product(f"{ROWS}H,{SCORES}->{KEYS}", grad, scores.dropped(tile, weights))
                ),
                None if of_bias is None else tile.added(of_bias, SCORES, of_logits),
            )

        start = scores.zeros(query.shape)
        of_query, of_key, of_value, of_bias = scores.over_keys(rows, for_keys, (start, *gradients[1:]))
        return rows.added(gradients[0], QUERIES, jnp.moveaxis(of_query, -2, 2)), of_key, of_value, of_bias

    start = (
        scores.zeros(scores.like_queries(inputs.query)),
        scores.zeros(scores.like_keys(inputs.key)),
        scores.zeros(scores.like_keys(inputs.value)),
        None if scores.bias is None else scores.zeros(scores.bias.shape),
    )
    of_query, of_key, of_value, of_bias = scores.over_queries(for_queries, start)
    if inputs.bias is not None and of_bias is not None:
        batch = (1,) * len(scores.batch) if of_bias.shape[:2] == (1, 1) else scores.batch
        of_bias = summed_to(of_bias.reshape(*batch, *inputs.bias.shape[-3:]), inputs.bias.shape)
    return of_query, of_key, of_value, of_bias


def attention_bp(*arrays: Tree, out: Tree, saved: Exponentials, options: Options) -> tuple[Array | None, ...]:
    """The arrays are those of `Inputs`, and the upstream gradient."""
    inputs, grad = Inputs(*arrays[:-1]), arrays[-1]
    (out, _), (of_out, of_logsumexp) = (out, grad) if options.with_logsumexp else ((out, None), (grad, None))
    if forward.is_empty(inputs):
        return (None,) * 4

    def pull(*operands: Tree, skipping: bool) -> Gradients:
        return TILING.apply(partial(_pull, *operands, options=options, skipping=skipping))

    rule = with_derivatives_of(partial(pull, skipping=False), partial(pull, skipping=True))
    return rule(inputs, out, saved, jnp.zeros_like(out) if of_out is None else of_out, of_logsumexp)


def without_residuals(*arrays: Array, options: Options) -> tuple[Array | None, ...]:
    """What stands behind cuDNN, whose residuals are its own."""
    out, sums = forward.attended(Inputs(*arrays[:-1]), options, skipping=False)
    return attention_bp(*arrays, out=out, saved=sums, options=options)


def by_cudnn(*arrays: Array, options: Options) -> tuple[Array | None, ...]:
    _, pullback = jax.vjp(lambda *floats: forward.by_cudnn(*floats, *arrays[4:-1], options=options), *arrays[:4])
    return pullback(arrays[-1])
