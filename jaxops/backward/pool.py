"""Pooling rules. Each input sums what it gets from the windows that cover it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import powers
from jaxops._numerics.ties import reaches, tie_weight
from jaxops._numerics.windows import Window
from jaxops.forward import pool as forward


def max_pool_bp(x: Array, grad: Array, *, out: Array, window: Window) -> Array:
    x, out = lax.stop_gradient((x, out))

    def term(covered: Array, largest: Array, share: Array) -> Array:
        return jnp.where(covered & reaches(x, largest, largest=True), share, 0)

    ties = window.summed(lambda seen, _: (seen == out).astype(x.dtype), x, -jnp.inf)
    return window.spread(term, out, grad * tie_weight(out, ties, largest=True))


def avg_pool_bp(x: Array, grad: Array, *, window: Window, count_include_pad: bool) -> Array:
    grad = grad / forward.divisor(window, grad.dtype, count_include_pad=count_include_pad)
    for stage in reversed(forward.stages(window)):
        grad = stage.spread(lambda covered, share: jnp.where(covered, share, 0), grad)
    return grad


def pnorm_pool_bp(x: Array, grad: Array, *, out: Array, window: Window, p: float) -> Array:
    def term(covered: Array, norm: Array, grad: Array) -> Array:
        counts = covered & (norm != 0)
        relative = powers.ratio(jnp.where(counts, x, 0), jnp.where(counts, norm, 1))
        return jnp.where(counts, grad, 0) * powers.slope(relative, p)

    return window.spread(term, out, grad)
