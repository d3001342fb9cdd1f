"""Softmax kernels."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import shortcut
from jaxops._core.dtypes import widen
from jaxops._numerics.exponentials import Exponentials, below, exp_below, exponentials, peak_of


def softmax(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> Array:
    x = x if where is None else jnp.where(where, x, -jnp.inf)
    found = exponentials(x, axes=axes)
    result = exp_below(x, found.peak) * (1 / found.divisor())
    # A NaN in the slice makes the total NaN, but what is absent stays 0.
    return result if where is None else jnp.where(where, result, 0)


def sums(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> Exponentials:
    """The `exponentials`, where none is needed again. Without an infinity, a CPU sums them and stores nothing."""
    x = widen(x) if where is None else jnp.where(where, widen(x), -jnp.inf)
    peak = peak_of(x, axes)
    total = shortcut(
        peak < jnp.inf,
        lambda: jnp.exp(x - peak).sum(axes, keepdims=True),
        lambda: exp_below(x, peak).sum(axes, keepdims=True),
    )
    return Exponentials(peak, total)


def log_softmax(x: Array, where: Array | None, *, axes: tuple[int, ...]) -> tuple[Array, Exponentials]:
    saved = sums(x, where, axes=axes)
    result = below(widen(x), saved.peak) - jnp.log(saved.divisor())
    return result if where is None else jnp.where(where, result, -jnp.inf), saved
