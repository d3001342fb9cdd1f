"""Rules of the norms and deviations. `grad` has the reduced axes, at size 1."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.moments import Slices, inverse_root, moments
from jaxops.forward.norm import degrees_of_freedom
from jaxops.forward.reduce import Axes


def reduce_asum_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return grad * jnp.sign(x)


def reduce_sqnorm_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return x * (2 * grad)


def reduce_norm2_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    m = moments(x, Slices(axes), centred=False)
    return x * m.scale * inverse_root(m.squares) * grad


def reduce_variance_bp(x: Array, grad: Array, *, axes: Axes, ddof: int) -> Array:
    m = moments(x, Slices(axes), centred=True)
    return m.deviations(x) * (2 / degrees_of_freedom(x, axes, ddof) * (1 / m.scale)) * grad


def reduce_stdev_bp(x: Array, grad: Array, *, axes: Axes, ddof: int) -> Array:
    m = moments(x, Slices(axes), centred=True)
    return m.deviations(x) * (inverse_root(m.squares) / jnp.sqrt(degrees_of_freedom(x, axes, ddof))) * grad
