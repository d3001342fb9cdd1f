"""Rules of the norms and deviations. `grad` has the reduced axes, at size 1."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import powers
from jaxops._numerics.moments import Moments, Slices, inverse_root
from jaxops.forward.magnitude import Powers, degrees_of_freedom
from jaxops.forward.reduce import Axes


def reduce_asum_bp(x: Array, where: Array | None, grad: Array, *, axes: Axes) -> Array:
    present = Slices(axes, where).present
    return present(grad * jnp.sign(present(x)))


def reduce_sqnorm_bp(x: Array, where: Array | None, grad: Array, *, axes: Axes) -> Array:
    present = Slices(axes, where).present
    return present(present(x) * (2 * grad))


def reduce_norm2_bp(x: Array, where: Array | None, grad: Array, *, saved: Moments, axes: Axes) -> Array:
    present = Slices(axes, where).present
    return present(present(x) * saved.scale * inverse_root(saved.squares) * grad)


def reduce_norm_bp(x: Array, where: Array | None, grad: Array, *, saved: Powers, axes: Axes, p: float) -> Array:
    # Not from the result, whose rounding a large p would magnify.
    present, empty = Slices(axes, where).present, saved.total == 0
    factor = jnp.where(empty, 0, jnp.where(empty, 1, saved.total) ** (1 / p - 1))
    return present(powers.slope(powers.ratio(present(x), saved.peak), p) * (factor * grad))


def reduce_variance_bp(x: Array, where: Array | None, grad: Array, *, saved: Moments, axes: Axes, ddof: int) -> Array:
    present, freedom = Slices(axes, where).present, degrees_of_freedom(x, where, axes, ddof)
    return present(saved.deviations(present(x)) * (2 / freedom * (1 / saved.scale)) * grad)


def reduce_stdev_bp(x: Array, where: Array | None, grad: Array, *, saved: Moments, axes: Axes, ddof: int) -> Array:
    present, freedom = Slices(axes, where).present, degrees_of_freedom(x, where, axes, ddof)
    return present(saved.deviations(present(x)) * (inverse_root(saved.squares) / jnp.sqrt(freedom)) * grad)
