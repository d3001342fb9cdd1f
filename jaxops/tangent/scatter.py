"""The tangent of the assigning scatters, in which only the last writer of each slice moves it."""

import jax.numpy as jnp
from jax import Array

from jaxops.forward import scatter as forward


def scatter_upd(
    x: Array, coordinates: Array, updates: Array, directions: tuple[Array | None, Array | None], *, axis: int = 0
) -> Array:
    dtype = next(moved.dtype for moved in directions if moved is not None)
    of_x, of_updates = (
        jnp.zeros(y.shape, dtype) if t is None else t for y, t in zip((x, updates), directions, strict=True)
    )
    return forward.along_axis(forward.scatter_upd, axis, of_x, coordinates, of_updates)
