"""Norms and deviations along axes, with `axis` and `keepdims` as in `jaxops.ops.reduce`.

A result that fits the dtype is not lost to overflow, underflow or cancellation on the way.
"""

from typing import Any

from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.validate import ArrayLike, Axes
from jaxops.backward import reduce as backward
from jaxops.forward import reduce as forward
from jaxops.ops._reduction import extreme, plan


def _plan_deviation(op: str, x: Array, *, axis: Any, keepdims: Any, ddof: Any) -> Plan:
    reduction, ddof = plan(op, x, axis=axis, keepdims=keepdims), validate.as_size(op, "ddof", ddof)
    n = forward.slice_size(x, reduction.options["axes"])
    if ddof > 1 and 1 < n <= ddof:
        raise ValueError(f"{op}: ddof must be below the {n} elements of each slice, got {ddof}")
    return reduction._replace(options={**reduction.options, "ddof": ddof})


_ASUM = Op("reduce_asum", plan, forward.reduce_asum, backward.reduce_asum_bp)
_AMAX = extreme("reduce_amax", largest=True, absolute=True)
_AMIN = extreme("reduce_amin", largest=False, absolute=True)
_NORM1 = _ASUM.renamed("reduce_norm1")
_NORM_MAX = _AMAX.renamed("reduce_norm_max")
_NORM2 = Op("reduce_norm2", plan, forward.reduce_norm2, backward.reduce_norm2_bp, validate.FLOAT)
_SQNORM = Op("reduce_sqnorm", plan, forward.reduce_sqnorm, backward.reduce_sqnorm_bp, validate.FLOAT)
_VARIANCE = Op("reduce_variance", _plan_deviation, forward.reduce_variance, backward.reduce_variance_bp, validate.FLOAT)
_STDEV = Op("reduce_stdev", _plan_deviation, forward.reduce_stdev, backward.reduce_stdev_bp, validate.FLOAT)

LEGACY = (_ASUM, _AMAX, _AMIN)  # the ones that `reduce_same` offers


