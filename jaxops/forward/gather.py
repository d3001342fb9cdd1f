"""The gather kernel."""

from jax import Array

from jaxops._numerics import indexing


def gather(x: Array, coordinates: Array, *, axis: int) -> Array:
    return indexing.take(x, coordinates, axis=axis)
