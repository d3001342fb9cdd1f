"""libnd4j's Barnes-Hut t-SNE ops.

A matrix in CSR form is `row_p`, `col_p` and `val_p`: row r holds the positions from `row_p[r]` up to `row_p[r + 1]`.
Positions before `row_p[0]` and from `row_p[n]` on are unused, and may hold anything.

A malformed matrix raises ValueError. Traced indices cannot be read, so there it turns the values into NaN instead, and
also raises with `check_indices=True`, inside `jaxops.checking()`, or where the result has no NaN to show.
"""

from typing import Any

from jax import Array

from jaxops._core import tracing, validate
from jaxops._core.autodiff import is_float
from jaxops._core.validate import ArrayLike
from jaxops.ops import _barnes_checks as checks
from jaxops.ops import _barnes_compiled as compiled

__all__ = [
    "barnes_edge_forces",
    "barnes_edge_forces_bp",
    "barnes_gains",
    "barnes_row_count",
    "barnes_symmetrized",
    "barnes_symmetrized_bp",
    "cell_contains",
]


def barnes_symmetrized(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    n: int | None = None,
    *,
    size: int | None = None,
    check_indices: bool = False,
) -> tuple[Array, Array, Array]:
    """Return (P + Pᵀ) / 2 of a square CSR matrix, as flat CSR arrays in libnd4j's order.

    A row lists its entries by the first position in `col_p` that holds the entry or its mirror image. Stored zeros keep
    their place, a column repeated in a row is summed, and integers are halved toward zero. The result is differentiable
    in `val_p`.

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, n)`.
        val_p: A value for each column.
        n: Use only the first `n` rows. Static; all of them by default.
        size: The static length of the resulting columns and values, which are 0 from `row_p[-1]` on. By default it is
            exact for concrete indices, and `2 * len(col_p)` for traced ones. Too small a size is reported like a
            malformed matrix.
        check_indices: Raise on a malformed matrix under jit too.

    Examples:
        >>> [part.tolist() for part in barnes_symmetrized([0, 1, 2, 3], [2, 0, 1], [2.0, 4.0, 6.0])]
        [[0, 2, 4, 6], [2, 1, 0, 2, 0, 1], [1.0, 2.0, 2.0, 3.0, 1.0, 3.0]]
    """
    op = "barnes_symmetrized"
    rows, cols = checks.structure(op, row_p, col_p, n)
    values = checks.values(op, val_p, cols, validate.NUMERIC)
    padded = 2 * len(cols) if size is None else validate.as_size(op, "size", size)
    check = _must_raise(rows, cols, values, asked=check_indices or not is_float(values))
    result = compiled.symmetrized(rows, cols, values, size=padded, check=check)
    if not validate.is_traced(result[0]):
        needed = int(result[0][-1])
        if needed > padded:
            raise ValueError(f"{op}: size must be at least {needed}, the number of entries of the result, got {size}")
        if size is None:
            result = result[0], result[1][:needed], result[2][:needed]
    tracing.record(op, (rows, cols, values), result)
    return result


