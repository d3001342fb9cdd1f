"""Gather kernels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._numerics import indexing


def gather(x: Array, coordinates: Array, *, axis: int, in_order: bool = False) -> Array:
    return indexing.take(x, coordinates, axis=axis, in_order=in_order)


def by_lines(function: Callable[[Array, Array], Array], shape: tuple[int, ...], axis: int, *arrays: Array) -> Array:
    """Map `function` over the axes that choose a line of an array of `shape`. They come first in the result."""
    lines = line_axes(shape, axis)
    for _ in lines:
        function = jax.vmap(function)
    return function(*(jnp.moveaxis(x, lines, range(len(lines))) for x in arrays))


def line_axes(shape: tuple[int, ...], axis: int) -> list[int]:
    return [i for i, size in enumerate(shape) if i != axis and size != 1]


def take_along_axis(x: Array, indices: Array, *, axis: int, shape: tuple[int, ...]) -> Array:
    def take(line: Array, places: Array) -> Array:
        return indexing.take(line.ravel(), places[..., None])

    lines = line_axes(x.shape, axis)
    return jnp.moveaxis(by_lines(take, x.shape, axis, x, jnp.broadcast_to(indices, shape)), range(len(lines)), lines)
