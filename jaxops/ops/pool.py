"""Pools.

They slide over 1 to 3 spatial axes of an array of shape (batch..., places..., channels), with the arguments of Flax's.

Padding is absent: it never wins, and a window that holds nothing else gives 0. An axis that is shorter than the window,
padding included, has no results.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import FLOAT, is_float
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike
from jaxops._numerics.blocks import is_known
from jaxops.backward import pool as backward
from jaxops.forward import pool as forward
from jaxops.ops._window import Padding, Steps, as_steps, as_window
from jaxops.tangent import pool as tangent
from jaxops.tangent.linear import linear


def _plan(
    name: str, x: Array, *, window_shape: Sequence[int], strides: Steps, padding: Padding, dilation: Steps
) -> Plan:
    if not isinstance(window_shape, tuple) or not 1 <= (rank := len(window_shape)) <= 3:
        raise ValueError(f"{name}: window_shape must hold a size for each of 1 to 3 spatial axes, got {window_shape!r}")
    validate.check_rank(name, "x", x, rank + 1)
    given = {"window_shape": window_shape, "strides": strides, "dilation": dilation}
    sizes, steps, gaps = (as_steps(name, key, value, rank) for key, value in given.items())
    window = as_window(name, x.shape[-1 - rank : -1], sizes, steps, gaps, padding)
    if any(is_known(width) and width < 0 for slide in window.slides for width in (slide.low, slide.high)):
        raise ValueError(f"{name}: padding must be 0 or more, got {padding}")
    return Plan(
        Output((*x.shape[: -1 - rank], *window.outputs, x.shape[-1]), mesh_axes(x), weak=True), {"window": window}
    )


def _plan_average(name: str, x: Array, *, count_include_pad: bool, **options: object) -> Plan:
    plan = _plan(name, x, **options)  # type: ignore[arg-type]
    plan = plan.with_options(count_include_pad=validate.as_flag(name, "count_include_pad", count_include_pad))
    return plan if is_float(x) else dataclasses.replace(plan, dtype=jnp.result_type(float))


def _plan_norm(name: str, x: Array, *, p: float, **options: object) -> Plan:
    if (order := validate.as_tolerance(name, "p", p)) < 1:
        raise ValueError(f"{name}: p must be 1 or more, got {p}")
    return _plan(name, x, **options).with_options(p=order)  # type: ignore[arg-type]


@op(_plan, Method(forward.max_pool, backward.max_pool_bp, tangent=tangent.max_pool, uses_output=True), {"x": Values()})
def max_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    *,
    dilation: Steps = None,
) -> Array:
    """Return the largest element of each window, or NaN if it holds one.

    Args:
        x: An array of shape (batch..., places..., channels), with any number of batch axes.
        window_shape: The size of the window along each of 1 to 3 spatial axes.
        strides: Its step along each axis, or one for all. By default 1, as in Flax, and not the size of the window.
        padding: "VALID" for none; "SAME" or "SAME_LOWER" for `ceil(places / stride)` results, with an odd unit last or
            first; "CAUSAL" for all of it first; an integer; or an integer or a (low, high) pair for each axis.
        dilation: The distance between the window's elements along each axis, or one for all; by default 1.

    Returns:
        An array of shape (batch..., results..., channels), in the dtype of `x`. A window that holds only padding gives
        0.

    Gradient:
        Share `grad` evenly among the largest elements of each window.

    Kinks:
        Ties share the gradient evenly, and a window that is all -inf has gradient 0.

    Examples:
        >>> max_pool([[1], [5], [2], [3]], (2,), 2).tolist()
        [[5], [3]]
        >>> max_pool_bp([[5.0], [5.0], [1.0]], [[1.0]], (3,)).tolist()
        [[0.5], [0.5], [0.0]]
    """


@op(_plan_average, linear(forward.avg_pool, backward.avg_pool_bp), {"x": Values()})
def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    dilation: Steps = None,
) -> Array:
    """Return the mean of each window. One that fits the dtype does not overflow.

    Args:
        x: An array of shape (batch..., places..., channels). Half precision is added in float32.
        window_shape, strides, padding, dilation: As in `max_pool`.
        count_include_pad: Whether padding counts as zeros, or not at all.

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


@op(
    _plan_norm,
    Method(forward.pnorm_pool, backward.pnorm_pool_bp, tangent=tangent.pnorm_pool, uses_output=True),
    {"x": Values(FLOAT)},
)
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
