"""Checks of the arguments of the Barnes-Hut ops."""

from typing import Any

import numpy as np

from jaxops._core import validate
from jaxops._numerics.rows import MAX_INT32


def vector(op: str, name: str, x: Any) -> Any:
    if x.ndim != 1:
        raise ValueError(f"{op}: {name} must be a vector, got shape {x.shape}")
    return x


def structure(op: str, row_p: Any, col_p: Any, n: int | None, columns: int | None = None) -> tuple[Any, Any]:
    """Return the first `n + 1` offsets and the columns, having checked all that can be read of them."""
    row_p = vector(op, "row_p", validate.as_indices(op, "row_p", row_p))
    col_p = vector(op, "col_p", validate.as_indices(op, "col_p", col_p))
    n = max(len(row_p) - 1, 0) if n is None else validate.as_size(op, "n", n)
    if len(row_p) <= n:
        raise ValueError(f"{op}: row_p must have at least n + 1 = {n + 1} offsets, got {len(row_p)}")
    if 2 * len(col_p) > MAX_INT32:
        raise ValueError(f"{op}: col_p must have under 2**30 entries, since positions are int32, got {len(col_p)}")
    if not validate.is_traced(row_p, col_p):
        _check_entries(op, np.asarray(row_p)[: n + 1], np.asarray(col_p), n if columns is None else columns)
    return validate.narrow_indices(row_p if len(row_p) == n + 1 else row_p[: n + 1]), validate.narrow_indices(col_p)


def _check_entries(op: str, row_p: np.ndarray, col_p: np.ndarray, columns: int) -> None:
    first, last = int(row_p[0]), int(row_p[-1])
    if (drops := np.flatnonzero(row_p[1:] < row_p[:-1])).size:
        at = drops[0]
        raise ValueError(
            f"{op}: row_p must not decrease, got {row_p[at]} and then {row_p[at + 1]} at position {at + 1}"
        )
    if first < 0 or last > len(col_p):
        raise ValueError(f"{op}: row_p must lie in [0, {len(col_p)}], the length of col_p, got {first} to {last}")
    used = col_p[first:last]
    if used.size and (used.min() < 0 or used.max() >= columns):
        at = first + np.argmax((used < 0) | (used >= columns))
        raise ValueError(f"{op}: col_p must lie in [0, {columns}), got {col_p[at]} at position {at}")


def values(op: str, val_p: Any, col_p: Any, dtypes: validate.Dtypes) -> Any:
    val_p = validate.as_array(op, "val_p", val_p, dtypes)
    validate.check_shape(op, "val_p", val_p, col_p.shape, "one value for each entry of col_p")
    return val_p


def edges(op: str, row_p: Any, col_p: Any, val_p: Any, y: Any, n: int | None) -> tuple[Any, Any, Any, Any]:
    y = validate.as_array(op, "y", y, validate.FLOAT)
    if y.ndim != 2:
        raise ValueError(f"{op}: y must have shape (points, dimensions), got {y.shape}")
    row_p, col_p = structure(op, row_p, col_p, n, len(y))
    if len(y) < len(row_p) - 1:
        raise ValueError(f"{op}: y must have a row for each of the matrix's {len(row_p) - 1}, got shape {y.shape}")
    return row_p, col_p, values(op, val_p, col_p, validate.FLOAT), y


def alike(op: str, dtypes: validate.Dtypes, **named: Any) -> list[Any]:
    """Convert arrays that must all have the shape of the first."""
    arrays = [validate.as_array(op, name, x, dtypes) for name, x in named.items()]
    for name, x in zip(named, arrays, strict=True):
        validate.check_shape(op, name, x, arrays[0].shape, f"that of {next(iter(named))}")
    return arrays
