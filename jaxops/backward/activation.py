"""Activation rules. Each reads only `x`, so that a training step keeps nothing else."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops.forward.activation import CUBIC, FAR, LINEAR, MISH_IS_LINEAR, logistic, normal_cdf


def gelu_bp(x: Array, grad: Array, *, approximate: bool) -> Array:
    x = jnp.clip(x, -FAR, FAR)
    if not approximate:
        return grad * (normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))
    gate, rest = logistic(x * (LINEAR + CUBIC * (x * x)))
    return grad * (gate * (1 + rest * x * (LINEAR + 3 * CUBIC * (x * x))))


def silu_bp(x: Array, grad: Array) -> Array:
    x = jnp.clip(x, -FAR, FAR)
    gate, rest = logistic(x)
    return grad * (gate * (1 + rest * x))


def softplus_bp(x: Array, grad: Array) -> Array:
    return grad * logistic(x)[0]


def log_sigmoid_bp(x: Array, grad: Array) -> Array:
    return grad * logistic(x)[1]


def mish_bp(x: Array, grad: Array) -> Array:
    x = jnp.clip(x, -FAR, MISH_IS_LINEAR)
    e = jnp.exp(x)
    share = 1 / (e * (e + 2) + 2)
    return grad * (e * share * (e + 2 + 4 * x * (e + 1) * share))
