"""Scatters.

They combine updates into rows, or into the slices that tuples of indices address.

The ops that index rows take `updates` of shape `indices.shape + x.shape[1:]`; indices of shape (1, n) or (n, 1) may
also stand for a vector of n. With `axis` they index the slices along that, and `updates` has the shape that `gather`
gives. The result has the shape and dtype of `x`. Duplicate indices all take effect.

An index outside its axis, a negative one too, is padding: its update is dropped and has gradient 0. With
`check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.
"""

from functools import partial

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Shape
from jaxops._core.dtypes import NUMERIC, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import scatter as backward
from jaxops.forward import scatter as forward
from jaxops.tangent import scatter as tangent

_into_x = partial(Method, argnums=(0, 2))
_ADD = _into_x(forward.scatter_add, backward.scatter_add_bp, linear=True)
_SUB = _into_x(forward.scatter_sub, backward.scatter_sub_bp, linear=True)
_SCALE = _into_x(forward.scatter_scale, backward.scatter_scale_bp, linear=(0,))
_EXTREME = _into_x(forward.scatter_extreme, backward.scatter_extreme_bp, uses_output=True)
_SET = _into_x(
    forward.scatter_upd, backward.scatter_upd_bp, tangent=tangent.scatter_upd, linear=True, precision="wide rule"
)
_INTO_ZEROS = Method(forward.scatter_nd, backward.scatter_nd_bp, argnums=(1,), linear=True)


def _fitted(method: Method, x: Array, shape: tuple[int, ...], coordinates: tuple[int, ...], in_place: bool) -> Method:
    """A method whose cost follows its updates. `in_place` says that the kernel's does, unless it widens `x`."""
    passes_over_x = not in_place or wide_dtype(x.dtype) != x.dtype
    if not (passes_over_x and forward.touches_few(shape, coordinates)):
        return method
    kernel, rule = partial(forward.on_touched_slices, method.kernel), method.rule
    if rule and method.uses_output:
        rule = partial(backward.with_own_output, method.kernel, rule)
    return _into_x(kernel, rule, linear=method.linear, precision="wide rule")


def _by_rows(
    method: Method, x: Array, indices: Array, updates: Array, axis: int, in_order: bool, *, in_place: bool = True
) -> Array:
    check.rank("x", x, 1)
    axis = check.axis(axis, x.shape)
    check.convertible("updates", updates, x)
    is_vector = indices.ndim == 2 and indices.shape.count(1) == 1
    batch = (indices.size,) if is_vector and updates.ndim == x.ndim > 1 else indices.shape
    part = f"a slice along axis {axis}" if axis else "a row"
    reason = f"{part} of x's shape {x.shape} for each of the indices, of shape {indices.shape}"
    check.shape("updates", updates, x.shape[:axis] + batch + x.shape[axis + 1 :], reason)
    check.in_range(indices=x.shape[axis])
    method = _fitted(method, x, x.shape[axis:], (*batch, 1), in_place)
    if check.flag("indices_are_sorted", in_order) and method in (_ADD, _SUB):
        method = method.but(kernel=partial(method.kernel, in_order=True))
    if axis and method.rule:
        method = method.but(
            kernel=partial(forward.along_axis, method.kernel, axis),
            rule=partial(backward.along_axis, method.rule, axis),
            tangent=method.tangent and partial(method.tangent, axis=axis),
        )
    return method(x, Reshaped(indices, (*batch, 1)), updates, out=Output.like(x, weak=True))


def _check_tuples(shape: tuple[int, ...], indices: Array, updates: Array) -> None:
    k = check.tuple_length(indices, shape)
    reason = f"a slice of shape {shape} for each tuple of the indices, of shape {indices.shape}"
    check.shape("updates", updates, indices.shape[:-1] + shape[k:], reason)
    check.in_range(indices=shape[:k])


