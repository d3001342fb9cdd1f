"""Products of tiles, which are multiplied in half precision where the arrays are, and summed in float32 or wider."""

import math
import re
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.dtypes import wide_dtype
from jaxops._numerics.tiles import with_batch


class Bounded(NamedTuple):
    """An operand, and a number that none of its finite elements is above in size.

    float16 lacks the range for a small probability, and for a gradient of any size. The bound says how to fit them in.
    """

    array: Array
    bound: Array | float


def largest(x: Array) -> Array:
    """The largest finite magnitude."""
    return jnp.where(jnp.isfinite(x), abs(lax.stop_gradient(x)), 0).max(initial=0)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """`x` with the digits of `dtype`, and its own range. XLA may skip a conversion there and back."""
    return x if x.dtype == dtype else lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


def operand_dtype(dtype: DTypeLike, *, float16: bool) -> np.dtype:
    """That in which to multiply tiles of arrays of `dtype`, on a backend that does or does not multiply in float16."""
    return jnp.dtype(dtype) if dtype == jnp.bfloat16 or float16 else wide_dtype(dtype)


def product(
    axes: str, a: Array | Bounded, b: Array | Bounded, dtype: DTypeLike, precision: lax.PrecisionLike = None
) -> Array:
    """`einsum` of two tiles, multiplied in `dtype`. For float16, each must either have that dtype or be `Bounded`."""
    arrays = [x.array if isinstance(x, Bounded) else x for x in (a, b)]
    if dtype != jnp.float16:
        return _product(axes, arrays[0], arrays[1], dtype, precision)
    if not all(isinstance(x, Bounded) or x.dtype == dtype for x in (a, b)):
        return _product(axes, arrays[0], arrays[1], jnp.float32, precision)

    def narrow(a: Array, b: Array, of_a: Array | int, of_b: Array | int) -> Array:
        return _product(axes, a * of_a, b * of_b, dtype, precision) * (1 / of_a) * (1 / of_b)

    factors = (_headroom(x.bound) if isinstance(x, Bounded) else 1 for x in (a, b))
    # A tangent has no bound.
    return with_derivatives_of(lambda a, b, *_: _product(axes, a, b, jnp.float32, precision), narrow)(*arrays, *factors)


def _headroom(bound: Array | float) -> Array:
    """The power of 2 that brings `bound` near the top of the range of float16."""
    if isinstance(bound, float):
        return jnp.float32(2.0 ** (15 - math.frexp(bound)[1]))
    exponent = jnp.frexp(lax.stop_gradient(jnp.asarray(bound, jnp.float32)))[1]
    return jnp.ldexp(jnp.float32(1), 15 - jnp.clip(exponent, -100, 100))


def _product(axes: str, a: Array, b: Array, dtype: DTypeLike, precision: lax.PrecisionLike) -> Array:
    """`jnp.einsum` may swap the operands and transpose the result, which costs as much as the product itself."""
    letters = re.split(",|->", axes)
    left, right, result = (with_batch(own, a.ndim - len(letters[0])) for own in letters)
    summed, batch = ([axis for axis in left if axis in right and (axis in result) == kept] for kept in (False, True))
    numbers = [tuple([own.index(axis) for axis in some] for own in (left, right)) for some in (summed, batch)]
    found = batch + [axis for axis in left + right if axis not in summed + batch]
    a, b = a.astype(dtype), b.astype(dtype)
    tile = lax.dot_general(a, b, cast(lax.DotDimensionNumbers, numbers), precision, wide_dtype(dtype))
    if dtype == jnp.bfloat16:
        # XLA's CPU backend would fold a later transpose into the product, and then has no bfloat16 kernel for it.
        tile = lax.platform_dependent(tile, cpu=lax.optimization_barrier, default=lambda tile: tile)
    return tile.transpose([found.index(axis) for axis in result])
