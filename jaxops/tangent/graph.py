"""Tangents of message passing. Each takes one loop over the edges, as the kernel does."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.ties import reaches, tie_weight
from jaxops.forward.graph import Edges, Reduce, Run

Directions = tuple[Array | None, Array | None]


def aggregate(
    x: Array,
    senders: Array,
    receivers: Array | None,
    weights: Array | None,
    directions: Directions,
    *,
    count: int | None,
    reduce: Reduce,
    out: Array | None = None,
) -> Array:
    """`out` is given for an extreme, which moves by the mean of the messages that attain it."""
    edges, (of_x, of_weights), largest = Edges.of(x, senders, receivers, count, weights), directions, reduce == "max"

    def messages(run: Run) -> Array:
        by_rows = 0 if of_x is None else run.weighted(run.at_senders(of_x), weights)
        return jnp.asarray(by_rows if of_weights is None else by_rows + run.weighted(run.at_senders(x), of_weights))

    if out is None:
        total = edges.received(messages)
        return total if reduce == "sum" else total / jnp.maximum(edges.degrees(), 1).astype(edges.dtype)
    extremes = lax.stop_gradient(out)

    def winners(run: Run) -> Array:
        return reaches(run.weighted(run.at_senders(x), weights), run.at_receivers(extremes), largest=largest)

    total = edges.received(lambda run: jnp.where(winners(run), messages(run), 0))
    return total * tie_weight(extremes, edges.counted(winners), largest=largest)


def embedding_bag(
    table: Array, ids: Array, weights: Array | None, directions: Directions, *, reduce: Reduce, out: Array | None = None
) -> Array:
    return aggregate(table, ids, None, weights, directions, count=None, reduce=reduce, out=out)


def edge_dot(a: Array, b: Array, senders: Array, receivers: Array, directions: Directions, *, heads: int) -> Array:
    def products(run: Run) -> Array:
        pairs = [(x, y) for x, y in ((directions[0], b), (a, directions[1])) if x is not None and y is not None]
        first, *rest = (run.at_senders(x) * run.at_receivers(y) for x, y in pairs)
        return sum(rest, first)

    return Edges.of(a, senders, receivers, b.shape[0], b).sums_by_head(products, heads)
