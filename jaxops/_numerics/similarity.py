"""The similarity of two points of the map: w = (1 + d² / dof) ** -dof (Kobak et al., 2019)."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

# XLA's CPU library is slow at short sums, so up to this many axes of a map are unrolled. More take long to compile.
UNROLLED = 8


def squared_length(offsets: Iterable[Array]) -> Array:
    """d², from the offset along each axis."""
    first, *rest = (d * d for d in offsets)
    return sum(rest, first)


def squared_distances(a: Array, b: Array) -> Array:
    """d² between each row of `a` and each of `b`."""
    if a.shape[1] > UNROLLED:
        return ((a[:, None] - b) ** 2).sum(-1)
    return squared_length(s[:, None] - t for s, t in zip(a.T, b.T, strict=True))


def slope(squared: Array, dof: float) -> Array:
    """The derivative of -log w in d²."""
    return 1 / (1 + squared / dof)


def similarity(squared: Array, dof: float) -> Array:
    return slope(squared, dof) if dof == 1 else jnp.exp(log_similarity(squared, dof))


def log_similarity(squared: Array, dof: float) -> Array:
    return -dof * jnp.log1p(squared / dof)
