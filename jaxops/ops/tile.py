"""Tiling and repeating.

These ops copy an array of any dtype. Each element's gradient is the sum over its copies.
"""

from functools import partial

import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.op import Call
from jaxops._core.plan import Output, Plan
from jaxops._core.roles import Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Shape
from jaxops.backward import tile as backward
from jaxops.forward import tile as forward
from jaxops.tangent.linear import linear


def _plan_copies(x: Array, shape: tuple[int, ...]) -> Plan:
    return Plan(Output(shape, (None,) * (len(shape) - x.ndim) + mesh_axes(x), weak=True), {"shape": shape})


def _aligned(name: str, x: Array, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    if len(shape) < x.ndim:
        raise ValueError(f"{name}: shape must have at least the {x.ndim} axes of x's shape {x.shape}, got {shape}")
    return list(zip(x.shape, shape[len(shape) - x.ndim :], strict=True))


def _plan_tile_to_shape(name: str, x: Array, *, shape: Shape) -> Plan:
    shape = validate.as_shape(name, "shape", shape)
    if any((target % size if size else target) != 0 for size, target in _aligned(name, x, shape)):
        raise ValueError(f"{name}: shape must end in multiples of x's shape {x.shape}, got {shape}")
    return _plan_copies(x, shape)


def _plan_broadcast_to(name: str, x: Array, *, shape: Shape) -> Plan:
    shape = validate.as_shape(name, "shape", shape)
    if any(size not in (1, target) for size, target in _aligned(name, x, shape)):
        raise ValueError(f"{name}: shape must end in x's shape {x.shape}, apart from its sizes of 1, got {shape}")
    return _plan_copies(x, shape)


def _plan_tile(name: str, x: Array, *, reps: Shape) -> Plan:
    reps = validate.as_shape(name, "reps", reps)
    rank = max(x.ndim, len(reps))
    sizes, counts = ((1,) * (rank - len(part)) + part for part in (x.shape, reps))
    return _plan_copies(x, tuple(size * count for size, count in zip(sizes, counts, strict=True)))


def _plan_repeat(name: str, x: Array, *, repeats: Shape, axis: int | None) -> Plan:
    counts = validate.as_shape(name, "repeats", repeats)
    axis = None if axis is None else validate.as_axis(name, axis, x.shape)
    source, i = ((x.size,), 0) if axis is None else (x.shape, axis)
    if len(counts) not in (1, source[i]):
        raise ValueError(
            f"{name}: repeats must hold one count, or one for each of {source[i]} slices, got {len(counts)}"
        )
    repeats, length = (counts[0], counts[0] * source[i]) if len(counts) == 1 else (counts, sum(counts))
    output = Output((*source[:i], length, *source[i + 1 :]), mesh_axes(x)[: len(source)], weak=True)
    return Plan(output, {"repeats": repeats, "axis": axis})


def _reps_in_grad(call: Call) -> list[int]:
    source, shape = np.shape(call.arrays[0]), np.shape(call.grad)
    return forward.copies_and_sizes(source, (1,) * (len(source) - len(shape)) + shape)[::2]


_copies = partial(linear, precision="wide rule")
_TILE = _copies(forward.tile_to_shape, backward.tile_to_shape_bp)


@op(_plan_tile_to_shape, _TILE, {"x": Values()}, implied={"shape": Call.shape_of_grad})
def tile_to_shape(x: ArrayLike, shape: Shape) -> Array:
    """Tile `x` until it has `shape`, whose last sizes must be multiples of those of `x`.

    A size of 1 is broadcast, so this covers `broadcast_to` as well.

    Args:
        x: An array of any dtype.
        shape: The static shape of the result. Its leading sizes are new axes.

    Returns:
        An array of that shape, in the dtype of `x`.

    Gradient:
        Sum `grad`, whose shape is the target, over the copies of each element of `x`.

    Examples:
        >>> tile_to_shape([1, 2], (2, 4)).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
        >>> tile_to_shape_bp([0.0, 0.0], [1.0, 2.0, 3.0, 4.0]).tolist()
        [4.0, 6.0]
    """


@op(_plan_tile, _TILE, {"x": Values()}, implied={"reps": _reps_in_grad})
def tile(x: ArrayLike, reps: Shape) -> Array:
    """Copy `x` `reps[i]` times along axis i, as `numpy.tile` does.

    Args:
        x: An array of any dtype.
        reps: A static count for each axis. The shorter of `reps` and `x.shape` is padded with leading ones, and a count
            of 0 gives an empty axis.

    Returns:
        An array whose sizes are those of `x` times `reps`, in the dtype of `x`.

    Gradient:
        Sum `grad` over the copies of each element of `x`. `reps`, if given, is checked against its shape.

    Examples:
        >>> tile([[1], [2]], (2, 2)).tolist()
        [[1, 1], [2, 2], [1, 1], [2, 2]]
        >>> tile_bp([0.0, 0.0], [1.0, 2.0, 3.0, 4.0], 2).tolist()
        [4.0, 6.0]
    """


@op(_plan_broadcast_to, _TILE, {"x": Values()}, implied={"shape": Call.shape_of_grad})
def broadcast_to(x: ArrayLike, shape: Shape) -> Array:
    """Broadcast `x` to `shape` by NumPy's rules: add leading axes, and stretch those of size 1.

    Args:
        x: An array of any dtype.
        shape: The static shape of the result.

    Returns:
        An array of that shape, in the dtype of `x`.

    Gradient:
        Sum `grad`, whose shape is the target, over the added and the stretched axes.

    Examples:
        >>> broadcast_to([[1], [2]], (2, 3)).tolist()
        [[1, 1, 1], [2, 2, 2]]
        >>> broadcast_to_bp([[0.0], [0.0]], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0], [7.0]]
    """


@op(_plan_repeat, _copies(forward.repeat, backward.repeat_bp), {"x": Values()})
def repeat(x: ArrayLike, repeats: Shape, axis: int | None = None) -> Array:
    """Repeat each slice along `axis`, as `numpy.repeat` does.

    Args:
        x: An array of any dtype.
        repeats: Static counts: one for all slices, or one for each. A count of 0 drops its slice.
        axis: That of the slices. None flattens `x` first.

    Returns:
        An array with the dtype of `x`, and with its shape but for the total of the counts along `axis`.

    Gradient:
        Sum `grad` over the repeats of each slice of `x`.

    Examples:
        >>> repeat([[1, 2, 3]], [2, 0, 1], axis=1).tolist()
        [[1, 1, 3]]
        >>> repeat_bp([0.0, 0.0, 0.0], [1.0, 2.0, 4.0], [2, 0, 1]).tolist()
        [3.0, 0.0, 4.0]
    """
