"""Reduction kernels. Each keeps the reduced axes, at size 1."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.dtypes import is_float
from jaxops._numerics import product
from jaxops._numerics.blocks import slice_size
from jaxops._numerics.exponentials import Exponentials, exponentials
from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import identity, magnitude, plain_extreme

# XLA's CPU library loses NaN in the maximum of a large array, so it has to be looked for. And the only long reduction
# that it fuses with the comparison before it is a variadic one along the last axis.
_CPU_EXTREMES = ByBackend(cpu=True, accelerator=False)

Axes = tuple[int, ...]


def reduce_sum(x: Array, where: Array | None = None, *, axes: Axes) -> Array:
    return Slices(axes, where).present(x).sum(axes, dtype=x.dtype, keepdims=True)


def count(x: Array | ShapedArray, where: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """The elements in each slice. One that a mask has emptied counts as 1, so that its mean is 0."""
    like = jnp.broadcast_to(jnp.zeros((), dtype), x.shape)
    return jnp.asarray(slice_size(like, axes), dtype) if where is None else Slices(axes, where).size(like)


def reduce_mean(x: Array, where: Array | None, *, axes: Axes) -> Array:
    plain, n = reduce_sum(x, where, axes=axes), count(x, where, axes, x.dtype)

    def careful() -> Array:
        shrink = lax.optimization_barrier(jnp.asarray(2.0**-40, x.dtype))
        return jnp.where(jnp.isfinite(plain), plain / n, reduce_sum(x * shrink, where, axes=axes) / (n * shrink))

    return shortcut(jnp.isfinite(plain), lambda: plain / n, careful)


def extreme_and_ties(x: Array, axes: Axes, *, largest: bool, absolute: bool) -> tuple[Array, Array]:
    """The extreme of floats and how many elements equal it. Both are NaN if the slice holds a NaN."""
    x = lax.stop_gradient(x)
    extreme = plain_extreme(abs(x) if absolute else x, axes, largest=largest)
    tied = (x == extreme) | (x == -extreme) if absolute else x == extreme

    def tally(on_cpu: bool) -> tuple[Array, Array]:
        # A variadic reduce gathers when its axis is sharded, so it is kept from the leading axis.
        if on_cpu and x.ndim > 1 and x.ndim - 1 in axes:
            terms = (tied.astype(jnp.int32), jnp.isnan(x))
            rows = lax.reduce(terms, (np.int32(0), False), lambda a, b: (a[0] + b[0], a[1] | b[1]), (x.ndim - 1,))
            ties, nan = (row[..., None] for row in rows)
        else:
            ties, nan = tied, jnp.isnan(x)
        total = reduce_sum(jnp.where(nan, jnp.nan, ties.astype(x.dtype)), axes=axes)
        return jnp.where(jnp.isnan(total), jnp.nan, extreme) if on_cpu else extreme, total

    return _CPU_EXTREMES.apply(tally)


def contenders(x: Array, where: Array | None, *, largest: bool, absolute: bool) -> Array:
    """`x`, with a value that never wins in place of what is absent."""
    if absolute and (largest or jnp.issubdtype(x.dtype, jnp.signedinteger)):
        return Slices((), where).present(x, 0 if largest else identity(x.dtype, largest=True))
    return Slices((), where).present(x, identity(x.dtype, largest=largest))


def reduce_extreme(x: Array, where: Array | None, *, axes: Axes, largest: bool, absolute: bool) -> Array:
    extreme = _extreme(contenders(x, where, largest=largest, absolute=absolute), axes, largest, absolute)
    return Slices(axes, where).or_zero(x, extreme)


def _extreme(x: Array, axes: Axes, largest: bool, absolute: bool) -> Array:
    if is_float(x):
        extreme, _ = extreme_and_ties(x, axes, largest=largest, absolute=absolute)
        return jnp.maximum(extreme, 0) if absolute and not x.size else extreme
    if absolute and not largest and not x.size:
        return plain_extreme(x, axes, largest=largest)
    return plain_extreme(magnitude(x) if absolute else x, axes, largest=largest).astype(x.dtype)


def reduce_prod(x: Array, where: Array | None, *, axes: Axes) -> Array:
    x = Slices(axes, where).present(x, 1)
    return product.over_axes(x, axes).value() if is_float(x) else x.prod(axes, dtype=x.dtype, keepdims=True)


def reduce_logsumexp(x: Array, where: Array | None, *, axes: Axes) -> tuple[Array, Exponentials]:
    x = Slices(axes, where).present(x, -jnp.inf)
    sums = exponentials(x, axes=axes)

    def rest() -> Array:
        # The second term is 1 at the peak and 0 well below it. XLA's CPU library would not fuse a `where` into the sum.
        gaps = x - sums.peak
        return reduce_sum(jnp.exp(gaps) - jnp.exp(1024 * gaps), axes=axes)

    return sums.logarithm(rest), sums
