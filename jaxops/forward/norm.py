"""Kernels of the norms and deviations. Each keeps the reduced axes, at size 1."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.blocks import slice_size
from jaxops._numerics.moments import Moments, Slices, moments
from jaxops.forward.reduce import Axes, reduce_sum


def reduce_asum(x: Array, *, axes: Axes) -> Array:
    return reduce_sum(abs(x), axes=axes)


def degrees_of_freedom(x: Array, axes: Axes, ddof: int) -> Array:
    """The divisor of a variance. One element has variance 0 whatever `ddof` is; no elements have NaN."""
    n = jnp.asarray(slice_size(x, axes), x.dtype)
    return jnp.where(n > 1, n - ddof, n)


def reduce_sqnorm(x: Array, *, axes: Axes) -> Array:
    m = about_zero(x, axes=axes)
    return m.squares * (1 / m.scale) * (1 / m.scale)


def about_zero(x: Array, *, axes: Axes) -> Moments:
    return moments(x, Slices(axes), centred=False)


def about_mean(x: Array, *, axes: Axes, ddof: int) -> Moments:
    return moments(x, Slices(axes), centred=True)


def reduce_norm2(x: Array, *, axes: Axes) -> tuple[Array, Moments]:
    m = about_zero(x, axes=axes)
    return jnp.sqrt(m.squares) * (1 / m.scale), m


def reduce_variance(x: Array, *, axes: Axes, ddof: int) -> tuple[Array, Moments]:
    m = about_mean(x, axes=axes, ddof=ddof)
    return m.squares / degrees_of_freedom(x, axes, ddof) * (1 / m.scale) * (1 / m.scale), m


def reduce_stdev(x: Array, *, axes: Axes, ddof: int) -> tuple[Array, Moments]:
    m = about_mean(x, axes=axes, ddof=ddof)
    return jnp.sqrt(m.squares / degrees_of_freedom(x, axes, ddof)) * (1 / m.scale), m
