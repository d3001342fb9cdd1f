"""Matrices of numbers, in two steps: `converted` reads no value, and `floats` scans them all."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._core import convert
from jaxops._core.dtypes import ANY, Dtypes
from jaxops._numerics.basics import MAX_INT32
from jaxops.tsne import _host
from jaxops.tsne._input import checks, frames
from jaxops.tsne._types import Dense, DenseLike, Table, TableLike, is_sparse, namespace


def native(x: object) -> Any:
    """`x` out of any wrapper and, if it is a NumPy or SciPy array, in this machine's byte order."""
    x = checks.unwrapped(x)
    if (is_sparse(x) or isinstance(x, np.ndarray)) and not x.dtype.isnative:
        return x.astype(x.dtype.newbyteorder("="))
    return x


def fetched_if_small(x: Table) -> Table:
    """A concrete table, in NumPy's hands if that is quicker than compiling each of the steps that follow."""
    return np.asarray(x) if isinstance(x, jax.Array) and x.is_fully_addressable and _host.takes(len(x)) else x


def converted(op: str, name: str, x: TableLike, *, min_rows: int = 2) -> Table:
    """Return a matrix of real numbers as a NumPy, JAX or SciPy sparse array, without reading its values."""
    matrix = native(frames.opened(op, x)[0])
    if not (is_sparse(matrix) or isinstance(matrix, jax.Array)):
        if np.ma.is_masked(matrix):
            raise ValueError(f"{op}: {name} must have no masked values; fill or drop them")
        try:
            matrix = native(np.asarray(matrix))
            matrix = np.where(frames.missing(matrix), np.nan, matrix) if matrix.dtype == object else matrix
            matrix = matrix.astype(float) if matrix.dtype == object or matrix.dtype == np.longdouble else matrix
        except (TypeError, ValueError) as error:
            raise ValueError(f"{op}: {name} must be a rectangular table of numbers: {error}") from None
    ANY.check(f"{op}: {name}", matrix.dtype)
    check_matrix(op, name, matrix, min_rows)
    return matrix


def check_matrix(op: str, name: str, x: Table, min_rows: int) -> None:
    if x.ndim != 2:
        hint = "; for one column, use x.reshape(-1, 1)" if x.ndim == 1 else ""
        raise ValueError(f"{op}: {name} must have shape (rows, columns), got {x.shape}{hint}")
    if x.shape[0] < min_rows or x.shape[1] < 1:
        raise ValueError(f"{op}: {name} must have at least {min_rows} row(s) and 1 column, got shape {x.shape}")


def coordinates(op: str, name: str, y: DenseLike, allowed: Dtypes) -> Dense:
    """A map, which is dense and follows the rules for the ops' arrays."""
    array = convert.as_array(f"{op}: {name}", native(y), allowed)
    check_matrix(op, name, array, 2)
    return array


def floats(op: str, name: str, x: Table) -> Table:
    """Return a converted table as finite floats that hold its values; a sparse one as a canonical CSR copy."""
    dtype = np.float32 if x.dtype.itemsize < 4 or x.dtype == np.float32 else np.float64
    if is_sparse(x):
        x = sys.modules["scipy.sparse"].csr_array(x, dtype=dtype, copy=True)
        x.sum_duplicates()
        if x.nnz > MAX_INT32 // 2:
            raise ValueError(f"{op}: {name} must store under 2**30 values, since positions are int32, got {x.nnz:,}")
    else:
        x = x.astype(jax.dtypes.canonicalize_dtype(dtype)) if isinstance(x, jax.Array) else np.asarray(x, dtype)
    require(op, name, x, lambda values: namespace(values).isfinite(values), "finite")
    return x


def require(op: str, name: str, x: Table, test: Callable[[Dense], Dense], quality: str, advice: str = "") -> None:
    """Raise, naming the first element of the matrix that fails the test. Traced values cannot be read, and pass."""
    good = test(x.data if is_sparse(x) else x)
    if convert.is_traced(good) or good.all():
        return
    first = int(good.argmin())
    if is_sparse(x):
        row, column, value = int(np.searchsorted(x.indptr, first, "right")) - 1, x.indices[first], x.data[first]
    else:
        (row, column), value = divmod(first, x.shape[1]), x.ravel()[first]
    raise ValueError(f"{op}: {name} must be {quality}, got {value} at row {row}, column {column}{advice}")
