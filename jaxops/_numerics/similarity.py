"""The similarity of two points of the map: w = (1 + d² / dof) ** -dof (Kobak et al., 2019)."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

# XLA's CPU library is slow at short sums, so up to this many axes of a map are unrolled. More take long to compile.
UNROLLED = 8


def axes(y: Array) -> list[Array]:
    """A vector for each axis of the map or, if those are too many, one matrix with a row for each."""
    return list(y.T) if y.shape[1] <= UNROLLED else [y.T]


def joined(parts: Sequence[Array], ndim: int = 1) -> Array:
    """Undo `axes`, for a value with `ndim` axes along each axis of the map."""
    return jnp.stack(parts, -1) if parts[0].ndim == ndim else jnp.moveaxis(parts[0], 0, -1)


def squared_length(offsets: Sequence[Array], ndim: int) -> Array:
    """d², with `ndim` axes, from offsets that are split as by `axes`."""
    first, *rest = (d * d for d in offsets)
    return sum(rest, first) if first.ndim == ndim else first.sum(0)


def slope(squared: Array, dof: float) -> Array:
    """The derivative of -log w in d²."""
    return 1 / (1 + squared / dof)


def similarity(squared: Array, dof: float) -> Array:
    return slope(squared, dof) if dof == 1 else jnp.exp(log_similarity(squared, dof))


def log_similarity(squared: Array, dof: float) -> Array:
    return -dof * jnp.log1p(squared / dof)
