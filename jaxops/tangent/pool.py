"""Tangents of the pools that are not linear. Each window sums over its taps, as in the kernels."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import powers
from jaxops._numerics.ties import tie_weight
from jaxops._numerics.windows import Offsets, Window
from jaxops.backward.pool import over_ties


def max_pool(x: Array, direction: Array, *, out: Array, window: Window) -> Array:
    x, out = lax.stop_gradient((x, out))
    weight = tie_weight(out, over_ties(x, out, window), largest=True)
    return jnp.where(weight == 0, 0, over_ties(x, out, window, direction)) * weight


def first_max_pool(_: object, direction: Array, *, saved: Array, window: Window) -> Array:
    return window.summed(lambda tap, moved: jnp.where(saved == window.number(tap), moved, 0), direction)


def pnorm_pool(x: Array, direction: Array, *, out: Array, window: Window, p: float) -> Array:
    def term(_: Offsets, seen: Array, moved: Array) -> Array:
        return moved * powers.slope(powers.ratio(seen, out), p)

    return jnp.where(out == 0, 0, window.summed(term, x, direction))
