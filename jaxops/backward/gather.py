"""The gather rule."""

from jax import Array

from jaxops._numerics import indexing


def gather_bp(x: Array, coordinates: Array, grad: Array, *, axis: int) -> Array:
    return indexing.accumulate(x.shape, coordinates, grad, axis=axis)
