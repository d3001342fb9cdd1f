"""Pools.

They slide over 1 to 3 spatial axes of an array of shape (batch..., places..., channels), with the arguments of Flax's.

Padding is absent: it never wins, and a window that holds nothing else gives 0. An axis that is shorter than the window,
padding included, has no results.
"""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, is_float
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops._numerics.blocks import is_known
from jaxops._numerics.windows import Window
from jaxops.backward import pool as backward
from jaxops.forward import pool as forward
from jaxops.ops._window import Padding, Steps, as_steps, as_window
from jaxops.tangent import pool as tangent
from jaxops.tangent.linear import linear

_MAX = {
    "share": Method(forward.max_pool, backward.max_pool_bp, tangent=tangent.max_pool, uses_output=True),
    "first": Method(
        forward.first_max_pool,
        backward.first_max_pool_bp,
        tangent=tangent.first_max_pool,
        residuals=forward.winners,
        uses_inputs=False,
    ),
}
_AVERAGE = linear(forward.avg_pool, backward.avg_pool_bp)
_NORM = Method(forward.pnorm_pool, backward.pnorm_pool_bp, tangent=tangent.pnorm_pool, uses_output=True)


def _window(x: Array, window_shape: Sequence[int], strides: Steps, padding: Padding, dilation: Steps) -> Window:
    if not isinstance(window_shape, tuple) or not 1 <= (rank := len(window_shape)) <= 3:
        raise ValueError(f"window_shape must hold a size for each of 1 to 3 spatial axes, got {window_shape!r}")
    check.rank("x", x, rank + 1)
    given = {"window_shape": window_shape, "strides": strides, "dilation": dilation}
    sizes, steps, gaps = (as_steps(name, value, rank) for name, value in given.items())
    window = as_window(x.shape[-1 - rank : -1], sizes, steps, gaps, padding)
    if any(is_known(width) and width < 0 for slide in window.slides for width in (slide.low, slide.high)):
        raise ValueError(f"padding must be 0 or more, got {padding}")
    return window


def _pooled(x: Array, window: Window, dtype: DTypeLike | None = None) -> Output:
    shape = (*x.shape[: -1 - len(window.slides)], *window.outputs, x.shape[-1])
    return Output(shape, mesh_axes(x), dtype=dtype, weak=True)


@op(x=Values())
def max_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    *,
    dilation: Steps = None,
    ties: Literal["share", "first"] = "share",
) -> Array:
    """Return the largest element of each window, or NaN if it holds one.

    Args:
        x: An array of shape (batch..., places..., channels), with any number of batch axes.
        window_shape: The size of the window along each of 1 to 3 spatial axes.
        strides: Its step along each axis, or one for all. By default 1, as in Flax, and not the size of the window.
        padding: "VALID" for none; "SAME" or "SAME_LOWER" for `ceil(places / stride)` results, with an odd unit last or
            first; "CAUSAL" for all of it first; an integer; or an integer or a (low, high) pair for each axis.
        dilation: The distance between the window's elements along each axis, or one for all; by default 1.
        ties: Whether equal maxima share the gradient, or the first in C order takes it, as in `lax` and PyTorch.

    Returns:
        An array of shape (batch..., results..., channels), in the dtype of `x`. A window that holds only padding gives
        0.

    Gradient:
        Share `grad` evenly among the largest elements of each window, or give it to the first of them.

    Kinks:
        By default ties share the gradient evenly, and a window that is all -inf has gradient 0. With "first", the
        derivatives are those of `lax.reduce_window`: such a window has tangent 0 and gives its gradient to its first
        place, and in a window with NaN the winner is the first maximum after the last NaN, or else that NaN.

    Examples:
        >>> max_pool([[1], [5], [2], [3]], (2,), 2).tolist()
        [[5], [3]]
        >>> max_pool_bp([[5.0], [5.0], [1.0]], [[1.0]], (3,)).tolist()
        [[0.5], [0.5], [0.0]]
        >>> max_pool_bp([[5.0], [5.0], [1.0]], [[1.0]], (3,), ties="first").tolist()
        [[1.0], [0.0], [0.0]]
    """
    window = _window(x, window_shape, strides, padding, dilation)
    check.choice("ties", ties, tuple(_MAX))
    return _MAX[ties](x, window=window, out=_pooled(x, window))


@op(x=Values())
def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    dilation: Steps = None,
    divisor: int | None = None,
) -> Array:
    """Return the mean of each window. One that fits the dtype does not overflow.

    Args:
        x: An array of shape (batch..., places..., channels). Half precision is added in float32.
        window_shape, strides, padding, dilation: As in `max_pool`.
        count_include_pad: Whether padding counts as zeros, or not at all.
        divisor: By what to divide each sum in place of its count, as with PyTorch's `divisor_override`. 1 gives sums.

    Returns:
        An array of shape (batch..., results..., channels), in the dtype of `x`. Integers and bools give floats.

    Gradient:
        Return, for each element, the sum of `grad` over the divisor of each window that holds it.

    Examples:
        >>> avg_pool([[2.0], [4.0]], (2,), padding=1, count_include_pad=False).tolist()
        [[2.0], [3.0], [4.0]]
        >>> avg_pool_bp([[0.0], [0.0], [0.0]], [[1.0], [1.0]], (2,)).tolist()
        [[0.5], [1.0], [0.5]]
    """
    window = _window(x, window_shape, strides, padding, dilation)
    out = _pooled(x, window, x.dtype if is_float(x) else jnp.result_type(float))
    count = window.taps if check.flag("count_include_pad", count_include_pad) else None
    if divisor is not None and (count := check.integer("divisor", divisor)) < 1:
        raise ValueError(f"divisor must be 1 or more, got {divisor}")
    return _AVERAGE(x, window=window, divisor=count, out=out)


@op(x=Values(FLOAT))
def pnorm_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    p: float = 2,
    *,
    dilation: Steps = None,
) -> Array:
    """Return `sum(abs(x) ** p) ** (1 / p)` over each window, even where the powers would leave the float range.

    Args:
        x: Floats of shape (batch..., places..., channels).
        window_shape, strides, padding, dilation: As in `max_pool`.
        p: A static, finite number, 1 or more.

    Returns:
        An array of shape (batch..., results..., channels), in the dtype of `x`.

    Gradient:
        Return, for each element, the sum of `grad * sign(x) * (abs(x) / norm) ** (p - 1)` over its windows.

    Kinks:
        The gradient is 0 at each element that is 0, and so in a window of zeros.

    Examples:
        >>> pnorm_pool([[3.0], [-4.0], [0.0], [0.0]], (2,), 2).tolist()
        [[5.0], [0.0]]
        >>> pnorm_pool_bp([[0.0], [-4.0], [0.0], [0.0]], [[1.0], [1.0]], (2,), 2).tolist()
        [[0.0], [-1.0], [0.0], [0.0]]
    """
    if (order := check.tolerance("p", p)) < 1:
        raise ValueError(f"p must be 1 or more, got {p}")
    window = _window(x, window_shape, strides, padding, dilation)
    return _NORM(x, window=window, p=order, out=_pooled(x, window))
