"""Softmax kernels."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import Exponentials, below, exp_below, exponentials


def softmax(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> Array:
    x = x if where is None else jnp.where(where, x, -jnp.inf)
    sums = exponentials(x, axes=axes)
    result = exp_below(x, sums.peak) * (1 / sums.divisor())
    # A NaN in the slice makes the total NaN, but what is absent stays 0.
    return result if where is None else jnp.where(where, result, 0)


def log_softmax(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> tuple[Array, Exponentials]:
    saved = exponentials(x, where, axes=axes)
    result = below(x, saved.peak) - jnp.log(saved.divisor())
    return result if where is None else jnp.where(where, result, -jnp.inf), saved
