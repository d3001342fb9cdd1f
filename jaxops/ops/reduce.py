"""Sums, products and extremes.

`axis` is an int, a sequence of ints, or None for all axes; an empty sequence reduces nothing. The reduced axes are
dropped, or kept at size 1 with `keepdims`. The result has the input's dtype, except that sums and products widen bools
and narrow integers as `jax.numpy` does. A `_bp` function takes `grad` with the reduced axes even without `keepdims`.

`where` holds bools that broadcast to the shape of `x`. An element where it is False is absent, even if it holds NaN. A
slice with nothing left gives 0, but 1 for a product and -inf for `reduce_logsumexp`, and has gradient 0.
"""

from jax import Array
from jax.typing import DTypeLike

from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops.backward import reduce as backward
from jaxops.forward import reduce as forward
from jaxops.ops._reduction import extreme, reduced, total
from jaxops.ops.magnitude import AMAX, AMIN, ASUM

ALL_AXES = 2**31 - 1  # libnd4j's INT_MAX

_SUM = Method(forward.reduce_sum, backward.reduce_sum_bp, linear=True)
_MEAN = Method(forward.reduce_mean, backward.reduce_mean_bp, linear=True)
_PROD = Method(forward.reduce_prod, backward.reduce_prod_bp)
_MAX, _MIN = (extreme(largest=largest, absolute=False) for largest in (True, False))
_LOGSUMEXP = Method(forward.reduce_logsumexp, backward.reduce_logsumexp_bp, residuals=forward.exponentials)
# In the order of libnd4j's numbers.
_SAME = {"sum": _SUM, "max": _MAX, "min": _MIN, "prod": _PROD, "asum": ASUM, "amax": AMAX, "amin": AMIN}


