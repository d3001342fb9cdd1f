"""Scan rules. Each is a scan of `grad` in the opposite direction."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.blocks import along
from jaxops.forward import scan as forward


def cumsum_bp(x: Array, grad: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    return forward.cumsum(grad, axes=axes, exclusive=exclusive, reverse=not reverse)


def cumprod_bp(x: Array, grad: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    """The product before each element, times `grad[i] + x[i+1] * (grad[i+1] + x[i+2] * ...)`. Nothing is divided."""

    def step(later: Array, x: Array, grad: Array) -> Array:
        return forward.times(x, later) + grad if exclusive else forward.times(x, later + grad)

    def run(x: Array, grad: Array, axis: int) -> Array:
        before = forward.recurrence(jnp.multiply, x, None, axis, exclusive=True, reverse=reverse)
        after = forward.recurrence(step, x, grad, axis, exclusive=True, reverse=not reverse)
        return forward.times(before, after if exclusive else grad + after)

    return along(axes, run, x, grad) if x.size else grad
