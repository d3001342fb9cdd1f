"""Scans.

Running sums and products, and linear recurrences.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import scan as backward
from jaxops.forward import scan as forward
from jaxops.tangent import scan as tangent
from jaxops.tangent.linear import linear

_CUMSUM = linear(forward.cumsum, backward.cumsum_bp)
_CUMPROD = Method(forward.cumprod, backward.cumprod_bp, tangent=tangent.cumprod)
_RECURRENCE = Method(
    forward.linear_recurrence, backward.linear_recurrence_bp, argnums=(0, 1, 2), uses_output=True, precision="own"
)


def _running(method: Method, x: Array, axis: Axes, exclusive: bool, reverse: bool, dtype: DTypeLike | None) -> Array:
    axes = check.axes(axis, x.shape)
    exclusive, reverse = check.flag("exclusive", exclusive), check.flag("reverse", reverse)
    shape, dtype = (x.size,) if axis is None else x.shape, check.accumulator(x, dtype, widens=False)
    out = Output(shape, mesh_axes(x)[: len(shape)], dtype=dtype, kernel_shape=x.shape)
    return method(x, axes=axes, exclusive=exclusive, reverse=reverse, out=out)


@op(x=Values())
def cumsum(
    x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Return the running sums along `axis`.

    Args:
        x: An array of any dtype.
        axis: An int; or a sequence of ints, which are scanned as one axis, in C order. None flattens `x`, as in NumPy.
        exclusive: Whether each element is left out of its own sum.
        reverse: Whether to start from the end.
        dtype: That in which to add. By default, as in `jnp.cumsum`, bools are counted in the default integer dtype,
            and narrow integers keep theirs and may wrap around. Half precision is added in float32.

    Returns:
        An array with the shape of `x`, or a vector if `axis` is None, in `dtype` or else that of `jnp.cumsum`.

    Gradient:
        Return the running sums of `grad` in the opposite direction.

    Examples:
        >>> cumsum([1, 2, 3]).tolist()
        [1, 3, 6]
        >>> cumsum([1, 2, 3], exclusive=True, reverse=True).tolist()
        [5, 3, 0]
        >>> cumsum_bp([0.0, 0.0, 0.0], [1.0, 2.0, 3.0]).tolist()
        [6.0, 5.0, 3.0]
    """
    return _running(_CUMSUM, x, axis, exclusive, reverse, dtype)


@op(x=Values())
def cumprod(
    x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """Return the running products along `axis`.

    Derivatives are exact at zeros. As in NumPy, a running product that overflows or underflows need not recover.

    Args:
        x: An array of any dtype.
        axis, exclusive, reverse: As in `cumsum`.
        dtype: That in which to multiply, as in `cumsum`.

    Returns:
        An array with the shape of `x`, or a vector if `axis` is None, in `dtype` or else that of `jnp.cumprod`.

    Gradient:
        Return, for each element, the sum of `grad` times the other factors over the products that hold it.

    Examples:
        >>> cumprod([1, 2, 3]).tolist()
        [1, 2, 6]
        >>> cumprod([2, 3, 4], exclusive=True).tolist()
        [1, 2, 6]
        >>> cumprod_bp([2.0, 0.0, 3.0], [1.0, 1.0, 1.0]).tolist()
        [1.0, 8.0, 0.0]
    """
    return _running(_CUMPROD, x, axis, exclusive, reverse, dtype)


@op(a=Values(FLOAT), b=Values(FLOAT), initial=Values(FLOAT))
def linear_recurrence(
    a: ArrayLike, b: ArrayLike, *, axis: int = 0, initial: ArrayLike | None = None, reverse: bool = False
) -> Array:
    """Return the states `h[t] = a[t] * h[t - 1] + b[t]` along `axis`, as in linear RNNs and discounted returns.

    Nothing is divided, and no product of gates can overflow on its own. A gate of 0 starts afresh, even after a state
    that is not finite. Where the states are too many to hold, as in Mamba, use `selective_scan`.

    Args:
        a: The gates: floats that broadcast to the shape of `b`.
        b: The inputs. Half precision is carried in float32.
        axis: That of the steps, in `b`.
        initial: The state before the first step, which broadcasts to the shape of `b` without `axis`; by default 0.
        reverse: Whether to start from the end, with `h[t] = a[t] * h[t + 1] + b[t]`.

    Returns:
        An array with the shape of `b`, in the common dtype of the inputs.

    Gradient:
        Return the gradients of `a`, `b` and `initial`, with None for an initial state that is not given.

    Examples:
        >>> linear_recurrence([0.5, 0.0, 0.5], [1.0, 2.0, 3.0]).tolist()
        [1.0, 2.0, 4.0]
        >>> linear_recurrence(0.5, [1.0, 1.0], initial=4.0, reverse=True).tolist()
        [2.5, 3.0]
        >>> linear_recurrence_bp([0.5, 0.0, 0.5], [1.0, 2.0, 3.0], [1.0, 1.0, 1.0])[0].tolist()
        [0.0, 1.5, 2.0]
    """
    axis, reverse = check.axis(axis, b.shape), check.flag("reverse", reverse)
    check.broadcasts("a", a, b.shape)
    check.broadcasts("initial", initial, b.shape[:axis] + b.shape[axis + 1 :])
    state = () if initial is None else (1,) * (b.ndim - 1 - initial.ndim) + initial.shape
    gates, start = Reshaped(a, (1,) * (b.ndim - a.ndim) + a.shape), Reshaped(initial, (*state[:axis], 1, *state[axis:]))
    dtype = jnp.result_type(*(x for x in (a, b, initial) if x is not None))
    out = Output(b.shape, mesh_axes(b), dtype=dtype, weak=True)
    return _RECURRENCE(gates, b, start, axis=axis, reverse=reverse, out=out)
