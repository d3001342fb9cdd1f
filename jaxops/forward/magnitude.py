"""Kernels of the norms and deviations. Each keeps the reduced axes, at size 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._numerics import powers
from jaxops._numerics.moments import Moments, Slices, moments
from jaxops.forward.reduce import Axes, count, reduce_sum


def reduce_asum(x: Array, where: Array | None, *, axes: Axes) -> Array:
    return reduce_sum(abs(x), where, axes=axes)


def degrees_of_freedom(x: Array, where: Array | None, axes: Axes, ddof: int) -> Array:
    """The divisor of a variance. One element has variance 0 whatever `ddof` is; no elements have NaN.

    So have more than one and no more than `ddof`, which only a mask can leave.
    """
    n = count(x, where, axes, x.dtype)
    return jnp.where(n > 1, jnp.where(n > ddof, n - ddof, jnp.nan), n)


def reduce_sqnorm(x: Array, where: Array | None, *, axes: Axes) -> Array:
    m = about_zero(x, where, axes=axes)
    return m.squares * (1 / m.scale) * (1 / m.scale)


def about_zero(x: Array, where: Array | None, *, axes: Axes) -> Moments:
    return moments(x, Slices(axes, where), centred=False)


def about_mean(x: Array, where: Array | None, *, axes: Axes, ddof: int) -> Moments:
    return moments(x, Slices(axes, where), centred=True)


def reduce_norm2(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Moments]:
    m = about_zero(x, where, axes=axes)
    return jnp.sqrt(m.squares) * (1 / m.scale), m


class Powers(NamedTuple):
    """The largest magnitude in each slice, which has no derivative, and the sum of the powers relative to it."""

    peak: Array
    total: Array


def relative_powers(x: Array, where: Array | None, *, axes: Axes, p: float) -> Powers:
    def careful(x: Array, peak: Array) -> Array:
        return powers.power(powers.ratio(x, peak), p).sum(axes, keepdims=True)

    def fastest(x: Array, peak: Array) -> Array:
        """XLA's CPU library takes the plain sum in one pass, which it cannot do through a selection."""

        def plain() -> Array:
            whole = p % 1 == 0 and p < 2**31
            return (abs(x * (1 / jnp.where(peak == 0, 1, peak))) ** (int(p) if whole else p)).sum(axes, keepdims=True)

        return shortcut(peak <= 1 / jnp.finfo(x.dtype).tiny, plain, lambda: careful(x, peak))

    x = Slices(axes, where).present(x)
    peak = abs(lax.stop_gradient(x)).max(axes, keepdims=True, initial=0)
    return Powers(peak, with_derivatives_of(careful, fastest)(x, peak))


def reduce_norm(x: Array, where: Array | None, *, axes: Axes, p: float) -> tuple[Array, Powers]:
    found = relative_powers(x, where, axes=axes, p=p)
    return found.peak * powers.root(found.total, p), found


def reduce_variance(x: Array, where: Array | None, *, axes: Axes, ddof: int) -> tuple[Array, Moments]:
    m = about_mean(x, where, axes=axes, ddof=ddof)
    return m.squares / degrees_of_freedom(x, where, axes, ddof) * (1 / m.scale) * (1 / m.scale), m


def reduce_stdev(x: Array, where: Array | None, *, axes: Axes, ddof: int) -> tuple[Array, Moments]:
    m = about_mean(x, where, axes=axes, ddof=ddof)
    return jnp.sqrt(m.squares / degrees_of_freedom(x, where, axes, ddof)) * (1 / m.scale), m
