"""Running sums and products."""

from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import NUMERIC
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Axes
from jaxops.backward import scan as backward
from jaxops.forward import scan as forward


def _plan(name: str, x: Array, *, axis: Axes, exclusive: bool, reverse: bool) -> Plan:
    options = {
        "axes": validate.as_axes(name, axis, x.shape),
        "exclusive": validate.as_flag(name, "exclusive", exclusive),
        "reverse": validate.as_flag(name, "reverse", reverse),
    }
    flat = Output((x.size,), mesh_axes(x)[:1], kernel_shape=x.shape)
    return Plan(flat if axis is None else Output.like(x), options)


@op(_plan, Method(forward.cumsum, backward.cumsum_bp, linear=True), {"x": Values(NUMERIC)})
def cumsum(x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Return the running sums along `axis`, in the shape and dtype of `x`.

    Several axes are scanned as one, in C order. None flattens `x`, as in NumPy. `exclusive` leaves each element out of
    its own sum, and `reverse` starts from the end.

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


@op(_plan, Method(forward.cumprod, backward.cumprod_bp), {"x": Values()})
def cumprod(x: ArrayLike, axis: Axes = None, *, exclusive: bool = False, reverse: bool = False) -> Array:
    """Return the running products along `axis`, with the options of `cumsum`.

    Derivatives are exact at zeros. As in NumPy, a running product that overflows or underflows need not recover.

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
