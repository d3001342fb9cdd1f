"""Activation kernels. None subtracts nearly equal numbers, so each keeps its relative accuracy in the tails."""

import math

import jax.numpy as jnp
from jax import Array, lax

# Beyond this every tail has underflowed, even in float64, and the cube is still finite. Clipping spares `inf * 0`.
FAR = 1e3
# Beyond this, tanh(softplus(x)) is 1 in float64, and exp(2 * x) is still finite in float32.
MISH_IS_LINEAR = 21.0
# The tanh form of GELU is x * sigmoid(LINEAR * x + CUBIC * x**3).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def normal_cdf(x: Array) -> Array:
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))


def gelu(x: Array, *, approximate: bool) -> Array:
    if not approximate:
        return jnp.maximum(x, -FAR) * normal_cdf(x)
    return jnp.maximum(x, -FAR) / (1 + jnp.exp(x * (-LINEAR - CUBIC * (x * x))))


def silu(x: Array) -> Array:
    return jnp.maximum(x, -FAR) / (1 + jnp.exp(-x))


def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x)))


def log_sigmoid(x: Array) -> Array:
    return -softplus(-x)


def mish(x: Array) -> Array:
    """With e = exp(x) and n = e * (e + 2), tanh(softplus(x)) is n / (n + 2)."""
    e = jnp.exp(jnp.minimum(x, MISH_IS_LINEAR))
    return jnp.maximum(x, -FAR) * (e * (e + 2) / (e * (e + 2) + 2))
