"""The rule of attention sinks."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.tiles import summed_to
from jaxops.forward.sinks import shares


def with_sinks_bp(
    out: Array, logsumexp: Array, sinks: Array, grad: tuple[Array | None, Array | None]
) -> tuple[Array | None, Array, Array]:
    (of_out, rise), (of_keys, of_sink) = grad, shares(logsumexp, sinks)
    pull = jnp.zeros_like(logsumexp)
    rise = pull if rise is None else rise
    if of_out is not None:
        of_out = jnp.where(logsumexp[..., None] == -jnp.inf, 0, of_out) * of_keys[..., None]
        pull = (of_out * out).sum(-1) * of_sink
    return of_out, rise * of_keys + pull, summed_to(jnp.where(sinks == -jnp.inf, 0, rise * of_sink - pull), sinks.shape)
