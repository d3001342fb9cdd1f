"""Scan rules. Each is a scan of `grad` in the opposite direction."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import scanning
from jaxops._numerics.blocks import along, shift
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import summed_to
from jaxops.forward import scan as forward


def cumsum_bp(x: Array, grad: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    return forward.cumsum(grad, axes=axes, exclusive=exclusive, reverse=not reverse)


def cumprod_bp(x: Array, grad: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    """The product before each element, times `grad[i] + x[i+1] * (grad[i+1] + x[i+2] * ...)`. Nothing is divided."""

    def step(later: Array, x: Array, grad: Array) -> Array:
        return times(x, later) + grad if exclusive else times(x, later + grad)

    def run(x: Array, grad: Array, axis: int) -> Array:
        def through(before: Array, after: Array, x: Array, grad: Array) -> Array:
            before = scanning.running(jnp.multiply, before, x, axis=axis, reverse=reverse, exclusive=True)
            after = scanning.running(step, after, x, grad, axis=axis, reverse=not reverse, exclusive=True)
            return times(before, after if exclusive else grad + after)

        products = forward.block_products(x, axis)
        terms = scanning.summarise(partial(scanning.final, step, 0, axis=axis, reverse=not reverse), [x, grad], axis)
        states = forward.entering(products, None, axis, reverse), forward.entering(products, terms, axis, not reverse)
        return scanning.expand(through, states, [x, grad], axis)

    return along(axes, run, x, grad) if x.size else grad


def linear_recurrence_bp(
    a: Array, b: Array, initial: Array | None, grad: Array, *, out: Array, axis: int, reverse: bool
) -> tuple[Array | None, ...]:
    """The gradient of each state is `grad[t] + a[t + 1] * (that of the next)`, which is also that of `b`."""
    if not b.size:
        return None, None, None
    (gates, _), first = forward.alike(a, b, initial), forward.is_first(b, axis, reverse)
    grad = grad.astype(gates.dtype)
    of_b = grad + forward.recur(
        lambda later, a, grad: times(a, later + grad), gates, grad, axis, reverse=not reverse, exclusive=True
    )
    before = shift(out, axis, 0, reverse=reverse)
    if initial is None:
        return summed_to(of_b * before, a.shape), of_b, None
    return (
        summed_to(of_b * jnp.where(first, initial, before), a.shape),
        of_b,
        summed_to(jnp.where(first, times(gates, of_b), 0), initial.shape),
    )
