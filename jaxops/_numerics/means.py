"""Means that fit their dtype although the sum of their terms does not."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut

# No sum of fewer than 2**40 floats overflows at this scale. What underflows there is too small to show in one that did.
_SHRINK = 2.0**-40


def shrunk(x: Array) -> Array:
    # The barrier stops XLA from moving the factor to where it would come too late.
    return x * lax.optimization_barrier(jnp.asarray(_SHRINK, x.dtype))


def either(total: Array, small: Array, divisor: Array) -> Array:
    """`total / divisor`; or where `total` has overflowed, the same from `small`, the sum of the `shrunk` terms."""
    return jnp.where(jnp.isfinite(total), total / divisor, small / shrunk(divisor))


def quotient(total: Array, small: Callable[[], Array], divisor: Array) -> Array:
    """The same, where the second sum is worth skipping unless the first has overflowed."""
    finite = jnp.isfinite(total.sum())
    return shortcut(finite, lambda: total / divisor, lambda: either(total, small(), divisor), costly=True)
