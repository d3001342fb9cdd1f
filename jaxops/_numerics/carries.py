"""Sums that a loop carries from step to step. Their rounding grows with the steps, so long loops are nested."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim

from jaxops._numerics import tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.crowds import RUN

Loop = Callable[[int, Callable[[Array, Array], Array], Array], Array]

# Where XLA would add terms one after another, more than this many are added in blocks.
LONG = 512


def summed(count: int, step: Callable[[Array, Array], Array], zeros: Array, levels: int = 3) -> Array:
    """The sum of what `step(index, total)` adds to `total`, for each index below `count`, in up to `levels` loops."""
    if levels == 1 or (is_known(count) and count <= 2 * RUN):
        return tiles.loop(count, step, zeros)
    groups = max_dim(ceil_div(count, RUN), 1)
    size, last = max_dim(ceil_div(count, groups), 1), jnp.asarray(count - 1, jnp.int32)

    def add_group(group: Array, total: Array) -> Array:
        def inner(place: Array, part: Array) -> Array:
            index = group * jnp.asarray(size, jnp.int32) + place
            return jnp.where(index <= last, step(jnp.minimum(index, last), part), part)

        return total + tiles.loop(size, inner, zeros)

    return summed(groups, add_group, zeros, levels - 1)


def in_passes(
    length: int, most: int, step: Callable[[Array, Array, int], Array], zeros: Array, loop: Loop = summed
) -> Array:
    """The sum of what `step(total, start, size)` adds, for runs of up to `most` places that cover `length` once."""
    most = most if is_known(length) else 1
    total, (whole, rest) = zeros, divmod(length, most)
    if not is_known(whole) or whole:
        total = loop(whole, lambda index, total: step(total, index * most, most), zeros)
    return step(total, jnp.int32(whole * most), rest) if rest else total
