"""Tiling and repeating.

These ops copy an array of any dtype. Each element's gradient is the sum over its copies.
"""

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Shape
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import tile as backward
from jaxops.forward import tile as forward
from jaxops.tangent.linear import linear

_TILE = linear(forward.tile_to_shape, backward.tile_to_shape_bp, precision="wide rule")
_REPEAT = linear(forward.repeat, backward.repeat_bp, precision="wide rule")


def _copied(x: Array, shape: tuple[int, ...]) -> Array:
    return _TILE(x, shape=shape, out=Output(shape, (None,) * (len(shape) - x.ndim) + mesh_axes(x), weak=True))


def _aligned(x: Array, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    if len(shape) < x.ndim:
        raise ValueError(f"shape must have at least the {x.ndim} axes of x's shape {x.shape}, got {shape}")
    return list(zip(x.shape, shape[len(shape) - x.ndim :], strict=True))


@op(x=Values())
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
    shape = check.sizes("shape", shape)
    if any((target % size if size else target) != 0 for size, target in _aligned(x, shape)):
        raise ValueError(f"shape must end in multiples of x's shape {x.shape}, got {shape}")
    return _copied(x, shape)


@op(x=Values())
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
    reps = check.sizes("reps", reps)
    rank = max(x.ndim, len(reps))
    sizes, counts = ((1,) * (rank - len(part)) + part for part in (x.shape, reps))
    return _copied(x, tuple(size * count for size, count in zip(sizes, counts, strict=True)))


@op(x=Values())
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
    shape = check.sizes("shape", shape)
    if any(size not in (1, target) for size, target in _aligned(x, shape)):
        raise ValueError(f"shape must end in x's shape {x.shape}, apart from its sizes of 1, got {shape}")
    return _copied(x, shape)


@op(x=Values())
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
    counts = check.sizes("repeats", repeats)
    axis = None if axis is None else check.axis(axis, x.shape)
    source, i = ((x.size,), 0) if axis is None else (x.shape, axis)
    if len(counts) not in (1, source[i]):
        raise ValueError(f"repeats must hold one count, or one for each of {source[i]} slices, got {len(counts)}")
    repeats, length = (counts[0], counts[0] * source[i]) if len(counts) == 1 else (counts, sum(counts))
    out = Output((*source[:i], length, *source[i + 1 :]), mesh_axes(x)[: len(source)], weak=True)
    return _REPEAT(x, repeats=repeats, axis=axis, out=out)
