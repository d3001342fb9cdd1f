"""Norms and deviations.

They take `axis`, `keepdims` and `where` as `reduce_sum` does.

A result that fits the dtype is not lost to overflow, underflow or cancellation on the way.
"""

import math

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops._numerics.blocks import is_known, slice_size
from jaxops.backward import magnitude as backward
from jaxops.forward import magnitude as forward
from jaxops.ops._reduction import extreme, reduced, total

ASUM = Method(forward.reduce_asum, backward.reduce_asum_bp)
AMAX, AMIN = (extreme(largest=largest, absolute=True) for largest in (True, False))
_NORM = Method(forward.reduce_norm, backward.reduce_norm_bp, residuals=forward.relative_powers)
_NORM2 = Method(forward.reduce_norm2, backward.reduce_norm2_bp, residuals=forward.about_zero)
_SQNORM = Method(forward.reduce_sqnorm, backward.reduce_sqnorm_bp)
_VARIANCE = Method(forward.reduce_variance, backward.reduce_variance_bp, residuals=forward.about_mean)
_STDEV = Method(forward.reduce_stdev, backward.reduce_stdev_bp, residuals=forward.about_mean)


@op(x=Values(FLOAT), where=Mask())
def reduce_norm(
    x: ArrayLike, p: float = 2, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return `sum(abs(x) ** p) ** (1 / p)` of floats over `axis`, even where the powers would leave the float range.

    Several axes count as one vector.

    Args:
        x: Floats.
        p: A static number above 0; or inf or -inf, for the largest or the smallest magnitude.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad * sign(x) * (abs(x) / norm) ** (p - 1)`.

    Kinks:
        The gradient is 0 at each element that is 0, also for a `p` below 1, where the slope is infinite. For an
        infinite `p`, ties share it evenly.

    Examples:
        >>> reduce_norm([[3.0, -5.0], [0.0, 0.0]], 64, axis=1).tolist()
        [5.0, 0.0]
        >>> reduce_norm_bp([0.0, -2.0], 1.0, 3).tolist()
        [0.0, -1.0]
    """
    if isinstance(p, bool) or not isinstance(p, int | float):
        raise TypeError(f"p must be a number, got {p!r}")
    if not (p > 0 or p == -math.inf):
        raise ValueError(f"p must be above 0, inf or -inf, got {p}")
    method = {1: ASUM, 2: _NORM2, math.inf: AMAX, -math.inf: AMIN}.get(p, _NORM.given(p=float(p)))
    return method(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_asum(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Sum the magnitudes over `axis`. An empty sum is 0.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype that `reduce_sum` gives, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad * sign(x)`.

    Kinks:
        The gradient is 0 at each element that is 0.

    Examples:
        >>> reduce_asum([[1, -2], [-3, 4]], axis=1).tolist()
        [3, 7]
        >>> reduce_asum_bp([-2.0, 0.0, 3.0], 2.0).tolist()
        [-2.0, 0.0, 2.0]
    """
    return ASUM(x, where, **total(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_amax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the largest magnitude over `axis`, or NaN if there is one. An empty slice gives 0.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Share `grad` evenly among the largest magnitudes, with their signs.

    Kinks:
        Ties share the gradient evenly, and a slice of zeros has gradient 0.

    Examples:
        >>> reduce_amax([1, -5, 3]).tolist()
        5
        >>> reduce_amax_bp([-2.0, 1.0, 2.0], 1.0).tolist()
        [-0.5, 0.0, 0.5]
    """
    return AMAX(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_amin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the smallest magnitude over `axis`, or NaN if there is one. An empty slice gives the dtype's top value.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`. A slice that `where` empties gives 0.

    Gradient:
        Share `grad` evenly among the smallest magnitudes, with their signs.

    Kinks:
        Ties share the gradient evenly. It is 0 where the result is 0 or infinite.

    Examples:
        >>> reduce_amin([-5, -1, 3]).tolist()
        1
        >>> reduce_amin_bp([-1.0, 1.0, 2.0], 1.0).tolist()
        [-0.5, 0.5, 0.0]
    """
    return AMIN(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_norm1(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the 1-norm over `axis`; the same as `reduce_asum`.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype that `reduce_sum` gives, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad * sign(x)`.

    Kinks:
        The gradient is 0 at each element that is 0.

    Examples:
        >>> reduce_norm1([3.0, -4.0]).tolist()
        7.0
        >>> reduce_norm1_bp([3.0, -4.0], 1.0).tolist()
        [1.0, -1.0]
    """
    return ASUM(x, where, **total(x, where, axis, keepdims))


@op(x=Values(FLOAT), where=Mask())
def reduce_norm2(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the Euclidean norm of floats over `axis`, even where their squares would leave the float range.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad * x / norm`.

    Kinks:
        A slice that is empty or all 0 has norm 0 and gradient 0.

    Examples:
        >>> reduce_norm2([[0.0, 0.0], [3.0, 4.0]], axis=1).tolist()
        [0.0, 5.0]
        >>> reduce_norm2([3e20, 4e20])
        Array(5.e+20, dtype=float32)
        >>> reduce_norm2_bp([[0.0, 0.0], [0.0, -4.0]], [1.0, 1.0], axis=1).tolist()
        [[0.0, 0.0], [0.0, -1.0]]
    """
    return _NORM2(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_norm_max(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return the maximum norm over `axis`; the same as `reduce_amax`.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Share `grad` evenly among the largest magnitudes of each slice, with their signs.

    Kinks:
        Ties share the gradient evenly, and a slice of zeros has gradient 0.

    Examples:
        >>> reduce_norm_max([3.0, -4.0]).tolist()
        4.0
        >>> reduce_norm_max_bp([3.0, -4.0], 1.0).tolist()
        [0.0, -1.0]
    """
    return AMAX(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(FLOAT), where=Mask())
def reduce_sqnorm(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Sum the squares of floats over `axis`. An empty sum is 0.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `2 * grad * x`.

    Examples:
        >>> reduce_sqnorm([3.0, -4.0]).tolist()
        25.0
        >>> reduce_sqnorm_bp([3.0, -4.0], 1.0).tolist()
        [6.0, -8.0]
    """
    return _SQNORM(x, where, **reduced(x, where, axis, keepdims))


def _as_ddof(ddof: int, x: Array, axis: Axes) -> int:
    ddof, n = check.size("ddof", ddof), slice_size(x, check.axes(axis, x.shape))
    if is_known(n) and 1 < n <= ddof:
        raise ValueError(f"ddof must be below the {n} elements of each slice, got {ddof}")
    return ddof


@op(x=Values(FLOAT), where=Mask())
def reduce_variance(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None
) -> Array:
    """Return the squared deviations of floats from their mean over `axis`, summed and divided by `n - ddof`.

    Equal values give exactly 0, and so does a single value whatever `ddof` is. An empty slice gives NaN. One that
    `where` empties gives 0, and one that it leaves from 2 to `ddof` elements gives NaN.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.
        ddof: What is taken from the count n in the divisor: 1 gives the unbiased variance. It must be below the size of
            a slice, unless that is 0 or 1.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `2 * grad * (x - mean) / (n - ddof)`.

    Examples:
        >>> reduce_variance([1e7, 1e7 + 1], ddof=1).tolist()
        0.5
        >>> reduce_variance_bp([1.0, 3.0], 1.0).tolist()
        [-1.0, 1.0]
    """
    return _VARIANCE(x, where, ddof=_as_ddof(ddof, x, axis), **reduced(x, where, axis, keepdims))


@op(x=Values(FLOAT), where=Mask())
def reduce_stdev(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, where: ArrayLike | None = None
) -> Array:
    """Return the square root of `reduce_variance`, even where the variance itself would leave the float range.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.
        ddof: As in `reduce_variance`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad * (x - mean) / ((n - ddof) * stdev)`.

    Kinks:
        Equal values, or a single one, give exactly 0, with gradient 0.

    Examples:
        >>> reduce_stdev([[1.0, 5.0], [0.1, 0.1]], axis=1).tolist()
        [2.0, 0.0]
        >>> abs(reduce_stdev_bp([5.0, 5.0, 5.0], 1.0)).tolist()
        [0.0, 0.0, 0.0]
    """
    return _STDEV(x, where, ddof=_as_ddof(ddof, x, axis), **reduced(x, where, axis, keepdims))
