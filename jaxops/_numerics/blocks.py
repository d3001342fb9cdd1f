"""Pads, shifts and cuts one axis, for the reductions and scans that work a block at a time."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def is_known(*sizes: int) -> bool:
    """Whether these sizes are numbers. Under `jax.export` one may be symbolic, and then cannot choose a block size."""
    return all(isinstance(size, int) for size in sizes)


def slice_size(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def pad(x: Array, axis: int, before: int, after: int, fill: float) -> Array:
    """Pad one axis; a negative amount trims it."""
    widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def block_size(length: int, most: int) -> int:
    """The largest size up to `most` that divides `length`; but `most` itself if that is far smaller."""
    return next((size for size in range(most, most // 3, -1) if length % size == 0), most)


def cut(x: Array, axis: int, size: int, fill: float) -> Array:
    """Replace `axis` by two: the blocks, and up to `size` places in each. The last block is completed with `fill`."""
    size = min(size, x.shape[axis])
    x = pad(x, axis, 0, -x.shape[axis] % size, fill)
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def paste(x: Array, axis: int, length: int) -> Array:
    """Undo `cut`."""
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, length, axis=axis)


def along(axes: tuple[int, ...], function: Callable[..., Array], *arrays: Array) -> Array:
    """Call `function(*arrays, axis)` with `axes` merged, in C order, into that one axis; then separate them again."""
    if len(axes) == 1:
        return function(*arrays, axes[0])
    first = axes[0] if axes else 0
    together = tuple(range(first, first + len(axes)))
    moved = [jnp.moveaxis(x, axes, together) for x in arrays]
    merged = (lax.collapse(x, first, first + len(axes)) for x in moved)
    return jnp.moveaxis(function(*merged, first).reshape(moved[0].shape), together, axes)


def shift(x: Array, axis: int, fill: float, *, reverse: bool = False) -> Array:
    """Move `x` one place in the direction of a scan, which makes an inclusive result exclusive."""
    return pad(x, axis, *((-1, 1) if reverse else (1, -1)), fill)
