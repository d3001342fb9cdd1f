"""Softmax rules."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.moments import Slices


def softmax_bp(x: Array, where: Array | None, grad: Array, *, out: Array, axes: tuple[int, ...]) -> Array:
    slices = Slices(axes, where)
    grad = slices.present(grad)
    return slices.present(out * (grad - (out * grad).sum(axes, keepdims=True)))


def log_softmax_bp(
    x: Array, where: Array | None, grad: Array, *, out: Array, saved: Exponentials, axes: tuple[int, ...]
) -> Array:
    slices = Slices(axes, where)
    empty = saved.total == 0
    return slices.present(jnp.where(empty, 0, grad) - jnp.exp(out) * jnp.where(empty, 0, slices.sum(grad)))
