"""Running sums and products."""

from typing import Any

from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Axes
from jaxops.backward import scan as backward
from jaxops.forward import scan as forward


def _plan(op: str, x: Array, *, axis: Any, exclusive: Any, reverse: Any) -> Plan:
    options = {
        "axes": validate.as_axes(op, axis, x.shape),
        "exclusive": validate.as_flag(op, "exclusive", exclusive),
        "reverse": validate.as_flag(op, "reverse", reverse),
    }
    if axis is None:
        return Plan(options, (x.size,), (*mesh_axes(x), None)[:1], kernel_shape=x.shape)
    return Plan(options, x.shape, mesh_axes(x))


_CUMSUM = Op("cumsum", _plan, forward.cumsum, backward.cumsum_bp, validate.NUMERIC, uses_inputs=False)
_CUMPROD = Op("cumprod", _plan, forward.cumprod, backward.cumprod_bp)


def cumsum(x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Return the running sums along `axis`, in the shape and dtype of `x`.

    Several axes are scanned as one, in C order. None flattens `x`, as in NumPy. `exclusive` leaves each element out of
    its own sum, and `reverse` starts from the end.

    Examples:
        >>> cumsum([1, 2, 3]).tolist()
        [1, 3, 6]
        >>> cumsum([1, 2, 3], exclusive=True, reverse=True).tolist()
        [5, 3, 0]
    """
    return _CUMSUM(x, axis=axis, exclusive=exclusive, reverse=reverse)


def cumsum_bp(
    x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False
) -> Array:
    """Return the running sums of `grad` in the opposite direction.

    Examples:
        >>> cumsum_bp([0.0, 0.0, 0.0], [1.0, 2.0, 3.0]).tolist()
        [6.0, 5.0, 3.0]
    """
    return _CUMSUM.bp(x, grad, axis=axis, exclusive=exclusive, reverse=reverse)


def cumprod(x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Return the running products along `axis`, with the options of `cumsum`.

    Derivatives are exact at zeros. As in NumPy, a running product that overflows or underflows need not recover.

    Examples:
        >>> cumprod([1, 2, 3]).tolist()
        [1, 2, 6]
        >>> cumprod([2, 3, 4], exclusive=True).tolist()
        [1, 2, 6]
    """
    return _CUMPROD(x, axis=axis, exclusive=exclusive, reverse=reverse)


def cumprod_bp(
    x: ArrayLike, grad: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False
) -> Array:
    """Return, for each element, the sum of `grad` times the other factors over the products that hold it.

    Examples:
        >>> cumprod_bp([2.0, 0.0, 3.0], [1.0, 1.0, 1.0]).tolist()
        [1.0, 8.0, 0.0]
    """
    return _CUMPROD.bp(x, grad, axis=axis, exclusive=exclusive, reverse=reverse)
