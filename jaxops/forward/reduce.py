"""Reduction kernels. Each keeps the reduced axes, at size 1.

A rule that needs a statistic of its input calls the same helper as the kernel, and XLA computes it once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import is_float, with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._numerics import product

# XLA's CPU library loses NaN in the maximum of a large array, so it has to be looked for. And the only long reduction
# that it fuses with the comparison before it is a variadic one along the last axis.
_CPU_EXTREMES = ByBackend(cpu=True, accelerator=False)
# Along any axis but the last, find the extreme and then its position; one pass is slow on a CPU.
_TWO_PASS_ARGMAX = ByBackend(cpu=True, accelerator=False)
# Sum squares at every scale in one pass, rather than again at the one that is needed.
_SCALES_SIDE_BY_SIDE = ByBackend(cpu=False, accelerator=True)
Axes = tuple[int, ...]


def slice_size(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def identity(dtype: Any, *, largest: bool) -> Any:
    """The value that never wins: where a search for the largest, or the smallest, starts."""
    if dtype == jnp.bool_:
        return not largest
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if largest else np.inf
    return np.dtype(dtype).type(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max)


def magnitude(x: Array) -> Array:
    """`abs(x)`, unsigned for integers, because the most negative one has no signed magnitude."""
    return abs(x).astype(f"u{x.dtype.name}") if jnp.issubdtype(x.dtype, jnp.signedinteger) else abs(x)


def reduce_sum(x: Array, *, axes: Axes) -> Array:
    return x.sum(axes, dtype=x.dtype, keepdims=True)


def reduce_asum(x: Array, *, axes: Axes) -> Array:
    return reduce_sum(abs(x), axes=axes)


def reduce_mean(x: Array, *, axes: Axes) -> Array:
    plain, n = reduce_sum(x, axes=axes), jnp.asarray(slice_size(x, axes), x.dtype)

    def careful() -> Array:
        shrink = lax.optimization_barrier(jnp.asarray(2.0**-40, x.dtype))
        return jnp.where(jnp.isfinite(plain), plain / n, reduce_sum(x * shrink, axes=axes) / (n * shrink))

    return shortcut(jnp.isfinite(plain), lambda: plain / n, careful)


def _extreme(x: Array, axes: Axes, largest: bool) -> Array:
    return (jnp.max if largest else jnp.min)(x, axes, keepdims=True, initial=identity(x.dtype, largest=largest))


def extreme_and_ties(x: Array, axes: Axes, *, largest: bool, absolute: bool) -> tuple[Array, Array]:
    """The extreme of floats and how many elements equal it. Both are NaN if the slice holds a NaN."""
    x = lax.stop_gradient(x)
    extreme = _extreme(abs(x) if absolute else x, axes, largest)
    tied = (x == extreme) | (x == -extreme) if absolute else x == extreme

    def count(on_cpu: bool) -> tuple[Array, Array]:
        # A variadic reduce gathers when its axis is sharded, so it is kept from the leading axis.
        if on_cpu and x.ndim > 1 and x.ndim - 1 in axes:
            terms = (tied.astype(jnp.int32), jnp.isnan(x))
            rows = lax.reduce(terms, (np.int32(0), False), lambda a, b: (a[0] + b[0], a[1] | b[1]), (x.ndim - 1,))
            ties, nan = (row[..., None] for row in rows)
        else:
            ties, nan = tied, jnp.isnan(x)
        total = reduce_sum(jnp.where(nan, jnp.nan, ties.astype(x.dtype)), axes=axes)
        return jnp.where(jnp.isnan(total), jnp.nan, extreme) if on_cpu else extreme, total

    return _CPU_EXTREMES.apply(count)


def reduce_extreme(x: Array, *, axes: Axes, largest: bool, absolute: bool) -> Array:
    if is_float(x):
        extreme, _ = extreme_and_ties(x, axes, largest=largest, absolute=absolute)
        return jnp.maximum(extreme, 0) if absolute and not x.size else extreme
    if absolute and not largest and not x.size:
        return _extreme(x, axes, largest)
    return _extreme(magnitude(x) if absolute else x, axes, largest).astype(x.dtype)


def arg_extreme(x: Array, *, axes: Axes, largest: bool, absolute: bool) -> Array:
    """The C-order position, within `axes`, of the first NaN or else of the first extreme."""
    x = lax.stop_gradient(magnitude(x) if absolute else x)
    n, shape = slice_size(x, axes), [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

    def search(two_passes: bool) -> Array:
        if len(axes) == 1 and (axes[0] == x.ndim - 1 or not two_passes):
            return (jnp.argmax if largest else jnp.argmin)(x, axes[0], keepdims=True)
        positions = jnp.arange(n, dtype=jnp.int32 if n < 2**31 else int).reshape(shape)
        ranks = jnp.where(jnp.isnan(x), positions - n, jnp.where(x == _extreme(x, axes, largest), positions, n))
        return (ranks.min(axes, keepdims=True) % n).astype(int)

    return _TWO_PASS_ARGMAX.apply(search)


def reduce_prod(x: Array, *, axes: Axes) -> Array:
    return product.over_axes(x, axes).value() if is_float(x) else x.prod(axes, dtype=x.dtype, keepdims=True)


class Moments(NamedTuple):
    """The sum of `(x * scale - mean - remainder) ** 2`, where `remainder` is what rounding took from the mean."""

    scale: Array
    mean: Array
    remainder: Array
    squares: Array


def _about_zero(x: Array, axes: Axes) -> tuple[Array, Array, Array]:
    squares = reduce_sum(x * x, axes=axes)
    return jnp.zeros_like(squares), jnp.zeros_like(squares), squares


def _about_mean(x: Array, axes: Axes) -> tuple[Array, Array, Array]:
    # Differences from a member of the slice are exact for nearby values, and all 0 for equal ones.
    n, pivot = slice_size(x, axes), x
    for axis in axes:
        pivot = lax.slice_in_dim(pivot, 0, 1, axis=axis) if x.size else pivot.sum(axis, keepdims=True)
    offset = reduce_sum(x - pivot, axes=axes) / n
    mean = pivot + offset
    remainder = (pivot - mean) + offset
    # No float is nearer to the true mean than `mean`, so this subtraction loses at most one bit.
    return mean, remainder, reduce_sum(jnp.square(x - mean), axes=axes) - n * jnp.square(remainder)


def moments(x: Array, axes: Axes, *, centred: bool) -> Moments:
    """Moments of each slice about its mean or about 0, at a power-of-two scale that keeps the squares in range.

    As in Blue's norm, three fixed scales cover the range, so no earlier pass has to find the largest element.
    """
    about: Callable[..., tuple[Array, Array, Array]] = _about_mean if centred else _about_zero
    info = jnp.finfo(x.dtype)
    # Below this, the squares that underflowed could have added up to more than a rounding error.
    floor = float(info.tiny / info.eps) * 2.0**31
    up = 2.0 ** (info.maxexp * 5 // 8)

    def measure(x: Array) -> Moments:
        mean, remainder, squares = about(x, axes)
        plain = Moments(jnp.ones_like(squares), mean, remainder, squares)

        small, large = squares < floor, ~jnp.isfinite(squares)

        def rescaled(scale: Array, where: Array, otherwise: Moments) -> Moments:
            again = Moments(scale, *about(x * scale, axes))
            # Equal values have no deviation at any scale, but may themselves overflow when scaled up.
            return jax.tree.map(partial(jnp.where, where & jnp.isfinite(again.squares)), again, otherwise)

        def careful(side_by_side: bool) -> Moments:
            if not side_by_side:
                return rescaled(jnp.where(small, up, jnp.asarray(1 / up, x.dtype)), small | large, plain)
            # The barrier stops XLA from gathering constant factors into one that is out of range.
            scales = lax.optimization_barrier(jnp.asarray([up, 1 / up], x.dtype))
            return rescaled(scales[0], small, rescaled(scales[1], large, plain))

        return shortcut(~(small | large), lambda: plain, lambda: _SCALES_SIDE_BY_SIDE.apply(careful))

    def at_chosen_scale(x: Array) -> Moments:
        scale = measure(lax.stop_gradient(x)).scale
        return Moments(scale, *about(x * scale, axes))

    return with_derivatives_of(at_chosen_scale, measure)(x)


def degrees_of_freedom(x: Array, axes: Axes, ddof: int) -> Any:
    """The divisor of a variance. One element has variance 0 whatever `ddof` is; no elements have NaN."""
    n = slice_size(x, axes)
    return jnp.asarray(n if n in (0, 1) else n - ddof, x.dtype)


def reduce_sqnorm(x: Array, *, axes: Axes) -> Array:
    m = moments(x, axes, centred=False)
    return m.squares * (1 / m.scale) * (1 / m.scale)


def reduce_norm2(x: Array, *, axes: Axes) -> Array:
    m = moments(x, axes, centred=False)
    return jnp.sqrt(m.squares) * (1 / m.scale)


def reduce_variance(x: Array, *, axes: Axes, ddof: int) -> Array:
    m = moments(x, axes, centred=True)
    return m.squares / degrees_of_freedom(x, axes, ddof) * (1 / m.scale) * (1 / m.scale)


def reduce_stdev(x: Array, *, axes: Axes, ddof: int) -> Array:
    m = moments(x, axes, centred=True)
    return jnp.sqrt(m.squares / degrees_of_freedom(x, axes, ddof)) * (1 / m.scale)


def exp_below(x: Array, peak: Array) -> Array:
    """`exp(x - peak)` for the largest element `peak`: 1 at a peak of +inf, and 0 throughout at a peak of -inf."""
    return jnp.exp(jnp.where(x == jnp.inf, 0, x - jnp.maximum(peak, jnp.finfo(x.dtype).min)))


def exponentials(x: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """Each slice's largest element, the exponentials relative to it, and their sum."""
    peak = _extreme(lax.stop_gradient(x), axes, largest=True)
    terms = exp_below(x, peak)
    return peak, terms, reduce_sum(terms, axes=axes)


def reduce_logsumexp(x: Array, *, axes: Axes) -> Array:
    peak, _, total = exponentials(x, axes)
    return peak + jnp.log(total)
