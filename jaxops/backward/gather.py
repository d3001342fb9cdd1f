"""Gather rules."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import wide_dtype
from jaxops._numerics import indexing
from jaxops.forward.gather import by_lines, line_axes


def gather_bp(x: Array, coordinates: Array, grad: Array, *, axis: int, in_order: bool = False) -> Array:
    grad = grad.astype(wide_dtype(x.dtype))
    return indexing.accumulate(x.shape, coordinates, grad, axis=axis, in_order=in_order, rounded_to=x.dtype)


def take_along_axis_bp(x: Array, indices: Array, grad: Array, *, axis: int, shape: tuple[int, ...]) -> Array:
    sizes = x.shape if x.ndim == len(shape) else (x.size,)

    def add(places: Array, grad: Array) -> Array:
        return indexing.accumulate(
            (sizes[axis],), places[..., None], grad.astype(wide_dtype(x.dtype)), rounded_to=x.dtype
        )

    lines = by_lines(add, sizes, axis, jnp.broadcast_to(indices, shape), grad)
    return jnp.moveaxis(lines, -1, sum(i < axis for i in line_axes(sizes, axis)))
