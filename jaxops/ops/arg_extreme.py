"""Positions of extremes.

They take `axis`, `keepdims` and `where` as `reduce_sum` does.

With several axes, or None, a position counts through those axes in C order. The result has JAX's default integer dtype.
An axis of size 0 has no extreme, and is refused. A slice that `where` empties gives 0.
"""

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops.forward import arg_extreme as forward
from jaxops.ops._reduction import reduced

_SEARCH = Method(forward.arg_extreme)


def _search(x: Array, where: Array | None, axis: Axes, keepdims: bool, *, largest: bool, absolute: bool) -> Array:
    if any(x.shape[i] == 0 for i in check.axes(axis, x.shape)):
        raise ValueError(f"axis must not name an axis of size 0, got {axis} for shape {x.shape}")
    positions = reduced(x, where, axis, keepdims, dtype=int, discrete=True)
    return _SEARCH(x, where, largest=largest, absolute=absolute, **positions)


@op(x=Values(), where=Mask())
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
    return _search(x, where, axis, keepdims, largest=True, absolute=False)


@op(x=Values(), where=Mask())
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
    return _search(x, where, axis, keepdims, largest=False, absolute=False)


@op(x=Values(), where=Mask())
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
    return _search(x, where, axis, keepdims, largest=True, absolute=True)


@op(x=Values(), where=Mask())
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
    return _search(x, where, axis, keepdims, largest=False, absolute=True)
