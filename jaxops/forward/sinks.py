"""Attention sinks: one more score for each head, which joins the softmax with a value of 0 (Xiao et al., 2024)."""

import jax.numpy as jnp
from jax import Array, lax


def shares(logsumexp: Array, sinks: Array) -> tuple[Array, Array]:
    """The weight of each query's keys together, and that of its sink. Where both scores are -inf, neither has any."""
    keys, sink = logsumexp != -jnp.inf, sinks != -jnp.inf
    lead = jnp.where(keys & sink, logsumexp, 0) - jnp.where(keys & sink, sinks, 0)
    return jnp.where(keys & sink, lax.logistic(lead), keys), jnp.where(keys & sink, lax.logistic(-lead), sink)


def with_sinks(out: Array, logsumexp: Array, sinks: Array) -> tuple[Array, Array]:
    """The result and the log-sum-exp, from those over the keys alone."""
    return out * shares(logsumexp, sinks)[0][..., None], jnp.logaddexp(logsumexp, sinks)
