"""Identity matrices and diagonals. What lies outside a selected diagonal or band is ignored, even if it is NaN."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Shape
from jaxops.backward import matrix as backward
from jaxops.forward import matrix as forward


def _plan_eye(op: str, *, rows: Any, cols: Any, batch_shape: Any, dtype: Any) -> Plan:
    sizes = validate.as_size(op, "rows", rows), validate.as_size(op, "cols", rows if cols is None else cols)
    shape = validate.as_shape(op, "batch_shape", batch_shape) + sizes
    try:
        known = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{op}: dtype must be a dtype, got {dtype!r}") from None
    validate.check_dtype(op, "the result", known, validate.ANY)
    return Plan({"shape": shape, "dtype": dtype}, shape, (None,) * len(shape))


def _plan_diag(op: str, x: Array) -> Plan:
    return Plan({}, x.shape * 2, mesh_axes(x) + (None,) * x.ndim)


def _plan_diag_part(op: str, x: Array) -> Plan:
    half = x.ndim // 2
    if x.shape != x.shape[:half] * 2:
        raise ValueError(f"{op}: x must have a shape with two equal halves, such as (2, 3, 2, 3), got {x.shape}")
    return Plan({}, x.shape[:half], mesh_axes(x)[:half])


def _plan_matrix_diag(op: str, x: Array) -> Plan:
    validate.check_rank(op, "x", x, 1)
    return Plan({}, (*x.shape, x.shape[-1]), (*mesh_axes(x), None))


def _plan_matrix_diag_part(op: str, x: Array) -> Plan:
    validate.check_rank(op, "x", x, 2)
    return Plan({}, (*x.shape[:-2], min(x.shape[-2:])), (*mesh_axes(x)[:-2], None))


def _plan_matrix_set_diag(op: str, x: Array, diagonal: Array) -> Plan:
    expected = _plan_matrix_diag_part(op, x).shape
    validate.check_shape(op, "diagonal", diagonal, expected, f"the diagonals of x's shape {x.shape}")
    validate.check_convertible(op, "diagonal", diagonal, x)
    return Plan({}, x.shape, mesh_axes(x))


def _plan_matrix_band_part(op: str, x: Array, *, lower: Any, upper: Any) -> Plan:
    validate.check_rank(op, "x", x, 2)
    widths = {"lower": validate.as_int(op, "lower", lower), "upper": validate.as_int(op, "upper", upper)}
    whole = max(x.shape[-2:])
    return Plan({side: whole if n < 0 else min(n, whole) for side, n in widths.items()}, x.shape, mesh_axes(x))


def _plan_trace(op: str, x: Array) -> Plan:
    validate.check_rank(op, "x", x, 2)
    return Plan({}, x.shape[:-2], mesh_axes(x)[:-2])


_selection = partial(Op, uses_inputs=False, only_moves=True)
_EYE = Op("eye", _plan_eye, forward.eye, None)
_DIAG = _selection("diag", _plan_diag, forward.diag, backward.diag_bp)
_DIAG_PART = _selection("diag_part", _plan_diag_part, forward.diag_part, backward.diag_part_bp)
_MATRIX_DIAG = _selection("matrix_diag", _plan_matrix_diag, forward.matrix_diag, backward.matrix_diag_bp)
_MATRIX_DIAG_PART = _selection(
    "matrix_diag_part", _plan_matrix_diag_part, forward.matrix_diag_part, backward.matrix_diag_part_bp
)
_MATRIX_SET_DIAG = _selection(
    "matrix_set_diag", _plan_matrix_set_diag, forward.matrix_set_diag, backward.matrix_set_diag_bp
)
_MATRIX_BAND_PART = _selection(
    "matrix_band_part", _plan_matrix_band_part, forward.matrix_band_part, backward.matrix_band_part_bp
)
_TRACE = Op("trace", _plan_trace, forward.trace, backward.trace_bp, validate.NUMERIC, uses_inputs=False)


def eye(rows: int, cols: int | None = None, *, batch_shape: Shape = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Return identity matrices of shape `(*batch_shape, rows, cols)`; `cols` defaults to `rows`.

    Examples:
        >>> eye(2, 3, batch_shape=(1,), dtype=int).tolist()
        [[[1, 0, 0], [0, 1, 0]]]
    """
    return _EYE(rows=rows, cols=cols, batch_shape=batch_shape, dtype=dtype)


def diag(x: ArrayLike) -> Array:
    """Return an array of shape `x.shape + x.shape` that holds `x[i]` at `[i, i]`, and 0 elsewhere.

    Here i runs over all the indices of `x`. Unlike `numpy.diag`, this never extracts a diagonal; `diag_part` does.

    Examples:
        >>> diag([1, 2]).tolist()
        [[1, 0], [0, 2]]
    """
    return _DIAG(x)


