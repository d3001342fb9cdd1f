"""The similarity of two points of the map: w = (1 + d² / dof) ** -dof (Kobak et al., 2019)."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array


def squared_length(offsets: Iterable[Array]) -> Array:
    """d², from the offset along each axis. Unrolled, since XLA's CPU library is slow at so short a sum."""
    first, *rest = (d * d for d in offsets)
    return sum(rest, first)


def slope(squared: Array, dof: float) -> Array:
    """The derivative of -log w in d²."""
    return 1 / (1 + squared / dof)


def similarity(squared: Array, dof: float) -> Array:
    return slope(squared, dof) if dof == 1 else jnp.exp(log_similarity(squared, dof))


def log_similarity(squared: Array, dof: float) -> Array:
    return -dof * jnp.log1p(squared / dof)