def reduce_asum(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Sum the magnitudes over `axis`. An empty sum is 0, and so is the gradient at 0.

    Examples:
        >>> reduce_asum([[1, -2], [-3, 4]], axis=1).tolist()
        [3, 7]
    """
    return _ASUM(x, axis=axis, keepdims=keepdims)


def reduce_asum_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return `grad * sign(x)`.

    Examples:
        >>> reduce_asum_bp([-2.0, 0.0, 3.0], 2.0).tolist()
        [-2.0, 0.0, 2.0]
    """
    return _ASUM.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_amax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the largest magnitude over `axis`, or NaN if there is one. An empty slice gives 0.

    Ties share the gradient evenly, and a slice of zeros has gradient 0.

    Examples:
        >>> reduce_amax([1, -5, 3]).tolist()
        5
    """
    return _AMAX(x, axis=axis, keepdims=keepdims)


def reduce_amax_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Share `grad` evenly among the largest magnitudes, with their signs.

    Examples:
        >>> reduce_amax_bp([-2.0, 1.0, 2.0], 1.0).tolist()
        [-0.5, 0.0, 0.5]
    """
    return _AMAX.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_amin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the smallest magnitude over `axis`, or NaN if there is one. An empty slice gives the dtype's top value.

    Ties share the gradient evenly. It is 0 where the result is 0 or infinite.

    Examples:
        >>> reduce_amin([-5, -1, 3]).tolist()
        1
    """
    return _AMIN(x, axis=axis, keepdims=keepdims)


def reduce_amin_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Share `grad` evenly among the smallest magnitudes, with their signs.

    Examples:
        >>> reduce_amin_bp([-1.0, 1.0, 2.0], 1.0).tolist()
        [-0.5, 0.5, 0.0]
    """
    return _AMIN.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_norm1(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the 1-norm over `axis`; the same as `reduce_asum`.

    Examples:
        >>> reduce_norm1([3.0, -4.0]).tolist()
        7.0
    """
    return _NORM1(x, axis=axis, keepdims=keepdims)


def reduce_norm1_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return `grad * sign(x)`, which is 0 at 0.

    Examples:
        >>> reduce_norm1_bp([3.0, -4.0], 1.0).tolist()
        [1.0, -1.0]
    """
    return _NORM1.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_norm2(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the Euclidean norm of floats over `axis`, even where their squares would leave the float range.

    A slice that is empty or all 0 has norm 0 and gradient 0.

    Examples:
        >>> reduce_norm2([[0.0, 0.0], [3.0, 4.0]], axis=1).tolist()
        [0.0, 5.0]
        >>> reduce_norm2([3e20, 4e20])
        Array(5.e+20, dtype=float32)
    """
    return _NORM2(x, axis=axis, keepdims=keepdims)


def reduce_norm2_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return `grad * x / norm`, and 0 where the norm is 0.

    Examples:
        >>> reduce_norm2_bp([[0.0, 0.0], [0.0, -4.0]], [1.0, 1.0], axis=1).tolist()
        [[0.0, 0.0], [0.0, -1.0]]
    """
    return _NORM2.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_norm_max(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the maximum norm over `axis`; the same as `reduce_amax`.

    Examples:
        >>> reduce_norm_max([3.0, -4.0]).tolist()
        4.0
    """
    return _NORM_MAX(x, axis=axis, keepdims=keepdims)


def reduce_norm_max_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Share `grad` evenly among the largest magnitudes of each slice, with their signs.

    Examples:
        >>> reduce_norm_max_bp([3.0, -4.0], 1.0).tolist()
        [0.0, -1.0]
    """
    return _NORM_MAX.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_sqnorm(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Sum the squares of floats over `axis`. An empty sum is 0.

    Examples:
        >>> reduce_sqnorm([3.0, -4.0]).tolist()
        25.0
    """
    return _SQNORM(x, axis=axis, keepdims=keepdims)


def reduce_sqnorm_bp(x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return `2 * grad * x`.

    Examples:
        >>> reduce_sqnorm_bp([3.0, -4.0], 1.0).tolist()
        [6.0, -8.0]
    """
    return _SQNORM.bp(x, grad, axis=axis, keepdims=keepdims)


def reduce_variance(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """Return the squared deviations of floats from their mean over `axis`, summed and divided by `n - ddof`.

    Equal values give exactly 0, and so does a single value whatever `ddof` is. An empty slice gives NaN.

    Examples:
        >>> reduce_variance([1e7, 1e7 + 1], ddof=1).tolist()
        0.5
    """
    return _VARIANCE(x, axis=axis, keepdims=keepdims, ddof=ddof)


def reduce_variance_bp(
    x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0
) -> Array:
    """Return `2 * grad * (x - mean) / (n - ddof)`.

    Examples:
        >>> reduce_variance_bp([1.0, 3.0], 1.0).tolist()
        [-1.0, 1.0]
    """
    return _VARIANCE.bp(x, grad, axis=axis, keepdims=keepdims, ddof=ddof)


def reduce_stdev(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """Return the square root of `reduce_variance`, even where the variance itself would leave the float range.

    Equal values give exactly 0, with gradient 0.

    Examples:
        >>> reduce_stdev([[1.0, 5.0], [0.1, 0.1]], axis=1).tolist()
        [2.0, 0.0]
    """
    return _STDEV(x, axis=axis, keepdims=keepdims, ddof=ddof)


def reduce_stdev_bp(
    x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0
) -> Array:
    """Return `grad * (x - mean) / ((n - ddof) * stdev)`, and 0 where the deviation is 0.

    Examples:
        >>> abs(reduce_stdev_bp([5.0, 5.0, 5.0], 1.0)).tolist()
        [0.0, 0.0, 0.0]
    """
    return _STDEV.bp(x, grad, axis=axis, keepdims=keepdims, ddof=ddof)