def _by_tuples(method: Method, x: Array, indices: Array, updates: Array, *, in_place: bool = True) -> Array:
    check.convertible("updates", updates, x)
    _check_tuples(x.shape, indices, updates)
    return _fitted(method, x, x.shape, indices.shape, in_place)(x, indices, updates, out=Output.like(x, weak=True))


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_add(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Add `updates` to the rows of `x` at `indices`. Duplicates all count.

    Args:
        x: Integers or floats, with one axis or more. Half precision is added in float32.
        indices: Integers of any shape. One outside `[0, x.shape[axis])` is padding: its update is dropped and has
            gradient 0.
        updates: A slice for each index, in shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`. They are
            converted to the dtype of `x`, but floats for an integer `x` are refused.
        axis: The axis that is indexed. Any but the first costs a transpose of `x`.
        indices_are_sorted: A promise, which is not checked, that the indices do not decrease; see `segment_sum`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, and its rows at `indices`.

    Examples:
        >>> scatter_add([0, 0], [1, 1, -1], [1, 2, 4]).tolist()
        [0, 3]
        >>> [g.tolist() for g in scatter_add_bp([0.0, 0.0], [1, 5], [0.0, 0.0], [1.0, 2.0])]
        [[1.0, 2.0], [2.0, 0.0]]
    """
    return _by_rows(_ADD, x, indices, updates, axis, indices_are_sorted)


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_sub(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Subtract `updates` from the rows of `x` at `indices`.

    Args:
        x: Integers or floats, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: What to subtract: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, and minus its rows at `indices`.

    Examples:
        >>> scatter_sub([9, 9], [1, 1], [1, 2]).tolist()
        [9, 6]
        >>> [g.tolist() for g in scatter_sub_bp([0.0, 0.0], [1], [0.0], [1.0, 2.0])]
        [[1.0, 2.0], [-2.0]]
    """
    return _by_rows(_SUB, x, indices, updates, axis, indices_are_sorted)


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_mul(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Multiply the rows of `x` at `indices` by `updates`.

    Derivatives are exact at duplicates and zeros.

    Args:
        x: Integers or floats, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: The factors: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: for each, `grad` times the other factors of its row.

    Examples:
        >>> scatter_mul([1, 2], [1, 1], [3, 4]).tolist()
        [1, 24]
        >>> [g.tolist() for g in scatter_mul_bp([2.0], [0, 0], [0.0, 4.0], [1.0])]
        [[0.0], [8.0, 0.0]]
    """
    return _by_rows(_SCALE.given(divide=False), x, indices, updates, axis, indices_are_sorted, in_place=False)


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_div(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Divide the rows of `x` at `indices` by `updates`.

    Integers round towards zero, and an integer divided by 0 is 0.

    Args:
        x: Integers or floats, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: The divisors: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad / divisors`, and `-grad * result / updates`.

    Kinks:
        A float divisor of 0 is not guarded: the result and the gradients are infinite or NaN there.

    Examples:
        >>> scatter_div([-7, 24], [0, 1, 1], [2, 3, 4]).tolist()
        [-3, 2]
        >>> [g.tolist() for g in scatter_div_bp([8.0], [0, 0], [2.0, 4.0], [1.0])]
        [[0.125], [-0.5, -0.25]]
    """
    return _by_rows(_SCALE.given(divide=True), x, indices, updates, axis, indices_are_sorted, in_place=False)


@op(x=Values(), indices=Index(), updates=Values())
def scatter_max(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Raise the rows of `x` at `indices` to `updates`. NaN propagates.

    Args:
        x: An array of any dtype, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: The contenders: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, shared among those that equal the maximum.

    Kinks:
        `x` and the updates that tie share the gradient evenly. If all are -inf, it is 0.

    Examples:
        >>> scatter_max([5, 0], [0, 1, 1], [1, 2, 3]).tolist()
        [5, 3]
        >>> [g.tolist() for g in scatter_max_bp([2.0], [0, 0], [2.0, 1.0], [1.0])]
        [[0.5], [0.5, 0.0]]
    """
    return _by_rows(_EXTREME.given(largest=True), x, indices, updates, axis, indices_are_sorted)


@op(x=Values(), indices=Index(), updates=Values())
def scatter_min(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Lower the rows of `x` at `indices` to `updates`. NaN propagates.

    Args:
        x: An array of any dtype, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: The contenders: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, shared among those that equal the minimum.

    Kinks:
        `x` and the updates that tie share the gradient evenly. If all are +inf, it is 0.

    Examples:
        >>> scatter_min([0, 5], [0, 1, 1], [1, 2, 3]).tolist()
        [0, 2]
        >>> [g.tolist() for g in scatter_min_bp([2.0], [0, 0], [1.0, 1.0], [1.0])]
        [[0.0], [0.5, 0.5]]
    """
    return _by_rows(_EXTREME.given(largest=False), x, indices, updates, axis, indices_are_sorted)


@op(x=Values(), indices=Index(), updates=Values())
def scatter_upd(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Replace the rows of `x` at `indices` by `updates`.

    Of duplicates, the last in C order wins on every backend, and alone receives gradient.

    Args:
        x: An array of any dtype, with one axis or more.
        indices: Integers of any shape. One out of range, or negative, is dropped.
        updates: The new values: a slice of `x` for each index, as in `scatter_add`.
        axis, indices_are_sorted, check_indices: As in `scatter_add`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each row.

    Examples:
        >>> scatter_upd([0, 0], [1, 1, 1], [10, 20, 30]).tolist()
        [0, 30]
        >>> [g.tolist() for g in scatter_upd_bp([0.0, 0.0], [1, 1], [0.0, 0.0], [1.0, 2.0])]
        [[1.0, 0.0], [0.0, 2.0]]
    """
    return _by_rows(_SET, x, indices, updates, axis, indices_are_sorted, in_place=False)


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_nd_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Add `updates` to the slices of `x` that the k-tuples along the last axis of `indices` address.

    Duplicates all count. The updates are converted as in `scatter_add`.

    Args:
        x: Integers or floats, with k axes or more.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: A slice for each tuple, in shape `indices.shape[:-1] + x.shape[k:]`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, and its slices at `indices`.

    Examples:
        >>> scatter_nd_add([[0, 0]], [[0, 1], [0, 1], [1, 0]], [1, 2, 4]).tolist()
        [[0, 3]]
        >>> [g.tolist() for g in scatter_nd_add_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 2.0]], [2.0]]
    """
    return _by_tuples(_ADD, x, indices, updates)


@op(x=Values(NUMERIC), indices=Index(), updates=Values(NUMERIC))
def scatter_nd_sub(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Subtract `updates` from the slices of `x` that `indices` address, as `scatter_nd_add` adds them.

    Args:
        x: Integers or floats, with k axes or more.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: A slice for each tuple, in shape `indices.shape[:-1] + x.shape[k:]`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, and minus its slices at `indices`.

    Examples:
        >>> scatter_nd_sub([[9, 9]], [[0, 1]], [2]).tolist()
        [[9, 7]]
        >>> [g.tolist() for g in scatter_nd_sub_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 2.0]], [-2.0]]
    """
    return _by_tuples(_SUB, x, indices, updates)


