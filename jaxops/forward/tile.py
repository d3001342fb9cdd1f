"""Kernels that copy an array several times."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics import indexing


def copies_and_sizes(source: tuple[int, ...], shape: tuple[int, ...]) -> list[int]:
    """Each size of `shape` as two: how many copies of the right-aligned `source` it holds, and the size of one."""
    source = (1,) * (len(shape) - len(source)) + source
    return [n for size, target in zip(source, shape, strict=True) for n in (target // size if size else 1, size)]


def tile_to_shape(x: Array, *, shape: tuple[int, ...]) -> Array:
    pairs = copies_and_sizes(x.shape, shape)
    return jnp.broadcast_to(x.reshape([n if i % 2 else 1 for i, n in enumerate(pairs)]), pairs).reshape(shape)


def origins(repeats: tuple[int, ...]) -> Array:
    """For each slice of the result of `repeat`, the coordinate of the slice that it copies."""
    return jnp.asarray(np.repeat(np.arange(len(repeats), dtype=np.int32), repeats)[:, None])


def repeat(x: Array, *, repeats: int | tuple[int, ...], axis: int | None) -> Array:
    if axis is None:
        x, axis = x.ravel(), 0
    if isinstance(repeats, tuple):
        return indexing.take(x, origins(repeats), axis=axis)
    return jnp.repeat(x, repeats, axis)
