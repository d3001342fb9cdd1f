"""Identities, diagonals and bands.

What lies outside a selected diagonal or band is ignored, even if it is NaN.

As in NumPy, `offset` picks the diagonal that many columns to the right of the main one, or below it if negative.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import ANY
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Shape
from jaxops.backward import matrix as backward
from jaxops.forward import matrix as forward
from jaxops.tangent.linear import linear

_WIDEST = 2**31 - 1  # a band that covers any matrix


def _plan_eye(name: str, *, rows: int, cols: int | None, batch_shape: Shape, dtype: DTypeLike) -> Plan:
    sizes = validate.as_size(name, "rows", rows), validate.as_size(name, "cols", rows if cols is None else cols)
    shape = validate.as_shape(name, "batch_shape", batch_shape) + sizes
    try:
        known = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{name}: dtype must be a dtype, got {dtype!r}") from None
    validate.check_dtype(name, "the result", known, ANY)
    return Plan(Output(shape, dtype=known), {"shape": shape, "dtype": dtype})


def _as_offset(name: str, offset: int) -> int:
    if not abs(offset := validate.as_int(name, "offset", offset)) < _WIDEST:
        raise ValueError(f"{name}: offset must fit an int32, got {offset}")
    return offset


def _plan_diag(name: str, x: Array, *, offset: int) -> Plan:
    if not _as_offset(name, offset):
        return Plan(Output(x.shape * 2, mesh_axes(x) + (None,) * x.ndim, weak=True))
    if x.ndim != 1:
        raise ValueError(f"{name}: x must be a vector if there is an offset (see matrix_diag), got shape {x.shape}")
    return dataclasses.replace(_plan_matrix_diag(name, x, offset=offset), method=_MATRIX_DIAG)


def _plan_diag_part(name: str, x: Array, *, offset: int) -> Plan:
    half = x.ndim // 2
    if x.shape != x.shape[:half] * 2:
        raise ValueError(f"{name}: x must have a shape with two equal halves, such as (2, 3, 2, 3), got {x.shape}")
    if not _as_offset(name, offset):
        return Plan(Output(x.shape[:half], mesh_axes(x)[:half], weak=True))
    if x.ndim != 2:
        raise ValueError(
            f"{name}: x must be a matrix if there is an offset (see matrix_diag_part), got shape {x.shape}"
        )
    return dataclasses.replace(_plan_matrix_diag_part(name, x, offset=offset), method=_MATRIX_DIAG_PART)


def _plan_matrix_diag(name: str, x: Array, *, offset: int) -> Plan:
    validate.check_rank(name, "x", x, 1)
    size = x.shape[-1] + abs(offset := _as_offset(name, offset))
    return Plan(Output((*x.shape[:-1], size, size), (*mesh_axes(x), None), weak=True), {"offset": offset})


def _plan_matrix_diag_part(name: str, x: Array, *, offset: int) -> Plan:
    validate.check_rank(name, "x", x, 2)
    length = forward.diagonal_length(x.shape, offset := _as_offset(name, offset))
    return Plan(Output((*x.shape[:-2], length), (*mesh_axes(x)[:-2], None), weak=True), {"offset": offset})


def _plan_matrix_set_diag(name: str, x: Array, diagonal: Array, *, offset: int) -> Plan:
    part = _plan_matrix_diag_part(name, x, offset=offset)
    validate.check_shape(name, "diagonal", diagonal, part.outputs.shape, f"the diagonals of x's shape {x.shape}")
    validate.check_convertible(name, "diagonal", diagonal, x)
    return Plan(Output.like(x, weak=True), part.options)


def _plan_matrix_band_part(name: str, x: Array, *, lower: int, upper: int) -> Plan:
    validate.check_rank(name, "x", x, 2)
    widths = {"lower": validate.as_int(name, "lower", lower), "upper": validate.as_int(name, "upper", upper)}
    return Plan(Output.like(x, weak=True), {side: n if 0 <= n < _WIDEST else _WIDEST for side, n in widths.items()})


def _plan_trace(name: str, x: Array, *, offset: int, dtype: DTypeLike | None) -> Plan:
    validate.check_rank(name, "x", x, 2)
    output, options = Output(x.shape[:-2], mesh_axes(x)[:-2]), {"offset": _as_offset(name, offset)}
    return Plan(output, options, dtype=validate.as_accumulator(name, x, dtype, widens=True))


_selection = partial(linear, precision="wide rule")
_MATRIX_DIAG = _selection(forward.matrix_diag, backward.matrix_diag_bp)
_MATRIX_DIAG_PART = _selection(forward.matrix_diag_part, backward.matrix_diag_part_bp)
_X = {"x": Values()}


@op(_plan_eye, Method(forward.eye), {})
def eye(rows: int, cols: int | None = None, *, batch_shape: Shape = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Return identity matrices.

    Args:
        rows: The number of rows. All the arguments are static.
        cols: The number of columns; by default `rows`.
        batch_shape: The sizes of leading axes, along which the matrix is repeated.
        dtype: A bool, integer or float dtype.

    Returns:
        An array of shape `(*batch_shape, rows, cols)`.

    Examples:
        >>> eye(2, 3, batch_shape=(1,), dtype=int).tolist()
        [[[1, 0, 0], [0, 1, 0]]]
    """


@op(_plan_diag, _selection(forward.diag, backward.diag_bp), _X)
def diag(x: ArrayLike, *, offset: int = 0) -> Array:
    """Return an array of shape `x.shape + x.shape` that holds `x[i]` at `[i, i]`, and 0 elsewhere.

    Here i runs over all the indices of `x`. Unlike `numpy.diag`, this never extracts a diagonal; `diag_part` does.

    Args:
        x: An array of any dtype.
        offset: For a vector only, the diagonal to fill, as in `matrix_diag`.

    Returns:
        An array in the dtype of `x`. An offset adds `abs(offset)` rows and columns to it.

    Gradient:
        Return the diagonal of `grad`.

    Examples:
        >>> diag([1, 2]).tolist()
        [[1, 0], [0, 2]]
        >>> diag_bp([0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [1.0, 4.0]
    """