@op(x=Values(), indices=Index(), updates=Values())
def scatter_nd_update(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, *, check_indices: bool = False) -> Array:
    """Replace the slices of `x` that the k-tuples along the last axis of `indices` address by `updates`.

    Of duplicates, the last in C order wins on every backend, and alone receives gradient.

    Args:
        x: An array of any dtype, with k axes or more.
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: A slice for each tuple, in shape `indices.shape[:-1] + x.shape[k:]`.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `updates`: `grad`, for whichever ends up in each slice.

    Examples:
        >>> scatter_nd_update([[9, 9]], [[0, 1], [0, 1]], [1, 2]).tolist()
        [[9, 2]]
        >>> [g.tolist() for g in scatter_nd_update_bp([[0.0, 0.0]], [[0, 1]], [0.0], [[1.0, 2.0]])]
        [[[1.0, 0.0]], [2.0]]
    """
    return _by_tuples(_SET, x, indices, updates, in_place=False)


@op(indices=Index(), updates=Values(NUMERIC))
def scatter_nd(indices: ArrayLike, updates: ArrayLike, shape: Shape, *, check_indices: bool = False) -> Array:
    """Add `updates` into zeros, as `scatter_nd_add` would.

    Args:
        indices: Integers of shape (..., k). A tuple with an entry out of range, or negative, is padding, and is
            dropped.
        updates: Integers or floats of shape `indices.shape[:-1] + shape[k:]`.
        shape: The static shape of the result.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of that shape, in the dtype of `updates`.

    Gradient:
        Return the gradient of `updates`: the slices of `grad`, whose shape is that of the result, at `indices`.

    Examples:
        >>> scatter_nd([[2], [0], [2]], [1, 2, 4], (4,)).tolist()
        [2, 0, 5, 0]
        >>> scatter_nd_bp([[2], [7]], [0.0, 0.0], [1.0, 2.0, 3.0]).tolist()
        [3.0, 0.0]
    """
    shape = check.sizes("shape", shape)
    _check_tuples(shape, indices, updates)
    out = Output(shape, (None,) * indices.shape[-1] + mesh_axes(updates)[indices.ndim - 1 :])
    return _INTO_ZEROS(indices, updates, shape=shape, out=out)
