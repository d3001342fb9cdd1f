"""Reduction rules. `grad` has the reduced axes, at size 1."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._numerics import product
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.leave_one_out import others_over_axes
from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import reaches, tie_weight
from jaxops.forward import reduce as forward
from jaxops.forward.reduce import Axes


def reduce_sum_bp(x: Array, where: Array | None, grad: Array, *, axes: Axes) -> Array:
    return Slices(axes, where).present(jnp.broadcast_to(grad, x.shape))


def reduce_mean_bp(x: Array, where: Array | None, grad: Array, *, axes: Axes) -> Array:
    return reduce_sum_bp(x, where, grad / forward.count(x, where, axes, grad.dtype), axes=axes)


def reduce_extreme_bp(
    x: Array, where: Array | None, grad: Array, *, axes: Axes, largest: bool, absolute: bool
) -> Array:
    slices, x = Slices(axes, where), forward.contenders(x, where, largest=largest, absolute=absolute)
    extreme, ties = forward.extreme_and_ties(x, axes, largest=largest, absolute=absolute)
    share = grad * tie_weight(extreme, ties, largest=largest)
    if not absolute:
        return slices.present(jnp.where(reaches(x, extreme, largest=largest), share, 0))
    return slices.present(jnp.where(reaches(x * jnp.sign(x), extreme, largest=largest), share * jnp.sign(x), 0))


def reduce_prod_bp(x: Array, where: Array | None, grad: Array, *, axes: Axes) -> Array:
    def others(x: Array) -> Array:
        return product.over_axes(x, axes).without_each(x)

    slices, of_others = Slices(axes, where), with_derivatives_of(partial(others_over_axes, axes=axes), others)
    return slices.present(grad * of_others(slices.present(x, 1))) if x.size else x


def reduce_logsumexp_bp(x: Array, where: Array | None, grad: Array, *, saved: Exponentials, axes: Axes) -> Array:
    # Not exp(x - result): rounding the result can lose all of log(total), as at [1e8, 1e8].
    slices = Slices(axes, where)
    return slices.present(exp_below(slices.present(x, -jnp.inf), saved.peak) * (grad / saved.divisor()))
