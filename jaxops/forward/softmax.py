"""The softmax kernel."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import exponentials


def softmax(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> Array:
    _, terms, total = exponentials(x if where is None else jnp.where(where, x, -jnp.inf), axes)
    result = terms * (1 / jnp.where(total == 0, 1, total))
    # A NaN in the slice makes the total NaN, but what is absent stays 0.
    return result if where is None else jnp.where(where, result, 0)
