"""Softmax."""

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops._core.shapes import Output
from jaxops.backward import softmax as backward
from jaxops.forward import softmax as forward

_SOFTMAX = Method(forward.softmax, backward.softmax_bp, uses_inputs=False, uses_output=True)
_LOG_SOFTMAX = Method(forward.log_softmax, backward.log_softmax_bp, residuals=forward.sums, precision="own")


@op(x=Values(FLOAT), where=Mask())
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Normalise `exp(x)` to sum to 1 over `axis`, as `jax.nn.softmax` does, but without its NaN at infinities.

    Args:
        x: Floats. Half precision is computed in float32.
        axis: An int, a sequence of ints, or None for all axes.
        where: Bools that broadcast to the shape of `x`. Where it is False, the result and the gradient are 0, and
            neither `x` nor the upstream gradient is read: a NaN there reaches nothing.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the slice.

    Kinks:
        A slice that is all masked or all -inf gives 0, with gradient 0. Elements at +inf share their slice evenly, and
        have the gradient of equal logits.

    Examples:
        >>> softmax([[3.0, 3.0, float("nan")], [1.0, 2.0, 3.0]], where=[[True, True, False], [False] * 3]).tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
        >>> softmax_bp([3.0, 3.0], [1.0, 0.0]).tolist()
        [0.25, -0.25]
    """
    check.broadcasts("where", where, x.shape)
    return _SOFTMAX(x, where, axes=check.axes(axis, x.shape), out=Output.like(x))


@op(x=Values(FLOAT), where=Mask())
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Return the logarithm of `softmax`, as `jax.nn.log_softmax` does, but without its NaN at infinities.

    Args:
        x: Floats. Half precision is computed in float32.
        axis: An int, a sequence of ints, or None for all axes.
        where: Bools that broadcast to the shape of `x`. Where it is False, the result is -inf and the gradient 0, and
            neither `x` nor the upstream gradient is read.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad - y * s`, where y is the softmax and s sums `grad` over the slice.

    Kinks:
        A slice that is all masked or all -inf gives -inf, with gradient 0.

    Examples:
        >>> log_softmax([0.0, -200.0, float("nan")], where=[True, True, False]).tolist()
        [0.0, -200.0, -inf]
        >>> log_softmax_bp([3.0, 3.0], [1.0, 0.0]).tolist()
        [0.5, -0.5]
    """
    check.broadcasts("where", where, x.shape)
    return _LOG_SOFTMAX(x, where, axes=check.axes(axis, x.shape), out=Output.like(x))
