"""Reading slices by index.

An index outside its axis, a negative one too, is padding: it reads 0 and passes no gradient. With `check_indices=True`,
or inside `jaxops.checking()`, it raises IndexError instead.
"""

from typing import Any

from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike
from jaxops.backward import gather as backward
from jaxops.forward import gather as forward


def _plan(op: str, x: Array, indices: Array, *, axis: Any) -> Plan:
    validate.check_rank(op, "x", x, 1)
    axis = validate.as_axis(op, axis, x.shape)
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    sharded = mesh_axes(x)[:axis] + mesh_axes(indices) + mesh_axes(x)[axis + 1 :]
    return Plan({"axis": axis}, shape, sharded, bounds=x.shape[axis], index_shape=(*indices.shape, 1))


def _plan_nd(op: str, x: Array, indices: Array) -> Plan:
    k = validate.tuple_length(op, indices, x.shape)
    sharded = mesh_axes(indices)[:-1] + mesh_axes(x)[k:]
    return Plan({"axis": 0}, indices.shape[:-1] + x.shape[k:], sharded, bounds=x.shape[:k])


_GATHER = Op("gather", _plan, forward.gather, backward.gather_bp, uses_inputs=False, only_moves=True)
_GATHER_ND = Op("gather_nd", _plan_nd, forward.gather, backward.gather_bp, uses_inputs=False, only_moves=True)


def gather(x: ArrayLike, indices: ArrayLike, axis: int = 0, *, check_indices: bool = False) -> Array:
    """Return the slices of `x` at `indices` along `axis`. An index out of range, or negative, gives 0.

    The result has shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`.

    Examples:
        >>> gather([10, 20, 30], [2, 0, 5, -1]).tolist()
        [30, 10, 0, 0]
    """
    return _GATHER(x, indices, axis=axis, check_indices=check_indices)


def gather_bp(
    x: ArrayLike, indices: ArrayLike, grad: ArrayLike, axis: int = 0, *, check_indices: bool = False
) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its index.

    Examples:
        >>> gather_bp([0.0, 0.0], [1, 1, 5], [1.0, 2.0, 4.0]).tolist()
        [0.0, 3.0]
    """
    return _GATHER.bp(x, indices, grad, axis=axis, check_indices=check_indices)


def gather_nd(x: ArrayLike, indices: ArrayLike, *, check_indices: bool = False) -> Array:
    """Return the slices of `x` that the k-tuples along the last axis of `indices` address.

    The result has shape `indices.shape[:-1] + x.shape[k:]`. A tuple with an entry out of range gives 0.

    Examples:
        >>> gather_nd([[1, 2], [3, 4]], [[1, 0], [0, 2]]).tolist()
        [3, 0]
    """
    return _GATHER_ND(x, indices, check_indices=check_indices)


def gather_nd_bp(x: ArrayLike, indices: ArrayLike, grad: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add each slice of `grad` into zeros shaped like `x`, at its tuple.

    Examples:
        >>> gather_nd_bp([[0.0, 0.0], [0.0, 0.0]], [[1, 0], [1, 0]], [1.0, 2.0]).tolist()
        [[0.0, 0.0], [3.0, 0.0]]
    """
    return _GATHER_ND.bp(x, indices, grad, check_indices=check_indices)
