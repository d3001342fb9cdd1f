"""Identities, diagonals and bands.

What lies outside a selected diagonal or band is ignored, even if it is NaN.

As in NumPy, `offset` picks the diagonal that many columns to the right of the main one, or below it if negative.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Shape
from jaxops._core.dtypes import ANY
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import matrix as backward
from jaxops.forward import matrix as forward
from jaxops.tangent.linear import linear

_WIDEST = 2**31 - 1  # a band that covers any matrix

_selection = partial(linear, precision="wide rule")
_EYE = Method(forward.eye)
_DIAG = _selection(forward.diag, backward.diag_bp)
_DIAG_PART = _selection(forward.diag_part, backward.diag_part_bp)
_MATRIX_DIAG = _selection(forward.matrix_diag, backward.matrix_diag_bp)
_MATRIX_DIAG_PART = _selection(forward.matrix_diag_part, backward.matrix_diag_part_bp)
_SET_DIAG = _selection(forward.matrix_set_diag, backward.matrix_set_diag_bp, argnums=(0, 1))
_BAND = _selection(forward.matrix_band_part, backward.matrix_band_part_bp)
_TRACE = linear(forward.trace, backward.trace_bp)


def _as_offset(offset: int) -> int:
    if not abs(offset := check.integer("offset", offset)) < _WIDEST:
        raise ValueError(f"offset must fit an int32, got {offset}")
    return offset


def _matrices_of(x: Array, offset: int) -> Output:
    size = x.shape[-1] + abs(offset)
    return Output((*x.shape[:-1], size, size), (*mesh_axes(x), None), weak=True)


def _diagonals_of(x: Array, offset: int) -> Output:
    return Output((*x.shape[:-2], forward.diagonal_length(x.shape, offset)), (*mesh_axes(x)[:-2], None), weak=True)


@op()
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
    sizes = check.size("rows", rows), check.size("cols", rows if cols is None else cols)
    shape = check.sizes("batch_shape", batch_shape) + sizes
    try:
        known = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a dtype, got {dtype!r}") from None
    ANY.check("the result", known)
    return _EYE(shape=shape, dtype=dtype, out=Output(shape, dtype=known))


@op(x=Values())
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
    if not (offset := _as_offset(offset)):
        return _DIAG(x, out=Output(x.shape * 2, mesh_axes(x) + (None,) * x.ndim, weak=True))
    if x.ndim != 1:
        raise ValueError(f"x must be a vector if there is an offset (see matrix_diag), got shape {x.shape}")
    return _MATRIX_DIAG(x, offset=offset, out=_matrices_of(x, offset))


@op(x=Values())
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
    half = x.ndim // 2
    if x.shape != x.shape[:half] * 2:
        raise ValueError(f"x must have a shape with two equal halves, such as (2, 3, 2, 3), got {x.shape}")
    if not (offset := _as_offset(offset)):
        return _DIAG_PART(x, out=Output(x.shape[:half], mesh_axes(x)[:half], weak=True))
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix if there is an offset (see matrix_diag_part), got shape {x.shape}")
    return _MATRIX_DIAG_PART(x, offset=offset, out=_diagonals_of(x, offset))


@op(x=Values())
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
    check.rank("x", x, 1)
    offset = _as_offset(offset)
    return _MATRIX_DIAG(x, offset=offset, out=_matrices_of(x, offset))


@op(x=Values())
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
    check.rank("x", x, 2)
    offset = _as_offset(offset)
    return _MATRIX_DIAG_PART(x, offset=offset, out=_diagonals_of(x, offset))


@op(x=Values(), diagonal=Values())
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
    check.rank("x", x, 2)
    offset = _as_offset(offset)
    check.shape("diagonal", diagonal, _diagonals_of(x, offset).shape, f"the diagonals of x's shape {x.shape}")
    check.convertible("diagonal", diagonal, x)
    return _SET_DIAG(x, diagonal, offset=offset, out=Output.like(x, weak=True))


@op(x=Values())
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
    check.rank("x", x, 2)
    widths = check.integer("lower", lower), check.integer("upper", upper)
    lower, upper = (width if 0 <= width < _WIDEST else _WIDEST for width in widths)
    return _BAND(x, lower=lower, upper=upper, out=Output.like(x, weak=True))


@op(x=Values())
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
    check.rank("x", x, 2)
    offset, dtype = _as_offset(offset), check.accumulator(x, dtype, widens=True)
    return _TRACE(x, offset=offset, out=Output(x.shape[:-2], mesh_axes(x)[:-2], dtype=dtype))
