"""Cuts one axis into blocks, for the reductions and scans that work a block at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def pad(x: Array, axis: int, before: int, after: int, fill: Any) -> Array:
    """Pad one axis; a negative amount trims it."""
    widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def cut(x: Array, axis: int, size: int, fill: Any) -> Array:
    """Replace `axis` by two: the blocks, and up to `size` places in each. The last block is completed with `fill`."""
    size = min(size, x.shape[axis])
    x = pad(x, axis, 0, -x.shape[axis] % size, fill)
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def paste(x: Array, axis: int, length: int) -> Array:
    """Undo `cut`."""
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, length, axis=axis)
