"""Positions of extremes.

They take `axis`, `keepdims` and `where` as `reduce_sum` does.

With several axes, or None, a position counts through those axes in C order. The result has JAX's default integer dtype.
An axis of size 0 has no extreme, and is refused. A slice that `where` empties gives 0.
"""

from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.plan import Method, Plan
from jaxops._core.validate import ArrayLike, Axes
from jaxops.forward import arg_extreme as forward
from jaxops.ops._reduction import ANY_X, plan


def _plan(name: str, x: Array, where: Array | None, *, axis: Axes, keepdims: bool) -> Plan:
    if any(x.shape[i] == 0 for i in validate.as_axes(name, axis, x.shape)):
        raise ValueError(f"{name}: axis must not name an axis of size 0, got {axis} for shape {x.shape}")
    return plan(name, x, where, axis=axis, keepdims=keepdims, dtype=int)


_SEARCH = Method(forward.arg_extreme)


@op(_plan, _SEARCH.given(largest=True, absolute=False), ANY_X)
def argmax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the position of the first largest element over `axis`, or of the first NaN.

    Args:
        x: An array of any dtype.
        axis: An int, a sequence of ints, or None for all axes. A position counts through several in C order. None of
            them may have size 0.
        keepdims, where: As in `reduce_sum`.

    Returns:
        Integers of JAX's default dtype, without the reduced axes unless `keepdims`. They have no gradient. A slice that
        `where` empties gives 0.

    Examples:
        >>> argmax([[1, 5, 5], [7, 2, 3]], axis=1).tolist()
        [1, 0]
        >>> argmax([[1, 5, 5], [7, 2, 3]]).tolist()
        3
    """


@op(_plan, _SEARCH.given(largest=False, absolute=False), ANY_X)
def argmin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the position of the first smallest element over `axis`, or of the first NaN.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `argmax`.

    Returns:
        Integers of JAX's default dtype, without the reduced axes unless `keepdims`. They have no gradient.

    Examples:
        >>> argmin([3, 1, 1]).tolist()
        1
    """


@op(_plan, _SEARCH.given(largest=True, absolute=True), ANY_X)
def argamax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the position of the first largest magnitude over `axis`, or of the first NaN.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `argmax`.

    Returns:
        Integers of JAX's default dtype, without the reduced axes unless `keepdims`. They have no gradient.

    Examples:
        >>> argamax([1, -5, 5]).tolist()
        1
    """


@op(_plan, _SEARCH.given(largest=False, absolute=True), ANY_X)
def argamin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """Return the position of the first smallest magnitude over `axis`, or of the first NaN.

    Args:
        x: An array of any dtype.
        axis, keepdims, where: As in `argmax`.

    Returns:
        Integers of JAX's default dtype, without the reduced axes unless `keepdims`. They have no gradient.

    Examples:
        >>> argamin([-5, 1]).tolist()
        1
    """