def diag_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return the diagonal of `grad`.

    Examples:
        >>> diag_bp([0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [1.0, 4.0]
    """
    return _DIAG.bp(x, grad)


def diag_part(x: ArrayLike) -> Array:
    """Return the elements `x[i, i]` of an array of shape `s + s`, in shape `s`. It undoes `diag`.

    Examples:
        >>> diag_part([[1, 2], [3, 4]]).tolist()
        [1, 4]
    """
    return _DIAG_PART(x)


def diag_part_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` on the diagonal of zeros shaped like `x`.

    Examples:
        >>> diag_part_bp([[0.0, 0.0], [0.0, 0.0]], [1.0, 2.0]).tolist()
        [[1.0, 0.0], [0.0, 2.0]]
    """
    return _DIAG_PART.bp(x, grad)


def matrix_diag(x: ArrayLike) -> Array:
    """Turn vectors of shape (..., n) into diagonal matrices of shape (..., n, n).

    Examples:
        >>> matrix_diag([[1, 2]]).tolist()
        [[[1, 0], [0, 2]]]
    """
    return _MATRIX_DIAG(x)


def matrix_diag_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return the diagonal of each matrix in `grad`.

    Examples:
        >>> matrix_diag_bp([0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [1.0, 4.0]
    """
    return _MATRIX_DIAG.bp(x, grad)


def matrix_diag_part(x: ArrayLike) -> Array:
    """Return the main diagonals of matrices of shape (..., m, n), in shape (..., min(m, n)).

    Examples:
        >>> matrix_diag_part([[1, 2, 3], [4, 5, 6]]).tolist()
        [1, 5]
    """
    return _MATRIX_DIAG_PART(x)


def matrix_diag_part_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` on the diagonals of zeros shaped like `x`.

    Examples:
        >>> matrix_diag_part_bp([[0.0, 0.0]], [5.0]).tolist()
        [[5.0, 0.0]]
    """
    return _MATRIX_DIAG_PART.bp(x, grad)


def matrix_set_diag(x: ArrayLike, diagonal: ArrayLike) -> Array:
    """Replace the main diagonals of matrices of shape (..., m, n).

    `diagonal` has shape (..., min(m, n)). It is not broadcast, and is converted to the dtype of `x`.

    Examples:
        >>> matrix_set_diag([[1, 2], [3, 4]], [7, 8]).tolist()
        [[7, 2], [3, 8]]
    """
    return _MATRIX_SET_DIAG(x, diagonal)


def matrix_set_diag_bp(x: ArrayLike, diagonal: ArrayLike, grad: ArrayLike) -> tuple[Array, Array]:
    """Return the gradients of `x` and `diagonal`: `grad` off the diagonals, and on them.

    Examples:
        >>> [g.tolist() for g in matrix_set_diag_bp([[0.0, 0.0], [0.0, 0.0]], [0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]])]
        [[[0.0, 2.0], [3.0, 0.0]], [1.0, 4.0]]
    """
    return _MATRIX_SET_DIAG.bp(x, diagonal, grad)


def matrix_band_part(x: ArrayLike, lower: int, upper: int) -> Array:
    """Zero matrices of shape (..., m, n) outside `lower` diagonals below the main one and `upper` above it.

    A negative width keeps that whole triangle.

    Examples:
        >>> matrix_band_part([[1, 2], [3, 4]], -1, 0).tolist()
        [[1, 0], [3, 4]]
    """
    return _MATRIX_BAND_PART(x, lower=lower, upper=upper)


def matrix_band_part_bp(x: ArrayLike, grad: ArrayLike, lower: int, upper: int) -> Array:
    """Return `grad` inside the band, and 0 outside it.

    Examples:
        >>> matrix_band_part_bp([[0.0, 0.0], [0.0, 0.0]], [[1.0, 2.0], [3.0, 4.0]], 0, -1).tolist()
        [[1.0, 2.0], [0.0, 4.0]]
    """
    return _MATRIX_BAND_PART.bp(x, grad, lower=lower, upper=upper)


def trace(x: ArrayLike) -> Array:
    """Sum the main diagonal of each matrix in an array of shape (..., m, n), giving shape (...).

    Unlike `numpy.trace`, this takes the last two axes.

    Examples:
        >>> trace([[[1, 2, 3], [4, 5, 6]]]).tolist()
        [6]
    """
    return _TRACE(x)


def trace_bp(x: ArrayLike, grad: ArrayLike) -> Array:
    """Return `grad` along the diagonals of zeros shaped like `x`.

    Examples:
        >>> trace_bp([[0.0, 0.0], [0.0, 0.0]], 3.0).tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """
    return _TRACE.bp(x, grad)
