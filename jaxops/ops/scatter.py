"""Combining updates into rows, or into the slices that tuples of indices address.

The ops that index rows take `updates` of shape `indices.shape + x.shape[1:]`; indices of shape (1, n) or (n, 1) may
also stand for a vector of n. The result has the shape and dtype of `x`. Duplicate indices all take effect.

An index outside its axis, a negative one too, is padding: its update is dropped and has gradient 0. With
`check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import NUMERIC, ArrayLike, Shape
from jaxops.backward import scatter as backward
from jaxops.forward import scatter as forward


def _plan(op: str, x: Array, indices: Array, updates: Array) -> Plan:
    validate.check_rank(op, "x", x, 1)
    validate.check_convertible(op, "updates", updates, x)
    is_vector = indices.ndim == 2 and indices.shape.count(1) == 1
    batch = (indices.size,) if is_vector and updates.ndim == x.ndim > 1 else indices.shape
    reason = f"a row of x's shape {x.shape} for each of the indices, of shape {indices.shape}"
    validate.check_shape(op, "updates", updates, batch + x.shape[1:], reason)
    return Plan({}, x.shape, mesh_axes(x), bounds=x.shape[0], index_shape=(*batch, 1))


def _addressed_sizes(op: str, shape: tuple[int, ...], indices: Array, updates: Array) -> tuple[int, ...]:
    k = validate.tuple_length(op, indices, shape)
    reason = f"a slice of shape {shape} for each tuple of the indices, of shape {indices.shape}"
    validate.check_shape(op, "updates", updates, indices.shape[:-1] + shape[k:], reason)
    return shape[:k]


def _plan_nd(op: str, x: Array, indices: Array, updates: Array) -> Plan:
    validate.check_convertible(op, "updates", updates, x)
    return Plan({}, x.shape, mesh_axes(x), bounds=_addressed_sizes(op, x.shape, indices, updates))


def _plan_into_zeros(op: str, indices: Array, updates: Array, *, shape: Any) -> Plan:
    shape = validate.as_shape(op, "shape", shape)
    bounds = _addressed_sizes(op, shape, indices, updates)
    return Plan({"shape": shape}, shape, (None,) * len(bounds) + mesh_axes(updates)[indices.ndim - 1 :], bounds=bounds)


def _scale(name: str, *, divide: bool) -> Op:
    kernel, rule = partial(forward.scatter_scale, divide=divide), partial(backward.scatter_scale_bp, divide=divide)
    return Op(name, _plan, kernel, rule, NUMERIC)


def _extreme(name: str, *, largest: bool) -> Op:
    kernel = partial(forward.scatter_extreme, largest=largest)
    rule = partial(backward.scatter_extreme_bp, largest=largest)
    return Op(name, _plan, kernel, rule, uses_output=True)


_linear = partial(Op, uses_inputs=False)
_ADD = _linear("scatter_add", _plan, forward.scatter_add, backward.scatter_add_bp, NUMERIC)
_SUB = _linear("scatter_sub", _plan, forward.scatter_sub, backward.scatter_sub_bp, NUMERIC)
_MUL = _scale("scatter_mul", divide=False)
_DIV = _scale("scatter_div", divide=True)
_MAX = _extreme("scatter_max", largest=True)
_MIN = _extreme("scatter_min", largest=False)
_UPD = _linear("scatter_upd", _plan, forward.scatter_upd, backward.scatter_upd_bp, only_moves=True)
_ND_ADD = _linear("scatter_nd_add", _plan_nd, forward.scatter_add, backward.scatter_add_bp, NUMERIC)
_ND_SUB = _linear("scatter_nd_sub", _plan_nd, forward.scatter_sub, backward.scatter_sub_bp, NUMERIC)
_ND_UPDATE = _linear("scatter_nd_update", _plan_nd, forward.scatter_upd, backward.scatter_upd_bp, only_moves=True)
_ND = _linear("scatter_nd", _plan_into_zeros, forward.scatter_nd, backward.scatter_nd_bp, NUMERIC)


def scatter_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add `updates`, of shape `indices.shape + x.shape[1:]`, to the rows of `x` at `indices`.

    Duplicates all count, and an index out of range, or negative, is dropped. Half precision is added in float32.

    Examples:
        >>> scatter_add([0, 0], [1, 1, -1], [1, 2, 4]).tolist()
        [0, 3]
    """
    return _ADD(x, indices, updates, check_indices=check_indices)


def scatter_add_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its rows at `indices`.

    Examples:
        >>> [g.tolist() for g in scatter_add_bp([0.0, 0.0], [1, 5], [0.0, 0.0], [1.0, 2.0])]
        [[1.0, 2.0], [2.0, 0.0]]
    """
    return _ADD.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_sub(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Subtract `updates` from the rows of `x` at `indices`, with shapes and padding as in `scatter_add`.

    Examples:
        >>> scatter_sub([9, 9], [1, 1], [1, 2]).tolist()
        [9, 6]
    """
    return _SUB(x, indices, updates, check_indices=check_indices)


def scatter_sub_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its rows at `indices`.

    Examples:
        >>> [g.tolist() for g in scatter_sub_bp([0.0, 0.0], [1], [0.0], [1.0, 2.0])]
        [[1.0, 2.0], [-2.0]]
    """
    return _SUB.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_mul(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Multiply the rows of `x` at `indices` by `updates`, with shapes and padding as in `scatter_add`.

    Derivatives are exact at duplicates and zeros.

    Examples:
        >>> scatter_mul([1, 2], [1, 1], [3, 4]).tolist()
        [1, 24]
    """
    return _MUL(x, indices, updates, check_indices=check_indices)


