"""Pooling rules. Each input sums what it gets from the windows that cover it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import powers
from jaxops._numerics.ties import reaches, tie_weight
from jaxops._numerics.windows import Offsets, Window
from jaxops.forward import pool as forward


def over_ties(x: Array, out: Array, window: Window, terms: Array | None = None) -> Array:
    """The number of a window's elements that equal its maximum, or the sum of their `terms`; if that is above -inf."""

    def count(largest: Array, _: Offsets, seen: Array, ties: Array | None = None) -> Array:
        return (seen == largest).astype(x.dtype) if ties is None else jnp.where(seen == largest, ties, 0)

    *early, last = forward.stages(window)
    found = [x] if terms is None else [x, terms]
    for stage in early:
        largest = jnp.where(stage.inside() == 0, -jnp.inf, forward.max_pool(found[0], window=stage))
        found = [largest, stage.summed(partial(count, largest), *found, fill=-jnp.inf)]
    return last.summed(partial(count, out), *found, fill=-jnp.inf)


def max_pool_bp(x: Array, grad: Array, *, out: Array, window: Window) -> Array:
    x, out = lax.stop_gradient((x, out))

    def term(covered: Array, largest: Array, share: Array) -> Array:
        return jnp.where(covered & reaches(x, largest, largest=True), share, 0)

    return window.spread(term, out, grad * tie_weight(out, over_ties(x, out, window), largest=True))


def first_max_pool_bp(_: object, grad: Array, *, saved: Array, window: Window) -> Array:
    def term(covered: Array, grad: Array, winner: Array, tap: Array) -> Array:
        return jnp.where(covered & (jnp.maximum(winner.astype(tap.dtype), 0) == tap), grad, 0)

    # With one channel, a CPU would compare numbers of 8 bits 40 times as slowly as these.
    numbers = lax.iota(jnp.int32, window.taps).reshape(*(slide.size for slide in window.slides), 1)
    return window.spread(term, grad, saved, kernel=numbers)


def avg_pool_bp(x: Array, grad: Array, *, window: Window, divisor: int | None) -> Array:
    def run(by_taps: bool) -> Array:
        shares = grad / forward.divisors(window, grad.dtype, divisor)
        if not (by_taps or window.is_long()) and window.is_known() and 0 not in shares.shape:
            zeros = window.zeros(shares, [slide.length for slide in window.slides])
            return jax.vjp(lambda x: forward.reduce_window(window, lax.add, x, 0), zeros)[1](shares)[0]
        for stage in reversed(forward.stages(window)):
            shares = stage.spread(lambda covered, share: jnp.where(covered, share, 0), shares)
        return shares

    return forward.BY_TAPS.apply(run)


def pnorm_pool_bp(x: Array, grad: Array, *, out: Array, window: Window, p: float) -> Array:
    def term(covered: Array, norm: Array, grad: Array) -> Array:
        counts = covered & (norm != 0)
        relative = powers.ratio(jnp.where(counts, x, 0), jnp.where(counts, norm, 1))
        return jnp.where(counts, grad, 0) * powers.slope(relative, p)

    return window.spread(term, out, grad)