@op(x=Values(), where=Mask())
def reduce_sum(
    x: ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Sum over `axis`. An empty sum is 0.

    Args:
        x: An array of any dtype.
        axis: The axes to reduce: an int, a sequence of ints, or None for all. An empty sequence reduces nothing.
        keepdims: Whether the reduced axes stay, at size 1.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent, even if it holds NaN,
            and has gradient 0.
        dtype: That in which to add. By default half precision is added in float32, and bools and narrow integers in the
            default integer dtype, unsigned if they are. An integer one is refused for floats.

    Returns:
        An array in `dtype` or else that of `jnp.sum`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad` at every element of its slice.

    Examples:
        >>> reduce_sum([[1, 2], [3, 4]], axis=1).tolist()
        [3, 7]
        >>> reduce_sum([True, True, True]).tolist()
        3
        >>> reduce_sum_bp([[0.0, 0.0], [0.0, 0.0]], [1.0, 2.0], axis=1).tolist()
        [[1.0, 1.0], [2.0, 2.0]]
    """
    return _SUM(x, where, **total(x, where, axis, keepdims, dtype))


@op(x=Values(FLOAT), where=Mask())
def reduce_mean(
    x: ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Average floats over `axis`, even where their sum would overflow. An empty mean is NaN, or 0 under a `where`.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.
        dtype: The float dtype in which to add, as in `reduce_sum`.

    Returns:
        An array in `dtype` or else that of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad / n` at each of the n elements of its slice.

    Examples:
        >>> reduce_mean([[1.0, 2.0], [3.0, 4.0]], axis=0, keepdims=True).tolist()
        [[2.0, 3.0]]
        >>> reduce_mean_bp([5.0, 7.0], 1.0).tolist()
        [0.5, 0.5]
    """
    return _MEAN(x, where, **total(x, where, axis, keepdims, dtype))


@op(x=Values(), where=Mask())
def reduce_prod(
    x: ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Multiply over `axis`. An empty product is 1.

    Floats cannot overflow or underflow on the way to a result that fits. Derivatives are exact at zeros.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.
        dtype: That in which to multiply, as in `reduce_sum`.

    Returns:
        An array in `dtype` or else that of `jnp.prod`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad` times the product of the other elements of the slice.

    Examples:
        >>> reduce_prod([[1, 2], [3, 4]], axis=1).tolist()
        [2, 12]
        >>> reduce_prod([2.0**100, 2.0**100, 2.0**-100, 2.0**-99]).tolist()
        2.0
        >>> reduce_prod_bp([2.0, 0.0, 3.0], 1.0).tolist()
        [0.0, 6.0, 0.0]
    """
    return _PROD(x, where, **total(x, where, axis, keepdims, dtype))


@op(x=Values(), where=Mask())
def reduce_max(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the largest element over `axis`, or NaN if there is one. An empty maximum is the dtype's lowest value.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`. A slice that `where` empties gives 0.

    Gradient:
        Share `grad` evenly among the largest elements of each slice.

    Kinks:
        Ties share the gradient evenly. A slice that is all -inf has gradient 0.

    Examples:
        >>> reduce_max([[1, 5], [3, 4]], axis=1).tolist()
        [5, 4]
        >>> reduce_max_bp([2.0, 1.0, 2.0], 1.0).tolist()
        [0.5, 0.0, 0.5]
    """
    return _MAX(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_min(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the smallest element over `axis`, or NaN if there is one. An empty minimum is the dtype's top value.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`. A slice that `where` empties gives 0.

    Gradient:
        Share `grad` evenly among the smallest elements of each slice.

    Kinks:
        Ties share the gradient evenly. A slice that is all +inf has gradient 0.

    Examples:
        >>> reduce_min([[1, 5], [3, 4]], axis=1).tolist()
        [1, 3]
        >>> reduce_min_bp([1.0, 1.0, 2.0], 1.0).tolist()
        [0.5, 0.5, 0.0]
    """
    return _MIN(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(FLOAT), where=Mask())
def reduce_logsumexp(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return `log(sum(exp(x)))` of floats over `axis`, without overflow.

    Args:
        x: Floats.
        axis, keepdims, where: As in `reduce_sum`.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims`.

    Gradient:
        Return `grad` times the softmax of each slice.

    Kinks:
        A slice that is empty or all -inf gives -inf, with gradient 0. Elements at +inf share the gradient evenly.

    Examples:
        >>> reduce_logsumexp([[0.0, 0.0], [1000.0, 1000.0]], axis=1)
        Array([6.931...e-01, 1.00069...e+03], dtype=float32)
        >>> reduce_logsumexp_bp([1e8, 1e8], 1.0).tolist()
        [0.5, 0.5]
    """
    return _LOGSUMEXP(x, where, **reduced(x, where, axis, keepdims))


@op(x=Values(), where=Mask())
def reduce_same(
    x: ArrayLike,
    op: str | int,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    old_format: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """Run one of libnd4j's reductions that keep the dtype, by name or by number.

    Args:
        x: An array of any dtype.
        op: "sum" (0), "max" (1), "min" (2), "prod" (3), "asum" (4), "amax" (5) or "amin" (6). Each behaves as the
            function `reduce_NAME` does, except that narrow integers wrap around and a sum of bools is their "or".
        axis: As in `reduce_sum`, and libnd4j's `2**31 - 1` means None.
        keepdims, where: As in `reduce_sum`.
        old_format: Whether, without `keepdims`, a scalar result has shape (1, 1), and a vector has shape (1, n) if axis
            0 was reduced and (n, 1) otherwise.

    Returns:
        An array in the dtype of `x`, without the reduced axes unless `keepdims` or `old_format`.

    Gradient:
        Run the rule of the reduction that `op` names or numbers.

    Kinks:
        Those of the chosen reduction: ties share the gradient evenly, and a magnitude has gradient 0 at 0.

    Examples:
        >>> reduce_same([[1, -5], [3, 4]], "amax", axis=1).tolist()
        [5, 4]
        >>> reduce_same([[1, 2], [3, 4]], 0, axis=1, old_format=True).tolist()
        [[3], [7]]
        >>> reduce_same_bp([2.0, 0.0, 3.0], 1.0, "prod").tolist()
        [0.0, 6.0, 0.0]
    """
    methods = _SAME | dict(enumerate(_SAME.values()))
    if type(op) not in (str, int) or op not in methods:
        raise ValueError(f"op must be one of {', '.join(_SAME)}, or its number from 0 to 6, got {op!r}")
    axis = None if axis in (ALL_AXES, (ALL_AXES,)) else axis
    return methods[op](x, where, **reduced(x, where, axis, keepdims, old_format=old_format))
