"""The tangent of an extreme, which moves by the mean of the elements that attain it."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import tie_weight
from jaxops.forward import reduce as forward
from jaxops.forward.reduce import Axes


def reduce_extreme(
    x: Array, where: Array | None, direction: Array, *, axes: Axes, largest: bool, absolute: bool
) -> Array:
    slices, x = Slices(axes, where), forward.contenders(x, where, largest=largest, absolute=absolute)
    extreme, ties = forward.extreme_and_ties(x, axes, largest=largest, absolute=absolute)
    moved = jnp.where(x == extreme, direction, jnp.where(x == -extreme, -direction, 0) if absolute else 0)
    weight = tie_weight(extreme, ties, largest=largest)
    return slices.sum(moved) * (weight * jnp.sign(extreme) if absolute else weight)
