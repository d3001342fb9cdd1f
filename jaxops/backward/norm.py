"""Rules of the norms and deviations. `grad` has the reduced axes, at size 1."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.moments import Moments, inverse_root
from jaxops.forward.norm import degrees_of_freedom
from jaxops.forward.reduce import Axes


def reduce_asum_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return grad * jnp.sign(x)


def reduce_sqnorm_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return x * (2 * grad)


def reduce_norm2_bp(x: Array, grad: Array, *, saved: Moments, axes: Axes) -> Array:
    return x * saved.scale * inverse_root(saved.squares) * grad


def reduce_variance_bp(x: Array, grad: Array, *, saved: Moments, axes: Axes, ddof: int) -> Array:
    return saved.deviations(x) * (2 / degrees_of_freedom(x, axes, ddof) * (1 / saved.scale)) * grad


def reduce_stdev_bp(x: Array, grad: Array, *, saved: Moments, axes: Axes, ddof: int) -> Array:
    return saved.deviations(x) * (inverse_root(saved.squares) / jnp.sqrt(degrees_of_freedom(x, axes, ddof))) * grad
