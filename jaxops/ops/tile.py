"""Ops that copy an array. All take any dtype; each element's gradient is the sum over its copies."""

from typing import Any

import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Shape
from jaxops.backward import tile as backward
from jaxops.forward import tile as forward


def _plan_copies(x: Array, shape: tuple[int, ...]) -> Plan:
    return Plan({"shape": shape}, shape, (None,) * (len(shape) - x.ndim) + mesh_axes(x))


def _aligned(op: str, x: Array, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    if len(shape) < x.ndim:
        raise ValueError(f"{op}: shape must have at least the {x.ndim} axes of x's shape {x.shape}, got {shape}")
    return list(zip(x.shape, shape[len(shape) - x.ndim :], strict=True))


def _plan_tile_to_shape(op: str, x: Array, *, shape: Any) -> Plan:
    shape = validate.as_shape(op, "shape", shape)
    if any((target % size if size else target) != 0 for size, target in _aligned(op, x, shape)):
        raise ValueError(f"{op}: shape must end in multiples of x's shape {x.shape}, got {shape}")
    return _plan_copies(x, shape)


def _plan_broadcast_to(op: str, x: Array, *, shape: Any) -> Plan:
    shape = validate.as_shape(op, "shape", shape)
    if any(size not in (1, target) for size, target in _aligned(op, x, shape)):
        raise ValueError(f"{op}: shape must end in x's shape {x.shape}, apart from its sizes of 1, got {shape}")
    return _plan_copies(x, shape)


def _plan_tile(op: str, x: Array, *, reps: Any) -> Plan:
    reps = validate.as_shape(op, "reps", reps)
    rank = max(x.ndim, len(reps))
    sizes, counts = ((1,) * (rank - len(part)) + part for part in (x.shape, reps))
    return _plan_copies(x, tuple(size * count for size, count in zip(sizes, counts, strict=True)))


def _plan_repeat(op: str, x: Array, *, repeats: Any, axis: Any) -> Plan:
    counts = validate.as_shape(op, "repeats", repeats)
    axis = None if axis is None else validate.as_axis(op, axis, x.shape)
    source, i = ((x.size,), 0) if axis is None else (x.shape, axis)
    if len(counts) not in (1, source[i]):
        raise ValueError(f"{op}: repeats must hold one count, or one for each of {source[i]} slices, got {len(counts)}")
    repeats, length = (counts[0], counts[0] * source[i]) if len(counts) == 1 else (counts, sum(counts))
    sharded = (*mesh_axes(x), None)[:1] if axis is None else mesh_axes(x)
    return Plan({"repeats": repeats, "axis": axis}, (*source[:i], length, *source[i + 1 :]), sharded)


_TILE_TO_SHAPE, _TILE, _BROADCAST_TO = (
    Op(name, plan, forward.tile_to_shape, backward.tile_to_shape_bp, uses_inputs=False, only_moves=True)
    for name, plan in (
        ("tile_to_shape", _plan_tile_to_shape),
        ("tile", _plan_tile),
        ("broadcast_to", _plan_broadcast_to),
    )
)
_REPEAT = Op("repeat", _plan_repeat, forward.repeat, backward.repeat_bp, uses_inputs=False, only_moves=True)


def tile_to_shape(x: ArrayLike, shape: Shape) -> Array:
    """Tile `x` until it has `shape`, whose last sizes must be multiples of those of `x`.

    Leading sizes of `shape` are new axes. A size of 1 is broadcast, so this covers `broadcast_to` as well.

    Examples:
        >>> tile_to_shape([1, 2], (2, 4)).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return _TILE_TO_SHAPE(x, shape=shape)


def tile_to_shape_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Sum `grad`, whose shape is the target, over the copies of each element of `x`.

    Examples:
        >>> tile_to_shape_bp([0.0, 0.0], [1.0, 2.0, 3.0, 4.0]).tolist()
        [4.0, 6.0]
    """
    return _TILE_TO_SHAPE.bp(x, grad, shape=np.shape(grad))


def tile(x: ArrayLike, reps: Shape) -> Array:
    """Copy `x` `reps[i]` times along axis i, as `numpy.tile` does.

    The shorter of `reps` and `x.shape` is padded with leading ones. A count of 0 gives an empty axis.

    Examples:
        >>> tile([[1], [2]], (2, 2)).tolist()
        [[1, 1], [2, 2], [1, 1], [2, 2]]
    """
    return _TILE(x, reps=reps)


def tile_bp(x: ArrayLike, grad: ArrayLike, reps: Shape | None = None) -> Array:
    """Sum `grad` over the copies of each element of `x`. `reps`, if given, is checked against its shape.

    Examples:
        >>> tile_bp([0.0, 0.0], [1.0, 2.0, 3.0, 4.0], 2).tolist()
        [4.0, 6.0]
    """
    return tile_to_shape_bp(x, grad) if reps is None else _TILE.bp(x, grad, reps=reps)


def broadcast_to(x: ArrayLike, shape: Shape) -> Array:
    """Broadcast `x` to `shape` by NumPy's rules: add leading axes, and stretch those of size 1.

    Examples:
        >>> broadcast_to([[1], [2]], (2, 3)).tolist()
        [[1, 1, 1], [2, 2, 2]]
    """
    return _BROADCAST_TO(x, shape=shape)


def broadcast_to_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Sum `grad`, whose shape is the target, over the added and the stretched axes.

    Examples:
        >>> broadcast_to_bp([[0.0], [0.0]], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0], [7.0]]
    """
    return _BROADCAST_TO.bp(x, grad, shape=np.shape(grad))


def repeat(x: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Repeat each slice along `axis`, as `numpy.repeat` does; None flattens `x` first.

    `repeats` is static: one count for all slices, or one for each. A count of 0 drops its slice.

    Examples:
        >>> repeat([[1, 2, 3]], [2, 0, 1], axis=1).tolist()
        [[1, 1, 3]]
    """
    return _REPEAT(x, repeats=repeats, axis=axis)


def repeat_bp(x: ArrayLike, grad: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Sum `grad` over the repeats of each slice of `x`.

    Examples:
        >>> repeat_bp([0.0, 0.0, 0.0], [1.0, 2.0, 4.0], [2, 0, 1]).tolist()
        [3.0, 0.0, 4.0]
    """
    return _REPEAT.bp(x, grad, repeats=repeats, axis=axis)
