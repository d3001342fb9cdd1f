"""Rules of message passing. One loop over the edges gathers `grad` once for all the gradients."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.ties import reaches, tie_weight
from jaxops.forward.graph import Edges, Reduce, Run, dots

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

    def step(run: Run, gradients: Gradients) -> Gradients:
        (of_x, of_weights), rows = gradients, run.at_senders(x)
        shares = jnp.broadcast_to(run.at_receivers(grad), rows.shape)
        if out is not None:
            shares, rows = (jnp.where(winners(run, out), part, 0) for part in (shares, rows))
        of_weights = None if of_weights is None else run.added(of_weights, dots(shares, rows))
        return run.to_senders(of_x, run.weighted(shares, weights)), of_weights

    if out is not None:
        extremes = lax.stop_gradient(out)
        ties = edges.in_runs(
            lambda run, ties: run.to_receivers(ties, winners(run, extremes).astype(jnp.int32)),
            edges.full(out.shape, 0, jnp.int32),
        )
        grad = grad * tie_weight(extremes, ties, largest=largest)
    elif reduce == "mean":
        grad = grad / jnp.maximum(edges.degrees(), 1).astype(edges.dtype)
    return edges.in_runs(step, (edges.full(x.shape), None if weights is None else edges.full(weights.shape)))


def embedding_bag_bp(
    table: Array, ids: Array, weights: Array | None, grad: Array, *, reduce: Reduce, out: Array | None = None
) -> Gradients:
    return aggregate_bp(table, ids, None, weights, grad, count=None, reduce=reduce, out=out)


def edge_dot_bp(a: Array, b: Array, senders: Array, receivers: Array, grad: Array) -> tuple[Array, Array]:
    edges = Edges.of(a, senders, receivers, b.shape[0], b)

    def step(run: Run, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        return (
            run.to_senders(gradients[0], run.weighted(run.at_receivers(b), grad)),
            run.to_receivers(gradients[1], run.weighted(run.at_senders(a), grad)),
        )

    return edges.in_runs(step, (edges.full(a.shape), edges.full(b.shape)))
