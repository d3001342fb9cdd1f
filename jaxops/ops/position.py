"""Positions of extremes, with `axis` and `keepdims` as in `jaxops.ops.reduce`.

With several axes, or None, a position counts through those axes in C order. The result has JAX's default integer
dtype. An axis of size 0 has no extreme, and is refused.
"""

from functools import partial
from typing import Any

from jax import Array

from jaxops._core.op import Op, Plan
from jaxops._core.validate import ArrayLike, Axes
from jaxops.forward import reduce as forward
from jaxops.ops._reduction import plan


def _plan(op: str, x: Array, *, axis: Any, keepdims: Any) -> Plan:
    reduction = plan(op, x, axis=axis, keepdims=keepdims)
    if forward.slice_size(x, reduction.options["axes"]) == 0:
        raise ValueError(f"{op}: axis must not name an axis of size 0, got {axis} for shape {x.shape}")
    return reduction


_ARGMAX = Op("argmax", _plan, partial(forward.arg_extreme, largest=True, absolute=False), None)
_ARGMIN = Op("argmin", _plan, partial(forward.arg_extreme, largest=False, absolute=False), None)
_ARGAMAX = Op("argamax", _plan, partial(forward.arg_extreme, largest=True, absolute=True), None)
_ARGAMIN = Op("argamin", _plan, partial(forward.arg_extreme, largest=False, absolute=True), None)


def argmax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the position of the first largest element over `axis`, or of the first NaN.

    Examples:
        >>> argmax([[1, 5, 5], [7, 2, 3]], axis=1).tolist()
        [1, 0]
        >>> argmax([[1, 5, 5], [7, 2, 3]]).tolist()
        3
    """
    return _ARGMAX(x, axis=axis, keepdims=keepdims)


def argmin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the position of the first smallest element over `axis`, or of the first NaN.

    Examples:
        >>> argmin([3, 1, 1]).tolist()
        1
    """
    return _ARGMIN(x, axis=axis, keepdims=keepdims)


def argamax(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the position of the first largest magnitude over `axis`, or of the first NaN.

    Examples:
        >>> argamax([1, -5, 5]).tolist()
        1
    """
    return _ARGAMAX(x, axis=axis, keepdims=keepdims)


def argamin(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Return the position of the first smallest magnitude over `axis`, or of the first NaN.

    Examples:
        >>> argamin([-5, 1]).tolist()
        1
    """
    return _ARGAMIN(x, axis=axis, keepdims=keepdims)
