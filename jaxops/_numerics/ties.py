"""Where every maximum and minimum starts, and how it shares its gradient among the elements that attain it."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import floats, indexing


def identity(dtype: np.dtype, *, largest: bool) -> float | np.integer:
    """The value that never wins: where a search for the largest, or the smallest, starts."""
    if dtype == jnp.bool_:
        return not largest
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if largest else np.inf
    return np.dtype(dtype).type(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max)


def _flip_negatives(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def as_keys(x: Array, *, largest: bool) -> Array:
    """Integers in the order of the floats, whose extremes vectorise on a CPU and have native atomics on a GPU.

    They leave room beyond the infinities: at the winning end for NaN, and at the losing end for the `identity`.
    """
    keys = _flip_negatives(floats.bits(x))
    return jnp.where(jnp.isnan(x), identity(keys.dtype, largest=not largest), keys)


def from_keys(best: Array, fill: float | np.generic, *, largest: bool) -> Array:
    """Undo `as_keys`. Where `best` is still the identity, nothing took part, and the result is `fill`."""
    extreme = lax.bitcast_convert_type(_flip_negatives(best), f"float{8 * best.dtype.itemsize}")
    return jnp.where(best == identity(best.dtype, largest=largest), jnp.asarray(fill, extreme.dtype), extreme)


def magnitude(x: Array) -> Array:
    """`abs(x)`, unsigned for integers, because the most negative one has no signed magnitude."""
    return abs(x).astype(f"u{x.dtype.name}") if jnp.issubdtype(x.dtype, jnp.signedinteger) else abs(x)


def plain_extreme(x: Array, axes: tuple[int, ...], *, largest: bool) -> Array:
    """XLA's own maximum or minimum, which on a CPU may overlook a NaN."""
    return (jnp.max if largest else jnp.min)(x, axes, keepdims=True, initial=identity(x.dtype, largest=largest))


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
