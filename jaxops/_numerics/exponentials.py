"""Sums of exponentials, taken relative to the largest element so that none overflows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend, shortcut

# A sum just above 1 is rounded by half an ulp of 1. In a result of this size or more, that is at most 32 of its ulps.
_SMALL_RESULT = 2.0**-6
# XLA's CPU library would write out `x - peak` as part of the maximum, but it stops at a selection. On a GPU, one would
# split the single kernel of a softmax.
_SELECTS_PEAK = ByBackend(cpu=True, accelerator=False)


def below(x: Array, peak: Array) -> Array:
    """`x - peak` for the largest element `peak`: 0 at a peak of +inf, and -inf throughout at a peak of -inf."""
    return jnp.where(x == jnp.inf, 0, x - jnp.maximum(peak, jnp.finfo(x.dtype).min))


def exp_below(x: Array, peak: Array) -> Array:
    return jnp.exp(below(x, peak))


class Exponentials(NamedTuple):
    """The largest element of each slice, which has no derivative, and the sum of the exponentials relative to it.

    An empty slice has the lowest finite peak. Rules save it, and `jax.debug_infs` would see a -inf.
    """

    peak: Array
    total: Array

    def divisor(self) -> Array:
        """The total, or 1 for a slice with nothing in it."""
        return jnp.where(self.total == 0, 1, self.total)

    def logarithm(self, rest: Callable[[], Array], several: Array | bool = True, *, costly: bool = False) -> Array:
        """`peak + log(total)`. Near 0 it calls for `rest`, the total without the peak's 1, which drowned it.

        `several` is False for a slice that is known to hold nothing but its peak. `costly` is as in `shortcut`.
        """
        plain = self.peak + jnp.log(self.total)
        drowned = several & (self.total < 1 + _SMALL_RESULT) & (abs(plain) < _SMALL_RESULT)
        return shortcut(
            ~drowned, lambda: plain, lambda: jnp.where(drowned, self.peak + jnp.log1p(rest()), plain), costly=costly
        )


def peak_of(x: Array, axes: tuple[int, ...]) -> Array:
    peak = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=jnp.finfo(x.dtype).min)
    return _SELECTS_PEAK.apply(lambda select: jnp.where(jnp.isnan(peak), jnp.nan, peak) if select else peak)


def exponentials(x: Array, where: Array | None = None, *, axes: tuple[int, ...]) -> Exponentials:
    x = x if where is None else jnp.where(where, x, -jnp.inf)
    peak = peak_of(x, axes)
    return Exponentials(peak, exp_below(x, peak).sum(axes, keepdims=True))