def barnes_symmetrized_bp(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    grad: ArrayLike,
    n: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return the gradient of `val_p`, given `grad` for the values of `barnes_symmetrized`, padded or not.

    Examples:
        >>> barnes_symmetrized_bp([0, 1, 1], [1], [4.0], [1.0, 5.0]).tolist()
        [3.0]
    """
    op = "barnes_symmetrized_bp"
    rows, cols = checks.structure(op, row_p, col_p, n)
    values = checks.values(op, val_p, cols, validate.FLOAT)
    upstream = checks.vector(op, "grad", validate.as_array(op, "grad", grad, validate.FLOAT))
    result, needed = compiled.symmetrized_bp(
        rows, cols, values, upstream, check=_must_raise(rows, cols, asked=check_indices)
    )
    if not validate.is_traced(needed) and needed > len(upstream):
        raise ValueError(f"{op}: grad must have a value for each of the {needed} entries, got {len(upstream)}")
    tracing.record(op, (rows, cols, values, upstream), result)
    return result


def barnes_row_count(row_p: ArrayLike, col_p: ArrayLike, n: int | None = None, *, check_indices: bool = False) -> Array:
    """Return the number of entries in each of the `n` rows of `barnes_symmetrized`, as int32.

    Under jit without checks, a malformed matrix gives -1 for every row.

    Examples:
        >>> barnes_row_count([0, 2, 2, 2], [1, 2]).tolist()
        [2, 1, 1]
    """
    op = "barnes_row_count"
    rows, cols = checks.structure(op, row_p, col_p, n)
    result = compiled.row_count(rows, cols, check=_must_raise(rows, cols, asked=check_indices))
    tracing.record(op, (rows, cols), result)
    return result


def barnes_edge_forces(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    y: ArrayLike,
    n: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return t-SNE's attraction: row i sums `v (y[i] - y[j]) / (1 + |y[i] - y[j]|²)` over its entries (j, v).

    `y` has shape (m, d) with m at least `n`, and so has the result, whose rows from `n` on are 0. Columns lie in
    `[0, m)`. The result has `y`'s dtype and is differentiable in `val_p` and `y`.

    Examples:
        >>> barnes_edge_forces([0, 1], [1], [2.0], [[0.0, 0.0], [1.0, 0.0]]).tolist()
        [[-1.0, 0.0], [0.0, 0.0]]
    """
    op = "barnes_edge_forces"
    arrays = checks.edges(op, row_p, col_p, val_p, y, n)
    result = compiled.edge_forces(*arrays, check=_must_raise(*arrays[:2], asked=check_indices))
    tracing.record(op, arrays, result)
    return result


def barnes_edge_forces_bp(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    y: ArrayLike,
    grad: ArrayLike,
    n: int | None = None,
    *,
    check_indices: bool = False,
) -> tuple[Array, Array]:
    """Return the gradients of `val_p` and `y`, given `grad` for the result of `barnes_edge_forces`.

    Examples:
        >>> [g.tolist() for g in barnes_edge_forces_bp([0, 1], [1], [2.0], [[0.0], [0.0]], [[1.0], [0.0]])]
        [[0.0], [[2.0], [-2.0]]]
    """
    op = "barnes_edge_forces_bp"
    arrays = checks.edges(op, row_p, col_p, val_p, y, n)
    upstream = validate.as_array(op, "grad", grad, validate.FLOAT)
    validate.check_shape(op, "grad", upstream, arrays[-1].shape, "that of y")
    result = compiled.edge_forces_bp(*arrays, upstream, check=_must_raise(*arrays[:2], asked=check_indices))
    tracing.record(op, (*arrays, upstream), result)
    return result


def barnes_gains(gains: ArrayLike, grad: ArrayLike, step: ArrayLike) -> Array:
    """Return `gains + 0.2` where the signs of `grad` and `step` differ and `gains * 0.8` elsewhere, at least 0.01.

    The three float arrays have one shape. Zero is a sign of its own, and NaN propagates.

    Examples:
        >>> barnes_gains([1.0, 1.0, 0.0], [1.0, 1.0, 1.0], [-1.0, 1.0, 1.0])
        Array([1.2 , 0.8 , 0.01], dtype=float32)
    """
    arrays = checks.alike("barnes_gains", validate.FLOAT, gains=gains, grad=grad, step=step)
    result = compiled.gains(*arrays)
    tracing.record("barnes_gains", arrays, result)
    return result


def cell_contains(center: ArrayLike, half_width: ArrayLike, point: ArrayLike) -> Array:
    """Return whether `point` is within `half_width` of `center` in every element, both ends included. NaN is outside.

    Examples:
        >>> bool(cell_contains([0.0, 0.0], [1.0, 2.0], [1.0, -2.0]))
        True
    """
    arrays = checks.alike("cell_contains", validate.ANY, center=center, half_width=half_width, point=point)
    result = compiled.contains(*arrays)
    tracing.record("cell_contains", arrays, result)
    return result


def _must_raise(*arrays: Any, asked: bool) -> bool:
    """Whether the compiled program must check the matrix; a concrete one has been checked already."""
    return (asked or validate.is_checking()) and validate.is_traced(*arrays)
