"""Checks of the arguments of the t-SNE functions."""

import math
import numbers
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import validate
from jaxops._core.dtypes import ANY
from jaxops._numerics.rows import MAX_INT32


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def warn(message: str) -> None:
    """Warn, pointing at the caller's line outside this package."""
    package, frame, level = str(Path(__file__).parent), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def count(op: str, name: str, value: Any, minimum: int) -> int:
    value = validate.as_int(op, name, value)
    if value < minimum:
        raise ValueError(f"{op}: {name} must be {minimum} or more, got {value}")
    return value


def number(op: str, name: str, value: Any, *, above: float | None = None, within: Any = (0, math.inf)) -> float:
    """A finite real number, either greater than `above` or in the closed range `within`."""
    value = validate.as_static(op, name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    result, (low, high) = float(value), within
    if not (math.isfinite(result) and (low <= result <= high if above is None else result > above)):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(
            f"{op}: {name} must be finite and {bounds if above is None else f'above {above}'}, got {value}"
        )
    return result


def choice(op: str, name: str, value: Any, allowed: Collection[str]) -> str:
    if not (isinstance(value, str) and value in allowed):
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, allowed))}, got {value!r:.60}")
    return value


def edge_count(op: str, rows: int, k: int, devices: int = 1) -> None:
    """Both directions of every edge are numbered in int32, and a device of a mesh also receives others' edges."""
    limit = MAX_INT32 // (2 if devices == 1 else 4) * devices
    if rows * k > limit:
        raise ValueError(
            f"{op}: {rows:,} rows with {k} neighbours each are {rows * k:,} edges, and int32 positions allow {limit:,} "
            f"on {devices} device(s); use fewer neighbours (a lower perplexity) or more devices"
        )


def table(op: str, name: str, x: Any, *, min_rows: int = 2) -> Any:
    """Return a matrix of real numbers as a NumPy, JAX or SciPy sparse array, without reading its values."""
    if not (is_sparse(x) or isinstance(x, jax.Array)):
        if np.ma.is_masked(x):
            raise ValueError(f"{op}: {name} must have no masked values; fill or drop them")
        try:
            x = np.asarray(x)
            x = x.astype(float) if x.dtype == object or x.dtype == np.longdouble else x
        except (TypeError, ValueError) as error:
            raise ValueError(f"{op}: {name} must be a rectangular table of numbers: {error}") from None
    validate.check_dtype(op, name, x.dtype, ANY)
    if x.ndim != 2:
        hint = "; for one column, use x.reshape(-1, 1)" if x.ndim == 1 else ""
        raise ValueError(f"{op}: {name} must have shape (rows, columns), got {x.shape}{hint}")
    if x.shape[0] < min_rows or x.shape[1] < 1:
        raise ValueError(f"{op}: {name} must have at least {min_rows} row(s) and 1 column, got shape {x.shape}")
    return x


def floats(op: str, name: str, x: Any) -> Any:
    """Return a `table` as finite floats that hold its values; a sparse one as a canonical CSR copy."""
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


def require(op: str, name: str, x: Any, test: Any, quality: str) -> None:
    """Raise, naming the first element of the matrix that fails the test. Traced values cannot be read, and pass."""
    good = test(x.data if is_sparse(x) else x)
    if validate.is_traced(good) or good.all():
        return
    first = int(good.argmin())
    if is_sparse(x):
        row, column, value = np.searchsorted(x.indptr, first, "right") - 1, x.indices[first], x.data[first]
    else:
        (row, column), value = divmod(first, x.shape[1]), x.ravel()[first]
    raise ValueError(f"{op}: {name} must be {quality}, got {value} at row {row}, column {column}")


def first_row(bad: Any) -> int | None:
    return None if validate.is_traced(bad) or not bad.any() else int(bad.argmax())


def namespace(x: Any) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def eager(op: str, *values: Any) -> None:
    if validate.is_traced(values):
        raise TypeError(
            f"{op} reads sizes from the data, so it cannot run under jit, vmap or grad; "
            "affinities(x, neighbors=...), kl_divergence and optimize can"
        )
