"""Fixed powers of two that keep a sum of squares, or of products, inside the range of floats."""

import math
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics import floats

# Sum at every scale in one pass, rather than again at the one that is needed.
SCALES_SIDE_BY_SIDE = ByBackend(cpu=False, accelerator=True)


def square_limits(dtype: np.dtype) -> tuple[float, float]:
    """The least sum of squares that is safe from underflow, and the factor that brings any other sum into range.

    Below the first, the squares that underflowed could have added up to more than a rounding error.
    """
    info = jnp.finfo(dtype)
    return float(info.tiny / info.eps) * 2.0**31, 2.0 ** (info.maxexp * 5 // 8)


def fixed_scales(dtype: np.dtype) -> tuple[Array, Array]:
    """The factors for a sum of squares that is too large, and for one that is too small, as in Blue's norm."""
    up = square_limits(dtype)[1]
    # The barrier stops XLA from gathering constant factors into one that is out of range.
    return lax.optimization_barrier((jnp.asarray(1 / up, dtype), jnp.asarray(up, dtype)))


def rescaled(x: Array, scale: Array) -> Array:
    """`x * scale`, as the factor of a product. If `x` were a constant, XLA would multiply the scales together first."""
    return lax.add(lax.mul(x, scale), lax.optimization_barrier(jnp.zeros((), x.dtype)))


def inner(a: Array, b: Array, axes: tuple[int, ...], *factors: Array) -> Array:
    """The sum of `a * b`, times `factors` that bring it into range, in a pass that need not wait for them.

    It takes the sum at each fixed scale, which costs an accelerator nothing. It is not to be differentiated.
    """
    (floor, up), scales = square_limits(a.dtype), fixed_scales(a.dtype)
    plain = (a * b).sum(axes, keepdims=True)
    shrunk, grown = ((rescaled(a, scale) * rescaled(b, scale)).sum(axes, keepdims=True) for scale in scales)
    large, small = ~jnp.isfinite(plain), (abs(plain) < floor) & jnp.isfinite(grown)
    total = jnp.where(large, shrunk, jnp.where(small, grown, plain))
    mantissas, exponents = zip(*map(floats.split, (total, *factors)), strict=True)
    shift = (large.astype(a.dtype) - small.astype(a.dtype)) * (2 * math.log2(up))
    return floats.join(reduce(jnp.multiply, mantissas), sum(exponents, shift))
