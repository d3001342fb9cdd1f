"""Gathers.

An index outside its axis, a negative one too, is padding: it reads 0 and passes no gradient. With `check_indices=True`,
or inside `jaxops.checking()`, it raises IndexError instead.
"""

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import gather as backward
from jaxops.forward import gather as forward

_GATHER = Method(forward.gather, backward.gather_bp, linear=True, precision="own")
_ALONG = Method(forward.take_along_axis, backward.take_along_axis_bp, linear=True, precision="own")


def _gather(x: Array, coordinates: Array | Reshaped, axis: int, out: Output, **options: bool) -> Array:
    return _GATHER.but(batch=Batch((Joins.FIXED, Joins.MAPPED), axis))(x, coordinates, axis=axis, out=out, **options)


@op(x=Values(), indices=Index())
def gather(
    x: ArrayLike, indices: ArrayLike, axis: int = 0, *, indices_are_sorted: bool = False, check_indices: bool = False
) -> Array:
    """Return the slices of `x` at `indices` along `axis`. An index out of range, or negative, gives 0.

    Args:
        x: An array of any dtype, with one axis or more.
        indices: Integers of any shape. One outside `[0, x.shape[axis])` is padding, and passes no gradient.
        axis: The axis that they index.
        indices_are_sorted: A promise, which is not checked, that the indices do not decrease; see `segment_sum`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`, in the dtype of `x`.

    Gradient:
        Add each slice of `grad` into zeros shaped like `x`, at its index.

    Examples:
        >>> gather([10, 20, 30], [2, 0, 5, -1]).tolist()
        [30, 10, 0, 0]
        >>> gather_bp([0.0, 0.0], [1, 1, 5], [1.0, 2.0, 4.0]).tolist()
        [0.0, 3.0]
    """
    check.rank("x", x, 1)
    axis, in_order = check.axis(axis, x.shape), check.flag("indices_are_sorted", indices_are_sorted)
    check.in_range(indices=x.shape[axis])
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    out = Output(shape, mesh_axes(x)[:axis] + mesh_axes(indices) + mesh_axes(x)[axis + 1 :], weak=True)
    return _gather(x, Reshaped(indices, (*indices.shape, 1)), axis, out, in_order=in_order)


@op(x=Values(), indices=Index())
def gather_nd(x: ArrayLike, indices: ArrayLike, *, check_indices: bool = False) -> Array:
    """Return the slices of `x` that the k-tuples along the last axis of `indices` address.

    Args:
        x: An array of any dtype, with k axes or more.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding and gives 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape `indices.shape[:-1] + x.shape[k:]`, in the dtype of `x`.

    Gradient:
        Add each slice of `grad` into zeros shaped like `x`, at its tuple.

    Examples:
        >>> gather_nd([[1, 2], [3, 4]], [[1, 0], [0, 2]]).tolist()
        [3, 0]
        >>> gather_nd_bp([[0.0, 0.0], [0.0, 0.0]], [[1, 0], [1, 0]], [1.0, 2.0]).tolist()
        [[0.0, 0.0], [3.0, 0.0]]
    """
    k = check.tuple_length(indices, x.shape)
    check.in_range(indices=x.shape[:k])
    out = Output(indices.shape[:-1] + x.shape[k:], mesh_axes(indices)[:-1] + mesh_axes(x)[k:], weak=True)
    return _gather(x, indices, 0, out)


@op(x=Values(), indices=Index())
def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None = -1, *, check_indices: bool = False) -> Array:
    """Return the elements of each line of `x` along `axis` at that line's `indices`, as `jnp.take_along_axis` does.

    Args:
        x: An array of any dtype.
        indices: Integers with the rank of `x`, which broadcast with it along the other axes. One out of range is
            padding and gives 0, and unlike in NumPy so does a negative one.
        axis: The axis that they index. None flattens `x`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of the broadcast shape, with the size of `indices` along `axis`, in the dtype of `x`.

    Gradient:
        Add each element of `grad` into zeros shaped like `x`, at its index in its line.

    Examples:
        >>> take_along_axis([[10, 20], [30, 40]], [[1, 1], [0, -1]]).tolist()
        [[20, 20], [30, 0]]
        >>> take_along_axis_bp([[0.0, 0.0]], [[1, 1, 5]], [[1.0, 2.0, 4.0]]).tolist()
        [[0.0, 3.0]]
    """
    sizes, sharded = ((x.size,), (None,)) if axis is None else (x.shape, mesh_axes(x))
    axis = check.axis(0 if axis is None else axis, sizes)
    pairs = list(zip(sizes, indices.shape, strict=False))
    if indices.ndim != len(sizes) or any(i != axis and a != b and 1 not in (a, b) for i, (a, b) in enumerate(pairs)):
        raise ValueError(
            f"indices must have the rank of shape {sizes} and broadcast with it apart from axis {axis}, "
            f"got shape {indices.shape}"
        )
    check.in_range(indices=sizes[axis])
    shape = tuple(b if i == axis or a == 1 else a for i, (a, b) in enumerate(pairs))
    sharded = tuple(own if i == axis else own or sharded[i] for i, own in enumerate(mesh_axes(indices)))
    return _ALONG(Reshaped(x, sizes), indices, axis=axis, shape=shape, out=Output(shape, sharded, weak=True))
