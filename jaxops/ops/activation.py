"""Activations.

Each has the value of its namesake in `jax.nn`, is smooth, and is right at infinities and in the tails.
"""

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops.backward import activation as backward
from jaxops.forward import activation as forward

_GELU = Method(forward.gelu, backward.gelu_bp)
_SILU = Method(forward.silu, backward.silu_bp)
_SOFTPLUS = Method(forward.softplus, backward.softplus_bp)
_LOG_SIGMOID = Method(forward.log_sigmoid, backward.log_sigmoid_bp)
_MISH = Method(forward.mish, backward.mish_bp)


@op(x=Values(FLOAT))
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """Return `x * cdf(x)` for the standard normal distribution (Hendrycks and Gimpel, 2016).

    Args:
        x: Floats. Half precision is computed in float32.
        approximate: Whether to use the paper's tanh form of the distribution, and not the error function.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad * (cdf(x) + x * pdf(x))`, which is 0 at -inf and `grad` at +inf.

    Examples:
        >>> gelu([-float("inf"), -6.0, 6.0], approximate=False)
        Array([-0.0...e+00, -5.919...e-09,  6.0...e+00], dtype=float32)
        >>> gelu_bp([0.0, 1e20], [1.0, 1.0]).tolist()
        [0.5, 1.0]
    """
    return _GELU(x, approximate=check.flag("approximate", approximate), out=Output.like(x, weak=True))


@op(x=Values(FLOAT))
def silu(x: ArrayLike) -> Array:
    """Return `x * sigmoid(x)`, also called swish (Elfwing et al., 2018).

    Args:
        x: Floats. Half precision is computed in float32.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad * sigmoid(x) * (1 + x * sigmoid(-x))`, which is 0 at -inf and `grad` at +inf.

    Examples:
        >>> silu([-float("inf"), 100.0]).tolist()
        [-0.0, 100.0]
        >>> silu_bp([0.0, float("inf")], [1.0, 1.0]).tolist()
        [0.5, 1.0]
    """
    return _SILU(x, out=Output.like(x, weak=True))


@op(x=Values(FLOAT))
def softplus(x: ArrayLike) -> Array:
    """Return `log(1 + exp(x))`, without overflow.

    Args:
        x: Floats. Half precision is computed in float32.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad * sigmoid(x)`. Its own derivative stays accurate where the sigmoid rounds to 1.

    Examples:
        >>> softplus([-float("inf"), 100.0]).tolist()
        [0.0, 100.0]
        >>> softplus_bp([0.0, 100.0], [1.0, 1.0]).tolist()
        [0.5, 1.0]
    """
    return _SOFTPLUS(x, out=Output.like(x, weak=True))


@op(x=Values(FLOAT))
def log_sigmoid(x: ArrayLike) -> Array:
    """Return `log(sigmoid(x))`, which is `-softplus(-x)`.

    Args:
        x: Floats. Half precision is computed in float32.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad * sigmoid(-x)`.

    Examples:
        >>> log_sigmoid([-200.0]).tolist()
        [-200.0]
        >>> log_sigmoid_bp([0.0, -200.0], [1.0, 1.0]).tolist()
        [0.5, 1.0]
    """
    return _LOG_SIGMOID(x, out=Output.like(x, weak=True))


@op(x=Values(FLOAT))
def mish(x: ArrayLike) -> Array:
    """Return `x * tanh(softplus(x))` (Misra, 2019).

    Args:
        x: Floats. Half precision is computed in float32.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad` times the slope, which is 0 at -inf, 0.6 at 0 and 1 at +inf.

    Examples:
        >>> mish([-float("inf"), 100.0]).tolist()
        [-0.0, 100.0]
        >>> mish_bp([0.0, float("inf")], [5.0, 1.0]).round(5).tolist()
        [3.0, 1.0]
    """
    return _MISH(x, out=Output.like(x, weak=True))
