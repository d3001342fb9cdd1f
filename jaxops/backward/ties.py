"""How every maximum and minimum shares its gradient among the elements that attain it."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import indexing
from jaxops.forward.reduce import identity


def tie_weight(extreme: Array, ties: Array, *, largest: bool) -> Array:
    """The share of the gradient for each element that equals `extreme`: none if all are -inf (+inf for a minimum)."""
    weight = jnp.where(jnp.isnan(extreme), jnp.nan, 1 / jnp.maximum(ties, 1).astype(extreme.dtype))
    return jnp.where(extreme == identity(extreme.dtype, largest=largest), 0, weight)


def reaches(x: Array, extreme: Array, *, largest: bool) -> Array:
    """Whether `x` equals the extreme. A NaN extreme is reached by all, so that its NaN weight goes to all."""
    return ~(x < extreme if largest else x > extreme)


def winners(data: Array, coordinates: Array, extreme: Array, *, largest: bool) -> tuple[Array, Array]:
    """Which elements equal the extreme at their index, and how many do at each."""
    tied = reaches(data, indexing.take(extreme, coordinates), largest=largest)
    return tied, indexing.accumulate(extreme.shape, coordinates, tied.astype(jnp.int32))