def scatter_mul_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: for each, `grad` times the other factors of its row.

    Examples:
        >>> [g.tolist() for g in scatter_mul_bp([2.0], [0, 0], [0.0, 4.0], [1.0])]
        [[0.0], [8.0, 0.0]]
    """
    return _MUL.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_div(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Divide the rows of `x` at `indices` by `updates`, with shapes and padding as in `scatter_add`.

    Integers round towards zero, and an integer divided by 0 is 0.

    Examples:
        >>> scatter_div([-7, 24], [0, 1, 1], [2, 3, 4]).tolist()
        [-3, 2]
    """
    return _DIV(x, indices, updates, check_indices=check_indices)


def scatter_div_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad / divisors`, and `-grad * result / updates`.

    Examples:
        >>> [g.tolist() for g in scatter_div_bp([8.0], [0, 0], [2.0, 4.0], [1.0])]
        [[0.125], [-0.5, -0.25]]
    """
    return _DIV.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_max(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Raise the rows of `x` at `indices` to `updates`, with shapes and padding as in `scatter_add`.

    NaN propagates. `x` and the updates that tie share the gradient evenly; if all are -inf, it is 0.

    Examples:
        >>> scatter_max([5, 0], [0, 1, 1], [1, 2, 3]).tolist()
        [5, 3]
    """
    return _MAX(x, indices, updates, check_indices=check_indices)


def scatter_max_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the maximum.

    Examples:
        >>> [g.tolist() for g in scatter_max_bp([2.0], [0, 0], [2.0, 1.0], [1.0])]
        [[0.5], [0.5, 0.0]]
    """
    return _MAX.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_min(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Lower the rows of `x` at `indices` to `updates`, with shapes and padding as in `scatter_add`.

    NaN propagates. `x` and the updates that tie share the gradient evenly; if all are +inf, it is 0.

    Examples:
        >>> scatter_min([0, 5], [0, 1, 1], [1, 2, 3]).tolist()
        [0, 2]
    """
    return _MIN(x, indices, updates, check_indices=check_indices)


def scatter_min_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, shared among those that equal the minimum.

    Examples:
        >>> [g.tolist() for g in scatter_min_bp([2.0], [0, 0], [1.0, 1.0], [1.0])]
        [[0.0], [0.5, 0.5]]
    """
    return _MIN.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_upd(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Replace the rows of `x` at `indices` by `updates`, with shapes and padding as in `scatter_add`.

    Of duplicates, the last in C order wins on every backend, and alone receives gradient.

    Examples:
        >>> scatter_upd([0, 0], [1, 1, 1], [10, 20, 30]).tolist()
        [0, 30]
    """
    return _UPD(x, indices, updates, check_indices=check_indices)


def scatter_upd_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each row.

    Examples:
        >>> [g.tolist() for g in scatter_upd_bp([0.0, 0.0], [1, 1], [0.0, 0.0], [1.0, 2.0])]
        [[1.0, 0.0], [0.0, 2.0]]
    """
    return _UPD.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_nd_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add `updates` to the slices of `x` that the k-tuples along the last axis of `indices` address.

    `updates` has shape `indices.shape[:-1] + x.shape[k:]`. Duplicates all count, and a tuple with an entry out of range
    is dropped.

    Examples:
        >>> scatter_nd_add([[0, 0]], [[0, 1], [0, 1], [1, 0]], [1, 2, 4]).tolist()
        [[0, 3]]
    """
    return _ND_ADD(x, indices, updates, check_indices=check_indices)


def scatter_nd_add_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and its slices at `indices`.

    Examples:
        >>> [g.tolist() for g in scatter_nd_add_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 2.0]], [2.0]]
    """
    return _ND_ADD.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_nd_sub(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Subtract `updates` from slices of `x`, with shapes and padding as in `scatter_nd_add`.

    Examples:
        >>> scatter_nd_sub([[9, 9]], [[0, 1]], [2]).tolist()
        [[9, 7]]
    """
    return _ND_SUB(x, indices, updates, check_indices=check_indices)


def scatter_nd_sub_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, and minus its slices at `indices`.

    Examples:
        >>> [g.tolist() for g in scatter_nd_sub_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 2.0]], [-2.0]]
    """
    return _ND_SUB.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_nd_update(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Replace slices of `x` by `updates`, with shapes and padding as in `scatter_nd_add`.

    Of duplicates, the last in C order wins on every backend, and alone receives gradient.

    Examples:
        >>> scatter_nd_update([[9, 9]], [[0, 1], [0, 1]], [1, 2]).tolist()
        [[9, 2]]
    """
    return _ND_UPDATE(x, indices, updates, check_indices=check_indices)


def scatter_nd_update_bp(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each slice.

    Examples:
        >>> [g.tolist() for g in scatter_nd_update_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 0.0]], [2.0]]
    """
    return _ND_UPDATE.bp(x, indices, updates, grad, check_indices=check_indices)


def scatter_nd(indices: ArrayLike, updates: ArrayLike, shape: Shape, *, check_indices: bool = False) -> Array:
    """Add `updates` into zeros of the static `shape`, as `scatter_nd_add` would. The dtype is that of `updates`.

    Examples:
        >>> scatter_nd([[2], [0], [2]], [1, 2, 4], (4,)).tolist()
        [2, 0, 5, 0]
    """
    return _ND(indices, updates, shape=shape, check_indices=check_indices)


def scatter_nd_bp(indices: ArrayLike, updates: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> Array:
    """Return the gradient of `updates`: the slices of `grad`, whose shape is that of the result, at `indices`.

    Examples:
        >>> scatter_nd_bp([[2], [7]], [0.0, 0.0], [1.0, 2.0, 3.0]).tolist()
        [3.0, 0.0]
    """
    return _ND.bp(indices, updates, grad, shape=np.shape(grad), check_indices=check_indices)
