"""Reduction rules. `grad` has the reduced axes, at size 1."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._numerics import product
from jaxops._numerics.blocks import slice_size
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.others import others_over_axes
from jaxops._numerics.ties import reaches, tie_weight
from jaxops.forward import reduce as forward
from jaxops.forward.reduce import Axes


def reduce_sum_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return jnp.broadcast_to(grad, x.shape)


def reduce_mean_bp(x: Array, grad: Array, *, axes: Axes) -> Array:
    return jnp.broadcast_to(grad / jnp.asarray(slice_size(x, axes), grad.dtype), x.shape)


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


def reduce_logsumexp_bp(x: Array, grad: Array, *, saved: Exponentials, axes: Axes) -> Array:
    # Not exp(x - result): rounding the result can lose all of log(total), as at [1e8, 1e8].
    return exp_below(x, saved.peak) * (grad / saved.divisor())
