"""Rules of message passing. Each gradient has its own loop over the edges, which XLA drops if no one reads it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.ties import reaches, tie_weight
from jaxops.forward.graph import Edges, Reduce, Run, aggregate

Gradients = tuple[Array, Array | None]


def aggregate_bp(
    x: Array,
    senders: Array,
    receivers: Array | None,
    weights: Array | None,
    grad: Array,
    *,
    count: int | None,
    reduce: Reduce,
    out: Array | None = None,
) -> Gradients:
    """`out` is given for an extreme."""
    edges, largest = Edges.of(x, senders, receivers, count, weights), reduce == "max"

    def winners(run: Run, extremes: Array) -> Array:
        return reaches(run.weighted(run.at_senders(x), weights), run.at_receivers(extremes), largest=largest)

    def won(run: Run, rows: Array) -> Array:
        return rows if out is None else jnp.where(winners(run, out), rows, 0)

    def messages(run: Run) -> Array:
        return run.weighted(won(run, run.at_receivers(grad)), weights)

    def products(run: Run) -> Array:
        return won(run, run.at_senders(x)) * won(run, run.at_receivers(grad))

    if out is not None:
        extremes = lax.stop_gradient(out)
        ties = edges.counted(lambda run: winners(run, extremes))
        grad = grad * tie_weight(extremes, ties, largest=largest)
    elif reduce == "mean":
        grad = grad / jnp.maximum(edges.degrees(), 1).astype(edges.dtype)
    of_weights = None if weights is None else edges.sums_by_head(products, weights.shape[-1])
    return edges.returned(messages), of_weights


def embedding_bag_bp(
    table: Array, ids: Array, weights: Array | None, grad: Array, *, reduce: Reduce, out: Array | None = None
) -> Gradients:
    return aggregate_bp(table, ids, None, weights, grad, count=None, reduce=reduce, out=out)


def edge_dot_bp(
    a: Array, b: Array, senders: Array, receivers: Array, grad: Array, *, heads: int
) -> tuple[Array, Array]:
    return (
        aggregate(b, receivers, senders, grad, count=a.shape[0], reduce="sum"),
        aggregate(a, senders, receivers, grad, count=b.shape[0], reduce="sum"),
    )
