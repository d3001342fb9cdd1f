"""Activation rules. Each reads only `x`, so that a training step keeps nothing else.

They divide last. XLA does not repeat a division, so it fuses the whole rule into that one. Of a rule that ended in a
product, it would compute the exponential during the forward pass, and keep it.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxops.forward.activation import CUBIC, FAR, LINEAR, MISH_IS_LINEAR, normal_cdf


def odds(x: Array) -> tuple[Array, Array, Array]:
    """The numerators of `sigmoid(x)` and `sigmoid(-x)`, and their denominator.

    With `abs` in place of the first selection, derivatives at 0 would mix the two sides.
    """
    small = jnp.exp(jnp.where(x < 0, x, -x))
    return jnp.where(x < 0, small, 1), jnp.where(x < 0, 1, small), 1 + small


def _gated(gate: Array, stretch: Array, grad: Array) -> Array:
    """The rule of `x * sigmoid(gate)`, where `stretch` is x times the slope of the gate."""
    yes, no, total = odds(gate)
    return grad * (yes * (total + no * stretch)) / (total * total)


def gelu_bp(x: Array, grad: Array, *, approximate: bool) -> Array:
    x = jnp.clip(x, -FAR, FAR)
    if not approximate:
        return grad * (normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))
    return _gated(x * (LINEAR + CUBIC * (x * x)), x * (LINEAR + 3 * CUBIC * (x * x)), grad)


def silu_bp(x: Array, grad: Array) -> Array:
    x = jnp.clip(x, -FAR, FAR)
    return _gated(x, x, grad)


def softplus_bp(x: Array, grad: Array) -> Array:
    yes, _, total = odds(x)
    return grad * yes / total


def log_sigmoid_bp(x: Array, grad: Array) -> Array:
    return softplus_bp(-x, grad)


def mish_bp(x: Array, grad: Array) -> Array:
    x = jnp.clip(x, -FAR, MISH_IS_LINEAR)
    e = jnp.exp(x)
    total = e * (e + 2) + 2
    return grad * (e * (e + 2 + 4 * x * (e + 1) / total)) / total
