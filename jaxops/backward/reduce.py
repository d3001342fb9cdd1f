"""Reduction rules. `grad` has the reduced axes, at size 1."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._numerics import product
from jaxops.backward.product import others_over_axes
from jaxops.backward.ties import reaches, tie_weight
from jaxops.forward import reduce as forward
from jaxops.forward.reduce import Axes


def reduce_sum_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return jnp.broadcast_to(grad, x.shape)


def reduce_mean_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return jnp.broadcast_to(grad / jnp.asarray(forward.slice_size(x, axes), grad.dtype), x.shape)


def reduce_asum_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return grad * jnp.sign(x)


def reduce_extreme_bp(x: Array, grad: Array, *, axes: Axes, largest: bool, absolute: bool) -> Array:
    extreme, ties = forward.extreme_and_ties(x, axes, largest=largest, absolute=absolute)
    share = grad * tie_weight(extreme, ties, largest=largest)
    if not absolute:
        return jnp.where(reaches(x, extreme, largest=largest), share, 0)
    return jnp.where(reaches(x * jnp.sign(x), extreme, largest=largest), share * jnp.sign(x), 0)


def reduce_prod_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    def others(x: Array) -> Array:
        return product.over_axes(x, axes).without_each(x)

    return grad * with_derivatives_of(partial(others_over_axes, axes=axes), others)(x) if x.size else x


def _inverse_root(squares: Array) -> Array:
    """`squares ** -0.5`, and 0 at 0. The operand is masked as well, or the derivative there would be NaN."""
    return jnp.where(squares == 0, 0, 1 / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _deviations(x: Array, m: forward.Moments) -> Array:
    # Written so as not to share `x - mean` with the kernel, for XLA would then store it.
    return -((m.mean - x * m.scale) + m.remainder)


def reduce_sqnorm_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return x * (2 * grad)


def reduce_norm2_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    m = forward.moments(x, axes, centred=False)
    return x * m.scale * _inverse_root(m.squares) * grad


def reduce_variance_bp(x: Array, grad: Array, *, axes: Axes, ddof: int) -> Array:
    m = forward.moments(x, axes, centred=True)
    return _deviations(x, m) * (2 / forward.degrees_of_freedom(x, axes, ddof) * (1 / m.scale)) * grad


def reduce_stdev_bp(x: Array, grad: Array, *, axes: Axes, ddof: int) -> Array:
    m = forward.moments(x, axes, centred=True)
    return _deviations(x, m) * (_inverse_root(m.squares) / jnp.sqrt(forward.degrees_of_freedom(x, axes, ddof))) * grad


def reduce_logsumexp_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    # Not exp(x - result): rounding the result can lose all of log(total), as at [1e8, 1e8].
    _, terms, total = forward.exponentials(x, axes)
    return terms * (grad / jnp.where(total == 0, 1, total))
