"""Sums of exponentials, taken relative to the largest element so that none overflows."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._numerics.ties import plain_extreme

# A sum just above 1 is rounded by half an ulp of 1. In a result of this size or more, that is at most 4 of its ulps.
_SMALL_RESULT = 0.125


def exp_below(x: Array, peak: Array) -> Array:
    """`exp(x - peak)` for the largest element `peak`: 1 at a peak of +inf, and 0 throughout at a peak of -inf."""
    return jnp.exp(jnp.where(x == jnp.inf, 0, x - jnp.maximum(peak, jnp.finfo(x.dtype).min)))


def exponentials(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Each slice's largest element, the exponentials relative to it, and their sum."""
    peak = plain_extreme(lax.stop_gradient(x), axes, largest=True)
    terms = exp_below(x, peak)
    return peak, terms, terms.sum(axes, keepdims=True)


def log_of_sum(peak: Array, terms: Array, total: Array, add: Callable[[Array], Array]) -> Array:
    """`peak + log(total)`, where `total` is `add(terms)`. Near 0, it keeps what the peak's 1 drowned in that sum."""
    plain = peak + jnp.log(total)
    drowned = (total < 1 + _SMALL_RESULT) & (abs(plain) < _SMALL_RESULT)

    def careful() -> Array:
        return jnp.where(drowned, peak + jnp.log1p(add(jnp.where(terms == 1, 0, terms))), plain)

    return shortcut(~drowned, lambda: plain, careful)
