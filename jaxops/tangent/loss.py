"""The tangent of a cross-entropy: the gradient of each logit, times how far that moves."""

import jax.numpy as jnp
from jax import Array

from jaxops.backward.loss import cross_entropy_bp
from jaxops.forward.loss import Row


def terms(gradient: Array, change: Array) -> Array:
    """A logit that is absent has no gradient, and may move by NaN."""
    return gradient * jnp.where((gradient == 0) & ~jnp.isfinite(change), 0, change)


def cross_entropy(
    logits: Array, labels: Array, where: Array | None, direction: Array, *, saved: Row, smoothing: float
) -> Array:
    ones = jnp.ones(labels.shape, logits.dtype)
    gradient = cross_entropy_bp(logits, labels, where, ones, saved=saved, smoothing=smoothing)
    # The selection makes one array of the terms, where XLA's CPU library would store each factor for its sum.
    return jnp.where(saved.present, terms(gradient, direction), 0).sum(-1)