@op(_plan_diag_part, _selection(forward.diag_part, backward.diag_part_bp), _X)
def diag_part(x: ArrayLike, *, offset: int = 0) -> Array:
    """Return the elements `x[i, i]` of an array of shape `s + s`, in shape `s`. It undoes `diag`.

    Args:
        x: An array of any dtype whose shape has two equal halves, such as (2, 3, 2, 3).
        offset: For a matrix only, the diagonal to read, as in `matrix_diag_part`.

    Returns:
        An array of shape `s`, less what an offset cuts off, in the dtype of `x`.

    Gradient:
        Return `grad` on the diagonal of zeros shaped like `x`.

    Examples:
        >>> diag_part([[1, 2], [3, 4]]).tolist()
        [1, 4]
        >>> diag_part_bp([[0.0, 0.0], [0.0, 0.0]], [1.0, 2.0]).tolist()
        [[1.0, 0.0], [0.0, 2.0]]
    """


@op(_plan_matrix_diag, _MATRIX_DIAG, _X)
def matrix_diag(x: ArrayLike, *, offset: int = 0) -> Array:
    """Turn vectors of shape (..., n) into diagonal matrices of shape (..., n, n).

    Args:
        x: Vectors of shape (..., n), of any dtype.
        offset: How far above the main diagonal they lie, or below it if negative.

    Returns:
        An array of shape (..., k, k), where k is `n + abs(offset)`, in the dtype of `x`.

    Gradient:
        Return the diagonal of each matrix in `grad`.

    Examples:
        >>> matrix_diag([[1, 2]]).tolist()
        [[[1, 0], [0, 2]]]
        >>> matrix_diag_bp([0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [1.0, 4.0]
    """


@op(_plan_matrix_diag_part, _MATRIX_DIAG_PART, _X)
def matrix_diag_part(x: ArrayLike, *, offset: int = 0) -> Array:
    """Return the main diagonals of matrices of shape (..., m, n), in shape (..., min(m, n)).

    Args:
        x: Matrices of shape (..., m, n), of any dtype.
        offset: Which diagonals to read: those that far above the main one, or below it if negative.

    Returns:
        An array of shape (..., length of that diagonal), in the dtype of `x`. A diagonal outside the matrix is empty.

    Gradient:
        Return `grad` on the diagonals of zeros shaped like `x`.

    Examples:
        >>> matrix_diag_part([[1, 2, 3], [4, 5, 6]]).tolist()
        [1, 5]
        >>> matrix_diag_part_bp([[0.0, 0.0]], [5.0]).tolist()
        [[5.0, 0.0]]
    """


@op(
    _plan_matrix_set_diag, _selection(forward.matrix_set_diag, backward.matrix_set_diag_bp), _X | {"diagonal": Values()}
)
def matrix_set_diag(x: ArrayLike, diagonal: ArrayLike, *, offset: int = 0) -> Array:
    """Replace the main diagonals of matrices of shape (..., m, n), or those at `offset`.

    Args:
        x: Matrices of shape (..., m, n), of any dtype.
        diagonal: The new diagonals, in the shape that `matrix_diag_part` gives. They are not broadcast, and are
            converted to the dtype of `x`.
        offset: How far above the main diagonal they lie, or below it if negative.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `diagonal`: `grad` off the diagonals, and on them.

    Examples:
        >>> matrix_set_diag([[1, 2], [3, 4]], [7, 8]).tolist()
        [[7, 2], [3, 8]]
        >>> [g.tolist() for g in matrix_set_diag_bp([[0.0, 0.0], [0.0, 0.0]], [0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]])]
        [[[0.0, 2.0], [3.0, 0.0]], [1.0, 4.0]]
    """


@op(_plan_matrix_band_part, _selection(forward.matrix_band_part, backward.matrix_band_part_bp), _X)
def matrix_band_part(x: ArrayLike, lower: int, upper: int) -> Array:
    """Zero matrices of shape (..., m, n) outside `lower` diagonals below the main one and `upper` above it.

    Args:
        x: Matrices of shape (..., m, n), of any dtype.
        lower: How many diagonals to keep below the main one. It is static, and a negative number keeps all.
        upper: The same above it.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return `grad` inside the band, and 0 outside it.

    Examples:
        >>> matrix_band_part([[1, 2], [3, 4]], -1, 0).tolist()
        [[1, 0], [3, 4]]
        >>> matrix_band_part_bp([[0.0, 0.0], [0.0, 0.0]], [[1.0, 2.0], [3.0, 4.0]], 0, -1).tolist()
        [[1.0, 2.0], [0.0, 4.0]]
    """


@op(_plan_trace, linear(forward.trace, backward.trace_bp), _X)
def trace(x: ArrayLike, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Sum the main diagonal of each matrix in an array of shape (..., m, n), giving shape (...).

    Unlike `numpy.trace`, this takes the last two axes.

    Args:
        x: Matrices of shape (..., m, n).
        offset: Which diagonal to sum, as in `matrix_diag_part`.
        dtype: That in which to add, as in `reduce_sum`.

    Returns:
        An array of shape (...), in `dtype` or else that of `jnp.trace`.

    Gradient:
        Return `grad` along the diagonals of zeros shaped like `x`.

    Examples:
        >>> trace([[[1, 2, 3], [4, 5, 6]]]).tolist()
        [6]
        >>> trace_bp([[0.0, 0.0], [0.0, 0.0]], 3.0).tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """
