"""Exact arithmetic on exponents, which keeps intermediate results inside the range of float32 or float64."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of

# `factor * state`, where a factor of 0 also cancels a state that has overflowed.
times = with_derivatives_of(jnp.multiply, lambda factor, state: jnp.where(factor == 0, 0, factor * state))


def is_normal(x: Array) -> Array:
    """True unless `x` is 0, subnormal, infinite or NaN."""
    info = jnp.finfo(x.dtype)
    return (abs(x) >= info.tiny) & (abs(x) <= info.max)


def bits(x: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def power_of_two(exponent: Array) -> Array:
    """`2 ** exponent`, exactly, for whole floats in the normal range."""
    info = jnp.finfo(exponent.dtype)
    field = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(field << info.nmant, exponent.dtype)


def exponent_of(x: Array) -> Array:
    """`floor(log2(abs(x)))` of a normal float, as int16. Any other float gives one just outside that range."""
    info = jnp.finfo(x.dtype)
    return (bits(abs(x)) >> info.nmant).astype(jnp.int16) - (info.maxexp - 1)


def split(x: Array) -> tuple[Array, Array]:
    """Write `x` as `mantissa * 2 ** exponent`, with the mantissa's magnitude near 1. Zero and infinity stay whole.

    The exponent is a float, so that a sum of many cannot wrap around. The mantissa is differentiable.
    """
    info = jnp.finfo(x.dtype)
    # A GPU keeps subnormal floats, whose exponent field says nothing of their size.
    lift = jnp.where((abs(x) < info.tiny) & (x != 0), info.nmant, 0).astype(x.dtype)
    x = x * power_of_two(lift)
    # Carrying into the exponent field from sqrt(2) up centres the mantissas on 1, so that their products drift least.
    field = (bits(abs(x)) + round((2 - 2**0.5) * 2**info.nmant)) >> info.nmant
    exponent = jnp.clip(field - (info.maxexp - 1), info.minexp, -info.minexp)
    exponent = jnp.where(jnp.isfinite(x) & (x != 0), exponent, 0).astype(x.dtype)
    return x * power_of_two(-exponent), exponent - lift


def sum_of_few(whole: Array, axis: int) -> Array:
    """Add up one block of exponents or counts, keeping the axis. XLA's CPU compiler fuses only an integer sum."""
    return whole.astype(jnp.int32).sum(axis, dtype=jnp.int32, keepdims=True).astype(whole.dtype)


def join(mantissa: Array, exponent: Array) -> Array:
    """`mantissa * 2 ** exponent` for any whole exponent. Three factors span the range from end to end."""
    limit = -jnp.finfo(mantissa.dtype).minexp
    for _ in range(3):
        step = jnp.clip(exponent, -limit, limit)
        mantissa, exponent = mantissa * power_of_two(step), exponent - step
    return mantissa
