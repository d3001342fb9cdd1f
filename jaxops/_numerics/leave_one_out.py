"""Products of "all the others", written with multiplication alone.

These forms are slow. The rules take only their derivatives, which are exact to any order at zeros.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import blocks, indexing


def others_over_axes(x: Array, axes: tuple[int, ...]) -> Array:
    """For each element, the product of the other elements of its slice."""

    def before_times_after(x: Array, axis: int) -> Array:
        before, after = (blocks.shift(lax.cumprod(x, axis, back), axis, 1, reverse=back) for back in (False, True))
        return before * after

    return blocks.along(axes, before_times_after, x)


def totals_and_others(shape: tuple[int, ...], coordinates: Array, factors: Array) -> tuple[Array, Array]:
    """The product for each row of `shape` and, for each factor, that of the others with its index."""
    if not factors.size or 0 in shape:
        return jnp.ones(shape, factors.dtype), factors
    inside = indexing.in_range(coordinates, shape)
    rows = jnp.where(inside, factors, 1).reshape(coordinates.size, *shape[1:])
    keys = jnp.where(inside.ravel(), indexing.signed(coordinates).ravel(), -1)
    order = jnp.argsort(keys)
    keys, rows = keys[order], rows[order]
    labels = indexing.trailing(keys, rows.ndim)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where(a[0] == b[0], a[1], 1) * b[1]

    def preceding(reverse: bool) -> tuple[Array, Array]:
        _, running = lax.associative_scan(merge, (labels, rows), reverse)
        starts = labels != blocks.shift(labels, 0, -2, reverse=reverse)
        return starts, jnp.where(starts, 1, blocks.shift(running, 0, 1, reverse=reverse))

    (starts, before), (_, after) = preceding(reverse=False), preceding(reverse=True)
    totals = indexing.accumulate(shape, keys[:, None], jnp.where(starts, rows * after, 0))
    others = (before * after)[jnp.argsort(order)].reshape(factors.shape)
    return jnp.where(indexing.count(shape, coordinates) == 0, 1, totals), others
