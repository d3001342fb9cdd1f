"""Activations.

Each has the value of its namesake in `jax.nn`, is smooth, and is right at infinities and in the tails.
"""

from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import FLOAT
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Values
from jaxops._core.validate import ArrayLike
from jaxops.backward import activation as backward
from jaxops.forward import activation as forward

_X = {"x": Values(FLOAT)}


def _plan(name: str, x: Array, **flags: bool) -> Plan:
    return Plan(Output.like(x, weak=True), {key: validate.as_flag(name, key, flag) for key, flag in flags.items()})


@op(_plan, Method(forward.gelu, backward.gelu_bp), _X)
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


@op(_plan, Method(forward.silu, backward.silu_bp), _X)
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


@op(_plan, Method(forward.softplus, backward.softplus_bp), _X)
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


@op(_plan, Method(forward.log_sigmoid, backward.log_sigmoid_bp), _X)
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


@op(_plan, Method(forward.mish, backward.mish_bp), _X)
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
