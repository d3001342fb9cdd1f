"""The one gather and the one scatter under all indexed ops. Both treat an index outside its axis as padding.

`coordinates` has shape `batch + (k,)`: each of its k-tuples addresses k consecutive axes of the operand. `in_order`
promises XLA that they do not decrease.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import is_float
from jaxops._numerics.blocks import is_known

# A scatter adds one update after another, so its rounding grows with their number. Runs of this length lose a few ulps.
_RUN = 128
# 2**32 over the golden ratio. Its multiples spread the positions of any regular pattern of indices evenly.
_GOLDEN = np.uint32(2654435769)


def signed(coordinates: Array) -> Array:
    """At least 32 bits, so that every size fits. Unsigned values too large for that turn negative, and stay padding."""
    return coordinates.astype(jnp.int64 if coordinates.dtype.itemsize == 8 else jnp.int32)


def _in_range(coordinates: Array, sizes: tuple[int, ...]) -> Array:
    inside = jnp.ones(coordinates.shape[:-1], bool)
    for i, size in enumerate(sizes):
        inside &= (coordinates[..., i] >= 0) & (coordinates[..., i] < size)
    return inside


def trailing(x: Array, rank: int) -> Array:
    """Append axes of size 1 to `x` until it has `rank` axes."""
    return lax.expand_dims(x, range(x.ndim, rank))


def in_range(coordinates: Array, shape: tuple[int, ...]) -> Array:
    """Whether each tuple addresses a slice of `shape`, ready to broadcast against those slices."""
    k = coordinates.shape[-1]
    return trailing(_in_range(signed(coordinates), shape[:k]), coordinates.ndim - 1 + len(shape) - k)


def take(x: Array, coordinates: Array, *, axis: int = 0, fill: float = 0, in_order: bool = False) -> Array:
    """The slices of `x` at `coordinates`, which address the axes from `axis` on. Padding gives `fill`."""
    batch, k = coordinates.shape[:-1], coordinates.shape[-1]
    shape = x.shape[:axis] + batch + x.shape[axis + k :]
    if 0 in x.shape or 0 in batch:
        return jnp.full(shape, fill, x.dtype)
    if k == 0:
        return jnp.broadcast_to(x, shape)
    coordinates, addressed = signed(coordinates), tuple(range(axis, axis + k))
    numbers = lax.GatherDimensionNumbers((*range(axis), *range(axis + len(batch), len(shape))), addressed, addressed)
    sizes = tuple(1 if i in addressed else size for i, size in enumerate(x.shape))
    slices = lax.gather(x, coordinates, numbers, sizes, mode="clip", indices_are_sorted=in_order)
    inside = trailing(_in_range(coordinates, x.shape[axis : axis + k]), len(shape) - axis)
    return jnp.where(inside, slices, jnp.asarray(fill, x.dtype))


def put(
    scatter: Callable[..., Array],
    x: Array,
    coordinates: Array,
    updates: Array,
    *,
    axis: int = 0,
    in_order: bool = False,
) -> Array:
    """Combine `updates`, shaped like the result of `take`, into `x` with one of lax's scatters. Padding is dropped."""
    if 0 in x.shape or 0 in updates.shape:
        return x
    if x.dtype == bool:
        scatter = {lax.scatter_add: lax.scatter_max, lax.scatter_mul: lax.scatter_min}.get(scatter, scatter)
    batch, k = coordinates.shape[:-1], coordinates.shape[-1]
    if k == 0:
        return put(scatter, x[None], jnp.zeros((*batch, 1), jnp.int32), updates)[0]
    addressed = tuple(range(axis, axis + k))
    windows = (*range(axis), *range(axis + len(batch), updates.ndim))
    numbers = lax.ScatterDimensionNumbers(windows, addressed, addressed)
    return scatter(x, signed(coordinates), updates, numbers, mode="drop", indices_are_sorted=in_order)


def lanes(shape: tuple[int, ...], coordinates: Array, updates: Array, *, axis: int = 0) -> int:
    """How many partial sums `accumulate` keeps for each slice of `shape`: a power of two."""
    count, slots = math.prod(coordinates.shape[:-1]), math.prod(shape[axis : axis + coordinates.shape[-1]])
    if not (is_float(updates) and is_known(count, slots) and slots):
        return 1
    return 2 ** max((count // (slots * _RUN)).bit_length() - 1, 0)


def accumulate(
    shape: tuple[int, ...], coordinates: Array, updates: Array, *, axis: int = 0, in_order: bool = False
) -> Array:
    """Add `updates` into zeros of `shape`: the transpose of `take`. Long sums are made of short ones."""
    parts, (*batch, k) = lanes(shape, coordinates, updates, axis=axis), coordinates.shape
    if parts == 1:
        return put(lax.scatter_add, jnp.zeros(shape, updates.dtype), coordinates, updates, axis=axis, in_order=in_order)
    positions = lax.iota(jnp.uint32, math.prod(batch)).reshape(*batch, 1)
    lane = (positions * _GOLDEN) >> np.uint32(33 - parts.bit_length())
    coordinates = signed(coordinates)
    coordinates = jnp.concatenate([coordinates, lane.astype(coordinates.dtype)], -1)
    zeros = jnp.zeros((*shape[: axis + k], parts, *shape[axis + k :]), updates.dtype)
    return put(lax.scatter_add, zeros, coordinates, updates, axis=axis).sum(axis + k)


def count(shape: tuple[int, ...], coordinates: Array) -> Array:
    """How many tuples address each slice of `shape`, ready to broadcast against `shape`."""
    ones = jnp.ones(coordinates.shape[:-1], jnp.int32)
    return trailing(accumulate(shape[: coordinates.shape[-1]], coordinates, ones), len(shape))
